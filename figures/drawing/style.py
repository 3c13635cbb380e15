"""One look for each method, and what all the pictures share."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from matplotlib.transforms import ScaledTranslation

from figures.drawing.results import Results


class Look(NamedTuple):
    label: str
    color: str
    marker: str
    linestyle: str = "-"


# Colours are Okabe and Ito's and Paul Tol's. Markers and dashes tell methods apart too: what learns is a solid line.
LOOKS = {
    "airl": Look("AIRL", "#D55E00", "o"),
    "imitation": Look("Imitation, no adversary", "#E69F00", "^"),
    "dueling": Look("Dueling-DQN", "#56B4E9", "D"),
    "dqn": Look("DQN", "#0072B2", "s"),
    "dqn-exploring": Look("DQN, scored while exploring", "#56B4E9", "s"),
    "weight-0": Look("Weight 0 (Dueling-DQN)", "#56B4E9", "D"),
    "weight-0.01": Look("Weight 0.01 (AIRL)", "#D55E00", "o"),
    "weight-0.1": Look("Weight 0.1", "#E69F00", "^"),
    "weight-1": Look("Weight 1", "#882255", "v"),
    "ppo": Look("PPO", "#999933", "p"),
    "scorer": Look("Scorer (shipped)", "#000000", "*"),
    "plain": Look("Second implementation", "#555555", "x"),
    "shadow-price": Look("Shadow price", "#AA4499", "h", "--"),
    "triage": Look("Triage", "#117733", "d", "--"),
    "divert": Look("Triage, also to busy machines", "#999933", "h", "--"),
    "bound": Look("Bound, knowing the future", "#000000", "", ":"),
    "earliest-finish": Look("Earliest finish", "#CC79A7", "P", "--"),
    "suitable": Look("Suitable", "#009E73", "v", ":"),
    "earliest": Look("Earliest", "#332288", "<", "--"),
    "sensible": Look("Sensible", "#882255", ">", "--"),
    "sensible-windowed": Look("Sensible, windowed", "#AA4499", "4", ":"),
    "round-robin": Look("Round robin", "#999933", "x", "--"),
    "weighted-round-robin": Look("Weighted round robin", "#DDCC77", "+", ":"),
    "least-request": Look("Least request", "#44AA99", "1", ":"),
    "least-request-2": Look("Least request of two", "#117733", "2", ":"),
    "nginx-least-conn": Look("nginx least_conn", "#332288", "1", ":"),
    "haproxy-leastconn": Look("HAProxy leastconn", "#0072B2", "2", ":"),
    "envoy-least-request": Look("Envoy least request", "#882255", "3", ":"),
    "nginx-random-two": Look("nginx random two", "#88CCEE", "1", ":"),
    "haproxy-random": Look("HAProxy random", "#661100", "2", ":"),
    "peak-ewma": Look("Peak EWMA", "#CC6677", "3", ":"),
    "two-choices": Look("Two choices", "#555555", "+", ":"),
    "mlpts": Look("MLPTS", "#D55E00", "o"),
    "ga-random": Look("GA", "#0072B2", "s"),
    "random": Look("Random", "#999999", "X", "--"),
    "lower-bound": Look("Lower bound for that division", "#000000", "", ":"),
    "dn3": Look("DN3", "#0072B2", "s"),
    "dn2": Look("DN2", "#332288", "d"),
    "dn1": Look("DN1", "#56B4E9", "D"),
    "dn3-plain": Look("Plain DN3", "#E69F00", "o"),
    "dn1-plain": Look("Plain DN1", "#882255", "h"),
    "model1": Look("Model 1", "#D55E00", "o"),
    "model2": Look("Model 2", "#E69F00", "^"),
    "model3": Look("Model 3", "#CC79A7", "v"),
    "model4": Look("Model 4", "#882255", "<"),
    "model5": Look("Model 5", "#009E73", ">"),
    "model5-plain": Look("Plain Model 5", "#117733", "p"),
    "lookup": Look("Lookup table", "#CC6677", "H", "--"),
    "rs": Look("RS", "#999999", "X", "--"),
    "rrs": Look("RRS", "#999933", "x", "--"),
    "gs": Look("GS", "#44AA99", "1", "--"),
    "sbs": Look("SBS", "#DDCC77", "+", "--"),
    "vbs": Look("VBS", "#555555", "P", "--"),
    "sfs": Look("SFS", "#AA4499", "2", "--"),
    "single-best": Look("Best fixed, in hindsight", "#117733", "3", ":"),
    "oracle": Look("Oracle", "#000000", "*", ":"),
}
SETTINGS: Any = {  # of Matplotlib
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
}
FEW_POINTS = 8
SHARES = ("success_rate", "utilization", "train_accuracy", "test_accuracy")
ADDED_COLOURS, ADDED_MARKERS = ("#EE3377", "#663333", "#225555", "#EE8866", "#AAAA00"), "hpH8"
Looks = dict[str, Look]
Pictures = dict[str, tuple[str, Callable[[Results, Looks], Figure]]]  # by file name: its experiment, and how to draw it


def looks_of(methods: Iterable[str]) -> Looks:
    """A user's methods come first, and get their looks in the order of their names."""
    added = enumerate(sorted(set(methods) - set(LOOKS)))
    return {name: Look(name, ADDED_COLOURS[i % 5], ADDED_MARKERS[i % 4], "-.") for i, name in added} | LOOKS


