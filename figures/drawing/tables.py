"""Each experiment's table, as Markdown and as LaTeX."""

import math
from collections.abc import Callable
from functools import partial

import pandas as pd

from figures.drawing.airl import POINT, SWEEPS, point_name
from figures.drawing.hccms import scenario_name
from figures.drawing.results import Results, where
from figures.drawing.style import Looks

# The percentages that HCCMS prints in its Tables 8 and 9.
PRINTED = {
    "hccms-ex1": {"rs": 47.4, "rrs": 46.1, "gs": 33.9, "sbs": 47.9, "vbs": 19.3, "sfs": 18.8},
    "hccms-ex2": {"rs": 41.1, "rrs": 40.6, "gs": 11.7, "sbs": 42.3, "vbs": 11.5, "sfs": 12.5},
}
HEADINGS = {"rate": "Jobs/s", "io_jobs": "I/O jobs", "io_machines": "I/O machines", "work_unit": "Work unit"}


def plus_minus(mean: float, ci: float, digits: int, sign: str = "") -> str:
    if math.isnan(mean):
        return ""
    return f"{mean:{sign}z,.{digits}f}" + ("" if math.isnan(ci) else f" ± {ci:,.{digits}f}")


def _column(table: pd.DataFrame, keys: list[str], digits: int, value: str = "mean", scale: float = 1) -> pd.Series:
    """Cells by `keys`, of the `mean`, a `difference`, or how far a `ratio` is from 1."""
    means, cis = table[value] - (value == "ratio"), table["ci" if value == "mean" else f"{value}_ci"]
    cells = [plus_minus(scale * a, scale * b, digits, "+" * (value != "mean")) for a, b in zip(means, cis, strict=True)]
    return pd.Series(cells, table.set_index(keys).index, dtype=object)


def _join(columns: dict[str, pd.Series], looks: Looks) -> pd.DataFrame:
    """The first column decides the rows."""
    table = pd.DataFrame(columns, next(iter(columns.values())).index).fillna("").reset_index()
    table["method"] = [looks[name].label for name in table["method"]]
    if "scenario" in table:
        table["scenario"] = table["scenario"].map(scenario_name)
    if set(POINT) <= set(table):
        table.insert(0, "load", [point_name(*point) for point in zip(*map(table.pop, POINT), strict=True)])
    table = table.map(lambda cell: f"{cell:g}" if isinstance(cell, float) else str(cell))
    return table.rename(columns=lambda name: HEADINGS.get(name, name[0].upper() + name[1:]))


def dispatch(keys: list[str], against: str, name: str, results: Results, looks: Looks) -> pd.DataFrame:
    table, keys, other = results[name], [*keys, "method"], looks[against].label
    paired = where(results[f"{name}-paired"], against=against)
    columns = {
        "success rate": _column(where(table, metric="success_rate"), keys, 4),
        "mean response (s)": _column(where(table, metric="mean_response"), keys, 4),
        "utilization": _column(where(table, metric="utilization"), keys, 3),
        f"success less {other}'s (points)": _column(where(paired, metric="success_rate"), keys, 2, "difference", 100),
        f"response over {other}'s (%)": _column(where(paired, metric="mean_response"), keys, 1, "ratio", 100),
    }
    return _join(columns, looks)


def subsystems(name: str, results: Results, looks: Looks) -> pd.DataFrame:
    table, paired, keys = results[name], results[f"{name}-paired"], ["nodes", "subsystems", "method"]
    columns = {
        "makespan (min)": _column(where(table, metric="makespan"), keys, 0),
        "makespan over undivided (%)": _column(where(paired, metric="makespan"), keys, 1, "ratio", 100),
        "work (millions)": _column(where(table, metric="work"), keys, 2, scale=1e-6),
        "work over undivided (%)": _column(where(paired, metric="work"), keys, 2, "ratio", 100),
    }
    return _join(columns, looks)


def selectors(against: str, usual: bool | None, name: str, results: Results, looks: Looks) -> pd.DataFrame:
    """`usual` keeps only the training distribution, or only the others."""
    table, paired = results[name], where(results[f"{name}-paired"], against=against, metric="total_cost")
    if usual is not None:
        table, paired = (rows[(rows["scenario"] == "usual") == usual] for rows in (table, paired))
    keys = ["scenario"] * ("scenario" in table and not usual) + ["work_unit", "method"]
    columns = {
        "total log cost": _column(where(table, metric="total_cost"), keys, 0),
        "above the oracle's": _column(where(table, metric="regret"), keys, 1),
        "accuracy (%)": _column(where(table, metric="accuracy"), keys, 1, scale=100),
        f"cost over {looks[against].label}'s (%)": _column(paired, keys, 2, "ratio", 100),
    }
    if usual:
        printed = {
            row: f"{PRINTED[name][row[1]]:+}" for row in columns["accuracy (%)"].index if row[1] in PRINTED[name]
        }
        columns["in the paper (%)"] = pd.Series(printed)
    return _join(columns, looks)


def as_markdown(table: pd.DataFrame) -> str:
    header, *rows = (
        "| " + " | ".join(row).replace("_", r"\_") + " |\n" for row in (table.columns, *table.itertuples(index=False))
    )
    return "".join([header, "|---" * table.shape[1] + "|\n", *rows])


def as_latex(table: pd.DataFrame) -> str:
    """A `tabular` that needs no package."""
    special = str.maketrans({"_": r"\_", "%": r"\%", "±": r"$\pm$"})
    header, *rows = (
        " & ".join(row).translate(special) + " \\\\\n" for row in (table.columns, *table.itertuples(index=False))
    )
    settings = list(table.columns).index("Method") + 1
    start = f"\\begin{{tabular}}{{{'l' * settings}{'r' * (table.shape[1] - settings)}}}\n"
    return "\\hline\n".join([start, header, "".join(rows), "\\end{tabular}\n"])


# By file name: its experiment, and how to make it.
TABLES: dict[str, tuple[str, Callable[[str, Results, Looks], pd.DataFrame]]] = {
    **{name: (name, partial(dispatch, [x], "airl")) for name, (_, x, _) in SWEEPS.items()},
    "airl-ablation": ("airl-ablation", partial(dispatch, [*POINT, "recipe"], "dqn")),
    "airl-tuning": ("airl-tuning", partial(dispatch, ["recipe"], "dqn")),
    "airl-tradeoff": ("airl-tradeoff", partial(dispatch, POINT, "airl")),
    "hccms-training": ("hccms-training", partial(selectors, "dn3", None)),
    "hccms-ex0": ("hccms-ex0", subsystems),
    "hccms-ex1": ("hccms-ex1", partial(selectors, "dn3", True)),
    "hccms-ex1-shifted": ("hccms-ex1", partial(selectors, "dn3", False)),
    "hccms-ex2": ("hccms-ex2", partial(selectors, "model1", True)),
    "hccms-ex2-varied": ("hccms-ex2", partial(selectors, "model1", False)),
    "hccms-ex3": ("hccms-ex3", partial(selectors, "model5", None)),
}
