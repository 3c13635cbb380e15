"""The manual's verdicts, and the figures that it quotes, follow from the committed CSV."""

from pathlib import Path

import pandas as pd
import pytest

from figures.drawing import tables
from figures.drawing.results import read_results, where
from figures.drawing.style import LOOKS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/papers.md").read_text(encoding="utf-8")
RESULTS = read_results(ROOT / "eval/results/papers")
BASELINES = ["rs", "rrs", "gs", "sbs", "vbs", "sfs"]
SUCCESS, RESPONSE, TOTAL = ({"metric": name} for name in ("success_rate", "mean_response", "total_cost"))


def says(claim, verdict, *figures):
    (row,) = (line for line in PAGE.splitlines() if line.startswith(f"| {claim}"))
    assert row.endswith(f"| {verdict} |")
    assert [figure for figure in figures if figure not in row] == []


def one(name, **wanted):
    (row,) = where(RESULTS[name], **wanted).itertuples()
    return row


def percent(mean, ci, digits=1):
    return tables.plus_minus(100 * mean, 100 * ci, digits)


def lead(rows):
    """The low end of each difference's interval."""
    assert len(rows)
    return rows["difference"] - rows["difference_ci"]


def test_the_committed_tables_are_those_of_a_full_run():
    for name, (experiment, tabulate) in tables.TABLES.items():
        made = tables.as_markdown(tabulate(experiment, RESULTS, LOOKS))
        assert (ROOT / "figures/papers" / f"{name}.md").read_text(encoding="utf-8") == made
        rows = RESULTS[experiment]
        assert (rows["size"] == "full").all()
        assert (rows["seeds"][rows["method"].isin(["airl", "imitation", "dueling", "dqn"])] == 10).all()
        assert (rows["seeds"][rows["method"].str.match("dn|model") & (rows["metric"] == "total_cost")] == 5).all()


def test_airl_against_the_others():
    swept = pd.concat(RESULTS[f"airl-{name}-paired"] for name in ("rate", "jobs", "machines")).drop_duplicates()
    blind = where(swept, against="airl").query("method in ['random', 'round-robin', 'earliest', 'sensible']")
    says("AIRL is far ahead", "holds", f"least {int(-100 * where(blind, **SUCCESS)['difference'].max())} points")

    dqn = where(swept, method="airl", against="dqn", **SUCCESS)
    assert len(dqn) == 13 and (dqn["ratio"] + dqn["ratio_ci"] < 1.02).all()
    assert (where(RESULTS["airl-tuning-paired"], method="airl", against="dqn", **SUCCESS)["difference"] < 0).all()
    says("AIRL's success rate", "does not hold", f"{dqn['ratio'].min() - 1:+.1%} to {dqn['ratio'].max() - 1:+.1%}")

    balanced = where(RESULTS["airl-rate-paired"], method="airl", against="suitable")
    ahead, slower = 100 * where(balanced, **SUCCESS)["difference"], where(balanced, **RESPONSE)["ratio"].max() - 1
    says("AIRL is near Suitable", "holds", f"{ahead.min():z.1f} to {ahead.max():.1f} points", f"{slower:.1%}")

    skewed = {"name": "airl-jobs-paired", "io_jobs": 0.9, "against": "airl"}
    others = [one(**skewed, method=name, **SUCCESS) for name in ("suitable", "earliest-finish", "dqn", "scorer")]
    assert all(abs(row.difference) < row.difference_ci for row in others[2:])
    scorer = one(**skewed, method="scorer", **RESPONSE)
    quoted = [percent(-row.difference, row.difference_ci) for row in others[:3]]
    says("AIRL is the best on", "holds in part", *quoted, percent(1 - scorer.ratio, scorer.ratio_ci))

    rules = where(RESULTS["airl-machines-paired"], against="airl", **SUCCESS).query("method not in ['dqn', 'scorer']")
    assert (rules["difference"] + rules["difference_ci"] < 0).all()
    success = where(RESULTS["airl-machines"], method="airl", **SUCCESS)["mean"]
    ours, theirs = (one("airl-machines", method=x, io_machines=0.1, **RESPONSE).mean for x in ("airl", "suitable"))
    says(
        "AIRL is robust",
        "holds in part",
        f"{success.max():.2f} to {success.min():.2f}",
        f"{ours:.2f} s",
        f"{theirs:.0f} s",
    )

    used = where(RESULTS["airl-jobs"], io_jobs=0.9, metric="utilization").set_index("method")["mean"]
    least = used[blind["method"].unique()].min()
    says("Its utilization", "holds", f"{used['airl']:.2f}, between {used['suitable']:.2f} and at least {least:.2f}")


def test_the_ablation():
    gains = where(RESULTS["airl-ablation-paired"], against="dueling", **SUCCESS).query("method != 'dqn'")
    assert len(gains) == 20 and (lead(gains) < 0).all()
    row = one("airl-ablation-paired", method="airl", against="dueling", recipe="default", io_jobs=0.9, **SUCCESS)
    says("Imitation helps", "does not hold", percent(row.difference, row.difference_ci))
    assert where(RESULTS["airl-ablation"], recipe="printed-deadline", **SUCCESS)["mean"].max() < 0.12
    even, skewed = where(RESULTS["airl-ablation"], recipe="printed-smooth", method="airl", **SUCCESS).itertuples()
    says("The printed", "does not hold", f"{even.mean:.2f} ± {even.ci:.2f}", f"{skewed.mean:.2f} when skewed")