def in_order(table: pd.DataFrame, looks: Looks) -> list[tuple[Look, pd.DataFrame]]:
    present = set(table["method"])
    return [(look, table[table["method"] == name]) for name, look in looks.items() if name in present]


def panels(rows: int, columns: int, height: float, width: float = 7.0, **shared: Any) -> tuple[Figure, np.ndarray]:
    """Sizes are in inches. The default width spans both columns of a journal's page, so type prints at its size."""
    figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **shared)
    for axes in grid.flat:
        axes.grid(alpha=0.2)
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def label(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set_title(title, loc="left")
    axes.set(xlabel=x, ylabel=y)


def _interval(rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Cut off where the quantity ends: at 0, unless it is a paired difference, and at 1 for a share."""
    low, high = rows["mean"] - rows["ci"], rows["mean"] + rows["ci"]
    if "against" in rows:
        return low, high
    return low.clip(lower=0), high.mask(rows["metric"].isin(SHARES) & (high > 1), 1)


def lines(axes: Axes, table: pd.DataFrame, x: str, looks: Looks) -> None:
    """A line for each method, with its 95% interval.

    So that methods which agree stay visible, a few points have hollow marks, and many take turns at being marked.
    Only paired differences, whose intervals overlap, are set a little to either side of their true place.
    """
    methods, points = in_order(table, looks), table[x].nunique()
    for index, (look, rows) in reversed(list(enumerate(methods))):
        rows, turn = rows.sort_values(x), index / len(methods)
        style = look._asdict() | {"linewidth": 1, "markersize": 3.5}
        if points > FEW_POINTS:
            axes.fill_between(rows[x], *_interval(rows), color=look.color, alpha=0.18, linewidth=0)
            every = 1 + points // 8
            axes.plot(rows[x], rows["mean"], **style, markevery=(int(every * turn), every))
        else:
            aside = ("against" in rows) * 3 * (index - (len(methods) - 1) / 2) / 72  # inches
            moved = axes.transData + ScaledTranslation(aside, 0, axes.figure.dpi_scale_trans)
            low, high = _interval(rows)
            axes.vlines(rows[x], low, high, color=look.color, linewidth=1).set_transform(moved)
            hollow = style | {"markersize": 5, "markerfacecolor": "none"}
            axes.plot(rows[x], rows["mean"], **hollow)[0].set_transform(moved)
            axes.margins(x=0.06)


def level(axes: Axes, look: Look, value: float) -> None:
    """A method that has one value for the whole panel."""
    axes.axhline(value, **look._replace(marker="")._asdict(), linewidth=1)


def dots(axes: Axes, look: Look, x: Any, y: Any, **errors: Any) -> None:
    axes.errorbar(x, y, **errors, linestyle="none", color=look.color, elinewidth=1)
    axes.plot(x, y, **look._replace(linestyle="none")._asdict(), clip_on=False, markersize=4.5, markeredgewidth=1)


def log_scale(axes: Axes, which: str, values: pd.Series) -> None:
    """With plain numbers, and limits that an interval which reaches zero does not stretch."""
    low, high = values.min(), values.max()
    pad = max(high / low, 1.2) ** 0.07
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low / pad, high * pad)})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=(1, 3) if high > 100 * low else (1, 2, 3, 5, 7)))
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(NullFormatter())
    axis.set_label_text(f"{axis.get_label_text()}, log scale")


def finish(figure: Figure, table: pd.DataFrame, looks: Looks, columns: int = 6) -> Figure:
    """Add one legend for all panels. A figure has no title, but one from a reduced run says so."""
    if (size := table["size"].iloc[0]) != "full":
        figure.suptitle(f"From a {size} run, not the paper's size", x=0.01, ha="left")
    drawn: dict[Any, Line2D] = {line.get_label(): line for axes in figure.axes for line in axes.get_lines()}
    order = [look.label for look in looks.values()]
    names = sorted((name for name in drawn if not name.startswith("_")), key=lambda name: (order + [name]).index(name))
    figure.legend([drawn[name] for name in names], names, loc="outside lower center", ncols=columns, frameon=False)
    return figure
