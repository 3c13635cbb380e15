"""The bound on success, against brute force over every schedule and against the simulator."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsched
from jaxsched import Fleet, Group, Trace, Workload
from jaxsched.dispatch.analysis import bound, on_time
from jaxsched.dispatch.analysis.bound import success_bound

FLEETS = [
    Fleet.of(io=2, compute=1),
    Fleet.of(3),
    Fleet([Group(1, speed=1), Group(2, speed=2)]),
    Fleet([Group(2, "io"), Group(1, "compute")], timeout=1 / 32),
    Fleet.of(1),
]


def trace_of(seed, jobs, rate=25):
    """Times are in 128ths of a second, so that ties are common and sums are exact."""
    random = np.random.default_rng(seed)
    spread = random.choice([2, 4, 12])
    arrival, length = random.exponential(128 / rate, jobs).cumsum(), random.normal(25, spread, jobs).clip(0)
    deadline = random.choice([np.full(jobs, 32), np.full(jobs, 48), random.integers(16, 70, jobs)])
    kinds = random.choice(["io", "compute"], jobs, p=[0.8, 0.2])
    return Trace.of(arrival.round() / 128, length.round() / 128, kinds, deadline / 128)


def executions(trace, fleet):
    machines = [group for group in fleet.groups for _ in range(group.count)]
    return [
        [length / group.speed * (1 if group.type in (None, trace.types[kind]) else 2) for group in machines]
        for length, kind in zip(trace.length, trace.type, strict=True)
    ]


def brute_force(trace, fleet, may_turn_away):
    """The most deadlines met by any assignment of the jobs to machines."""
    choices = np.array(list(product(range(-may_turn_away, fleet.machines), repeat=trace.jobs)))
    rows, free, met = np.arange(len(choices)), np.zeros((len(choices), fleet.machines)), 0
    for machine, arrival, deadline, times in zip(
        choices.T, trace.arrival, trace.deadline, executions(trace, fleet), strict=True
    ):
        start = np.maximum(free[rows, machine], arrival)
        runs = (machine >= 0) & (start - arrival <= (np.inf if fleet.timeout is None else fleet.timeout))
        finish = start + np.array(times)[machine]
        free[rows[runs], machine[runs]] = finish[runs]
        met += runs & (finish - arrival <= deadline)
    return met.max()


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from(FLEETS), st.sampled_from([10, 25, 60]))
def test_it_is_the_best_of_all_schedules_that_may_turn_jobs_away(seed, fleet, rate):
    trace = trace_of(seed, 7, rate)
    found = success_bound(trace, fleet)
    assert found.exact
    assert 7 * found.shares.item() == pytest.approx(brute_force(trace, fleet, True))
    assert 7 * found.shares.item() >= brute_force(trace, fleet, False) - 1e-9


@pytest.mark.parametrize("seed", range(8))
def test_pruning_loses_nothing_on_longer_streams(seed):
    trace, fleet = trace_of(seed, 20, 18), Fleet.of(3)

    @cache
    def most(job, free):
        if job == trace.jobs:
            return 0
        arrival = trace.arrival[job]
        free = tuple(max(time, arrival) for time in free)
        placed = [(*free[:i], time + trace.length[job], *free[i + 1 :]) for i, time in enumerate(free)]
        in_time = [times for i, times in enumerate(placed) if times[i] <= arrival + trace.deadline[job]]
        return max([most(job + 1, free), *(1 + most(job + 1, tuple(sorted(times))) for times in in_time)])

    assert 20 * success_bound(trace, fleet).shares.item() == pytest.approx(most(0, (0, 0, 0)))


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(on_time, "MOST_MACHINES", 0), (on_time, "MOST_STATES", 2), (bound, "LONGEST_RUN", 4)],
)
def test_past_its_limits_it_is_still_a_bound(module, limit, value, monkeypatch):
    cases = [(trace_of(seed, 10, 60), fleet) for seed in range(6) for fleet in FLEETS]
    best = np.array([success_bound(*case).shares.item() for case in cases])
    monkeypatch.setattr(module, limit, value)
    relaxed = [success_bound(*case) for case in cases]
    shares = np.array([found.shares.item() for found in relaxed])
    assert (shares >= best).all() and shares.mean() < 0.9
    for found, above in zip(relaxed, shares - best, strict=True):
        assert found.excess is None or above <= found.excess


def test_with_no_slack_and_equal_lengths_it_is_erlangs_loss_formula():
    # Taking every job that finds a machine idle is then the best schedule, and Erlang B gives its loss.
    loss = 1.0
    for machines in range(1, 5):
        loss = 4 * loss / (machines + 4 * loss)
    found = success_bound(Workload(20, 2000, {"io": 1}, deadline=0.2, length_cv=0), Fleet.of(4), streams=8)
    assert found.shares.mean() == pytest.approx(1 - loss, abs=0.01)


def test_an_overloaded_fleet_with_long_deadlines_is_bounded_by_its_capacity():
    found = success_bound(Workload(400, 4000, {"io": 1}, deadline=1, length_cv=0), Fleet.of(40), streams=2)
    np.testing.assert_allclose(found.shares, 40 / 0.2 * (10 + 1) / 4000, atol=0.02)
    assert not found.exact and "relaxation" in found.note


@pytest.mark.filterwarnings("ignore:queues grow")
@pytest.mark.parametrize(
    ("workload", "fleet", "exact", "within"),
    [
        (Workload(jobs=500), Fleet.of(io=5, compute=5), True, 0.04),
        (Workload(jobs=500, mix={"io": 0.9, "compute": 0.1}), Fleet.of(io=5, compute=5), True, 0.06),
        (
            Workload(45, 500, lengths="lognormal"),
            Fleet([Group(3, slots=2), Group(2, speed=3)], timeout=0.1),
            False,
            0.3,
        ),
    ],
)
def test_no_policy_passes_it_on_any_stream(workload, fleet, exact, within):
    found = success_bound(workload, fleet, streams=4, seed=3)
    streams = jaxsched.compare("triage", workload, fleet, streams=4, seed=3, breakdown=False).table("streams")
    gap = found.shares - streams["success_rate"]
    assert found.exact == exact and gap.min() >= 0 and gap.mean() < within
    assert success_bound(workload.trace(3, 2), fleet).shares.item() == pytest.approx(found.shares[2])


def test_jobs_that_cannot_fail_or_cannot_succeed():
    trace = Trace.of([0, 0, 0, 1e7], [5, 0, 2, 1], deadline=[np.inf, 0, 1, 1])
    assert success_bound(trace, Fleet.of(1)).shares.item() == 0.75
    assert success_bound(Trace.of([0], [2], deadline=1), Fleet.of(1)).shares.item() == 0


def test_refusals():
    with pytest.raises(jaxsched.InputError, match="needs a deadline"):
        success_bound(Workload(deadline=None), Fleet.of(1))
    with pytest.raises(jaxsched.InputError, match="at most 4,000,000 jobs in all, not 6,400,000; lower --streams"):
        success_bound(Workload(jobs=100_000), Fleet.of(1))
