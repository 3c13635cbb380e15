"""The rule `shadow-price`: its three habits in states where they are plainly right, and what they gain."""

import jax
import numpy as np
import pytest

import jaxsched as js
from jaxsched.dispatch.policies.shadow_price import Averages, shadow_price

SKEWED = js.Workload(jobs=4000, mix={"io": 0.9, "compute": 0.1})


def choice(backlog, length, load, deadline=1.25, usable=True):
    """The first half of the machines match, and have this `load`; the others have 0.1. Earlier jobs took 1 s."""
    count = len(backlog)
    match, usable = np.arange(count) < count / 2, np.broadcast_to(usable, count)
    seen = js.Observation(
        *np.float32([length, deadline]),
        type=np.int32(0),
        gap=np.float32(0.2),
        machines=np.int32(count),
        backlog=np.where(usable, backlog, 1e30).astype("f"),
        execution=np.where(match, length, 2 * length).astype("f"),
        match=match & usable,
        speed=usable.astype("f"),
        slots=usable.astype("i"),
        tiebreak=np.arange(count, dtype="i"),
        usable=usable,
    )
    averages = Averages(*np.float32([1000, 0.2, 1, 0.25]), np.where(match, 0.2 * load, 0.02).astype("f"))
    averages, machine = jax.jit(shadow_price.act)(shadow_price.params, averages, seen, None)
    assert all(np.isfinite(field).all() for field in averages)
    return machine


def test_it_keeps_the_last_idle_machine_of_many_only_in_a_crowd():
    assert choice([0, 0.1, *np.linspace(0.4, 1, 23), *[0] * 25], 1, load=0.9) == 1
    assert choice([0, 0.1, *[0] * 48], 1, load=0.2) == 0


def test_a_late_job_leaves_the_type_that_is_in_demand():
    assert choice([0.5, 0.6, 0.7, 0.8, 0.9, 0.3, 0.3, 0.3, 0.3, 0.3], 1, load=0.9) >= 5


def test_under_overload_it_gives_up_a_long_job_and_not_a_short_one():
    backlog = [3, 3, 3, 3, 3, 0, 0, 0, 0, 0]
    assert choice(backlog, 15, load=2, deadline=20) >= 5 > choice([0, *backlog[1:]], 0.7, load=2)


def test_without_a_deadline_or_a_matching_machine_it_takes_the_earliest_finish():
    assert choice([0, 0.1, 0.9, 0.9, 1, 0, 0, 0, 0, 0], 1, load=0.9, deadline=np.inf) == 0
    assert choice([0, 0, 0, 0, 0, 9, 9, 0, 9, 9], 0.5, load=0.9, usable=np.arange(10) >= 5) == 7


def test_it_serves_one_machine_and_outlives_a_moment_with_none():
    assert choice([5], 1, load=2) == 0
    assert choice([0, 0, 0, 7], 1, load=0.9, usable=np.arange(4) == 3) == 3
    choice([0] * 4, 1, load=0.9, usable=False)  # any answer will do, but the averages must stay finite


@pytest.mark.slow
def test_it_is_well_ahead_of_triage_on_the_skewed_load_at_any_time_scale():
    ours, triage = js.compare(["shadow-price", "triage"], SKEWED, streams=8, breakdown=False).rows
    assert ours["success_rate"] > triage["success_rate"] + 0.02
    assert ours["mean_response"] < 1.08 * triage["mean_response"]
    slower = js.Workload(25 / 1024, 4000, SKEWED.mix, 0.25 * 1024, mean_length=0.2 * 1024)
    (scaled,) = js.compare("shadow-price", slower, streams=8, breakdown=False).rows
    assert scaled["success_rate"] == ours["success_rate"]


@pytest.mark.slow
@pytest.mark.parametrize("deadline", [2, 60])
def test_a_deadline_that_no_job_comes_near_costs_no_response_time(deadline):
    loose = js.Workload(jobs=4000, mix=SKEWED.mix, deadline=deadline)
    rows = js.compare(["shadow-price", "triage"], loose, streams=8, breakdown=False).rows
    assert rows[0]["success_rate"] == 1 and rows[0]["mean_response"] == pytest.approx(rows[1]["mean_response"])
