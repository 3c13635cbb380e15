"""The event engine against a plain float64 loop, job by job, and against the formula for processor sharing."""

from collections import Counter
from dataclasses import replace
from itertools import count

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.outcome import STATUS
from jaxsched.dispatch.simulate import simulate
from tests.dispatch.event_cases import FEATURES, MACHINES, random_case
from tests.dispatch.plain_events import Run

RULES = ("in turn, usable or not", "fewest jobs", "earliest finish", "quickest lately")
LEANING = 1 + np.arange(MACHINES) / 64  # so that no two costs are equal but for rounding


def costs(seen):
    """Of each rule but the first. Between them they read all that the balancer keeps for a policy."""
    hurry = 1 / (1 + abs(seen.deadline) + seen.gap)
    lately = seen.peak_response + seen.mean_response * seen.finished + hurry * seen.unfinished
    return [seen.unfinished, (seen.wait + seen.execution) * LEANING, (lately + 0.1) * LEANING]


def act(rule, turn, seen, key):
    return turn + 1, jnp.stack([turn % MACHINES, *map(seen.lowest, costs(seen))])[rule]


def plain_policy(rule):
    turns = count()
    if rule == 0:
        return lambda seen: next(turns) % MACHINES
    return lambda seen: np.argmin(np.where(seen.usable, costs(seen)[rule - 1], np.inf))


def agree(seed, features, on_grid=False, streams=2, **traits):
    """Run one case both ways, and return the plain loop's run."""
    (trace, fleet), rule = random_case(seed, features, on_grid), seed % len(RULES)
    policy = js.Policy(act, lambda *_: jnp.int32(0), np.int32(rule), tracks_jobs=True, **traits)
    (totals,) = simulate([policy], trace, fleet, RunConfig(streams=streams, seed=seed, recorded=2))
    plain, case = Run(trace, fleet, plain_policy(rule), seed, 1, **traits), f"seed {seed}, {RULES[rule]}, {fleet!r}"

    machine, status, wait, execution = zip(*plain.fates, strict=True)
    found = type(totals.outcomes)(*(column[:, 1] for column in totals.outcomes))
    assert [STATUS[index] for index in found.status] == list(status), case
    np.testing.assert_array_equal(found.machine, machine, case)
    np.testing.assert_array_equal(totals.details["attempts"][:, 1], np.add(plain.retries, 1), case)
    np.testing.assert_allclose([found.wait, found.execution], [wait, execution], 1e-5, 1e-4, err_msg=case)

    usage = {"machine_seconds": plain.machine_seconds, "cost": plain.price_seconds / 3600, "energy": plain.joules}
    usage |= {"busy": plain.busy_slot_seconds, "slot_seconds": plain.slot_seconds, "retries": sum(plain.retries)}
    usage |= {cause.replace(" ", "_"): status.count(cause) for cause in STATUS[1:]}
    assert {name: totals.sums[name][1] for name in usage} == pytest.approx(usage, rel=1e-5), case
    return plain


def fates(runs):
    return Counter(fate[1] for run in runs for fate in run.fates)


@pytest.mark.optimised
@pytest.mark.parametrize("streams", [2, pytest.param(16, marks=pytest.mark.slow)], ids=["one lane", "in lanes"])
def test_all_features_together(streams):
    runs = [agree(seed, FEATURES, streams=streams, panic_threshold=(0.01, 0.5)[seed % 3 > 0]) for seed in range(40)]
    assert min(fates(runs)[status] for status in STATUS) > 50 and sum(sum(run.retries) for run in runs) > 500


@pytest.mark.slow
def test_events_at_the_same_moment_are_taken_in_the_documented_order():
    exact = [feature for feature in FEATURES if feature not in ("shared", "random_outages")]
    assert len(fates(agree(seed, exact, on_grid=True, draws_full=True) for seed in range(60))) == len(STATUS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("features", "losses"),
    [
        ("shared", set()),
        ("max_jobs priority", set()),
        ("priority queue_limit timeout", {"rejected", "timed out"}),
        ("outages random_outages", {"failed"}),
        ("shared client_timeout timeout", {"timed out"}),
        ("queue_limit retries", {"rejected"}),
        ("schedule", set()),
        ("shared target zero drain_limit breaker", {"failed", "rejected"}),
    ],
)
def test_a_few_features_at_a_time(features, losses):
    """The engine compiles only the parts that a fleet uses, so these run other code than the mixture does."""
    assert set(fates(agree(seed, features.split()) for seed in range(16))) == {"completed", *losses}


@pytest.mark.parametrize("lengths", ["normal", "exponential", "lognormal"])
def test_shared_cores_follow_the_processor_sharing_formula(lengths):
    """In an M/G/1 queue with processor sharing, a job takes length / (1 - load) on average, whatever the lengths."""
    workload = js.Workload(rate=3.5, jobs=8000, mix={"": 1}, lengths=lengths, mean_length=0.2, deadline=None)
    fleet = js.Fleet([js.Group(1, discipline="shared")])
    for load in (0.4, 0.7):
        (row,) = js.compare("round-robin", replace(workload, rate=load / 0.2), fleet, breakdown=False).rows
        assert row["mean_response"] == pytest.approx(0.2 / (1 - load), abs=2 * row["mean_response_ci"])
        assert row["mean_response_ci"] < 0.04 * row["mean_response"]
