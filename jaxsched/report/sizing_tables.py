"""The tables of a sizing."""

import math
from collections.abc import Callable, Sequence

from jaxsched.dispatch.model.slo import Slo
from jaxsched.errors import printable
from jaxsched.report.answers import lost_share, sizing_answer
from jaxsched.report.grids import (
    CANNOT_KEEP_UP,
    HEADINGS,
    Column,
    Grid,
    format_metric,
    knowledge_column,
    metric_columns,
    resource_names,
    text_column,
)
from jaxsched.report.results import Row, SizingData
from jaxsched.report.words import percent, round_percent, spare_words

TIMED = {"response": "answered", "wait": "start", "ttft": "of first tokens", "tpot": "get each token"}


def slo_heading(slo: Slo) -> str:
    """A page's name for the figure that an SLO limits."""
    if slo.measure == "success":
        return HEADINGS["success_rate"][1]
    if not slo.is_of_time:
        return f"Energy ({slo.unit})"
    return f"{100 * slo.share:.12g}% {TIMED[slo.measure]} within"


def _column_if_sized(heading: str, rows: Sequence[Row], cell: Callable[[Row], str]) -> Column:
    """A column that is blank for the policies under which nothing passes."""
    return Column(heading, [cell(row) if row["machines"] else "-" for row in rows])


def _slo_columns(rows: Sequence[Row], slo: Slo, for_page: bool, by_target: bool) -> list[Column]:
    """The SLO's figure at each answer, and at the next cheaper setting: a row's `one_above` or `one_below`."""
    key, cheaper = ("one_above", "at the next higher target") if by_target else ("one_below", "with one machine fewer")

    def value(figures: Row | None) -> str:
        name = "success_rate" if slo.measure == "success" else "time" if slo.is_of_time else "energy_kwh"
        found = figures["slo_values"][str(slo)] if figures else None
        return format_metric(name, found, unit_of=slo.limit if for_page else None)

    def value_if_cheaper(row: Row) -> str:
        if row[key] and row[key]["queues_grow"]:
            return CANNOT_KEEP_UP
        lost = lost_share(row[key]) if row[key] else 0
        return value(row[key]) + (f" ({percent(lost)} lost)" if lost else "")

    heading = slo_heading(slo) if for_page else slo.name + (slo.unit and f" ({slo.unit})")
    cheaper = cheaper if for_page else f"{slo.name} {cheaper}"
    return [_column_if_sized(heading, rows, value), _column_if_sized(cheaper, rows, value_if_cheaper)]


def _outcome_columns(sizing: SizingData, rows: Sequence[Row], for_page: bool, by_target: bool = False) -> list[Column]:
    columns = [one for slo in sizing.slos for one in _slo_columns(rows, slo, for_page, by_target)]
    columns.append(_column_if_sized("jobs lost", rows, lambda row: percent(lost_share(row))))
    return columns + metric_columns(rows, ["mean_response", "utilization"], for_page)


def _last_columns(rows: Sequence[Row], for_page: bool) -> list[Column]:
    notes = [text_column("note", rows, "note")] if any(row["note"] for row in rows) else []
    return [knowledge_column(rows, for_page), *notes]


def _fixed_grid(sizing: SizingData, for_page: bool) -> Grid:
    """Each policy's smallest fleet, and its figures there and with one machine fewer."""
    rows, fleet, spare = sizing.smallest_first(), sizing.settings["fleet"], sizing.settings["spare"]
    columns = [
        text_column("policy", rows, "policy"),
        _column_if_sized("machines", rows, lambda row: f"{row['machines']:,}"),
    ]
    if len(fleet["groups"]) > 1:
        columns.append(
            _column_if_sized("of each kind", rows, lambda row: row["fleet"].replace(",", ", ").replace("=", ": "))
        )
    if "autoscale" in fleet:
        columns += metric_columns(rows, resource_names(fleet), for_page)
    elif any(group["price"] != 1 for group in fleet["groups"]):
        columns.append(_column_if_sized("price", rows, lambda row: f"{row['price']:,.10g}"))
    columns += _outcome_columns(sizing, rows, for_page)
    columns.append(_column_if_sized("room for more load", rows, lambda row: f"+{math.floor(100 * row['headroom']):,}%"))
    down = f"; figures are with {spare_words(spare)} down" if spare else ""
    title = f"The smallest {'fixed ' * ('autoscale' in fleet)}fleet for each policy{down}"
    return Grid(title, columns + _last_columns(rows, for_page))


def _autoscaled_grid(sizing: SizingData, for_page: bool) -> Grid:
    """Each policy's cheapest target, or smallest schedule."""
    rows, fleet = sizing.cheapest_first(), sizing.settings["fleet"]
    if by_target := bool(fleet["autoscale"]["target"]):
        title = "The cheapest autoscaling target for each policy"
        answer = _column_if_sized("target utilization", rows, lambda row: round_percent(row["target"]))
    else:
        title = "The smallest fleet on the schedule, for each policy"
        answer = _column_if_sized("most machines", rows, lambda row: f"{row['machines']:,}")
    columns = [text_column("policy", rows, "policy"), answer, *metric_columns(rows, resource_names(fleet), for_page)]
    return Grid(title, columns + _outcome_columns(sizing, rows, for_page, by_target) + _last_columns(rows, for_page))


def sizing_grids(sizing: SizingData, *, for_page: bool = False) -> list[Grid]:
    scaled = [_autoscaled_grid(sizing, for_page)] if "autoscale" in sizing.settings["fleet"] else []
    return [*scaled, _fixed_grid(sizing, for_page)]


def sizing_text(sizing: SizingData) -> str:
    parts = [" ".join(sizing_answer(sizing)), *map(str, sizing_grids(sizing)), "\n".join(sizing.notes)]
    return printable("\n\n".join(parts)).rstrip()
