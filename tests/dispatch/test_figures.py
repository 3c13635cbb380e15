"""Quantiles, intervals, warnings and breakdowns."""

import dataclasses
import warnings

import numpy as np
import pytest
from scipy import stats

import jaxsched as js
from jaxsched.report.ranking import rank
from jaxsched.report.summary import COUNTS, METRICS, Metrics

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")


@pytest.mark.parametrize("scale", [1e-6, 1, 1e5])
def test_quantiles_are_within_one_percent_at_any_time_scale(scale):
    workload = js.Workload(rate=3 / scale, jobs=1100, mean_length=scale, lengths="pareto")
    result = js.compare("random", workload, streams=5, records=True)
    for name, share in (("p50", 0.5), ("p95", 0.95), ("p99", 0.99)):
        exact = np.quantile(result.table("jobs")["response"], share, method="inverted_cdf")
        assert result["random"][f"{name}_response"] == pytest.approx(exact, rel=0.008)


def test_intervals_and_paired_differences_are_students():
    result = js.compare(["earliest", "suitable"], js.Workload(jobs=500), streams=7)
    worse, best = (own["success_rate"].to_numpy() for _, own in result.table("streams").groupby("policy"))
    row = result["earliest"]
    assert result["suitable"]["best"] and not row["best"]
    for name, test in (
        ("success_rate", stats.ttest_1samp(worse, 0)),
        ("success_rate_diff", stats.ttest_rel(worse, best)),
    ):
        assert (row[name] - row[f"{name}_ci"], row[name] + row[f"{name}_ci"]) == pytest.approx(
            test.confidence_interval()
        )


def test_resampled_intervals_match_the_spread_between_fresh_streams():
    workload, fleet = js.Workload(jobs=4000), js.Fleet.of(io=5, compute=5)
    truth = 1.96 * js.compare("suitable", workload, fleet).table("streams")["success_rate"].std()
    plain, resampled = (js.compare("suitable", workload.trace(), fleet, resamples=n)["suitable"] for n in (0, 64))
    assert resampled["success_rate"] == plain["success_rate"]
    assert np.isnan(plain["success_rate_ci"])
    assert 0.8 * truth < resampled["success_rate_ci"] < 1.6 * truth


