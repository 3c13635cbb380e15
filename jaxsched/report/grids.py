"""A table of text and its columns of figures: compact for a terminal, or spelled out for a page."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxsched.errors import printable
from jaxsched.report.results import Row
from jaxsched.report.summary import QUEUED_TIMES, RESOURCES, TASK_METRICS, TOKEN_RATES
from jaxsched.report.words import decimals, time_unit

HEADINGS = {  # in a terminal, and on a page
    "success_rate": ("success", "Met deadline"),
    "mean_response": ("mean (s)", "Average response"),
    "p50_response": ("p50 (s)", "Half within"),
    "p95_response": ("p95 (s)", "95% within"),
    "p99_response": ("p99 (s)", "99% within"),
    "utilization": ("utilization", "Machines busy"),
    "bounded_slowdown": ("slowdown", "Bounded slowdown"),
    "stretch": ("over critical path", "Response over critical path"),
    "mean_ttft": ("mean ttft (s)", "First token, on average"),
    "p99_ttft": ("p99 ttft (s)", "First token, 99% within"),
    "mean_tpot": ("mean tpot (s)", "Each later token, on average"),
    "p99_tpot": ("p99 tpot (s)", "Each later token, 99% within"),
    "cache_hit_rate": ("cache hits", "Prompt tokens found cached"),
    "output_tokens_per_second": ("tokens/s", "Output tokens a second"),
    "cost_per_million_tokens": ("cost/Mtok", "Cost of a million output tokens"),
    "machine_hours": ("machine-hours", "Machine-hours"),
    "cost": ("cost", "Cost"),
    "energy_kwh": ("energy (kWh)", "Energy (kWh)"),
}
CANNOT_KEEP_UP = "cannot keep up"
SHARES = ("success_rate", "utilization", "cache_hit_rate")


class Column(NamedTuple):
    heading: str
    cells: list[str]
    is_text: bool = False  # text is aligned left, and numbers right


class Grid(NamedTuple):
    title: str
    columns: list[Column]

    def __str__(self) -> str:
        def lines(column: Column) -> list[str]:
            heading, *cells = (" ".join(printable(text).split()) for text in (column.heading, *column.cells))
            width, pad = max(map(len, [heading, *cells])), str.ljust if column.is_text else str.rjust
            return [pad(text, width) for text in (heading, "-" * width, *cells)]

        body = ("  ".join(cells).rstrip() for cells in zip(*map(lines, self.columns), strict=True))
        return "\n".join([printable(self.title), *body])


def format_metric(
    name: str,
    value: float | None,
    half: float = math.nan,
    *,
    unit_of: float | None = None,
    change_of: float | None = None,
) -> str:
    """A value as text, with ± `half` if that is finite. A difference has a sign, and the decimals of `change_of`.

    A terminal shows bare fractions and seconds. A page passes `unit_of`, a time that is typical of the column, and
    gets percentages, or times in the unit that suits it.
    """
    if value is None or not math.isfinite(value):
        return "-"
    sign = "" if change_of is None else "+"
    if name in SHARES:
        unit, scale, places = ("", 1.0, 4) if unit_of is None else (" points" if sign else "%", 0.01, 2)
    elif name in (*RESOURCES, *TOKEN_RATES, *TASK_METRICS):
        unit, scale, places = "", 1.0, decimals(value, 4 if unit_of is None else 3)
    else:
        unit, scale = ("", 1.0) if unit_of is None else time_unit(unit_of)
        digits = 4 if unit_of is None or sign else 3
        unit, places = f" {unit}".rstrip(), decimals((change_of or value) / scale, digits)
    interval = f" ±{half / scale:,.{places}f}" if math.isfinite(half) else ""
    return f"{value / scale:{sign},.{places}f}{unit}{interval}"


def typical_time(rows: Sequence[Row], name: str, for_page: bool) -> float | None:
    """The median of a column's times, which chooses their unit on a page. None for a terminal."""
    return (
        statistics.median([row[name] for row in rows if 0 < (row.get(name) or 0) < math.inf] or [0])
        if for_page
        else None
    )


def text_column(heading: str, rows: Sequence[Row], key: str) -> Column:
    return Column(heading, [row[key] or "" for row in rows], is_text=True)


def metric_columns(rows: Sequence[Row], names: Sequence[str], for_page: bool) -> list[Column]:
    """A column for each of these figures, except a success rate that no row has, and an llm fleet's utilization.

    The latter says how full a replica is, which can be little even on one that is never idle.
    """
    names = [name for name in names if name != "utilization" or "mean_ttft" not in rows[0]]

    def cell(name: str, row: Row, typical: float | None) -> str:
        """A time that grows with the run gets no interval, since that would hold only for a run of this length."""
        half = math.nan if row.get("queues_grow") and name in QUEUED_TIMES else row.get(f"{name}_ci", math.nan)
        return format_metric(name, row.get(name), half, unit_of=typical)

    def column(name: str) -> Column:
        typical = typical_time(rows, name, for_page)
        return Column(HEADINGS[name][for_page], [cell(name, row, typical) for row in rows])

    return [column(name) for name in names if name != "success_rate" or any(math.isfinite(row[name]) for row in rows)]


def growth_columns(rows: Sequence[Row]) -> list[Column]:
    """A column that marks the rows whose queues grow, if there are any."""
    cells = [CANNOT_KEEP_UP * bool(row["queues_grow"]) for row in rows]
    return [Column("overload", cells, is_text=True)] * any(cells)


def resource_names(fleet: Mapping[str, Any]) -> list[str]:
    """The columns of usage to show: machine-hours, cost if the fleet has prices, and energy if it has watts."""
    priced, metered = any(group["price"] != 1 for group in fleet["groups"]), "idle_watts" in fleet["groups"][0]
    return ["machine_hours", *["cost"] * priced, *["energy_kwh"] * metered]


def knowledge_column(rows: Sequence[Row], for_page: bool) -> Column:
    if not for_page:
        return text_column("needs to know", rows, "sees")
    answers = ["yes" if row["real_balancer"] else "no" if row["sees"] else "not known" for row in rows]
    return Column("A real balancer can run it", answers, is_text=True)
