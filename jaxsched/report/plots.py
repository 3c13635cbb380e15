"""Pictures of comparisons, sizings and learning curves."""

from collections.abc import Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxsched.dispatch.analysis.totals import bin_edges
from jaxsched.dispatch.model.slo import Slo
from jaxsched.report.axes import (
    GREY,
    Clock,
    line_styles,
    new_figure,
    plain_ticks,
    safe_label,
    share_axis,
    time_axis,
    with_legend,
)
from jaxsched.report.grids import CANNOT_KEEP_UP, HEADINGS
from jaxsched.report.results import ComparisonData, Row, SweepData
from jaxsched.report.sizing_tables import slo_heading
from jaxsched.report.summary import RESOURCES, best_first
from jaxsched.report.tables import sweep_metrics
from jaxsched.report.words import values_words

BOUND_LINE: dict[str, Any] = {"color": GREY, "linestyle": "--", "linewidth": 1, "label": " bound"}
MOST_FACETS = 12


def _error_bar(row: Row, name: str) -> tuple[float, float]:
    """How far a figure's interval reaches down and up, without leaving the values that the figure can take."""
    value, half = np.nan_to_num([row[name], row[f"{name}_ci"]], posinf=0)
    return min(half, value), max(min(half, 1 - value), 0) if name == "success_rate" else half


def _metric_axis(axis: Axis, name: str, values: Any, most: int = 6) -> None:
    """Label an axis that shows these values of one of a row's figures."""
    heading = HEADINGS[name][1]
    if name == "success_rate":
        share_axis(axis, heading, most)
    elif name in RESOURCES:
        plain_ticks(axis, [], most)
        axis.set_label_text(heading)
    else:
        time_axis(axis, heading.replace(", ", ",\n"), values, most)


def summary(comparison: ComparisonData, featured: Sequence[str]) -> Figure:
    """Every policy's main figures with their intervals. The `featured` policies have their lines' colours."""
    rows, styles = best_first(comparison.rows)[::-1], line_styles(featured)
    names = ["success_rate" if np.isfinite(rows[0]["success_rate"]) else "mean_response", "p99_response"]
    if "p99_ttft" in rows[0]:
        names[1] = "p99_ttft"
    labels = [safe_label(row["policy"] + f" ({CANNOT_KEEP_UP})" * row["queues_grow"]) for row in rows]
    lines = 1 + max(label.count("\n") for label in labels)
    figure, axes = new_figure(1, 2, 1.0 + (0.08 + 0.16 * lines) * len(rows), sharey=True)
    for name, one in zip(names, axes, strict=True):
        for place, row in enumerate(rows):
            colour = styles.get(row["policy"], {"color": GREY})["color"]
            one.errorbar(row[name], place, xerr=np.array([_error_bar(row, name)]).T, fmt="o", color=colour)
        if name == "success_rate" and "success_bound" in rows[0]:
            one.axvline(rows[0]["success_bound"], **BOUND_LINE)
        _metric_axis(one.xaxis, name, [row[name] for row in rows], 4)
    axes[0].set_yticks(range(len(rows)), labels)
    axes[0].set_ylim(-0.6, len(rows) - 0.4)
    return figure


def responses(comparison: ComparisonData, policies: Sequence[str]) -> Figure:
    """The tail of the response times under each of these policies."""
    figure, (axes,) = new_figure(1, 1, 3.8)
    drawn = []
    for name, style in line_styles(policies).items():
        histogram = comparison._histograms[name]
        slower = histogram[::-1].cumsum()[::-1] / max(histogram.sum(), 1)
        bins = np.flatnonzero((histogram > 0) & (slower < 0.995) & (slower > 5e-5))
        bins = bins if bins.size > 1 else np.flatnonzero(histogram)
        drawn.append(bin_edges(bins))
        axes.plot(drawn[-1], slower[bins], marker="." if bins.size < 20 else "", **style)
    time_axis(axes.xaxis, "Response time", np.concatenate(drawn))
    axes.set_ylim(5e-5, 1.3)
    plain_ticks(axes.yaxis, [1e-4, 1], 6, 0.01, "%")
    axes.set_ylabel("Responses at least this slow")
    return with_legend(figure, axes)


