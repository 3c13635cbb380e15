"""The pictures of the AIRL paper's experiments."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from figures.drawing.results import Results, where
from figures.drawing.style import Looks, Pictures, dots, finish, in_order, label, level, lines, log_scale, panels

AXES = {
    "success_rate": "success rate (share of jobs)",
    "utilization": "utilization (share of machine time)",
    "mean_response": "mean response (s)",
}
SWEEPS = {
    "airl-rate": ("AIRL, Figure 4: arrival rate", "rate", "arrival rate (jobs/s)"),
    "airl-jobs": ("AIRL, Figure 5: job mix", "io_jobs", "I/O jobs (share of jobs)"),
    "airl-machines": ("AIRL, Figure 6: machine mix", "io_machines", "I/O machines (share of 10)"),
}
RECIPES = {
    "default": "default",
    "deadline": "deadline\n(Eq. 5)",
    "smooth": "smooth",
    "printed-deadline": "deadline\n(Eq. 5)",
    "printed-smooth": "smooth",
    "rate-0.001": "learning rate\n0.001",
    "rate-0.005": "learning rate\n0.005",
    "discount-0.5": "discount\n0.5",
    "discount-0.9": "discount\n0.9",
}
FAR_BEHIND = ("random", "round-robin", "earliest", "sensible", "suitable", "earliest-finish")
REFERENCES = ("bound", "triage", "suitable")  # drawn as levels where only the learners vary
POINT = ["io_jobs", "io_machines"]


def point_name(io_jobs: float, io_machines: float) -> str:
    return f"{io_jobs:.0%} I/O jobs, {io_machines:.0%} I/O machines"


def _in_points(paired: pd.DataFrame) -> pd.DataFrame:
    return paired.assign(mean=100 * paired["difference"], ci=100 * paired["difference_ci"])


def _levels(axes: Axes, table: pd.DataFrame, looks: Looks) -> pd.DataFrame:
    """Draw the references, and return the other rows."""
    reference = table["method"].isin(REFERENCES)
    for look, rows in in_order(table[reference], looks):
        level(axes, look, rows["mean"].item())
    return table[~reference]


def sweep(name: str, results: Results, looks: Looks) -> Figure:
    table, (_, x, x_label) = results[name], SWEEPS[name]
    figure, grid = panels(2, 2, 5.4)
    for axes, letter, (metric, y_label) in zip(grid.flat, "abc", AXES.items(), strict=False):
        lines(axes, where(table, metric=metric), x, looks)
        label(axes, f"({letter}) {y_label.partition(' (')[0].capitalize()}", x_label, y_label)
    log_scale(grid[1, 0], "y", where(table, metric="mean_response")["mean"])
    paired = where(results[f"{name}-paired"], metric="success_rate", against="bound")
    lines(grid[1, 1], _in_points(paired[~paired["method"].isin(FAR_BEHIND)]), x, looks)
    level(grid[1, 1], looks["bound"], 0)
    label(grid[1, 1], "(d) The best methods, paired with the bound", x_label, "success rate less the bound (points)")
    for axes in grid.flat:
        axes.set_xticks(table[x].unique())
    return finish(figure, table, looks, 5)


def _by_recipe(column: np.ndarray, table: pd.DataFrame, looks: Looks, title: str, x_label: str) -> None:
    """Success rate over response time, with the learners side by side under each recipe."""
    places = {recipe: place for place, recipe in enumerate(table["recipe"].unique())}
    for axes, metric in zip(column, ("success_rate", "mean_response"), strict=True):
        learners = in_order(_levels(axes, where(table, metric=metric), looks), looks)[::-1]
        shifts = 0.16 * (np.arange(len(learners)) - (len(learners) - 1) / 2)
        for (look, rows), shift in zip(learners, shifts, strict=True):
            dots(axes, look, rows["recipe"].map(places) + shift, rows["mean"], yerr=rows["ci"])
        axes.autoscale(axis="y")
        axes.set_xticks(range(len(places)), [RECIPES.get(recipe, recipe) for recipe in places])
        axes.set(xlim=(-0.5, len(places) - 0.5), ylim=(max(axes.get_ylim()[0], 0), None))
        axes.grid(axis="x", visible=False)
    label(column[0], title, "", AXES["success_rate"])
    label(column[1], "", x_label, AXES["mean_response"])
    if (response := where(table, metric="mean_response")["mean"]).max() > 5 * response.min():
        log_scale(column[1], "y", pd.concat([response / 1.2, response * 2]))


def ablation(results: Results, looks: Looks) -> Figure:
    table = results["airl-ablation"]
    groups = table.groupby([table["recipe"].str.startswith("printed").rename("printed"), *POINT])
    figure, grid = panels(2, len(groups), 4.6)
    for column, ((printed, *point), rows) in zip(grid.T, groups, strict=True):
        title = f"{'Printed' if printed else 'Our'} hyperparameters\n{point_name(*point)}"
        _by_recipe(column, rows.replace({"recipe": {"default": "mean of\nboth"}}), looks, title, "reward")
    return finish(figure, table, looks)


def tuning(results: Results, looks: Looks) -> Figure:
    table = results["airl-tuning"]
    figure, grid = panels(2, 1, 4.2)
    _by_recipe(grid[:, 0], table, looks, point_name(*table[POINT].iloc[0]), "change from our defaults")
    return finish(figure, table, looks)


def trade_off(results: Results, looks: Looks) -> Figure:
    table = results["airl-tradeoff"]
    groups = table.groupby(POINT, sort=False)
    figure, grid = panels(2, len(groups), 5.4)
    for (whole, near), (point, rows) in zip(grid.T, groups, strict=True):
        response = where(rows, metric="mean_response").set_index("method")["mean"]
        success = where(rows, metric="success_rate").set_index("method")["mean"]
        for axes in (whole, near):
            level(axes, looks["bound"], success["bound"])
        for look, own in reversed(in_order(rows[rows["method"] != "bound"], looks)):
            x, y = (where(own, metric=metric) for metric in ("mean_response", "success_rate"))
            for axes in (whole, near)[: 1 + int(y["mean"].item() >= success["bound"] - 0.06)]:
                dots(axes, look, x["mean"], y["mean"], xerr=x["ci"], yerr=y["ci"])
        label(whole, point_name(*point), AXES["mean_response"], AXES["success_rate"])
        label(near, "Those within 6 points of the bound", AXES["mean_response"], AXES["success_rate"])
        log_scale(whole, "x", response)
        near.autoscale(axis="y")
    return finish(figure, table, looks, 5)


def imitation(results: Results, looks: Looks) -> Figure:
    table = where(results["airl-imitation"], metric="success_rate")
    paired = where(results["airl-imitation-paired"], metric="success_rate")
    groups = table.groupby(POINT, sort=False)
    figure, grid = panels(2, len(groups), 5.4)
    for (curves, gains), (point, rows) in zip(grid.T, groups, strict=True):
        runs = _levels(curves, rows, looks)
        lines(curves, runs, "steps", looks)
        lines(gains, _in_points(where(paired, **dict(zip(POINT, point, strict=True)))), "steps", looks)
        level(gains, looks["weight-0"]._replace(label="_"), 0)
        label(curves, point_name(*point), "steps of training, log scale", AXES["success_rate"])
        label(gains, "Paired with no imitation", "steps of training, log scale", "gain in success rate (points)")
        for axes in (curves, gains):
            axes.set_xscale("log")
            axes.set_xticks(steps := runs["steps"].unique(), [f"{count:,}" for count in steps])
            axes.set_xticks([], minor=True)
    return finish(figure, table, looks, 4)


PICTURES: Pictures = {name: (name, partial(sweep, name)) for name in SWEEPS}
PICTURES |= {
    "airl-ablation": ("airl-ablation", ablation),
    "airl-imitation": ("airl-imitation", imitation),
    "airl-tuning": ("airl-tuning", tuning),
    "airl-tradeoff": ("airl-tradeoff", trade_off),
}
