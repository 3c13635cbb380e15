"""The pictures of the HCCMS paper's experiments. A curve shows a few methods, and the dots of totals show all."""

from collections.abc import Collection, Iterator
from functools import partial
from string import ascii_lowercase

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from figures.drawing.results import Results, where
from figures.drawing.style import LOOKS, Looks, Pictures, dots, finish, in_order, label, level, lines, panels

SCENARIOS = {
    "usual": "2-20 nodes",
    "larger": "2-50 nodes, to 200 tasks",
    "tasks-200": "up to 200 tasks",
    "mixture": "2-90 nodes, mixed",
    "triangular": "triangular counts",
}
ABOVE = "log cost above the oracle's (%)"
FAR_BEHIND = ("rs", "rrs", "gs", "sbs", "sfs")
LEAST_PERCENT = 0.02  # where a logarithmic axis ends, however close to the oracle a method comes


def scenario_name(scenario: str) -> str:
    return SCENARIOS.get(scenario, f"{scenario.removeprefix('nodes-')} nodes")


def _letters() -> Iterator[str]:
    return (f"({letter})" for letter in ascii_lowercase)


def _only(table: pd.DataFrame, methods: Collection[str]) -> pd.DataFrame:
    """These methods, and any that the user added."""
    return table[table["method"].isin(methods) | ~table["method"].isin(list(LOOKS))]


def _above_oracle(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Costs as percentages above the oracle's, which has the same `keys`."""
    least = table[keys].merge(where(table, method="oracle"), how="left", on=keys)["mean"].to_numpy()
    above = table.assign(mean=100 * (table["mean"] / least - 1), ci=100 * table["ci"] / least)
    return above[above["method"] != "oracle"]


def _curves(table: pd.DataFrame, methods: Collection[str]) -> pd.DataFrame:
    return _only(_above_oracle(where(table, metric="cost"), ["scenario", "work_unit", "partition"]), methods)


def _totals(table: pd.DataFrame) -> pd.DataFrame:
    """With the regret's interval, which unlike the total's is paired with the oracle."""
    totals = where(table, metric="total_cost").assign(ci=where(table, metric="regret")["ci"].to_numpy())
    return _above_oracle(totals, ["scenario", "work_unit"]).query("method != 'single-best'")


def _percent_axis(axes: Axes, which: str, percents: pd.Series) -> None:
    low = max(percents.min() / 1.6, LEAST_PERCENT)
    high = max(percents.max() * 1.6, 10 * low)
    axes.set(**{f"{which}scale": "log", f"{which}lim": (low, high)})
    axis = getattr(axes, f"{which}axis")
    axis.set_major_locator(LogLocator(subs=(1,) if high > 50 * low else (1, 3)))
    axis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())


def _draw_curves(axes: Axes, curves: pd.DataFrame, looks: Looks, title: str) -> None:
    lines(axes, curves, "partition", looks)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    label(axes, title, "time partition", "")


def _draw_totals(axes: Axes, totals: pd.DataFrame, looks: Looks, title: str) -> None:
    """A row for each method, so that none hides another."""
    ordered = in_order(totals, looks)
    for place, (look, own) in enumerate(ordered):
        dots(axes, look._replace(label="_"), own["mean"].clip(lower=LEAST_PERCENT), [place], xerr=own["ci"])
    axes.set_yticks(range(len(ordered)), [look.label for look, _ in ordered])
    axes.set_ylim(len(ordered) - 0.5, -0.5)
    label(axes, title, "", "")