def over_time(comparison: ComparisonData, policies: Sequence[str], worst: tuple[float, float]) -> Figure:
    """The load, the queue, the result and any losses in each period of the first stream. The `worst` is shaded."""
    table = comparison.table("over_time").groupby(["policy", "start"], sort=False).mean(numeric_only=True).reset_index()
    table, fleet = table[table["policy"].isin(policies)], comparison.settings["fleet"]
    result = (
        "success_rate" if table["success_rate"].notna().any() else "p99_ttft" if "p99_ttft" in table else "p99_response"
    )
    if any("discipline" in group for group in fleet["groups"]):  # such machines slow jobs down sooner than queue them
        counts = {"unfinished": "Jobs under way,\non average"}
    else:
        counts = {"backlog": "Jobs waiting,\non average"}
    names = [*counts, result]
    if table["lost"].any():
        names, counts = [*names, "lost"], counts | {"lost": "Jobs lost"}

    clock = Clock(comparison.settings["workload"], table["end"].max())
    figure, (load, *panels) = new_figure(1 + len(names), 1, 1.1 + 1.7 * (1 + len(names)), sharex=True)
    edges = clock.place([0, *table["end"].unique()])
    load.stairs(table["load"][: len(edges) - 1], edges, fill=True, color="#aaaaaa")
    plain_ticks(load.yaxis, [], 5, 0.01, "%")
    load.set_ylabel("Work arriving, as a\nshare of " + ("full capacity" if "autoscale" in fleet else "capacity"))
    for name, axes in zip(names, panels, strict=True):
        for policy, style in line_styles(policies).items():
            axes.stairs(table[name][table["policy"] == policy], edges, baseline=None, linewidth=1.3, **style)
        if name in counts:
            axes.set_ylim(0, max(1.05 * table[name].max(), 1))
            plain_ticks(axes.yaxis, [], 5)
            axes.set_ylabel(counts[name])
        else:
            _metric_axis(axes.yaxis, name, table[name], 5)
    for axes in (load, *panels):
        axes.axvspan(*clock.place(worst), color="#f0c419", alpha=0.3, linewidth=0)
    clock.label(panels[-1])
    figure.align_ylabels()
    return with_legend(figure, panels[0])


def slo_panel(axes: Axes, tried: pd.DataFrame, across: str, slo: Slo, policies: Sequence[str]) -> None:
    """An SLO's figure against the column `across` of the runs `tried`, with a dashed line at its limit."""
    for policy, style in line_styles(policies).items():
        if len(own := tried[tried["policy"] == policy]):
            axes.plot(own[across], own[str(slo)], marker="o", markersize=4, **style)
    axes.axhline(slo.share if slo.measure == "success" else slo.limit, color=GREY, linestyle="--", linewidth=1)
    if slo.measure == "success":
        share_axis(axes.yaxis, slo_heading(slo))
    elif not slo.is_of_time:
        axes.set_ylabel(slo_heading(slo))
    else:
        if 0 < 3 * slo.limit < tried[str(slo)].max():
            axes.set_ylim(0, 3 * slo.limit)  # an overloaded fleet's times would flatten all the others
        time_axis(axes.yaxis, slo_heading(slo), [slo.limit or tried[str(slo)].max()])


def sizes(tried: pd.DataFrame, slos: Sequence[Slo], policies: Sequence[str]) -> Figure:
    """Each SLO's figure at the sizes that were run to the end, under these policies."""
    tried = tried[tried["policy"].isin(policies)].dropna(subset="slo_value")
    figure, panels = new_figure(len(slos), 1, 1.2 + 2.4 * len(slos), sharex=True)
    for slo, axes in zip(slos, panels, strict=True):
        slo_panel(axes, tried, "machines", slo, policies)
    panels[-1].set_xlabel("Machines")
    panels[-1].xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return with_legend(figure, panels[0])