@pytest.mark.slow
def test_resampled_intervals_cover_the_formulas_of_an_m_m_1_queue():
    """At 80% load, responses are exponential with a mean of five lengths."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        trace = js.Trace.of(rng.exponential(1 / 0.8, 5000).cumsum(), rng.exponential(1, 5000), deadline=10)
        row = js.compare("round-robin", trace, js.Fleet.of(1), resamples=16, breakdown=False).rows[0]
        truths = {"mean_response": 5, "success_rate": 1 - np.exp(-2), "p99_response": 5 * np.log(100)}
        covered.append([abs(row[name] - truth) <= row[f"{name}_ci"] for name, truth in truths.items()])
    assert (np.mean(covered, axis=0) >= 0.93).all()


def alike_runs(rng, runs, seeds, streams, between_seeds):
    """Rows of trained runs whose true figures are all 0.5, and which meet the same streams."""
    rows, spread, of_stream = [], {}, rng.normal(0, 0.01, streams)
    for run in range(runs):
        table = 0.5 + rng.normal(0, between_seeds, (seeds, 1)) + of_stream + rng.normal(0, 0.002, (seeds, streams))
        names, first_seed = (*METRICS, *COUNTS), seeds * (run // 2)  # some runs share their seeds' numbers
        per_seed = [{"seed": first_seed + i} | dict.fromkeys(names, own.mean()) for i, own in enumerate(table)]
        rows.append({"policy": str(run), "per_seed": per_seed} | dict.fromkeys(names, table.mean()))
        spread[str(run)] = Metrics({}, dict.fromkeys(names, table.mean(axis=0)))
    rank(rows, spread, resampled=False)
    return rows


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "between_seeds"), [(4, 0.02), (8, 0.003)])
def test_intervals_of_alike_runs_cover_seeds_and_streams_and_crown_no_winner(seeds, between_seeds):
    rng = np.random.default_rng(0)
    pairs, grids = ([alike_runs(rng, runs, seeds, 32, between_seeds) for _ in range(300)] for runs in (2, 4))
    own = [abs(row["success_rate"] - 0.5) <= row["success_rate_ci"] for rows in grids for row in rows]
    others = [row for rows in pairs for row in rows if not row["best"]]
    differences = [abs(row["success_rate_diff"]) <= row["success_rate_diff_ci"] for row in others]
    assert 0.92 < np.mean(own) < 0.98 and 0.92 < np.mean(differences) < 0.99
    assert np.mean([not any(row["tied"] for row in rows) for rows in grids]) < 0.05


@pytest.mark.parametrize(("slower", "tied"), [(1000, False), (1, True), (-1000, True)])
def test_where_losses_are_alike_a_clearly_slower_policy_is_not_tied(slower, tied):
    noise = np.array([-9.0, 9, -5, 5])
    samples = {
        name: dict.fromkeys((*METRICS, *COUNTS), np.full(4, np.nan)) | {"completed": done, "mean_response": response}
        for name, done, response in [("a", 99 + noise, 2000 + noise), ("b", 98 - noise, 2000 + slower - noise)]
    }
    rows = [{"policy": name} | {key: x.mean() for key, x in own.items()} for name, own in samples.items()]
    rank(rows, {name: Metrics({}, own) for name, own in samples.items()}, resampled=False)
    assert [(row["best"], row["tied"]) for row in rows] == [(True, tied), (False, tied)]


def test_a_tie_beside_a_clear_difference_says_what_it_is_a_tie_in():
    result = js.compare(["earliest", "suitable"], js.Workload(jobs=500), streams=7)
    for row in result.rows:
        row["tied"] = True
    assert abs(result["earliest"]["mean_response_diff"]) > result["earliest"]["mean_response_diff_ci"]
    assert str(result).count("in success only") == 1


def lopsided(params, memory, observation, key):
    return memory, observation.lowest(observation.response + params * observation.tiebreak)


@dataclasses.dataclass
class Run:
    policies: list


def trained(name, biases):
    """A stand-in for a run folder, in which each seed has learned its own bias."""
    return Run([js.Policy(lopsided, params=np.float32(b), name=name, seed=seed) for seed, b in enumerate(biases)])


def test_runs_that_differ_by_less_than_their_seeds_do_are_tied():
    one, other = trained("one", [0.0, 0.05, 0.01]), trained("other", [0.06, 0.005, 0.03])
    result = js.compare([one, other, "random"], js.Workload(jobs=1000), streams=16)
    streams = result.table("streams").pivot(index="stream", columns="policy", values="success_rate")
    assert stats.ttest_rel(streams["one"], streams["other"]).pvalue < 1e-4  # the streams alone would crown one
    assert [(row["best"], row["tied"]) for row in result.rows] == [(True, True), (False, True), (False, False)]
    assert "the best" not in str(result) and "not clearly best" in str(result)
    by_seed = [seed["success_rate"] for seed in result["one"]["per_seed"]]
    assert result["one"]["success_rate_ci"] > 0.9 * stats.t.ppf(0.975, 2) * stats.sem(by_seed)


def test_one_seed_each_cannot_rank_two_methods():
    result = js.compare([trained("one", [0.0]), trained("other", [0.06])], js.Workload(jobs=1000), streams=16)
    assert all(row["tied"] for row in result.rows) and "one training seed" in " ".join(result.notes)


def test_a_log_in_which_no_job_waits_has_no_growing_queue():
    def grows(length):
        trace = js.Trace.of(np.arange(20), np.full(20, length))
        return js.compare("round-robin", trace, js.Fleet.of(1)).rows[0]["queues_grow"]

    assert (grows(1.0), grows(1.5)) == (False, True)


@pytest.mark.slow
def test_growing_queues_are_told_from_stable_ones():
    skewed = js.Workload(rate=29, mix={"io": 0.95, "compute": 0.05})
    with pytest.warns(js.InputWarning, match="without bound under suitable "):
        result = js.compare(["suitable", "earliest-finish"], skewed)
    assert result["suitable"]["offered_load"] == pytest.approx(0.58)
    assert not result["earliest-finish"]["queues_grow"]
    with warnings.catch_warnings(action="error"):
        js.compare("random", js.Workload(rate=30))


def test_breakdowns_add_up_to_the_whole():
    result = js.compare("earliest", js.Workload(rate=30, jobs=3000), streams=1, records=True)
    jobs, row = result.table("jobs"), result["earliest"]
    for table in (result.table("by_type"), result.table("over_time")):
        assert table["jobs"].sum() == 3000
        for name in ("success_rate", "mean_response"):
            assert np.average(table[name], weights=table["jobs"]) == pytest.approx(row[name], rel=1e-5)
    assert result.table("by_type").set_index("type")["jobs"].to_dict() == jobs["type"].value_counts().to_dict()
    little = jobs["wait"].sum() / jobs["arrival"].max()
    assert result.table("over_time")["backlog"].mean() == pytest.approx(little, rel=0.01)
