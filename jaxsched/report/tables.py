"""The tables of a comparison and of a sweep."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxsched.errors import counted, printable
from jaxsched.report.answers import lost_share
from jaxsched.report.grids import (
    HEADINGS,
    Column,
    Grid,
    format_metric,
    growth_columns,
    knowledge_column,
    metric_columns,
    resource_names,
    text_column,
    typical_time,
)
from jaxsched.report.results import ComparisonData, Row, SweepData, has_intervals
from jaxsched.report.summary import METRICS, TASK_METRICS, TOKEN_METRICS, TOKEN_RATES, best_first
from jaxsched.report.words import listed, machines_words, percent


def _bound(rows: Sequence[Row], for_page: bool) -> list[Column]:
    """The column of the success rate's bound, if that was asked for."""
    if "success_bound" not in rows[0]:
        return []
    cells = [format_metric("success_rate", row["success_bound"], unit_of=1 if for_page else None) for row in rows]
    return [Column("No policy can exceed" if for_page else "success bound", cells)]


def _loss_columns(rows: Sequence[Row], fleet: Mapping[str, Any]) -> list[Column]:
    """The share of jobs lost by each cause that the fleet has, and the retries."""
    client = fleet.get("client", {})
    settings_of = {
        "rejected": [fleet["queue_limit"]],
        "timed_out": [fleet["timeout"], client.get("timeout")],
        "failed": [fleet.get("outages"), *(group.get("mtbf") for group in fleet["groups"])],
    }
    columns = [
        Column(cause.replace("_", " "), [percent(row[cause] / row["jobs"]) for row in rows])
        for cause, settings in settings_of.items()
        if any(setting is not None for setting in settings) or any(row[cause] for row in rows)
    ]
    if client.get("retries"):
        cells = [f"{row['retries']:,.{0 if row['streams'] == 1 else 1}f}" for row in rows]
        columns.append(Column("retries", cells))
    return columns


def metric_grids(comparison: ComparisonData, *, for_page: bool = False) -> list[Grid]:
    """Each policy's responses and, where the fleet has them, its times of tokens, losses and use of machines."""
    rows, settings, fleet = best_first(comparison.rows), comparison.settings, comparison.settings["fleet"]
    leader, policies = rows[0], text_column("policy", rows, "policy")
    streams, jobs, machines = (
        counted(leader["streams"], "stream"),
        counted(leader["jobs"], "job"),
        machines_words(fleet),
    )
    title = f"Every policy on {machines}" if for_page else f"{streams} of {jobs} on {machines}"
    if not for_page:
        title += f" after a warm-up of {leader['warm_up']:,}" * bool(leader["warm_up"])
        if math.isfinite(load := leader["offered_load"]):
            cached = any(row.get("cache_hit_rate", 0) > 0 for row in rows)
            title += f", offered load {load:.0%}" + " without prefix caching" * cached
        if has_intervals(rows):
            title += "; 95% intervals" + (f" over {settings['resamples']} resamples" if settings["resamples"] else "")
    main, losses = [policies, *metric_columns(rows, METRICS, for_page)], _loss_columns(rows, fleet)
    main += metric_columns(rows, [name for name in TASK_METRICS if name in leader], for_page)
    main[2:2] = _bound(rows, for_page)
    main[1:1] = growth_columns(rows)
    grids = [Grid(title, main)]
    if "mean_ttft" in leader:
        priced = "cost" in resource_names(fleet)
        names = [
            *TOKEN_METRICS,
            *TOKEN_RATES[: 1 + priced],
            *["cache_hit_rate"] * any(row["cache_hit_rate"] > 0 for row in rows),
        ]
        grids.append(Grid("How fast tokens come", [policies, *metric_columns(rows, names, for_page)]))
    if "autoscale" in fleet or "energy_kwh" in leader or len(losses) > 2:
        title = f"{'Lost jobs and use' if losses else 'Use'} of machines"
        title += "" if settings["workload"].get("long_run") or leader["streams"] == 1 else ", in an average run"
        grids.append(Grid(title, [policies, *losses, *metric_columns(rows, resource_names(fleet), for_page)]))
    else:
        main += losses
    if len(rows) == 1:
        main.append(knowledge_column(rows, for_page))
    return grids


