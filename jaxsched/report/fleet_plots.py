"""Pictures of fleets that change during a run."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxsched.report.axes import COLOURS, GREY, Clock, line_styles, new_figure, plain_ticks, share_axis, with_legend
from jaxsched.report.grids import HEADINGS, resource_names
from jaxsched.report.plots import slo_panel
from jaxsched.report.results import ComparisonData, SizingData

# Each layer covers part of the one before it, and is labelled by what is left to see.
LAYERS = {"paid_for": ("Not serving", "#F2B880"), "in_service": ("Idle", "#B5D6EA"), "busy": ("Busy", COLOURS[0])}
MOST_MARKED = 50  # outages


def machines(comparison: ComparisonData, policy: str) -> Figure:
    """The machines paid for, in service and busy in the first stream, with a mark at each scheduled outage.

    Where clients retry, a second panel has the attempts beside the new jobs, so that a storm of retries shows.
    """
    table, settings = comparison.table("fleet_over_time"), comparison.settings
    table = table[table["policy"] == policy].groupby("start").mean(numeric_only=True)
    clock = Clock(settings["workload"], table["end"].max())
    has_retries = comparison[policy]["retries"] > 0
    figure, (axes, *below) = new_figure(1 + has_retries, 1, 3.2 + 2 * has_retries, sharex=True)
    edges = clock.place([0, *table["end"]])
    for name, (label, colour) in LAYERS.items():
        axes.stairs(table[name], edges, fill=True, color=colour, label=label, linewidth=0)
    for outage in settings["fleet"].get("outages", ())[:MOST_MARKED]:
        if outage["start"] < clock.end:
            start = float(clock.place(outage["start"]))
            axes.axvline(start, color="black", linestyle=":", linewidth=1.2, label="An outage begins")
    axes.set(ylim=(0, 1.08 * table["paid_for"].max() or 1), ylabel="Machines")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    for rates in below:
        rates.stairs(table["attempt_rate"], edges, fill=True, color=COLOURS[1], label="Attempts, with retries")
        rates.stairs(table["job_rate"], edges, fill=True, color=GREY, label="New jobs")
        rates.set_ylabel("Arriving in a second")
        rates.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    clock.label([axes, *below][-1])
    return with_legend(figure, axes, columns=4)


def targets(tried: pd.DataFrame, sizing: SizingData, policies: Sequence[str]) -> Figure:
    """Each SLO's figure and the expense at the targets that were run to the end, under these policies."""
    tried = tried[tried["policy"].isin(policies)].dropna(subset="slo_value")
    figure, (*panels, spending) = new_figure(len(sizing.slos) + 1, 1, 3 + 2.2 * len(sizing.slos), sharex=True)
    for slo, axes in zip(sizing.slos, panels, strict=True):
        slo_panel(axes, tried, "target", slo, policies)
    name = "cost" if "cost" in resource_names(sizing.settings["fleet"]) else "machine_hours"
    for policy, style in line_styles(policies).items():
        if len(own := tried[tried["policy"] == policy]):
            spending.plot(own["target"], own[name], marker="o", markersize=4, **style)
    if (fixed := sizing.recommended())["machines"]:
        spending.axhline(fixed[name], color=GREY, linestyle=":", linewidth=1.2)
    spending.set_ylim(0, 1.08 * spending.get_ylim()[1])
    plain_ticks(spending.yaxis, [], 5)
    spending.set_ylabel(HEADINGS[name][1])
    share_axis(spending.xaxis, "Target utilization", 8)
    figure.align_ylabels()
    return with_legend(figure, spending)
