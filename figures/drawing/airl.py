"""The pictures of the AIRL paper's experiments. Each shows a few of the methods, and its table has them all."""

from collections.abc import Collection
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from figures.drawing.results import Results, where
from figures.drawing.style import LOOKS, Looks, Pictures, dots, finish, in_order, label, level, lines, log_scale, panels

AXES = {"success_rate": "success rate", "utilization": "utilization", "mean_response": "mean response (s)"}
SWEEPS = {
    "airl-rate": ("rate", "arrival rate (jobs/s)"),
    "airl-jobs": ("io_jobs", "share of I/O jobs"),
    "airl-machines": ("io_machines", "share of I/O machines"),
}
REWARDS = {"deadline": "Equation 5", "smooth": "smooth", "default": "mean of both"}
NEIGHBOURS = {
    "default": "none",
    "rate-0.001": "rate\n0.001",
    "rate-0.005": "rate\n0.005",
    "discount-0.5": "discount\n0.5",
    "discount-0.9": "discount\n0.9",
}
REFERENCES = ("bound", "triage", "suitable")  # drawn as levels where only the learners vary
POINT = ["io_jobs", "io_machines"]


def load_name(io_jobs: float, io_machines: float) -> str:
    if io_jobs != 0.5:
        return f"{io_jobs:.0%} I/O jobs"
    return "Balanced" if io_machines == 0.5 else f"{io_machines:.0%} I/O machines"


def in_points(paired: pd.DataFrame) -> pd.DataFrame:
    return paired.assign(mean=100 * paired["difference"], ci=100 * paired["difference_ci"])


def _only(table: pd.DataFrame, methods: Collection[str]) -> pd.DataFrame:
    """These methods, and any that a user added."""
    return table[table["method"].isin(methods) | ~table["method"].isin(LOOKS)]


def _levels(axes: Axes, table: pd.DataFrame, looks: Looks) -> pd.DataFrame:
    """Draw the references, and return the other rows."""
    reference = table["method"].isin(REFERENCES)
    for look, rows in in_order(table[reference], looks):
        level(axes, look, rows["mean"].item())
    return table[~reference]


def sweep(name: str, results: Results, looks: Looks) -> Figure:
    """The paper's three panels, and a fourth that tells the best methods apart."""
    table, (x, x_label) = _only(results[name], ("airl", "suitable", "earliest", "random")), SWEEPS[name]
    figure, grid = panels(2, 2, 4.8)
    for axes, letter, (metric, y_label) in zip(grid.flat, "abc", AXES.items(), strict=False):
        lines(axes, where(table, metric=metric), x, looks)
        label(axes, f"({letter})", x_label, y_label)
    log_scale(grid[1, 0], "y", where(table, metric="mean_response")["mean"])
    paired = where(results[f"{name}-paired"], metric="success_rate", against="bound")
    lines(grid[1, 1], in_points(_only(paired, ("airl", "dqn", "triage", "shadow-price"))), x, looks)
    level(grid[1, 1], looks["bound"], 0)
    label(grid[1, 1], "(d)", x_label, "success less the bound (points)")
    for axes in grid.flat:
        axes.set_xticks(table[x].unique())
    return finish(figure, table, looks, 4)


def _by_recipe(pair: np.ndarray, table: pd.DataFrame, looks: Looks, recipes: dict[str, str]) -> None:
    """Success rate on one of the axes and response time on the other, with the learners side by side."""
    places = {recipe: place for place, recipe in enumerate(recipes)}
    for axes, metric in zip(pair, ("success_rate", "mean_response"), strict=True):
        learners = in_order(_levels(axes, where(table, metric=metric), looks), looks)[::-1]
        shifts = 0.16 * (np.arange(len(learners)) - (len(learners) - 1) / 2)
        for (look, rows), shift in zip(learners, shifts, strict=True):
            dots(axes, look, rows["recipe"].map(places) + shift, rows["mean"], yerr=rows["ci"])
        axes.autoscale(axis="y")
        axes.set(xticks=range(len(places)), xticklabels=recipes.values(), xlim=(-0.5, len(places) - 0.5))
        axes.grid(axis="x", visible=False)