def comparison_grids(comparison: ComparisonData, *, for_page: bool = False) -> list[Grid]:
    """Each policy's figures and, for several policies, their differences from the leader."""
    rows, grids = best_first(comparison.rows), metric_grids(comparison, for_page=for_page)
    leader, policies = rows[0], text_column("policy", rows, "policy")
    if len(rows) == 1:
        return grids

    def difference(name: str, row: Row) -> str:
        if row is leader:
            return "-"
        typical = typical_time(rows, name, for_page)
        return format_metric(name, row[f"{name}_diff"], row[f"{name}_diff_ci"], unit_of=typical, change_of=row[name])

    def closeness(row: Row) -> str:
        """A tie in the figure that ranks may stand beside a clear difference in the mean response."""
        covers_seeds = not len(row.get("per_seed", ())) == len(leader.get("per_seed", ())) == 1
        if row["tied"] and covers_seeds and abs(row["mean_response_diff"]) > row["mean_response_diff_ci"]:
            return "in success only" if "success_rate" in names else "in losses only"
        return "yes" * row["tied"]

    names = [name for name in ("success_rate", "mean_response") if math.isfinite(leader[name])]
    columns = [policies, *(Column(HEADINGS[n][for_page], [difference(n, row) for row in rows]) for n in names)]
    if leader["tied"]:
        standing = "which leads but is not clearly best"
        columns.append(Column("too close to call", [closeness(row) for row in rows], is_text=True))
    else:
        standing = "the best" if has_intervals(rows) else "which leads in this one run"
    differences = f"Differences from {leader['policy']}, {standing}, on the same jobs"
    return [*grids, Grid(differences, [*columns, knowledge_column(rows, for_page)])]


def type_grid(comparison: ComparisonData, policies: Sequence[str] = (), *, for_page: bool = False) -> Grid:
    """The first stream's figures for each job type, under these policies or else under all."""
    table = comparison.table("by_type").groupby(["policy", "type"], sort=False).mean(numeric_only=True).reset_index()
    records = table.to_dict("records")
    rows = [row for name in policies for row in records if row["policy"] == name] or records
    counts = [name for name in ("jobs", "lost") if any(row[name] for row in rows)]
    first = f", in the first {'run' if for_page else 'stream'}" if comparison.settings["streams"] > 1 else ""
    return Grid(
        f"By job type{first}",
        [
            text_column("policy", rows, "policy"),
            Column("type", [row["type"] or "(none)" for row in rows], is_text=True),
            *(Column(name, [f"{row[name]:,.0f}" for row in rows]) for name in counts),
            *metric_columns(rows, ["success_rate", "mean_response", "p99_response"], for_page),
        ],
    )


def comparison_text(comparison: ComparisonData) -> str:
    return "\n\n".join([*map(str, comparison_grids(comparison)), printable("\n".join(comparison.notes))]).rstrip()


def sweep_metrics(sweep: SweepData) -> list[str]:
    """The figures of a sweep's table. Machine-hours and cost are shown only if autoscaling or prices vary them."""
    names = [*METRICS, *(name for name in TASK_METRICS if any(name in row for row in sweep.rows))]
    if any("mean_ttft" in row for row in sweep.rows):
        names[2:] = ["p99_response", *TOKEN_METRICS]
    if "autoscaled" in sweep.settings or "price" in sweep.settings["vary"]:
        names += [
            "machine_hours",
            *["cost"] * any(not math.isclose(row["cost"], row["machine_hours"], rel_tol=1e-4) for row in sweep.rows),
        ]
    return names + ["energy_kwh"] * any("energy_kwh" in row for row in sweep.rows)


def _varied_cell(sweep: SweepData, name: str, value: Any) -> str:
    """None is either a value that was asked for, or a hyperparameter that the row's policy does not have."""
    return str(value) if value is not None else "none" if None in sweep.settings["vary"][name] else "-"


def sweep_grid(sweep: SweepData, *, for_page: bool = False) -> Grid:
    rows = sweep.rows
    columns = [Column(name, [_varied_cell(sweep, name, row[name]) for row in rows]) for name in sweep.axes]
    columns += [text_column("policy", rows, "policy"), *growth_columns(rows)]
    columns += metric_columns(rows, sweep_metrics(sweep), for_page)
    columns += _bound(rows, for_page)
    if any(map(lost_share, rows)):
        columns.append(Column("jobs lost", [percent(lost_share(row)) for row in rows]))
    if any(row["retries"] for row in rows):
        columns.append(Column("retries", [f"{row['retries']:,.0f}" for row in rows]))
    intervals = "; 95% intervals" if has_intervals(rows) and not for_page else ""
    return Grid(f"Each policy by {listed(sweep.axes)}{intervals}", columns)


def sweep_text(sweep: SweepData) -> str:
    return printable("\n\n".join([str(sweep_grid(sweep)), "\n".join(sweep.notes)])).rstrip()
