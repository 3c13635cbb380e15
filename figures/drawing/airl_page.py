"""The tables of docs/airl.md. A verdict follows from its tests: it holds if all pass, and in part if some do."""

from typing import Any

import pandas as pd

from figures.drawing.airl import POINT, SWEEPS, load_name
from figures.drawing.airl_tables import AUTHORS, runaways
from figures.drawing.results import Results, where
from figures.drawing.style import LOOKS
from figures.drawing.tables import PageTables, plus_minus

SUCCESS, SKEWED = {"metric": "success_rate"}, {"io_jobs": 0.9, "io_machines": 0.5}
BLIND = ["random", "round-robin", "earliest", "sensible"]
CHANGES = {
    "nothing": "None",
    "learning-rate": "Learning rate: 0.005, 0.001",
    "loss": "Loss: squared, absolute",
    "exploration": "Exploring: always, two epochs",
    "epochs": "Epochs of learning: 6, 3",
    "inputs": "Inputs: job and machines, type and waits",
    "layers": "Layers: ours, theirs",
    "replay": "Replay: 500, 800",
    "imitation": "Imitation: 0.01, none",
    "reward": "Equation 5's reward, in both",
}
RECIPES = {
    "raw-inputs": "AIRL, the paper's inputs",
    "deadline": "AIRL, the paper's reward",
    "printed-tuning": "AIRL, the paper's hyperparameters",
    "printed-deadline": "AIRL, all three",
}
BOTH_FIGURES = "{:.3f} / {:.3f}"  # success rate and mean response
Claim = tuple[str, str, list[Any]]  # the claim, what we measure, and its tests


def _mean(table: pd.DataFrame, digits: int, **wanted: Any) -> str:
    """Empty if the table has no such row."""
    return "".join(plus_minus(row.mean, row.ci, digits) for row in where(table, **wanted).itertuples())


def _points(rows: pd.DataFrame) -> str:
    return plus_minus(100 * rows["difference"].item(), 100 * rows["difference_ci"].item(), 1, True)


def _span(shares: pd.Series) -> str:
    return f"{100 * shares.min():+z.1f} to {100 * shares.max():+z.1f}"


def _ahead(rows: pd.DataFrame) -> pd.Series:
    """Whether each difference's interval is above zero."""
    return rows["difference"] > rows["difference_ci"]


def _leads(paired: pd.DataFrame, *rivals: str) -> pd.DataFrame:
    """AIRL's success rate less that of each rival."""
    rows = where(paired, against="airl", **SUCCESS)
    rows = rows[rows["method"].isin(rivals)]
    return rows.assign(difference=-rows["difference"])


def _against_baselines(results: Results) -> list[Claim]:
    swept = pd.concat(results[f"{name}-paired"] for name in SWEEPS).drop_duplicates()
    blind, balanced = _leads(swept, *BLIND), _leads(results["airl-rate-paired"], "suitable")
    over_dqn = where(results["airl-rate-paired"], method="airl", against="dqn", **SUCCESS)
    with_theirs = _leads(where(results["airl-authors-paired"], io_jobs=0.5, io_machines=0.5), "dqn")
    skewed = where(results["airl-jobs-paired"], **SKEWED)
    machines = results["airl-machines-paired"].query("io_machines != 0.5")
    used = where(results["airl-jobs"], metric="utilization", **SKEWED).set_index("method")["mean"]
    responses = where(results["airl-machines-paired"], metric="mean_response", against="airl")
    responses = responses.query("0.3 <= io_machines <= 0.7")
    slower = {name: where(responses, method=name) for name in ("suitable", "dqn")}
    return [
        (
            "AIRL is far ahead of Random, Round Robin, Earliest and Sensible",
            f"By at least {int(100 * blind['difference'].min())} points at all {len(blind) // len(BLIND)} settings",
            [(blind["difference"] - blind["difference_ci"] > 0.1).all()],
        ),
        (
            "On a balanced load its success rate is 5 to 10% above DQN's",
            f"{_span(over_dqn['ratio'] - 1)}% at five rates, and {_points(with_theirs)} points when both have the "
            "settings of the authors' AIRL",
            [(over_dqn["ratio"] + over_dqn["ratio_ci"] >= 1.05).any(), _ahead(with_theirs).any()],
        ),
        (
            "There it is near Suitable",
            f"{_span(balanced['difference'])} points",
            [(balanced["difference"].abs() + balanced["difference_ci"] < 0.03).all()],
        ),
        (
            "It is the best on a skewed job mix",
            f"{_points(_leads(skewed, 'suitable'))} points over Suitable, {_points(_leads(skewed, 'dqn'))} over DQN",
            [_ahead(_leads(skewed, "suitable", *BLIND)).all(), _ahead(_leads(skewed, "dqn")).all()],
        ),
        (
            "It is the best on a skewed machine mix",
            f"{_span(_leads(machines, 'suitable')['difference'])} points over Suitable, "
            f"{_span(_leads(machines, 'dqn')['difference'])} over DQN",
            [_ahead(_leads(machines, "suitable", *BLIND)).all(), _ahead(_leads(machines, "dqn")).all()],
        ),
        (
            "Its mean response is the shortest with 30 to 70% I/O machines",
            f"Against it, Suitable's is {_span(slower['suitable']['ratio'] - 1)}% and DQN's "
            f"{_span(slower['dqn']['ratio'] - 1)}%",
            [*_ahead(slower["suitable"]), *_ahead(slower["dqn"])],
        ),
        (
            "Its utilization is between Suitable's and the other rules'",
            f"{used['airl']:.2f} on the skewed load, between {used['suitable']:.2f} and {used[BLIND].min():.2f}",
            [used["suitable"] < used["airl"] < used[BLIND].min()],
        ),
    ]