def test_subsystems():
    work, makespan, genetic = (
        one("hccms-ex0-paired", nodes=100, subsystems=5, method=method, metric=metric)
        for method, metric in (("mlpts", "work"), ("mlpts", "makespan"), ("ga-random", "makespan"))
    )
    whole = where(RESULTS["hccms-ex0"], nodes=100, subsystems=1, method="mlpts").set_index("metric")["mean"]
    quoted = percent(1 - work.ratio, work.ratio_ci), percent(makespan.ratio - 1, makespan.ratio_ci)
    says("Subsystems cut", "holds in part", *quoted, f"{whole['makespan']:,.0f}")
    assert (where(RESULTS["hccms-ex0-paired"], method="ga-random", metric="work")["ratio"] == 1).all()
    says("Subsystems also", "holds in part", percent(1 - genetic.ratio, genetic.ratio_ci))
    says("The complexities", "cannot be tested", f"{whole['work'] / 1e6:,.0f} million")


@pytest.mark.parametrize(("table", "experiment", "selector"), [(8, "hccms-ex1", "dn3"), (9, "hccms-ex2", "model1")])
def test_tables_8_and_9(table, experiment, selector):
    paired = where(RESULTS[f"{experiment}-paired"], scenario="usual", against=selector, **TOTAL)
    for unit, rows in paired.set_index("method").groupby("work_unit"):
        assert (lead(rows.loc[BASELINES]) > 0).all()
        cells = " | ".join(f"{100 * (ratio - 1):.1f}" for ratio in rows["ratio"][BASELINES])
        assert f"| {LOOKS[selector].label}, work unit {unit:g} | {cells} |" in PAGE
    vbs = where(paired, method="vbs", work_unit=1).iloc[0]
    says(f"Table {table}:", "holds in part", percent(vbs.ratio - 1, vbs.ratio_ci, 2))


def test_the_networks():
    accuracy = where(RESULTS["hccms-training"], method="dn3", metric="accuracy")
    assert (accuracy["mean"] + accuracy["ci"] < 0.93).all()
    says("The networks are about", "does not hold", *(percent(row.mean, row.ci) for row in accuracy.itertuples()))

    totals = where(RESULTS["hccms-ex1"], **TOTAL).pivot(
        index=["work_unit", "scenario"], columns="method", values="mean"
    )
    assert (totals[["dn1", "dn2", "dn3"]].max(axis=1) < totals[BASELINES].min(axis=1)).all()
    above = (totals["dn3"] / totals["oracle"] - 1)[1]
    says("The networks fall", "does not hold", f"from {above['usual']:.1%} to {above['nodes-50-70']:.1%}")

    deeper = totals["dn1"] / totals["dn3"] - 1
    far = totals.index.isin(["nodes-40-60", "nodes-50-70"], "scenario")
    assert deeper.abs().max() < 0.0004 and ((deeper < 0) == far).all()
    says("Deeper networks", "does not hold", "at most 0.04%")


def test_the_drl_selectors():
    costs = where(RESULTS["hccms-ex2"], metric="cost")
    costs = costs.pivot(index=["scenario", "work_unit", "partition"], columns="method", values="mean")
    behind = costs[costs["model1"] >= costs[BASELINES].min(axis=1)].reset_index()
    ahead = behind.groupby(["scenario", "work_unit"])["partition"].max().astype(int) + 1
    says(
        "Model 1 leads", "holds", f"partition {ahead['usual', 1]}, and at 0.001 from partition {ahead['usual', 0.001]}"
    )
    says("On other distributions", "holds in part", f"in {(ahead.drop('usual') <= 5).sum()} of")

    totals = where(RESULTS["hccms-ex3"], **TOTAL).pivot(
        index=["scenario", "work_unit"], columns="method", values="mean"
    )
    gain = 1 - totals.div(totals["dn3"], axis=0).loc["larger", 0.001]
    late = where(RESULTS["hccms-ex3-paired"], scenario="larger", against="dn3", metric="late_regret")
    assert (late.query("method in ['model1', 'model2', 'model4']")["difference"] > 0).all()
    above = (totals["dn3"] / totals["oracle"] - 1)["larger", 1]
    says("DRL selectors adapt", "holds in part", f"{above:.2%} above", f"{gain['model3']:.2%} and {gain['model5']:.2%}")

    assert (totals.filter(like="model").idxmin(axis=1) == "model5").all()
    second = where(RESULTS["hccms-ex3-paired"], method="model3", against="model5", **TOTAL)
    assert (lead(second) > 0).sum() == 2
    says("Model 5 is the best", "holds", f"at most {second['ratio'].max() - 1:.2%}")

    inside = totals.loc["usual"].drop(columns="oracle")
    assert (inside.idxmin(axis=1) == "dn3").all()
    says("Inside its training range", "holds", f"at most {(inside['model5'] / inside['dn3']).max() - 1:.2%}")
