"""What every policy must do, what each one does, and users' own."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsched as js
from jaxsched.api.policies import load_policies
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.simulate import simulate
from tests.dispatch.combined import all_in_one
from tests.dispatch.peers import plain_loop

pytestmark = pytest.mark.filterwarnings("ignore:queues grow")

SMALL = js.Workload(jobs=1500)
MIXED = js.Fleet([js.Group(2, "io", 1.3, slots=2), js.Group(3, "compute", 0.9)], timeout=1.0)


def machines(policy, workload, fleet, **options):
    return (
        js.compare(policy, workload, fleet, records=True, **{"streams": 1} | options)
        .table("jobs")["machine"]
        .to_numpy()
    )


def shares(*arguments, **options):
    chosen = machines(*arguments, **options)
    return np.bincount(chosen, minlength=arguments[2].machines) / len(chosen)


@pytest.mark.parametrize("name", ["triage", "peak-ewma", pytest.param("every policy", marks=pytest.mark.slow)])
def test_neither_chunks_nor_padding_change_a_policys_numbers(name):
    policies = all_in_one(js.POLICIES) if name == "every policy" else load_policies(name)
    options = RunConfig(streams=5, seed=3, random_ties=True, estimate_error=0.2, recorded=5)
    configs = options, dataclasses.replace(options, chunk=2, width=16)
    for whole, cut in zip(*(simulate(policies, SMALL, MIXED, config) for config in configs), strict=True):
        assert whole.sums["work"].min() > 0
        assert len(set(whole.sums["work"])) == 5
        for total in whole.sums:
            np.testing.assert_array_equal(whole.sums[total], cut.sums[total])
        np.testing.assert_array_equal(whole.histogram, cut.histogram)


@pytest.mark.slow
def test_other_policies_change_nothing_and_another_seed_does():
    alone = js.compare("random", SMALL, streams=9, chunk=2)["random"]
    together = js.compare(["two-choices", "random", "earliest"], SMALL, streams=9, chunk=2)["random"]
    other = js.compare("random", SMALL, streams=9, chunk=2, seed=1)["random"]
    for name in ("success_rate", "mean_response", "p99_response", "utilization"):
        assert alone[name] == together[name] != other[name]


@pytest.mark.parametrize("name", ["earliest", "suitable", "earliest-finish", "least-request", "scorer"])
def test_simultaneous_jobs_go_one_to_each_idle_machine(name):
    trace = js.Trace.of(np.full(4, 1.7e9), np.ones(4), deadline=1.5)
    assert sorted(machines(name, trace, js.Fleet.of(4))) == [0, 1, 2, 3]


@pytest.mark.slow
def test_one_machine_serves_under_every_policy():
    rows = js.compare(all_in_one(js.POLICIES), js.Trace.of([0, 1, 1], [2, 0, 1], deadline=2), js.Fleet.of(1)).rows
    assert {(row["mean_response"], row["success_rate"]) for row in rows} == {(5 / 3, 1)}


SPARSE = js.Trace.of(np.arange(4000) * 10.0, np.ones(4000))


def test_ties_go_to_the_lowest_index_unless_random():
    assert shares("earliest-finish", SPARSE, js.Fleet.of(4))[0] == 1
    np.testing.assert_allclose(shares("earliest-finish", SPARSE, js.Fleet.of(4), random_ties=True), 0.25, atol=0.03)


def test_random_is_uniform_and_two_choices_draws_distinct_machines():
    np.testing.assert_allclose(shares("random", SPARSE, js.Fleet.of(4)), 0.25, atol=0.03)
    np.testing.assert_allclose(shares("two-choices", SPARSE, js.Fleet.of(4)), 0.25, atol=0.03)
    # Two distinct draws among two machines see both, and so find the earliest.
    busy = js.Workload(rate=8, jobs=500, mix={"job": 1}, lengths="exponential")
    both = js.compare(["two-choices", "earliest"], busy, js.Fleet.of(2), streams=2, breakdown=False)
    assert both["two-choices"]["mean_response"] == pytest.approx(both["earliest"]["mean_response"], rel=1e-6)


def test_sensible_is_proportional_to_inverse_response():
    fleet = js.Fleet([js.Group(1, speed=speed) for speed in (1, 2, 3, 4)])
    np.testing.assert_allclose(shares("sensible", SPARSE, fleet), [0.1, 0.2, 0.3, 0.4], atol=0.03)


def test_triage_agrees_with_a_plain_loop_and_beats_earliest_finish_on_a_skewed_load():
    trace = js.Workload(mix={"io": 0.9, "compute": 0.1}, jobs=3000).trace()
    result = js.compare(["triage", "earliest-finish"], trace, js.Fleet.of(io=5, compute=5), records=True)
    match = trace.type[:, None] == np.repeat([0, 1], 5)
    expected, _ = plain_loop(trace.arrival, trace.length[:, None] * np.where(match, 1, 2), match, "triage", 0.25)
    np.testing.assert_array_equal(result.table("jobs").query("policy == 'triage'")["machine"], expected)
    assert result["triage"]["success_rate"] > result["earliest-finish"]["success_rate"] + 0.2


def test_weighted_round_robin_interleaves_by_capacity():
    fleet = js.Fleet([js.Group(1, speed=2, slots=2), js.Group(1, speed=2), js.Group(2)])
    turns = machines("weighted-round-robin", SPARSE, fleet).reshape(-1, 8)
    assert (np.sort(turns, axis=1) == [0, 0, 0, 0, 1, 1, 2, 3]).all()
    assert "000" not in "".join(map(str, turns.ravel()))


def test_peak_ewma_learns_to_avoid_a_slow_machine_from_finished_jobs_alone():
    fleet = js.Fleet([js.Group(1, speed=0.1, slots=50), js.Group(3, slots=50)])
    workload = js.Workload(rate=5, jobs=4000)
    assert shares("peak-ewma", workload, fleet)[0] < shares("least-request-2", workload, fleet)[0] / 2 < 0.125
    # Until a job finishes, nothing tells the slow machine from the others.
    burst = js.Trace.of(np.zeros(4000), np.ones(4000))
    np.testing.assert_allclose(shares("peak-ewma", burst, fleet), 0.25, atol=0.01)


@pytest.mark.slow
def test_noisy_estimates_hurt_only_policies_that_read_lengths():
    workload = js.Workload(rate=40, lengths="lognormal", jobs=3000)
    exact, noisy = (
        js.compare(["earliest-finish", "round-robin"], workload, js.Fleet.of(10), estimate_error=e) for e in (0, 1.5)
    )
    assert noisy["round-robin"]["mean_response"] == exact["round-robin"]["mean_response"]
    assert noisy["earliest-finish"]["mean_response"] > 1.1 * exact["earliest-finish"]["mean_response"]


@pytest.mark.slow
def test_users_policies_match_their_built_in_twins():
    def soonest(seen):
        return jnp.argsort(seen.response)[0]

    turns = js.Policy(
        lambda step, turn, seen, key: (turn + step, turn % 10), lambda params, machines: 0, 1, name="turns"
    )

    def fewest_in_turn(_, last, seen, key):
        return (seen.lowest(10 * seen.unfinished + (jnp.arange(10) - last - 1) % 10),) * 2

    fewest = js.Policy(fewest_in_turn, lambda params, machines: -1, name="fewest", tracks_jobs=True)
    dice = js.Policy(lambda _, memory, seen, key: (memory, jax.random.randint(key, (), 0, seen.machines)), name="dice")
    result = js.compare(
        [soonest, turns, fewest, dice, "earliest-finish", "round-robin", "least-request", "random"], SMALL
    )
    for own, built_in in (("soonest", "earliest-finish"), ("turns", "round-robin"), ("fewest", "least-request")):
        assert result[own]["mean_response"] == pytest.approx(result[built_in]["mean_response"], rel=1e-6)
    assert result["dice"]["success_rate"] == pytest.approx(result["random"]["success_rate"], abs=0.01)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda seen: seen.machines, "outside 0 to 9"),
        (lambda seen: -1, "outside 0 to 9"),
        (lambda seen: seen.lowest(seen.backlog * jnp.nan), "NaN"),
        (lambda seen: seen.backlog.min(), "one whole number"),
        (lambda seen: 0 if seen.backlog[0] > 0 else 1, "cannot be compiled"),
        (lambda seen: seen.unfinished.argmin(), "tracks_jobs"),
        (js.Policy(lambda params, memory, seen, key: (seen.backlog, 0), lambda params, machines: 0), "memory's shape"),
    ],
)
def test_a_faulty_policy_is_refused(policy, message):
    with pytest.raises(js.InputError, match=message):
        js.compare(policy, SMALL, streams=1)


def test_the_public_dynamics_run_under_vmap_and_scan_as_compare_does():
    model = js.dynamics(SMALL)

    def responses(seed, stream):
        def place(state, job):
            state, outcome = model.step(state, job, model.observe(state, job).backlog.argmin())
            return state, outcome.response

        return jax.lax.scan(place, model.init(), model.jobs(seed, stream))[1]

    theirs = js.compare("earliest", SMALL, streams=3, seed=4, records=True).table("jobs")["response"]
    np.testing.assert_allclose(jax.jit(jax.vmap(responses, (None, 0)))(4, jnp.arange(3)).ravel(), theirs, rtol=1e-5)


@pytest.mark.parametrize("machine", [-1, 10, 2**14 + 1])
def test_in_the_public_dynamics_a_machine_that_does_not_exist_is_never_a_success(machine):
    model = js.dynamics(js.Workload(jobs=2, deadline=None))
    job, step = jax.tree.map(lambda field: field[0], model.jobs()), jax.jit(model.step)
    state, outcome = step(model.init(), job, machine)
    assert not outcome.succeeded(job.deadline) and outcome.response == np.inf
    assert not model.observe(state, job).wait.any()
    assert step(state, job, 0)[1].succeeded(job.deadline)
