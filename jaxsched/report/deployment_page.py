"""What `size --model --out` writes."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from jaxsched.dispatch.model.slo import Slo, parse_slos
from jaxsched.formats.fleets import write_fleet
from jaxsched.formats.tables import write_csv
from jaxsched.report.axes import GREY, line_styles, new_figure, plain_ticks, share_axis, time_axis, with_legend
from jaxsched.report.deployments import DeploymentData, deployment_answer, deployment_grid, kind_words, serve_commands
from jaxsched.report.frame import Page, Picture, save_page
from jaxsched.report.grids import Grid
from jaxsched.report.output import SIZED_FLEET
from jaxsched.report.results import Row
from jaxsched.report.words import workload_words
from jaxsched.runtime.files import one_result, versions, write_json, write_text

WORST_SHOWN = 5  # times an SLO's limit
GUIDE = (
    "TP is the number of GPUs in a replica. A split deployment has replicas that only read prompts, and others that "
    "only write answers; its figures are in that order. Speeds come from the model's sizes and the GPU's data sheet."
)


def _table(rows: Sequence[Row]) -> pd.DataFrame:
    return pd.DataFrame([row | (row["slo_values"] or {}) for row in rows]).drop(columns="slo_values", errors="ignore")


def cost_and_latency(curves: Sequence[Row], answer: Row, slos: Sequence[Slo]) -> Figure:
    """A panel for each SLO, with a line for each kind of deployment as it grows."""
    picture, panels = new_figure(len(slos), 1, 0.6 + 2.4 * len(slos), sharex=True)
    for slo, panel in zip(slos, panels, strict=True):
        limit = slo.limit if slo.is_of_time else slo.share
        rows = [row for row in curves if row["slo_values"] and row["slo_values"][str(slo)] <= WORST_SHOWN * limit]
        for kind, style in line_styles(map(kind_words, curves)).items():
            points = sorted((row["price"], row["slo_values"][str(slo)]) for row in rows if kind_words(row) == kind)
            panel.plot(*zip(*points, strict=True), marker="o", markersize=3, **style)
        panel.axhline(limit, color=GREY, linestyle="--", label=" the SLO")
        star: Row = {
            "marker": "*",
            "markersize": 14,
            "color": "black",
            "fillstyle": "none",
            "linestyle": "",
            "zorder": 5,
        }
        panel.plot(answer["price"], answer["slo_values"][str(slo)], **star, label=" the cheapest")
        if slo.is_of_time:
            time_axis(panel.yaxis, slo.name, [limit, *(row["slo_values"][str(slo)] for row in rows)])
        else:
            share_axis(panel.yaxis, "Met deadline")
    plain_ticks(panels[-1].xaxis, [], 8)
    panels[-1].set_xlabel("Price for an hour")
    return with_legend(picture, panels[0])


def save_deployment(found: DeploymentData, folder: str | Path, overwrite: bool) -> None:
    """Write a deployment's files. The answer comes first, because the picture takes more simulation."""
    settings, answer, pictures = found.settings, deployment_answer(found), []
    with one_result(folder, overwrite) as path:
        write_csv(path / "deployments.csv", _table(found.rows))
        write_json(path / "settings.json", settings | {"versions": versions(), "notes": found.all_notes()})
        facts = {"Model": settings["model"], "Requests": workload_words(settings), "Router": settings["policy"]}
        if found.fleet:
            write_fleet(found.fleet, path / SIZED_FLEET, comment="\n".join(answer))
            write_text(path / "vllm-serve.sh", serve_commands(found) + "\n")
            write_csv(path / "sizes_tried.csv", _table(curves := found._curves()))
            figure = cost_and_latency(curves, found.rows[0], parse_slos(settings["slo"]))
            caption = "Each line is one kind of deployment, with more replicas towards the right."
            pictures.append(Picture("cost-latency", "What a lower latency costs", caption, figure))
        sections: list[Grid | Picture] = [*pictures, deployment_grid(found, for_page=True)]
        save_page(path, Page(answer, facts, found.all_notes(), sections, GUIDE, {}, settings))
