"""The full table of each of the HCCMS paper's experiments."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from figures.drawing.hccms import scenario_name
from figures.drawing.results import Results, where
from figures.drawing.style import Looks
from figures.drawing.tables import Tables, as_text, cells, joined, means, percent_over

# The percentages that HCCMS prints in its Tables 8 and 9.
PRINTED = {
    "hccms-ex1": {"rs": 47.4, "rrs": 46.1, "gs": 33.9, "sbs": 47.9, "vbs": 19.3, "sfs": 18.8},
    "hccms-ex2": {"rs": 41.1, "rrs": 40.6, "gs": 11.7, "sbs": 42.3, "vbs": 11.5, "sfs": 12.5},
}


def typical_percent(paired: Any) -> tuple[Any, Any]:
    """From a difference of mean log costs: how much higher the geometric mean of 1 + U is, and its interval."""
    ratio = np.exp(paired["difference"])
    return 100 * (ratio - 1), 100 * ratio * paired["difference_ci"]


def _table(columns: dict[str, pd.Series], looks: Looks) -> pd.DataFrame:
    table = joined(columns, looks)
    if "scenario" in table:
        table["scenario"] = table["scenario"].map(scenario_name)
    return as_text(table)


def subsystems(name: str, results: Results, looks: Looks) -> pd.DataFrame:
    table, paired, keys = results[name], results[f"{name}-paired"], ["nodes", "subsystems", "method"]
    columns = {
        "makespan (min)": means(where(table, metric="makespan"), keys, 0),
        "makespan over undivided (%)": percent_over(where(paired, metric="makespan"), keys, 1),
        "work (millions)": means(where(table, metric="work"), keys, 2, 1e-6),
        "work over undivided (%)": percent_over(where(paired, metric="work"), keys, 2),
    }
    return _table(columns, looks)


def selectors(against: str, usual: bool | None, name: str, results: Results, looks: Looks) -> pd.DataFrame:
    """`usual` keeps only the training distribution, or only the others."""
    table, paired, other = results[name], where(results[f"{name}-paired"], against=against), looks[against].label
    if usual is not None:
        table, paired = (rows[(rows["scenario"] == "usual") == usual] for rows in (table, paired))
    keys = ["scenario"] * (not usual and "scenario" in table and table["scenario"].nunique() > 1)
    keys += [key for key in ("table", "budget") if key in table]
    keys, logs = [*keys, "work_unit", "method"], where(paired, metric="mean_cost")
    columns = {
        "total log cost": means(where(table, metric="total_cost"), keys, 0),
        "accuracy (%)": means(where(table, metric="accuracy"), keys, 1, 100),
        f"log cost over {other}'s (%)": percent_over(where(paired, metric="total_cost"), keys, 2),
        "with the choice charged (%)": percent_over(where(paired, metric="charged_cost"), keys, 2),
        f"typical cost over {other}'s (%)": cells(logs, keys, *typical_percent(logs), 1, True),
        f"summed cost over {other}'s (%)": percent_over(where(paired, metric="plain_cost"), keys, 1),
    }
    if usual:
        rows = columns["accuracy (%)"].index
        columns["log cost in the paper (%)"] = pd.Series(
            {row: f"{PRINTED[name][row[1]]:+}" for row in rows if row[1] in PRINTED[name]}
        )
    if "table" in table:
        columns["capacity broken (%)"] = means(where(table, metric="broken_share"), keys, 2, 100)
    if "budget" in table:
        columns["metaheuristics chosen (%)"] = means(where(table, metric="metaheuristic_share"), keys, 1, 100)
    return _table(columns, looks)


TABLES: Tables = {
    "hccms-budget": ("hccms-budget", partial(selectors, "vbs", None)),
    "hccms-capacities": ("hccms-capacities", partial(selectors, "vbs", None)),
    "hccms-training": ("hccms-training", partial(selectors, "dn3", None)),
    "hccms-ex0": ("hccms-ex0", subsystems),
    "hccms-ex1": ("hccms-ex1", partial(selectors, "dn3", True)),
    "hccms-ex1-shifted": ("hccms-ex1", partial(selectors, "dn3", False)),
    "hccms-ex2": ("hccms-ex2", partial(selectors, "model1", True)),
    "hccms-ex2-varied": ("hccms-ex2", partial(selectors, "model1", False)),
    "hccms-ex3": ("hccms-ex3", partial(selectors, "vbs", None)),
}