def training(results: Results, looks: Looks) -> Figure:
    table, letters = results["hccms-training"], _letters()
    units = table.groupby("work_unit", sort=False)
    figure, grid = panels(len(units), 3, 0.7 + 1.9 * len(units))
    for (loss, train, test), (unit, rows) in zip(grid, units, strict=True):
        curves = _only(rows[rows["epoch"].notna()], ("dn1", "dn2", "dn3", "dn3-plain"))
        for axes, metric, y_label in (
            (loss, "loss", "training loss"),
            (train, "train_accuracy", "training accuracy"),
            (test, "test_accuracy", "test accuracy"),
        ):
            shown = curves[curves["method"] != "dn3-plain"] if axes is loss else curves  # its loss is another quantity
            lines(axes, where(shown, metric=metric), "epoch", looks)
            label(axes, f"{next(letters)} Work unit {unit:g}", "epochs", y_label)
        for look, own in in_order(_only(where(rows, metric="accuracy"), ("vbs",)), looks):
            level(test, look, own["mean"].item())
        train.sharey(test)
        test.autoscale()
    return finish(figure, table, looks)


def subsystems(results: Results, looks: Looks) -> Figure:
    table, letters = results["hccms-ex0"], _letters()
    systems = table.groupby("nodes")
    figure, grid = panels(len(systems), 2, 0.7 + 1.9 * len(systems))
    for (work, makespan), (nodes, rows) in zip(grid, systems, strict=True):
        for axes, metric, unit in ((work, "work", "counted work"), (makespan, "makespan", "makespan (min)")):
            lines(axes, where(rows, metric=metric), "subsystems", looks)
            label(axes, f"{next(letters)} {nodes} nodes", "subsystems", unit)
            axes.set_xscale("log")
            axes.set_xticks(counts := rows["subsystems"].unique(), counts)
            axes.set_xticks([], minor=True)
        work.set_yscale("log")
        makespan.set_ylim(0)
    return finish(figure, table, looks)


def against_baselines(
    experiment: str, methods: Collection[str], partitions: int, results: Results, looks: Looks
) -> Figure:
    """These methods in each of the first `partitions`, and every method's total."""
    table, letters = where(results[experiment], scenario="usual"), _letters()
    curves = _curves(table[table["partition"] <= partitions], methods)
    units, totals = table["work_unit"].unique(), _totals(table)
    figure, grid = panels(len(units), 2, 0.7 + 2.1 * len(units), width_ratios=(3, 2))
    for (each, total), unit in zip(grid, units, strict=True):
        _draw_curves(each, where(curves, work_unit=unit), looks, f"{next(letters)} Work unit {unit:g}")
        if curves["mean"].min() > LEAST_PERCENT:
            _percent_axis(each, "y", curves["mean"])
        else:  # a method ties with the oracle in some partition
            each.set_ylim(0, 1.1 * curves["mean"].max() + LEAST_PERCENT)
        each.set_ylabel(ABOVE)
        title = f"{next(letters)} All {table['partitions'].iloc[0]} partitions"
        _draw_totals(total, where(totals, work_unit=unit), looks, title)
        _percent_axis(total, "x", totals["mean"])
        total.set_xlabel(ABOVE)
    return finish(figure, table, looks)


def _curves_by_scenario(grid: np.ndarray, curves: pd.DataFrame, looks: Looks) -> None:
    """A row for each work unit, and from the left a panel for each scenario."""
    for number, (row, (unit, rows)) in enumerate(zip(grid, curves.groupby("work_unit", sort=False), strict=True)):
        letters = ascii_lowercase[number * len(row) :]
        for axes, letter, (scenario, own) in zip(row, letters, rows.groupby("scenario", sort=False), strict=False):
            _draw_curves(axes, own, looks, f"({letter}) {scenario_name(str(scenario))}")
        row[0].set_ylabel(f"Work unit {unit:g}\n{ABOVE}")


def shifted(results: Results, looks: Looks) -> Figure:
    table, methods = results["hccms-ex1"], ("dn3", "dn3-plain", "vbs", "sfs")
    curves = _curves(table[table["scenario"].isin(("nodes-10-30", "nodes-30-50", "nodes-50-70"))], methods)
    units, totals = table["work_unit"].unique(), _only(_totals(table), methods)
    figure, grid = panels(len(units), 4, 0.7 + 2.1 * len(units), sharey=True, width_ratios=(1, 1, 1, 1.6))
    _curves_by_scenario(grid, curves, looks)
    places = {scenario: place for place, scenario in enumerate(table["scenario"].unique())}
    for axes, unit, letter in zip(grid[:, 3], units, ascii_lowercase[3::4], strict=False):
        lines(axes, where(totals.assign(place=totals["scenario"].map(places)), work_unit=unit), "place", looks)
        axes.set_xticks(range(len(places)), [scenario_name(each).split()[0].replace("-", "-\n") for each in places])
        label(axes, f"({letter}) All {table['partitions'].iloc[0]} partitions", "nodes", "")
    _percent_axis(grid[0, 0], "y", pd.concat([curves["mean"], totals["mean"]]))
    return finish(figure, table, looks)


