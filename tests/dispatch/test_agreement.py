"""The simulator against things that we did not write: other simulators, formulas and published figures."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from tests.dispatch.peers import plain_loop, with_simpy

pytestmark = [pytest.mark.optimised, pytest.mark.filterwarnings("ignore:queues grow")]

TYPES = ["a", "b", "c", "d", "e"]
SPEEDS, MACHINE_TYPES = np.array([1, 1, 2, 0.5, 1]), np.array([0, 0, 1, 2, 3])
FLEET = js.Fleet([js.Group(1, TYPES[t], speed) for t, speed in zip(MACHINE_TYPES, SPEEDS, strict=True)])


def random_jobs(seed, jobs=1500, rate=2.5):
    rng = np.random.default_rng(seed)
    trace = js.Trace.of(
        rng.exponential(1 / rate, jobs).cumsum(), rng.exponential(1, jobs), rng.integers(4, size=jobs), 2.0, types=TYPES
    )
    match = trace.type[:, None] == MACHINE_TYPES
    return trace, trace.length[:, None] * np.where(match, 1, 2) / SPEEDS, match


def records(policy, trace, fleet, **options):
    return js.compare(policy, trace, fleet, records=True, **options).table("jobs")


@pytest.mark.parametrize("rule", ["round-robin", "earliest", "suitable", "earliest-finish"])
@pytest.mark.short
def test_job_by_job_with_a_float64_loop_and_simpy(rule):
    trace, execution, match = random_jobs(0)
    machines, response = plain_loop(trace.arrival, execution, match, rule)
    result = js.compare(rule, trace, FLEET, records=True)
    ours, row = result.table("jobs"), result[rule]
    np.testing.assert_array_equal(ours["machine"], machines)
    np.testing.assert_allclose(ours["response"], response, rtol=1e-5, atol=1e-5)
    simulated = with_simpy(trace.arrival, execution, [1] * 5, lambda job, *_: machines[job])
    np.testing.assert_allclose(ours["response"], simulated[3], rtol=1e-5, atol=1e-5)
    assert row["success_rate"] == (response <= 2).mean()
    assert row["mean_response"] == pytest.approx(response.mean(), rel=1e-6)
    assert row["p99_response"] == pytest.approx(np.quantile(response, 0.99, method="inverted_cdf"), rel=1e-5)
    busy = execution[np.arange(trace.jobs), machines].sum()
    assert row["utilization"] == pytest.approx(busy / (5 * (trace.arrival + response).max()), rel=1e-6)


def test_streams_in_lanes_agree_with_the_loop_job_by_job():
    workload = js.Workload(rate=2.5, jobs=300, mix=dict.fromkeys(TYPES[:4], 0.25), lengths="exponential", mean_length=1)
    ours = records("earliest-finish", workload, FLEET, streams=16)
    for stream in range(16):
        trace, jobs = workload.trace(0, stream), ours[300 * stream : 300 * (stream + 1)]
        match = trace.type[:, None] == MACHINE_TYPES
        execution = trace.length[:, None] * np.where(match, 1, 2) / SPEEDS
        machines, response = plain_loop(trace.arrival, execution, match, "earliest-finish")
        np.testing.assert_array_equal(jobs["machine"], machines)
        np.testing.assert_allclose(jobs["response"], response, rtol=1e-5, atol=1e-5)


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 12), st.integers(0, 4)), min_size=1, max_size=40))
def test_ties_and_empty_jobs_agree_with_the_loop(jobs):
    gap, length, kind = np.array(jobs).T
    trace = js.Trace.of(gap.cumsum() / 4, length / 4, kind, types=TYPES)
    match = trace.type[:, None] == MACHINE_TYPES
    execution = trace.length[:, None] * np.where(match, 1, 2) / SPEEDS
    with pytest.warns(js.InputWarning) if (length[kind == 4] > 0).any() else np.errstate():
        ours = records("earliest-finish", trace, FLEET)
    machines, response = plain_loop(trace.arrival, execution, match, "earliest-finish")
    assert ours["machine"].tolist() == machines.tolist()
    assert ours["response"].tolist() == response.tolist()


@pytest.mark.parametrize(("limit", "timeout"), [(None, None), (2, None), (None, 1.5), (3, 2.0), (0, None)])
def test_slots_limits_and_timeouts_agree_with_simpy(limit, timeout):
    trace, execution, _ = random_jobs(1, rate=6.5)
    slots = np.array([1, 3, 2, 4, 1])
    groups = [
        js.Group(1, group.type, group.speed, int(count)) for group, count in zip(FLEET.groups, slots, strict=True)
    ]
    result = js.compare("least-request", trace, js.Fleet(groups, queue_limit=limit, timeout=timeout), records=True)
    ours, row = result.table("jobs"), result.rows[0]
    speeds, chosen = np.array([group.speed for group in groups for _ in range(group.count)]), [-1]

    def least(job, unfinished, finished):
        turns = np.roll(np.arange(len(slots)), -chosen[-1] - 1)
        chosen.append(min(turns, key=np.where(unfinished, unfinished / slots, -speeds).__getitem__))
        return chosen[-1]

    machines, status, wait, response = with_simpy(trace.arrival, execution, slots, least, limit, timeout)
    np.testing.assert_array_equal(ours["machine"], machines)
    np.testing.assert_array_equal(ours["status"].astype(str), status)
    np.testing.assert_allclose(ours[["wait", "response"]].T, [wait, response], rtol=1e-5, atol=1e-5)
    assert [row[name] for name in ("completed", "rejected", "timed_out")] == [
        (status == name).sum() for name in ("completed", "rejected", "timed out")
    ]
    assert (row["rejected"] > 0, row["timed_out"] > 0) == (limit is not None, timeout is not None)
    assert row["success_rate"] == (response <= 2).sum() / trace.jobs
    assert row["mean_response"] == pytest.approx(np.nanmean(response), rel=1e-6)


@pytest.mark.short
def test_policies_see_exactly_the_finished_jobs_however_long_the_queues():
    trace, execution, _ = random_jobs(2, rate=20)
    fleet = js.Fleet([js.Group(1, group.type, group.speed, 2) for group in FLEET.groups], timeout=90)
    machines, theirs = np.random.default_rng(0).integers(5, size=trace.jobs), []

    def pick(job, unfinished, finished):
        theirs.append(
            [unfinished, *([f(one or [0]) for one in finished] for f in (np.mean, max)), list(map(len, finished))]
        )
        return machines[job]

    with_simpy(trace.arrival, execution, [2] * 5, pick, timeout=90)
    model = js.dynamics(trace, fleet, tracks_jobs=True)

    def place(state, inputs):
        seen = model.observe(state, inputs[0])
        return model.step(state, *inputs)[0], jnp.stack(
            [seen.unfinished, seen.mean_response, seen.peak_response, seen.finished]
        )

    _, ours = jax.lax.scan(place, model.init(), (model.jobs(), machines))
    assert ours[:, 0].max() > 200
    np.testing.assert_allclose(ours, np.array(theirs), rtol=1e-5, atol=1e-5)


def test_a_long_backlog_still_drains_by_small_gaps():
    arrival, length = np.arange(20_000) / 1000, np.r_[1e6, np.zeros(19_999)]
    ours = records("earliest", js.Trace.of(arrival, length), js.Fleet.of(1))
    np.testing.assert_allclose(ours["response"], 1e6 - arrival, atol=0.04)


def queue(fleet, policy="earliest", **workload):
    jobs = js.Workload(**{"mix": {"": 1}, "mean_length": 1, "jobs": 30_000, "lengths": "exponential"} | workload)
    return js.compare(policy, jobs, fleet, breakdown=False).rows[0]


@pytest.mark.short
def test_mm1_mean_and_quantiles():
    row = queue(js.Fleet.of(1), rate=0.6, deadline=3)
    assert abs(row["mean_response"] - 2.5) < 2 * row["mean_response_ci"] < 0.06
    assert row["success_rate"] == pytest.approx(1 - math.exp(-0.4 * 3), abs=0.004)
    assert row["utilization"] == pytest.approx(0.6, abs=0.003)
    for name, share in (("p50", 0.5), ("p95", 0.95), ("p99", 0.99)):
        assert row[f"{name}_response"] == pytest.approx(-2.5 * math.log(1 - share), rel=0.02)


@pytest.mark.parametrize(("lengths", "cv"), [("normal", 0), ("normal", 0.3), ("lognormal", 1.5), ("pareto", 0.3)])
def test_mg1_pollaczek_khinchine(lengths, cv):
    row = queue(js.Fleet.of(1), rate=0.6, lengths=lengths, length_cv=cv)
    assert abs(row["mean_response"] - (1 + 0.6 * (1 + cv**2) / 0.8)) < 2 * row["mean_response_ci"] < 0.12


@pytest.mark.parametrize("fleet", [js.Fleet([js.Group(1, slots=4)]), js.Fleet.of(4)])
def test_mmc_erlang(fleet):
    all_busy = 3**4 / math.factorial(4) / (1 - 3 / 4)
    waits = all_busy / (all_busy + sum(3**k / math.factorial(k) for k in range(4)))
    row = queue(fleet, rate=3)
    assert abs(row["mean_response"] - (1 + waits / (4 - 3))) < 2 * row["mean_response_ci"] < 0.04
    assert row["utilization"] == pytest.approx(0.75, abs=0.003)


@pytest.mark.parametrize("rate", [0.8, 1.5])
def test_mm1k(rate):
    occupancy = rate ** np.arange(6) / (rate ** np.arange(6)).sum()
    row = queue(js.Fleet([js.Group(1)], queue_limit=4), rate=rate)
    assert row["rejected"] / row["jobs"] == pytest.approx(occupancy[-1], abs=0.002)
    assert row["mean_response"] == pytest.approx(occupancy @ np.arange(6) / (rate * (1 - occupancy[-1])), rel=0.006)


@pytest.mark.slow
def test_the_airl_authors_simulator_within_sampling_error(shared):
    scores = []
    reference = pd.read_csv(shared / "reference/dispatch-heuristics.csv")
    for (rate, share, io), theirs in reference.groupby(["rate", "io_share", "io_machines"]):
        # They cut lengths down to whole milliseconds: 0.5 ms off the mean, and as much more room under the deadline.
        cut = {"mean_length": 0.1995, "length_cv": 0.02 / 0.1995, "deadline": 0.2505}
        workload = js.Workload(float(rate), jobs=8000, mix={"io": share, "compute": 1 - share}, **cut)
        ours = js.compare(
            list(theirs["policy"]), workload, js.Fleet.of(io=int(io), compute=int(10 - io)), breakdown=False
        )
        for row in theirs.to_dict("records"):
            for name in ("success_rate", "mean_response", "utilization"):
                # Their figures are rounded to four decimals.
                error = math.hypot(row[f"{name}_se"], ours[row["policy"]][f"{name}_ci"] / 2, 5e-5)
                scores.append((ours[row["policy"]][name] - row[name]) / error)
    assert len(scores) == 135
    assert np.abs(scores).max() < 4
    assert np.sqrt(np.mean(np.square(scores))) < 1.5
