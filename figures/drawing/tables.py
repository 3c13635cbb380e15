"""What the tables of both papers share: cells with intervals, Markdown and LaTeX."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from figures.drawing.results import Results
from figures.drawing.style import Looks

# By file name: its experiment, and how to make it from that experiment's name.
Tables = dict[str, tuple[str, Callable[[str, Results, Looks], pd.DataFrame]]]
# By the name that a page of the manual asks for.
PageTables = dict[str, Callable[[Results], pd.DataFrame]]


def plus_minus(mean: float, ci: float, digits: int, signed: bool = False) -> str:
    """With at most `digits` decimals, and none past the interval's second digit.

    A quantity that is not `signed` cannot be negative, so an interval that is wider than it says only that it is rough.
    """
    if math.isnan(mean):
        return ""
    if not signed and ci > mean > 10**-digits:
        return f"about {float(f'{mean:.1g}'):,g}"
    if ci > 0:
        digits = min(digits, 1 - math.floor(math.log10(ci)))
    shown, decimals = round(mean, digits), max(digits, 0)
    return f"{shown:{'+' * signed}z,.{decimals}f}" + ("" if math.isnan(ci) else f" ± {round(ci, digits):,.{decimals}f}")


def cells(table: pd.DataFrame, keys: list[str], values: Any, cis: Any, digits: int, signed: bool) -> pd.Series:
    cells = [plus_minus(value, ci, digits, signed) for value, ci in zip(values, cis, strict=True)]
    return pd.Series(cells, table.set_index(keys).index, dtype=object)


def means(table: pd.DataFrame, keys: list[str], digits: int, scale: float = 1) -> pd.Series:
    return cells(table, keys, scale * table["mean"], scale * table["ci"], digits, False)


def percent_over(paired: pd.DataFrame, keys: list[str], digits: int) -> pd.Series:
    return cells(paired, keys, 100 * (paired["ratio"] - 1), 100 * paired["ratio_ci"], digits, True)


def joined(columns: dict[str, pd.Series], looks: Looks) -> pd.DataFrame:
    """The columns side by side, with their keys and the methods' labels. The first column decides the rows."""
    table = pd.DataFrame(columns, next(iter(columns.values())).index).fillna("").reset_index()
    return table.assign(method=[looks[name].label for name in table["method"]])


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as text, under headings that start with a capital."""
    table = table.map(lambda cell: f"{cell:g}" if isinstance(cell, float) else str(cell))
    return table.rename(columns=lambda name: (name[:1].upper() + name[1:]).replace("_", " "))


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