def ablation(results: Results, looks: Looks) -> Figure:
    table = results["airl-ablation"]
    table = _only(table[table["recipe"].isin(REWARDS)], ("dqn", "airl", *REFERENCES))
    groups = table.groupby(POINT)
    figure, grid = panels(2, len(groups), 4.4, sharex=True, sharey="row")
    for column, letters, (point, rows) in zip(grid.T, ("ac", "bd"), groups, strict=True):
        _by_recipe(column, rows, looks, REWARDS)
        label(column[0], f"({letters[0]}) {load_name(*point)}", "", "")
        label(column[1], f"({letters[1]})", "reward", "")
    for axes, metric in zip(grid[:, 0], ("success_rate", "mean_response"), strict=True):
        axes.set_ylabel(AXES[metric])
    response = where(table, metric="mean_response")["mean"]
    log_scale(grid[1, 0], "y", pd.concat([response, 2 * response]))
    return finish(figure, table, looks)


def tuning(results: Results, looks: Looks) -> Figure:
    table = results["airl-tuning"]
    figure, grid = panels(2, 1, 4, 3.5, sharex=True)
    _by_recipe(grid[:, 0], table, looks, NEIGHBOURS)
    label(grid[0, 0], "(a)", "", AXES["success_rate"])
    label(grid[1, 0], "(b)", "change from our defaults", AXES["mean_response"])
    return finish(figure, table, looks, 2)


def trade_off(results: Results, looks: Looks) -> Figure:
    """The best methods, each paired with the bound for its success and with `triage` for its response."""
    paired = _only(results["airl-tradeoff-paired"], ("airl", "dqn", "ppo", "shadow-price", "triage"))
    groups = paired.groupby(POINT, sort=False)
    figure, grid = panels(1, len(groups), 2.8, sharex=True, sharey=True)
    for axes, letter, (point, rows) in zip(grid.flat, "abc", groups, strict=True):
        level(axes, looks["bound"], 0)
        for look, own in reversed(in_order(rows, looks)):
            y = in_points(where(own, metric="success_rate", against="bound"))
            slower = where(own, metric="mean_response", against="triage")  # which has no row against itself
            x, x_error = (100 * (slower["ratio"] - 1), 100 * slower["ratio_ci"]) if len(slower) else ([0], None)
            dots(axes, look, x, y["mean"], xerr=x_error, yerr=y["ci"])
        label(axes, f"({letter}) {load_name(*point)}", "mean response over triage's (%)", "")
    grid[0, 0].set_ylabel("success less the bound (points)")
    return finish(figure, results["airl-tradeoff"], looks)


def imitation(results: Results, looks: Looks) -> Figure:
    table = where(results["airl-imitation"], metric="success_rate")
    paired = where(results["airl-imitation-paired"], metric="success_rate")
    groups = table.groupby(POINT, sort=False)
    figure, grid = panels(2, len(groups), 4.8, sharex=True, sharey="row")
    steps = table["steps"][table["steps"] > 0].unique()
    grid[0, 0].set(xscale="log", xlim=(steps.min() / 1.25, steps.max() * 1.25))
    for (curves, gains), letters, (point, rows) in zip(grid.T, ("ac", "bd"), groups, strict=True):
        runs = _levels(curves, rows[~rows["method"].isin(["bound", "triage"])], looks)
        lines(curves, runs, "steps", looks)
        lines(gains, in_points(where(paired, **dict(zip(POINT, point, strict=True)))), "steps", looks)
        level(gains, looks["weight-0"]._replace(label="_"), 0)
        label(curves, f"({letters[0]}) {load_name(*point)}", "", "")
        label(gains, f"({letters[1]})", "steps of training, log scale", "")
        gains.set_xticks(steps, [f"{count:,}" for count in steps])
        gains.set_xticks([], minor=True)
    grid[0, 0].set_ylabel(AXES["success_rate"])
    grid[1, 0].set_ylabel("gain over weight 0 (points)")
    return finish(figure, table, looks, 5)


PICTURES: Pictures = {name: (name, partial(sweep, name)) for name in SWEEPS}
PICTURES |= {
    "airl-ablation": ("airl-ablation", ablation),
    "airl-imitation": ("airl-imitation", imitation),
    "airl-tuning": ("airl-tuning", tuning),
    "airl-tradeoff": ("airl-tradeoff", trade_off),
}