def _about_training(results: Results) -> list[Claim]:
    gains = where(results["airl-imitation-paired"], **SUCCESS)
    early, final = (where(gains, steps=steps) for steps in (2100, gains["steps"].max()))
    printed = where(results["airl-ablation"], recipe="printed-deadline", method="airl", **SUCCESS)

    def on_both(rows: pd.DataFrame, weight: float) -> str:
        return " and ".join(_points(where(rows, method=f"weight-{weight}", io_jobs=share)) for share in (0.5, 0.9))

    return [
        (
            "Imitation gives a better trained policy",
            f"On the balanced and the skewed load, the paper's weight of 0.01 gains {on_both(final, 0.01)} points. "
            f"Weight 1 gains {on_both(early, 1)} in a run of 2,100 steps, but {on_both(final, 1)} in a full one",
            list(_ahead(final)),
        ),
        (
            "The printed settings give these results",
            f"Success rates of {' and '.join(f'{mean:.2f}' for mean in printed['mean'])} on those two loads",
            list(printed["mean"] + printed["ci"] > 0.7),
        ),
    ]


def verdicts(results: Results) -> pd.DataFrame:
    rows = [
        (claim, measured, "holds" if all(tests) else "holds in part" if any(tests) else "does not hold")
        for claim, measured, tests in (*_against_baselines(results), *_about_training(results))
    ]
    return pd.DataFrame(rows, columns=["Claim", "We measure", "Verdict"])


def skewed_load(results: Results) -> pd.DataFrame:
    policies, recipes = (where(results[name], **SKEWED) for name in ("airl-tradeoff", "airl-ablation"))
    shown = "suitable", "earliest-finish", "triage", "shadow-price", "ppo", "bound", "dqn", "airl"
    rows = {LOOKS[name].label: where(policies, method=name) for name in shown}
    rows |= {text: where(recipes, method="airl", recipe=recipe) for recipe, text in RECIPES.items()}
    cells = [(text, _mean(own, 3, **SUCCESS), _mean(own, 3, metric="mean_response")) for text, own in rows.items()]
    return pd.DataFrame(cells, columns=["Policy", "Success rate", "Mean response (s)"])


def causes(results: Results) -> pd.DataFrame:
    table, keys = where(results["airl-causes"], method="airl"), ["preset", "change"]
    success = where(table, **SUCCESS).set_index(keys)["mean"]
    cells = success.map("{:.2f} (".format) + runaways(table, keys).str.split().str[0] + ")"
    rows = [(text, cells["paper", change], cells["authors", change]) for change, text in CHANGES.items()]
    return pd.DataFrame(
        rows, columns=["Difference: paper, code", "`paper` with the code's", "`authors` with the paper's"]
    )


def authors(results: Results) -> pd.DataFrame:
    table, cells = results["airl-authors"], []
    for (*point, method), ran_away in runaways(table, [*POINT, "method"]).items():
        own = where(table, method=method, **dict(zip(POINT, point, strict=True)))
        steady = (where(own, metric=f"steady_{name}")["mean"].item() for name in ("success_rate", "mean_response"))
        theirs = BOTH_FIGURES.format(*AUTHORS.loc[*point, "airl"]) if method == "airl" else ""
        ours = _mean(own, 3, **SUCCESS), ran_away, BOTH_FIGURES.format(*steady)
        cells.append((load_name(*point), LOOKS[method].label, theirs, *ours))
    headings = ["Load", "Learner", "Their code", "Our success rate", "Seeds that run away", "The other seeds"]
    return pd.DataFrame(cells, columns=headings).sort_values("Load", ascending=False, kind="stable")


def gap(results: Results) -> pd.DataFrame:
    paired, cells = results["airl-gap-paired"], []
    for point, rows in paired.groupby(POINT, sort=False):
        theirs = AUTHORS["success_rate"][*point, "airl"] - AUTHORS["success_rate"][*point, "dqn-exploring"]
        ours = (_points(_leads(rows, method)) for method in ("dqn-exploring", "dqn"))
        cells.append((load_name(*point), f"{100 * theirs:+.1f}", *ours))
    return pd.DataFrame(
        cells, columns=["AIRL's lead (points)", "Their code", "Ours, DQN exploring", "Ours, DQN frozen"]
    )


PAGE_TABLES: PageTables = {
    "airl-verdicts": verdicts,
    "airl-skewed": skewed_load,
    "airl-causes": causes,
    "airl-authors": authors,
    "airl-gap": gap,
}
