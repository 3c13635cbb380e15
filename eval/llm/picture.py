"""The manual's picture of predicted against measured times."""

import pandas as pd
from matplotlib.figure import Figure

from jaxsched.report.axes import COLOURS, GREY, new_figure, plain_ticks, with_legend

FIGURES = {"tpot_ms": ("Time per token", (2, 200)), "ttft_ms": ("First token", (10, 30_000))}
PREDICTORS = {"our": "jaxsched", "aiconfigurator": "AIConfigurator"}


def predicted_against_measured(table: pd.DataFrame) -> Figure:
    """On the rows that both predictors take. A point beyond an axis is drawn at its end."""
    table = table.dropna(subset=[f"{name}_tpot_ms" for name in PREDICTORS])
    split = table["split"]
    kinds = {"mixture of experts": table["mixture"] & ~split, "dense": ~table["mixture"], "split": split}
    picture, panels = new_figure(2, 2, 6.8)
    cells = ((figure, predictor) for figure in FIGURES for predictor in PREDICTORS)
    for panel, (figure, predictor) in zip(panels, cells, strict=True):
        label, limits = FIGURES[figure]
        for (kind, rows), colour in zip(kinds.items(), COLOURS, strict=False):
            points = table.loc[rows, figure].clip(*limits), table.loc[rows, f"{predictor}_{figure}"].clip(*limits)
            panel.plot(
                *points, ".", markersize=4, alpha=0.6, markeredgewidth=0, color=colour, label=kind, clip_on=False
            )
        panel.plot(limits, limits, color=GREY, linewidth=0.8)
        panel.set(xlim=limits, ylim=limits, xlabel=f"{label}, measured (ms)", ylabel="Predicted (ms)")
        panel.set_title(PREDICTORS[predictor], fontsize=10)
        for axis in panel.xaxis, panel.yaxis:
            plain_ticks(axis, limits, 6)
    picture = with_legend(picture, panels[0])
    for handle in picture.legends[0].get_lines():
        handle.set_markersize(10)
    return picture