def varied(results: Results, looks: Looks) -> Figure:
    table = results["hccms-ex2"].query("scenario != 'usual'")
    curves, units = _curves(table, ("model1", "vbs", "sfs", "rs")), table["work_unit"].nunique()
    figure, grid = panels(units, 4, 0.7 + 2.1 * units, sharey=True)
    _curves_by_scenario(grid, curves, looks)
    _percent_axis(grid[0, 0], "y", curves["mean"])
    return finish(figure, table, looks)


def models(results: Results, looks: Looks) -> Figure:
    """A column for each scenario and work unit: some of the curves, and under them all the totals."""
    table = results["hccms-ex3"]
    curves = _curves(table, ("dn3", "model1", "model5", "vbs"))
    totals = _totals(table[~table["method"].isin(FAR_BEHIND)])
    cases = curves.groupby(["scenario", "work_unit"], sort=False)
    figure, grid = panels(2, len(cases), 5.0, sharey="row")
    for number, ((each, total), ((scenario, unit), own)) in enumerate(zip(grid.T, cases, strict=True)):
        above, below = ascii_lowercase[number], ascii_lowercase[number + len(cases)]
        name = scenario_name(str(scenario)).partition(",")[0]
        _draw_curves(each, own, looks, f"({above}) {name},\nwork unit {unit:g}")
        title = f"({below}) All {table['partitions'].iloc[0]} partitions"
        _draw_totals(total, where(totals, scenario=scenario, work_unit=unit), looks, title)
        _percent_axis(total, "x", totals["mean"])
        total.set_xlabel("above the oracle (%)")
    _percent_axis(grid[0, 0], "y", curves["mean"])
    grid[0, 0].set_ylabel(ABOVE)
    return finish(figure, table, looks)


def choices(results: Results, looks: Looks) -> Figure:
    table, letters = results["hccms-pool"], _letters()
    units = table.groupby("work_unit", sort=False)
    figure, grid = panels(len(units), 1, 1.1 + 1.5 * len(units), sharex=True)
    for (axes,), (unit, rows) in zip(grid, units, strict=True):
        places = {algorithm: place for place, algorithm in enumerate(rows["algorithm"].unique())}
        selectors = in_order(rows, looks)
        for (look, own), shift in zip(selectors, np.linspace(-0.15, 0.15, len(selectors)), strict=True):
            x = own["algorithm"].map(places) + shift
            axes.vlines(x, 0, 100 * own["mean"], color=look.color, linewidth=1)
            dots(axes, look, x, 100 * own["mean"])
        axes.set_xticks(range(len(places)), places, rotation=45, ha="right")
        label(axes, f"{next(letters)} Work unit {unit:g}", "", "share of choices (%)")
    return finish(figure, table, looks)


PICTURES: Pictures = {
    "hccms-training": ("hccms-training", training),
    "hccms-pool": ("hccms-pool", choices),
    "hccms-ex0": ("hccms-ex0", subsystems),
    "hccms-ex1": ("hccms-ex1", partial(against_baselines, "hccms-ex1", ("dn3", "lookup", "vbs"), 20)),
    "hccms-ex1-shifted": ("hccms-ex1", shifted),
    "hccms-ex2": ("hccms-ex2", partial(against_baselines, "hccms-ex2", ("model1", "vbs", "sfs", "rs"), 100)),
    "hccms-ex2-varied": ("hccms-ex2", varied),
    "hccms-ex3": ("hccms-ex3", models),
}
