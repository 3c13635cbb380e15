"""The pictures of the HCCMS paper's experiments. Those of selectors have a row for each work unit."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from figures.drawing.results import Results, where
from figures.drawing.style import Looks, Pictures, dots, finish, in_order, label, level, lines, log_beyond, panels

SCENARIOS = {
    "usual": "2-20 nodes, to 100 tasks",
    "larger": "2-50 nodes, to 200 tasks",
    "tasks-200": "up to 200 tasks",
    "mixture": "mixed, 2-90 nodes",
    "triangular": "triangular counts",
}
ABOVE = "log cost above the oracle's (%)"
FAR_BEHIND = ("rs", "rrs", "gs", "sbs", "sfs")


def scenario_name(scenario: str) -> str:
    return SCENARIOS.get(scenario, f"{scenario.removeprefix('nodes-')} nodes")


def _grid(
    table: pd.DataFrame, columns: int, width: float
) -> tuple[Figure, Iterator[tuple[np.ndarray, str, pd.DataFrame]]]:
    units = table.groupby("work_unit", sort=False)
    figure, grid = panels(len(units), columns, 1.1 + 3.2 * len(units), width)
    return figure, ((row, f"Work unit {unit:g}", rows) for row, (unit, rows) in zip(grid, units, strict=True))


def _above_oracle(axes: Axes, table: pd.DataFrame, x: str, looks: Looks) -> None:
    """The axes need their labels first."""
    least = table[x].map(where(table, method="oracle").set_index(x)["mean"])
    above = table.assign(mean=100 * (table["mean"] / least - 1), ci=100 * table["ci"] / least)
    lines(axes, above[above["method"] != "oracle"], x, looks)
    log_beyond(axes, 0.1)
    axes.set_ylim(0, 1.5 * above["mean"].max() + 0.1)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _totals_above_oracle(axes: Axes, table: pd.DataFrame, looks: Looks) -> None:
    """A row for each method, so that none hides another."""
    least = where(table, metric="total_cost", method="oracle")["mean"].item()
    ordered = in_order(where(table, metric="regret").query("method != 'oracle'"), looks)
    for place, (look, own) in enumerate(ordered):
        dots(axes, look, 100 * own["mean"] / least, [place], xerr=100 * own["ci"] / least)
    axes.set_yticks(range(len(ordered)), [look.label.partition(",")[0] for look, _ in ordered])
    axes.set(xlim=(0, None), ylim=(len(ordered) - 0.5, -0.5))
    label(axes, f"All {table['partitions'].iloc[0]} partitions", ABOVE, "")


def training(results: Results, looks: Looks) -> Figure:
    table = results["hccms-training"]
    figure, units = _grid(table, 3, 12)
    for (loss, train, test), unit, rows in units:
        curves, final = rows[rows["epoch"].notna()], where(rows, metric="accuracy")
        for axes, metric in ((loss, "loss"), (train, "train_accuracy"), (test, "test_accuracy")):
            lines(axes, where(curves, metric=metric), "epoch", looks)
        for look, own in in_order(final[~final["method"].isin([*FAR_BEHIND, "single-best", *curves["method"]])], looks):
            level(test, look, own["mean"].item())
        train.sharey(test)
        test.autoscale()
        label(loss, f"{unit}: training loss", "epochs", "loss (each has its own scale)")
        for axes, name in ((train, "training"), (test, "test")):
            label(axes, f"{name.capitalize()} accuracy", "epochs", "accuracy (share of choices)")
    return finish(figure, table, looks)


def subsystems(results: Results, looks: Looks) -> Figure:
    table = results["hccms-ex0"]
    systems = table.groupby("nodes")
    figure, grid = panels(len(systems), 2, 1 + 2 * len(systems))
    for (work, makespan), (nodes, rows) in zip(grid, systems, strict=True):
        for axes, metric, unit in (
            (work, "work", "counted work (evaluations)"),
            (makespan, "makespan", "makespan (min)"),
        ):
            lines(axes, where(rows, metric=metric), "subsystems", looks)
            label(axes, f"{nodes} nodes: {metric}", "subsystems, log scale", unit)
            axes.set_xscale("log")
            axes.set_xticks(counts := rows["subsystems"].unique(), counts)
            axes.set_xticks([], minor=True)
        work.set(yscale="log", ylabel=f"{work.get_ylabel()}, log scale")
        bound = where(rows, metric="lower_bound")["mean"].iloc[0]
        makespan.axhline(bound, color="black", linestyle=":", label="Lower bound of the whole system")
        makespan.set_ylim(0)
    return finish(figure, table, looks)


def against_baselines(experiment: str, title: str, shown: int, results: Results, looks: Looks) -> Figure:
    table = where(results[experiment], scenario="usual")
    figure, units = _grid(table, 3, 13)
    for (each, above, total), unit, rows in units:
        first = rows[rows["partition"] <= shown]
        lines(each, first, "partition", looks)
        each.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        label(each, f"{unit}: each partition", "time partition", "sum of ln(1 + U)")
        label(above, "The same, from the oracle", "time partition", ABOVE)
        _above_oracle(above, first, "partition", looks)
        ordered = in_order(where(rows, metric="total_cost"), looks)
        for place, (look, own) in enumerate(ordered):
            bar = total.barh(place, own["mean"], xerr=own["ci"], color=look.color)
            total.bar_label(bar, fmt="{:,.0f}", padding=3, fontsize=8)
        total.set_yticks(range(len(ordered)), [look.label.partition(",")[0] for look, _ in ordered])
        total.invert_yaxis()
        total.margins(x=0.18)
        total.xaxis.set(major_locator=MaxNLocator(4), major_formatter=StrMethodFormatter("{x:,.0f}"))
        label(total, f"All {rows['partitions'].iloc[0]} partitions", "sum of ln(1 + U)", "")
    return finish(figure, table, looks)


def _scenarios(row: np.ndarray, unit: str, table: pd.DataFrame, scenarios: Sequence[str], looks: Looks) -> None:
    for axes, scenario in zip(row, scenarios, strict=True):
        label(axes, f"{unit}: {scenario_name(scenario)}", "time partition", ABOVE if axes is row[0] else "")
        _above_oracle(axes, where(table, metric="cost", scenario=scenario), "partition", looks)


def shifted(results: Results, looks: Looks) -> Figure:
    table = results["hccms-ex1"]
    figure, units = _grid(table, 4, 13)
    for row, unit, rows in units:
        _scenarios(row[:3], unit, rows, ("nodes-10-30", "nodes-30-50", "nodes-50-70"), looks)
        places = {scenario: place for place, scenario in enumerate(rows["scenario"].unique())}
        # The regret's interval, unlike the total's, is paired with the oracle.
        totals = where(rows, metric="total_cost").assign(ci=where(rows, metric="regret")["ci"].to_numpy())
        _above_oracle(row[3], totals.assign(place=totals["scenario"].map(places)), "place", looks)
        row[3].set_xticks(range(len(places)), [scenario_name(each).split()[0] for each in places], fontsize=8)
        label(row[3], "All partitions", "nodes", "")
    return finish(figure, table, looks)


def varied(results: Results, looks: Looks) -> Figure:
    table = results["hccms-ex2"].query("scenario != 'usual'")
    figure, units = _grid(table, 4, 13)
    for row, unit, rows in units:
        _scenarios(row, unit, rows, rows["scenario"].unique(), looks)
    return finish(figure, table, looks)


def models(results: Results, looks: Looks) -> Figure:
    table = results["hccms-ex3"]
    figure, units = _grid(table[~table["method"].isin([*FAR_BEHIND, "single-best"])], 4, 14)
    for row, unit, rows in units:
        _scenarios(row[::2], unit, rows, scenarios := rows["scenario"].unique(), looks)
        for axes, scenario in zip(row[1::2], scenarios, strict=True):
            _totals_above_oracle(axes, where(rows, scenario=scenario), looks)
    return finish(figure, table, looks, 8)


def choices(results: Results, looks: Looks) -> Figure:
    table = results["hccms-pool"]
    figure, units = _grid(table, 1, 10)
    for (axes,), unit, rows in units:
        places = {algorithm: place for place, algorithm in enumerate(rows["algorithm"].unique())}
        selectors = in_order(rows, looks)
        for (look, own), shift in zip(selectors, np.linspace(-0.15, 0.15, len(selectors)), strict=True):
            x = own["algorithm"].map(places) + shift
            axes.vlines(x, 0, 100 * own["mean"], color=look.color)
            dots(axes, look, x, 100 * own["mean"])
        axes.set_xticks(range(len(places)), places, rotation=45, ha="right")
        label(axes, unit, "", "share of choices (%)")
    return finish(figure, table, looks)


PICTURES: Pictures = {
    "hccms-training": ("hccms-training", training),
    "hccms-pool": ("hccms-pool", choices),
    "hccms-ex0": ("hccms-ex0", subsystems),
    "hccms-ex1": ("hccms-ex1", partial(against_baselines, "hccms-ex1", "HCCMS, Figure 7: trained selectors", 20)),
    "hccms-ex1-shifted": ("hccms-ex1", shifted),
    "hccms-ex2": ("hccms-ex2", partial(against_baselines, "hccms-ex2", "HCCMS, Figure 9: Model 1 from scratch", 100)),
    "hccms-ex2-varied": ("hccms-ex2", varied),
    "hccms-ex3": ("hccms-ex3", models),
}
