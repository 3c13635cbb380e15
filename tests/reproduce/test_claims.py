"""The manual's verdicts, and the figures that it quotes, follow from the committed CSV."""

from pathlib import Path

import pandas as pd

from figures.drawing import airl_tables, tables
from figures.drawing.results import read_results, where
from figures.drawing.style import LOOKS

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/papers.md").read_text(encoding="utf-8")
RESULTS = read_results(ROOT / "eval/results/papers/airl")
SWEPT = pd.concat(RESULTS[f"airl-{name}-paired"] for name in ("rate", "jobs", "machines")).drop_duplicates()
SUCCESS, RESPONSE, TOTAL = ({"metric": name} for name in ("success_rate", "mean_response", "total_cost"))


def says(claim, verdict, *figures):
    (row,) = (line for line in PAGE.splitlines() if line.startswith(f"| {claim}"))
    assert row.endswith(f"| {verdict} |")
    assert [figure for figure in figures if figure not in row] == []


def states(*phrases):
    text = " ".join(PAGE.split())
    assert [phrase for phrase in phrases if phrase not in text] == []


def span(values, digits=1):
    return f"{100 * values.min():z.{digits}f} to {100 * values.max():z.{digits}f}"


def level(rows):
    """For each difference, whether its interval holds zero."""
    assert len(rows)
    return rows["difference"].abs() < rows["difference_ci"]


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
    for name, (experiment, tabulate) in airl_tables.TABLES.items():
        made = tables.as_markdown(tabulate(experiment, RESULTS, LOOKS))
        assert (ROOT / "figures/papers" / f"{name}.md").read_text(encoding="utf-8") == made
        rows = RESULTS[experiment]
        assert (rows["size"] == "full").all()
        assert (rows["seeds"][rows["method"].isin(["airl", "imitation", "dueling", "dqn"])] == 8).all()


def test_airl_against_the_others():
    blind = where(SWEPT, **SUCCESS).query("method in ['random', 'round-robin', 'earliest', 'sensible']")
    least = -100 * blind.groupby("against")["difference"].max()
    says("AIRL is far ahead", "holds", f"least {int(least['airl'])} points", f"by at least {int(least['triage'])}")

    dqn = where(SWEPT, method="airl", against="dqn", **SUCCESS)
    assert len(dqn) == 13 and (dqn["ratio"] + dqn["ratio_ci"] < 1.02).all()
    assert (lead(where(RESULTS["airl-tuning-paired"], method="airl", against="dqn", **SUCCESS)) < 0).all()
    says("AIRL's success rate", "does not hold", f"{dqn['ratio'].min() - 1:+.1%} to {dqn['ratio'].max() - 1:+.1%}")

    balanced = where(RESULTS["airl-rate-paired"], against="airl")
    ahead = [span(-where(balanced, method=rule, **SUCCESS)["difference"]) for rule in ("suitable", "triage")]
    slower = 1 / where(balanced, method="suitable", **RESPONSE)["ratio"].min() - 1
    says("AIRL is near Suitable", "holds", *ahead, f"{slower:.1%}")

    skewed = {"name": "airl-jobs-paired", "io_jobs": 0.9, "against": "airl"}
    others = [one(**skewed, method=name, **SUCCESS) for name in ("suitable", "triage", "dqn", "scorer")]
    assert all(abs(row.difference) < row.difference_ci for row in others[2:])
    triage = one(**skewed, method="triage", **RESPONSE)
    quoted = [percent(-row.difference, row.difference_ci) for row in others[:3]]
    says("AIRL is the best on", "holds in part", *quoted, percent(1 - triage.ratio, triage.ratio_ci))

    over_triage = where(RESULTS["airl-machines-paired"], method="airl", against="triage", **SUCCESS)
    assert level(where(over_triage, io_machines=0.3)).item()
    (scarce,) = where(over_triage, io_machines=0.1).itertuples()
    says("AIRL is robust", "holds in part", percent(scarce.difference, scarce.difference_ci))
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
    others = used[blind["method"].unique()].min()
    says("Its utilization", "holds", f"{used['airl']:.2f}, between {used['suitable']:.2f} and at least {others:.2f}")
    says("Its utilization", "holds", f"`triage` is {used['triage']:.2f}")


def test_what_learning_adds_to_triage():
    skewed = where(RESULTS["airl-tradeoff"], io_jobs=0.9)
    for method in ("earliest-finish", "triage", "divert", "airl", "dqn", "scorer", "ppo", "bound"):
        cells = [tables.plus_minus(row.mean, row.ci, 3) for row in where(skewed, method=method).itertuples()]
        states(f"| {' | '.join([LOOKS[method].label, *cells[:2]])} |")
    assert level(where(RESULTS["airl-tradeoff-paired"], io_jobs=0.9, method="divert", against="airl", **SUCCESS)).item()
    divert = one("airl-tradeoff", io_jobs=0.5, io_machines=0.5, method="divert", **SUCCESS)
    states(f"falls to {tables.plus_minus(divert.mean, divert.ci, 3)}")

    airl, scorer = (where(SWEPT, method=method, against="triage", **SUCCESS) for method in ("airl", "scorer"))
    below = -100 * where(SWEPT, against="bound", **SUCCESS).groupby("method")["difference"].min()
    states(
        f"{span(airl['difference'])} points ahead of `triage`, and significantly so at {(lead(airl) > 0).sum()}.",
        f"at all {(lead(scorer) > 0).sum()}, by up to {100 * scorer['difference'].max():.1f} points",
        f"at most {below['airl']:.1f} points below the bound, and `triage` at most {below['triage']:.1f}",
    )


def test_imitation():
    def gain(io_jobs, steps, weight, sign=1):
        row = one("airl-imitation-paired", io_jobs=io_jobs, steps=steps, method=f"weight-{weight}", **SUCCESS)
        return percent(sign * row.difference, row.difference_ci)

    gains = where(RESULTS["airl-imitation-paired"], **SUCCESS)
    assert (lead(where(gains, steps=48_000)) < 0).all()
    early, late = (gain(0.5, 2100, 0.1), gain(0.5, 2100, 1)), (gain(0.9, 48_000, 0.1, -1), gain(0.9, 48_000, 0.01))
    says("Imitation helps", "holds in part", *early, *late)
    states(f"holds {len(gains)} comparisons")


def test_the_authors_gap():
    paired = where(RESULTS["airl-gap-paired"], **SUCCESS)
    exploring, frozen = (where(paired, method=method) for method in ("dqn-exploring", "dqn"))
    assert level(frozen).all()
    states(f"{span(-exploring['difference'])} points behind", f"frozen, are {span(-frozen['difference'])} behind")


def test_the_printed_hyperparameters():
    assert where(RESULTS["airl-ablation"], recipe="printed-deadline", **SUCCESS)["mean"].max() < 0.1
    even, skewed = where(RESULTS["airl-ablation"], recipe="printed-smooth", method="airl", **SUCCESS).itertuples()
    says("The printed", "does not hold", f"{even.mean:.2f} ± {even.ci:.2f}", f"{skewed.mean:.2f} when skewed")
