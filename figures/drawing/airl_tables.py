"""The tables of the AIRL paper's experiments."""

from functools import partial

import pandas as pd

from figures.drawing.airl import POINT, SWEEPS, load_name
from figures.drawing.results import Results, where
from figures.drawing.style import Looks
from figures.drawing.tables import Tables, as_text, cells, joined, means

HEADINGS = {"rate": "Jobs/s", "io_jobs": "I/O jobs", "io_machines": "I/O machines"}
# What the authors' code gives in one run, by the shares of I/O jobs and I/O machines.
AUTHORS = pd.DataFrame(
    [
        (0.5, 0.5, "airl", 0.931, 0.208),
        (0.5, 0.5, "dqn-exploring", 0.851, 0.226),
        (0.9, 0.5, "airl", 0.735, 0.259),
        (0.9, 0.5, "dqn-exploring", 0.644, 0.260),
        (0.5, 0.3, "airl", 0.760, 0.237),
        (0.5, 0.3, "dqn-exploring", 0.722, 0.248),
    ],
    columns=[*POINT, "method", "success_rate", "mean_response"],
).set_index([*POINT, "method"])


def _points(paired: pd.DataFrame, keys: list[str]) -> pd.Series:
    return cells(paired, keys, 100 * paired["difference"], 100 * paired["difference_ci"], 2, True)


def runaways(table: pd.DataFrame, keys: list[str]) -> pd.Series:
    rows = where(table, metric="runaway").set_index(keys)
    return (rows["mean"] * rows["seeds"]).map("{:.0f} of ".format) + rows["seeds"].astype(str)


def causes(name: str, results: Results, looks: Looks) -> pd.DataFrame:
    table, keys = results[name], ["preset", "change", "method"]
    columns = {
        "success rate": means(where(table, metric="success_rate"), keys, 3),
        "seeds that run away": runaways(table, keys),
        "mean response of the others (s)": means(where(table, metric="steady_mean_response"), keys, 3),
    }
    return as_text(joined(columns, looks))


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
    if "runaway" in set(table["metric"]):
        columns["seeds that run away"] = runaways(table, keys)
    if name == "airl-gap":
        columns["success with the authors' code"] = AUTHORS["success_rate"].map("{:.3f}".format)
    table = joined(columns, looks)
    if "steps" in table:
        table["steps"] = [f"{steps:,}" if steps else "" for steps in table["steps"]]
    if set(POINT) <= set(table):
        table.insert(0, "load", [load_name(*point) for point in zip(*map(table.pop, POINT), strict=True)])
    return as_text(table.rename(columns=HEADINGS))


TABLES: Tables = {
    **{name: (name, partial(dispatch, [x], "airl")) for name, (x, _) in SWEEPS.items()},
    "airl-ablation": ("airl-ablation", partial(dispatch, [*POINT, "recipe"], "dqn")),
    "airl-tuning": ("airl-tuning", partial(dispatch, ["recipe"], "dqn")),
    "airl-tradeoff": ("airl-tradeoff", partial(dispatch, POINT, "airl")),
    "airl-imitation": ("airl-imitation", partial(dispatch, [*POINT, "steps"], "weight-0")),
    "airl-gap": ("airl-gap", partial(dispatch, POINT, "airl")),
    "airl-authors": ("airl-authors", partial(dispatch, POINT, "airl")),
    "airl-causes": ("airl-causes", causes),
}
