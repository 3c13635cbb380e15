"""What the pictures of dispatch results share: their size, line styles, legend and axes."""

import textwrap
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis, YAxis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator, NullLocator

from jaxsched.report.words import first_arrival, time_unit

# Okabe and Ito's colours, which stay apart for colour-blind readers; past seven, line styles tell policies apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", ":", "-.")
GREY = "#808080"
WIDTH = 7  # inches: narrow enough to be read on a phone


def safe_label(name: str) -> str:
    """Escape and wrap a user's name. Matplotlib reads a dollar as a formula, and hides a label that begins with _."""
    return " " + "\n ".join(textwrap.wrap(name, 26, max_lines=3)).replace("$", r"\$")


def line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A line for each name. Earlier ones lie on top."""
    return {
        name: {
            "color": COLOURS[i % 7],
            "linestyle": DASHES[i // 7 % 4],
            "label": safe_label(name),
            "zorder": 3 + 1 / (i + 1),
        }
        for i, name in enumerate(dict.fromkeys(names))
    }


def new_figure(rows: int, columns: int, height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(WIDTH, height), dpi=150, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for one in axes:
        one.grid(alpha=0.25)
        one.spines[["top", "right"]].set_visible(False)
    return figure, axes


def with_legend(figure: Figure, axes: Axes, columns: int = 3) -> Figure:
    handles, labels = axes.get_legend_handles_labels()
    lines = dict(zip(labels, handles, strict=True))
    figure.set_figheight(figure.get_figheight() + 0.25 * (len(lines) // columns))
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _positive(values: Any) -> np.ndarray:
    numbers = np.asarray(values, float)
    return numbers[(numbers > 0) & np.isfinite(numbers)]


def plain_ticks(axis: Axis, values: Any, most: int, unit: float = 1.0, suffix: str = "") -> bool:
    """Give an axis that has its data at most `most` plain labels, in multiples of `unit`.

    The axis becomes logarithmic if the positive `values` span more than a factor of ten. Returns whether it did.
    """
    positive = _positive(values)
    is_log = bool(positive.size and positive.max() > 10 * positive.min())
    if is_log:
        (axis.axes.set_yscale if isinstance(axis, YAxis) else axis.axes.set_xscale)("log")
    low, high = np.sort(axis.get_view_interval()) / unit
    if is_log:
        ticks = np.outer(10.0 ** np.arange(-15, 16), (1, 3) if high < 10 ** (most / 2) * low else (1,)).ravel()
    else:
        ticks = np.asarray(MaxNLocator(most, steps=(1, 2, 5, 10)).tick_values(low, high))
    ticks = ticks[(ticks >= max(low, 0)) & (ticks <= high)]
    axis.set_major_locator(FixedLocator(list(unit * ticks[:: max(-(-len(ticks) // most), 1)])))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value / unit:,.8g}{suffix}"))
    return is_log


def time_axis(axis: Axis, label: str, seconds: Any, most: int = 6, *, may_be_log: bool = True) -> None:
    positive = _positive(seconds)
    name, unit = time_unit(float(np.median(positive)) if positive.size else 0)
    is_log = plain_ticks(axis, positive if may_be_log else [], most, unit)
    axis.set_label_text(label + ("\n" if isinstance(axis, YAxis) else " ") + f"({name}{', log scale' * is_log})")


def share_axis(axis: Axis, label: str, most: int = 6) -> None:
    plain_ticks(axis, [], most, 0.01, "%")
    axis.set_major_locator(FixedLocator([tick for tick in axis.get_majorticklocs() if tick < 1 + 1e-9]))
    axis.set_label_text(label)


class Clock(NamedTuple):
    """The axis of a run's time: the log's own clock where it has one, and otherwise the time since the first job."""

    workload: Mapping[str, Any]  # as the run's settings hold it
    end: float  # seconds after the first job

    @property
    def first(self) -> datetime | None:
        return first_arrival(self.workload) if self.end >= 60 else None  # a clock is too coarse for less

    def place(self, seconds: Any) -> np.ndarray:
        days = self.workload.get("load_scale", 1) / 86400  # of the log, in a second of the run
        return np.asarray(seconds) if self.first is None else dates.date2num(self.first) + np.asarray(seconds) * days

    def label(self, axes: Axes) -> None:
        axes.set_xlim(*self.place([0, self.end]))
        if self.first is None:
            time_axis(axes.xaxis, "Time since the first job", [self.end / 2], may_be_log=False)
            return
        zone = self.first.tzinfo
        locator = dates.AutoDateLocator(tz=zone, minticks=2, maxticks=7, interval_multiples=False)
        formats = ["%Y", "%b %Y", "%d %b", "%H:%M", "%H:%M", "%H:%M:%S"]
        at_turns = [*formats[:3], "%d %b", *formats[4:]]
        labels = dates.ConciseDateFormatter(locator, zone, formats, zero_formats=at_turns, show_offset=False)
        axes.xaxis.set(major_locator=locator, major_formatter=labels)
