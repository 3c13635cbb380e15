"""What `--out` writes for a mix of nodes: tables, a picture and the page."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from jaxsched.errors import printable
from jaxsched.formats.tables import comma_list, write_csv
from jaxsched.report.frame import Page, Picture, save_page
from jaxsched.report.grids import Grid
from jaxsched.report.node_mix import HOURS_IN_A_MONTH, MixReport

MOST_TYPES = 14  # rows in the picture; the types that cost least share the last
COLOURS = {"pods": "#0072B2", "DaemonSets": "#E69F00", "stranded": "#D9D9D9"}
GUIDE = (
    "The nodes hold what the pods request, with no room for growth, rollouts or failures. Stranded is what the nodes "
    "can allocate and nothing requests. No mix of the listed types can cost less than the bound, so the gap is the "
    "most that a better search could save. Kubernetes' scheduler places pods one at a time, and may need more nodes "
    f"than this placement does. A month is {HOURS_IN_A_MONTH} hours, and costs are in the currency of the prices."
)


def picture(report: MixReport) -> Figure:
    """A row for each type: what its nodes cost, and how full they are in each resource."""
    types, counts, resources = report.named.cluster.types, report.by_type, report.resources[:6]
    row_of = {index: min(place, MOST_TYPES - 1) for place, index in enumerate(counts)}
    labels = [f"{count:,} × {printable(types[index].name)[:28]}" for index, count in counts.items()]
    if len(labels) > MOST_TYPES:
        rest = list(counts.values())[MOST_TYPES - 1 :]
        labels[MOST_TYPES - 1 :] = [f"{sum(rest):,} nodes of {len(rest)} other types"]
    rows, priced = np.arange(len(labels)), report.named.priced
    figure = Figure((9, 1.5 + 0.32 * len(rows)), dpi=130, layout="constrained")
    panels = list(figure.subplots(1, len(resources) + priced, sharey=True, squeeze=False)[0])
    panels[0].set_yticks(rows, labels, parse_math=False)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    if priced:
        monthly = [float(types[index].price * count * HOURS_IN_A_MONTH) for index, count in counts.items()]
        costs, axes = np.bincount(list(row_of.values()), monthly), panels.pop(0)
        axes.bar_label(axes.barh(rows, costs, color="#555555"), fmt="{:,.0f}", padding=3, fontsize=9)
        axes.set(xlim=(0, 1.3 * costs.max() or 1), xticks=[])
        axes.spines["bottom"].set_visible(False)
        axes.set_title("cost for a month", loc="left", fontsize=10)
    for axes, resource in zip(panels, resources, strict=True):
        loads = report.loads[report.loads["resource"] == resource]
        sums = loads[["requested", "daemons", "stranded"]].astype(float).groupby(loads["type"].map(row_of)).sum()
        shares = sums.div(sums.sum(axis=1), axis=0).fillna(0).to_numpy().T
        for share, left, colour in zip(shares, shares.cumsum(0) - shares, COLOURS.values(), strict=True):
            axes.barh(rows, share, left=left, color=colour)
        stranded = f"{report.row['stranded_share'][resource]:.1%} stranded"
        axes.set_title(f"{printable(resource)[:20]}\n{stranded}", loc="left", fontsize=10, parse_math=False)
        axes.set(xlim=(0, 1), xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    shown = [name for name in COLOURS if name != "DaemonSets" or report.named.cluster.daemons]
    keys = [Patch(color=COLOURS[name], label=name) for name in shown]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    return figure


def save_mix(folder: Path, report: MixReport, settings: Mapping[str, Any]) -> None:
    """Write the files of a mix. The tables come first, so that a failure in drawing loses no result."""
    named, row = report.named, report.row
    nodes = pd.DataFrame({"node": range(row["nodes"]), "node_type": row["node_types"], "zone": row["node_zones"]})
    write_csv(folder / "assignment.csv", report.assignment.merge(nodes, how="left", on="node"))
    nodes["price"] = [
        float(named.cluster.types[node.type].price) if named.priced else None for node in report.mix.nodes
    ]
    nodes["pods"] = [len(node.pods) for node in report.mix.nodes]
    for resource, loads in report.loads.groupby("resource"):
        for part in ("allocatable", "requested", "daemons"):
            nodes[f"{resource} {part}"] = loads[part].to_numpy(float)
    write_csv(folder / "nodes.csv", nodes)
    figures = {key: value for key, value in row.items() if not isinstance(value, list) and key != "unplaced"}
    write_csv(folder / "summary.csv", pd.json_normalize(figures))

    facts = {"Input": named.description}
    if named.nodes_today:
        facts["Nodes today"] = comma_list(f"{count:,} × {name}" for name, count in named.nodes_today.most_common())
    caption = "For each type, how much of what its nodes can allocate is requested."
    sections: list[Grid | Picture] = [Picture("nodes", "The mix", caption, picture(report)), *report.grids()]
    save_page(folder, Page(report.answer(), facts, list(report.cautions()), sections, GUIDE, {}, settings))
