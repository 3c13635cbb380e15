"""The Gantt chart: when and where tasks ran in the first stream."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxsched.report.axes import COLOURS, new_figure, safe_label, time_axis
from jaxsched.report.frame import Picture
from jaxsched.report.results import ComparisonData

SHOWN_TASKS = 200  # the chart ends when the jobs with so many have arrived
MOST_BARS = 5000


def _bars(tasks: pd.DataFrame, first_slot: np.ndarray) -> list[tuple[int, int, int]]:
    """Each bar as (the task's row, its lowest slot, its slots). A task gets the first free slots from its machine."""
    free_at, bars = np.zeros(first_slot[-1]), []
    for row, (start, end, width, machine) in enumerate(tasks[["start", "end", "width", "machine"]].to_numpy()):
        slots = np.roll(np.arange(len(free_at)), -first_slot[int(machine)])
        is_busy = free_at[slots] > start + 1e-6 * end  # times were rounded to float32
        slots = np.sort(slots[np.argsort(is_busy, kind="stable")[: int(width)]])
        free_at[slots] = end
        bars += [(row, run[0], len(run)) for run in np.split(slots, np.flatnonzero(np.diff(slots) > 1) + 1)]
    return bars


def _gantt(table: pd.DataFrame, policies: Sequence[str], fleet: Mapping[str, Any]) -> Figure:
    groups = fleet["groups"]
    first_slot = np.cumsum([0, *np.repeat([g["slots"] for g in groups], [g["count"] for g in groups])])
    table = table[table["policy"].isin(policies)]
    arrivals = table.loc[table["policy"] == policies[0], "arrival"]
    later = arrivals[arrivals > arrivals.iloc[min(SHOWN_TASKS, len(arrivals)) - 1]]
    end = later.min() if len(later) else np.nan_to_num(table["end"].max()) or 1.0
    figure, panels = new_figure(len(policies), 1, 0.8 + 2.4 * len(policies), sharex=True)
    for axes, policy in zip(panels, policies, strict=True):
        tasks = table[(table["policy"] == policy) & (table["start"] < end)].sort_values("start")[:MOST_BARS]
        times, jobs, bars = (
            tasks[["start", "end"]].to_numpy(),
            tasks["job"].to_numpy(),
            _bars(tasks, first_slot),
        )
        corners = [
            [*zip(times[row][[0, 1, 1, 0]], low + size * np.array([0, 0, 1, 1]), strict=True)]
            for row, low, size in bars
        ]
        colours = [COLOURS[jobs[row] % 6] for row, _, _ in bars]
        axes.add_collection(PolyCollection(corners, facecolors=colours, edgecolors="white", linewidths=0.3, zorder=2))
        axes.set(xlim=(0, end), ylim=(0, first_slot[-1]), ylabel="Slots")
        axes.set_title(safe_label(policy), loc="left", fontsize="medium")
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    time_axis(panels[-1].xaxis, "Time since the first job", [end / 2], may_be_log=False)
    return figure


def gantt(comparison: ComparisonData, policies: Sequence[str]) -> Picture:
    """The chart for the first two `policies`."""
    table = comparison.table("tasks")
    seed = table.groupby("policy")["training_seed"].transform("first")
    table = table[seed.isna() | (table["training_seed"] == seed)]
    caption = "A bar is a task that completed, as tall as the slots that it needs, in the colour of its job. White is "
    caption += "idle or down. Only the start of a long run is shown, and rows among alike machines are arbitrary."
    return Picture("gantt", "What ran when", caption, _gantt(table, policies[:2], comparison.settings["fleet"]))
