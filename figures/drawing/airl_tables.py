"""The tables of the AIRL paper's experiments."""

from functools import partial

import pandas as pd

from figures.drawing.airl import POINT, SWEEPS, point_name
from figures.drawing.results import Results, where
from figures.drawing.style import Looks
from figures.drawing.tables import PageTables, Tables, as_text, cells, joined, means

HEADINGS = {"rate": "Jobs/s", "io_jobs": "I/O jobs", "io_machines": "I/O machines"}
# What the authors' code gives in one run, by the shares of I/O jobs and I/O machines.
AUTHORS = {
    (0.5, 0.5, "airl"): 0.931,
    (0.5, 0.5, "dqn-exploring"): 0.851,
    (0.9, 0.5, "airl"): 0.735,
    (0.9, 0.5, "dqn-exploring"): 0.644,
    (0.5, 0.3, "airl"): 0.760,
    (0.5, 0.3, "dqn-exploring"): 0.722,
}


def _points(paired: pd.DataFrame, keys: list[str]) -> pd.Series:
    return cells(paired, keys, 100 * paired["difference"], 100 * paired["difference_ci"], 2, True)


def dispatch(keys: list[str], against: str, name: str, results: Results, looks: Looks) -> pd.DataFrame:
    table, keys, other = results[name], [*keys, "method"], looks[against].label.partition(" (")[0]
    paired = where(results[f"{name}-paired"], against=against)
    slower = where(paired, metric="mean_response")
    columns = {
        "success rate": means(where(table, metric="success_rate"), keys, 4),
        "mean response (s)": means(where(table, metric="mean_response"), keys, 4),
        "utilization": means(where(table, metric="utilization"), keys, 3),
        f"success less {other}'s (points)": _points(where(paired, metric="success_rate"), keys),
        f"response as a multiple of {other}'s": cells(slower, keys, slower["ratio"], slower["ratio_ci"], 3, False),
    }
    if name == "airl-gap":
        columns["success with the authors' code"] = pd.Series(AUTHORS).map("{:.3f}".format)
    table = joined(columns, looks)
    if "steps" in table:
        table["steps"] = [f"{steps:,}" if steps else "" for steps in table["steps"]]
    if set(POINT) <= set(table):
        table.insert(0, "load", [point_name(*point) for point in zip(*map(table.pop, POINT), strict=True)])
    return as_text(table.rename(columns=HEADINGS))


TABLES: Tables = {
    **{name: (name, partial(dispatch, [x], "airl")) for name, (_, x, _) in SWEEPS.items()},
    "airl-ablation": ("airl-ablation", partial(dispatch, [*POINT, "recipe"], "dqn")),
    "airl-tuning": ("airl-tuning", partial(dispatch, ["recipe"], "dqn")),
    "airl-tradeoff": ("airl-tradeoff", partial(dispatch, POINT, "airl")),
    "airl-imitation": ("airl-imitation", partial(dispatch, [*POINT, "steps"], "weight-0")),
    "airl-gap": ("airl-gap", partial(dispatch, POINT, "airl")),
}
PAGE_TABLES: PageTables = {}
