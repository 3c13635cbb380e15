"""Pictures of an answer to a batch instance."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from jaxsched.batch.solve import Answer
from jaxsched.errors import printable
from jaxsched.formats.instances import NamedInstance

MOST_BARS, MOST_SEGMENTS = 150, 1_500
BLUE, ORANGE, GREY = "#0072B2", "#D55E00", "#D9D9D9"


def load_chart(named: NamedInstance, answer: Answer, sizes: np.ndarray, title: str) -> Figure:
    """A bar for each node, made of its tasks' `sizes` where they are few."""
    kind, loads = named.instance.kind, answer.loads
    figure = Figure((9, 4.5), dpi=130, layout="constrained")
    axes = figure.subplots()
    if len(loads) > MOST_BARS:
        axes.fill_between(np.arange(len(loads)), loads, step="mid", color=BLUE, linewidth=0)
    elif len(sizes) > MOST_SEGMENTS:
        axes.bar(np.arange(len(loads)), loads, color=BLUE)
    else:
        order = np.argsort(-sizes, kind="stable")
        nodes, heights = answer.assignment[order], sizes[order]
        tops = pd.Series(heights).groupby(nodes).cumsum()
        axes.bar(nodes, heights, bottom=tops - heights, color=BLUE, edgecolor="white", linewidth=0.4)
    for label, load in kind.reference_loads(named.instance, loads, answer.lower_bound).items():
        colour, dashes = ("black", ":") if label == "capacity" else (ORANGE, "--")
        axes.axhline(load, color=colour, linestyle=dashes, label=label)
    if named.node_names and len(loads) <= 40:
        names = [name[:20] for name in named.node_names]
        axes.set_xticks(range(len(loads)), names, rotation=90 * (len("  ".join(names)) > 90), parse_math=False)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_title(title, loc="left", parse_math=False)
    axes.set(xlabel=kind.node_word, ylabel="load, in the file's unit")
    axes.set(xlim=(-0.6, len(loads) - 0.4), ylim=(0, 1.05 * max(axes.dataLim.ymax, 1e-300)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def resource_chart(named: NamedInstance, answer: Answer, title: str) -> Figure:
    """For each resource, how full the nodes are from the fullest down. The grey area above is what is stranded."""
    assert answer.stranded is not None and answer.stranded_share is not None
    count, nodes = len(named.resources), len(answer.loads)
    columns = 1 if count <= 5 else 2
    rows = -(-count // columns)
    figure = Figure((9, 1.4 + 1.3 * rows), dpi=130, layout="constrained")
    for number, resource in enumerate(named.resources):
        axes = figure.add_subplot(rows, columns, number + 1)
        fills, binds = np.sort(answer.loads[:, number] / resource.capacity)[::-1], number == answer.binding
        axes.axhspan(0, 1, color=GREY, linewidth=0)
        axes.fill_between(range(nodes + 1), [*fills, 0], step="post", color=ORANGE if binds else BLUE, linewidth=0)
        amount = f"{resource.in_words(answer.stranded[number], 4)} stranded ({answer.stranded_share[number]:.1%})"
        label = f"{printable(resource.name)[:30]}{' binds' * binds}: {amount}"
        axes.set_title(label, loc="left", fontsize=10, parse_math=False)
        axes.set(xlim=(0, nodes), ylim=(0, max(fills[0], 1)))
        axes.xaxis.set_major_locator(MaxNLocator(8 // columns, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        if number >= count - columns:
            axes.set_xlabel("nodes, from the fullest in this resource")
    figure.suptitle(title, x=0.01, horizontalalignment="left", parse_math=False)
    keys = {"requested": BLUE, "requested, and binds": ORANGE, "stranded": GREY}
    patches = [Patch(color=colour, label=label) for label, colour in keys.items()]
    figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)
    return figure