def sweep(result: SweepData) -> Figure:
    """Two figures against the first varied name, with a row of panels for each combination of the other names."""
    across, *others = result.axes
    values = result.settings["vary"]
    facets = [dict(zip(others, one, strict=True)) for one in islice(product(*map(values.get, others)), MOST_FACETS)]
    has_deadline = any(np.isfinite(row["success_rate"]) for row in result.rows)
    names = ["success_rate", "mean_response"] if has_deadline else ["mean_response", "p99_response"]
    if all("p99_ttft" in row for row in result.rows):
        names = ["success_rate" if has_deadline else "p99_tpot", "p99_ttft"]
    if "machine_hours" in (shown := sweep_metrics(result)):
        names = [names[0 if has_deadline else 1], "cost" if "cost" in shown else "machine_hours"]
    numeric = all(type(value) in (int, float) for value in values[across])

    def place(row: Row) -> float:
        return row[across] if numeric else values[across].index(row[across])

    def has(row: Row, name: str) -> bool:
        """Whether the name applies to the row's policy: a rule has no hyperparameters."""
        return row[name] is not None or None in values[name]

    figure, panels = new_figure(len(facets), 2, 0.8 + 2.5 * len(facets), sharex=True, sharey="col")
    for (facet, name), axes in zip(product(facets, names), panels, strict=True):
        rows = [row for row in result.rows if all(row[key] == x or not has(row, key) for key, x in facet.items())]
        for policy, style in line_styles(result.settings["policies"]).items():
            own = [row for row in rows if row["policy"] == policy]
            if own and not has(own[0], across):
                below, above = _error_bar(own[0], name)
                axes.axhline(own[0][name], **style)
                axes.axhspan(own[0][name] - below, own[0][name] + above, color=style["color"], alpha=0.15, linewidth=0)
            elif own := sorted(own, key=place):
                bars = np.transpose([_error_bar(row, name) for row in own])
                style |= {} if numeric else {"linestyle": ""}
                axes.errorbar([*map(place, own)], [row[name] for row in own], bars, marker="o", markersize=3, **style)
        if name == "success_rate" and "success_bound" in rows[0]:
            bounds = {place(row): row["success_bound"] for row in rows if has(row, across)}
            axes.plot(*zip(*sorted(bounds.items()), strict=True), marker="_", **BOUND_LINE)
        axes.set_title(safe_label(values_words(facet)), fontsize="medium")
    for (_, name), axes in zip(product(facets, names), panels, strict=True):
        _metric_axis(axes.yaxis, name, [row[name] for row in result.rows])
    for axes in panels[-2:]:
        if numeric:
            is_log = plain_ticks(axes.xaxis, values[across] if min(values[across]) > 0 else [], 5)
            if not is_log and all(isinstance(value, int) for value in values[across]):
                axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        else:
            labels = [safe_label(str(value)) for value in values[across]]
            axes.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_xlabel(across + (" (log scale)" if numeric and is_log else ""))
    return with_legend(figure, panels[0])


def learning_curves(curves: pd.DataFrame) -> Figure:
    """Each seed's figures after each epoch of training."""
    labels = {
        "success_rate": HEADINGS["success_rate"][1],
        "mean_response": HEADINGS["mean_response"][1],
        "loss": "Loss",
    }
    names = [name for name in labels if name in curves and curves[name].notna().any()] or ["loss"]
    figure, axes = new_figure(len(names), 1, 0.8 + 2 * len(names), sharex=True)
    styles = line_styles(curves["policy"])
    for name, one in zip(names, axes, strict=True):
        for (policy, _), own in curves.groupby(["policy", "seed"]):
            one.plot(own["epoch"], own[name], marker=".", linewidth=1, alpha=0.7, **styles[policy])
        one.set_ylabel(labels[name])
        if name == "mean_response":
            time_axis(one.yaxis, labels[name], curves[name])
    axes[-1].set_xlabel("Epoch of training")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return with_legend(figure, axes[0])
