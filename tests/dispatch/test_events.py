"""The event engine beside the FIFO engine, and what must hold on any fleet. Numbers are traced, so cases share code."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsched as js
from jaxsched.api.policies import load_policies
from jaxsched.dispatch import event_blocks
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engines.choice import engine_for
from jaxsched.dispatch.engines.engine import COMPLETED, FAILED, REJECTED, TIMED_OUT
from jaxsched.dispatch.engines.fifo import Fifo
from jaxsched.dispatch.machines import fleet_arrays
from jaxsched.dispatch.model.checks import TooManyJobs
from jaxsched.dispatch.rollout import Carry, run_to_end
from jaxsched.dispatch.simulate import simulate

BUSY = js.Workload(rate=30, jobs=1100, lengths="exponential")
WATTS = {"idle_watts": 90, "busy_watts": 240}
UNLIKE = js.Fleet([js.Group(3, "io", slots=2, **WATTS), js.Group(2, "compute", 1.5, price=3, **WATTS)])
LIMITED = replace(UNLIKE, queue_limit=2, timeout=0.5)
SHARED = js.Fleet([js.Group(7, discipline="shared")])
CONFIG = RunConfig(streams=2, seed=3, recorded=2)


def run(policy, fleet, workload=BUSY, config=CONFIG, **more):
    return simulate(load_policies(policy), workload, fleet, config, **more)[0]


def on_events(fleet):
    """The same fleet, with a priority that no job has."""
    return replace(fleet, priority={"absent": 1})


def troubled(load=1, queue_limit=3, timeout=0.6, max_jobs=4, mtbf=20, silent=True, cancels=False, retries=2):
    """A fleet that uses every part of the engine."""
    groups = [
        js.Group(4, discipline="shared", speed=1 / load, max_jobs=max_jobs, mtbf=mtbf, mttr=2, **WATTS),
        js.Group(4, slots=2, speed=1 / load, max_jobs=max_jobs + 2, **WATTS),
    ]
    return js.Fleet(
        groups,
        queue_limit=queue_limit,
        timeout=timeout,
        priority={"io": 1},
        outages=[js.Outage(start=5, duration=4, count=8), js.Outage(start=20, machine=5)],
        detection_delay=1,
        silent_outages=silent,
        client=js.Client(timeout=1, cancels=cancels, retries=retries, backoff=0.1, jitter=0.5, budget=0.2),
        autoscale=js.Autoscale(target=0.7, period=2, stabilization=6, startup=1, schedule=[[0, 2], [15, 6]], repeat=25),
    )


def assert_same_jobs(ours, theirs):
    status = COMPLETED if theirs.outcomes.status is None else theirs.outcomes.status
    np.testing.assert_array_equal(ours.outcomes.machine, theirs.outcomes.machine)
    np.testing.assert_array_equal(ours.outcomes.status, status)
    np.testing.assert_allclose(ours.outcomes.wait, theirs.outcomes.wait, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(ours.outcomes.execution, theirs.outcomes.execution, rtol=1e-5, atol=1e-6)
    assert ours.sums.keys() == theirs.sums.keys()
    for name, values in theirs.sums.items():
        np.testing.assert_allclose(ours.sums[name], values, rtol=1e-4, err_msg=name)


def assert_identical(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_a_fleet_gets_the_fifo_engine_whenever_that_can_serve():
    assert isinstance(engine_for(BUSY, replace(LIMITED, client=js.Client(), priority={"io": 0})), Fifo)
    assert not isinstance(engine_for(BUSY, on_events(LIMITED)), Fifo)


@pytest.mark.parametrize(
    ("policy", "config"),
    [("peak-ewma", CONFIG), ("two-choices", replace(CONFIG, random_ties=True, estimate_error=0.3))],
    ids=["counts and responses", "backlogs from estimates"],
)
def test_on_a_fifo_fleet_it_gives_the_fifo_engines_results_job_by_job(policy, config):
    expected = run(policy, LIMITED, config=config)
    assert expected.sums["rejected"].min() > 0
    assert expected.sums["timed_out"].min() > 0
    assert_same_jobs(run(policy, on_events(LIMITED), config=config), expected)


@pytest.mark.slow
@pytest.mark.parametrize("policy", [*js.POLICIES, lambda seen: seen.lowest(seen.backlog)])
def test_so_it_does_for_every_policy_and_behind_a_cap_that_is_never_reached(policy):
    capped = replace(UNLIKE, groups=[replace(group, max_jobs=10**6) for group in UNLIKE.groups])
    assert_same_jobs(run(policy, capped), run(policy, UNLIKE))


@pytest.mark.short
@given(
    st.builds(
        troubled,
        load=st.sampled_from([0.3, 1, 4]),
        queue_limit=st.integers(0, 8),
        timeout=st.sampled_from([0.1, 1, 3]),
        max_jobs=st.integers(1, 8),
        mtbf=st.sampled_from([1, 30]),
        silent=st.booleans(),
        cancels=st.booleans(),
        retries=st.integers(1, 4),
    ),
    st.integers(0, 1000),
)
def test_every_job_ends_once_and_is_counted_by_its_cause(fleet, seed):
    counts = []
    totals = run("least-request", fleet, config=replace(CONFIG, seed=seed), watch=counts.append)
    sums, outcomes, attempts = totals.sums, totals.outcomes, totals.details["attempts"]
    for name, status in ("rejected", REJECTED), ("timed_out", TIMED_OUT), ("failed", FAILED):
        np.testing.assert_array_equal(sums[name], (outcomes.status == status).sum(axis=0))
    lost = sums["rejected"] + sums["timed_out"] + sums["failed"]
    np.testing.assert_array_equal(totals.histogram.sum(axis=1) + lost, BUSY.jobs)
    assert (counts[-1].ended, counts[-1].lost) == (2 * BUSY.jobs, lost.sum())

    assert attempts.min() == 1
    assert attempts.max() <= 1 + fleet.client.retries
    np.testing.assert_array_equal(sums["retries"], (attempts - 1).sum(axis=0))
    assert sums["retries"].max() <= fleet.client.budget_burst + fleet.client.budget * BUSY.jobs
    assert outcomes.execution.max() <= fleet.client.timeout * (1 + 1e-5)
    assert (sums["busy"] > 0).all()
    assert (sums["busy"] <= sums["slot_seconds"]).all()
    assert (sums["machine_seconds"] <= fleet.machines * (sums["duration"] + sums["drain"]) * (1 + 1e-6)).all()
    assert (sums["energy"] <= WATTS["busy_watts"] * sums["machine_seconds"]).all()


def test_a_pool_that_fills_grows_and_shrinks_without_changing_a_result(monkeypatch):
    burst = js.Trace.of(np.arange(3500) / 20 * (np.arange(3500) > 40), BUSY.trace().length[np.arange(3500) % 1100])
    expected, rooms, resized = run("round-robin", SHARED, burst), [], event_blocks._resized
    monkeypatch.setattr(event_blocks, "CPU_ROOMS", (32, 4096))
    monkeypatch.setattr(event_blocks, "ACCELERATOR_ROOMS", (32, 4096))
    monkeypatch.setattr(
        event_blocks, "_resized", lambda engine, *more: rooms.append(engine.room) or resized(engine, *more)
    )
    assert_identical(run("round-robin", SHARED, burst), expected)
    assert set(rooms) == {32, 4096}


def test_a_stream_that_outgrows_the_largest_pool_is_refused(monkeypatch):
    monkeypatch.setattr(event_blocks, "MAX_HELD_JOBS", 4096)
    with pytest.raises(TooManyJobs, match="holds 4,096 unfinished jobs"):
        run("round-robin", SHARED, js.Trace.of(np.zeros(5000), np.ones(5000)))


def test_an_episode_with_too_little_room_rejects_the_rest_and_says_so():
    trace, (policy,) = js.Trace.of(np.zeros(20), np.ones(20)), load_policies("least-request")
    engine, machines = engine_for(trace, SHARED, policy=policy, room=14), fleet_arrays(SHARED, trace.types)
    idle, jobs = Carry(engine.init(machines, 1), None), trace.draw(0, np.zeros(1), 0, 20)
    (state, _), ended = jax.jit(lambda: run_to_end(engine, policy.act, None, machines, idle, jobs))()
    assert state.overflowed == 6
    assert ended.outcome.status[:, 0].tolist() == [COMPLETED] * 14 + [REJECTED] * 6
    np.testing.assert_array_equal(ended.outcome.response[:14], 2)


def test_float32_holds_for_a_day_long_job_that_shares_its_core_with_short_ones():
    arrival, short = np.linspace(0, 86_000, 20_001), 0.001
    trace = js.Trace.of(arrival, [86_400, *[short] * 20_000])
    response = run(lambda seen: 0 * seen.type, SHARED, trace).outcomes.response[:, 0]
    np.testing.assert_allclose(response[0], 86_400 + 20_000 * short, rtol=3e-7)
    np.testing.assert_allclose(response[1:], 2 * short, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rule",
    [
        lambda seen: jnp.argmin(seen.unfinished / jnp.arange(1, 8)[seen.type]),
        lambda seen: jnp.argsort(seen.unfinished)[0],
        lambda seen: jnp.argmin(jnp.eye(7) @ seen.unfinished.at[seen.type].add(0)),
    ],
    ids=["plain", "a sort", "a scatter and a product"],
)
def test_a_users_policy_runs_whatever_its_operations(rule):
    policy = js.Policy(lambda params, memory, seen, key: (memory, rule(seen)), tracks_jobs=True)
    assert_same_jobs(run(policy, SHARED), run("least-request", SHARED))


@pytest.mark.slow
def test_streams_in_one_block_or_beside_padded_machines_keep_their_results():
    alone = run("least-request", troubled())
    assert_identical(run("least-request", troubled(), config=replace(CONFIG, chunk=2, width=20)), alone)


@pytest.mark.slow
def test_dynamics_gives_each_job_the_outcome_that_a_run_does():
    workload = replace(BUSY, jobs=200)
    own, expected = js.dynamics(workload, SHARED), run("round-robin", SHARED, workload).outcomes

    def play(stream):
        def place(state, row):
            return own.step(state, *row)[0], own.observe(state, row[0]).gap

        state, gaps = jax.lax.scan(place, own.init(), (own.jobs(3, stream), jnp.arange(200) % 7))
        return own.outcomes(state), gaps

    outcomes, gaps = jax.jit(jax.vmap(play, out_axes=1))(jnp.arange(2))
    np.testing.assert_allclose(outcomes.response, expected.response, rtol=1e-5)
    np.testing.assert_allclose(gaps, workload.draw(3, np.arange(2), 0, 200).gap, rtol=1e-5)

    first = jax.tree.map(lambda field: field[0], own.jobs(3, 0))
    placed, nowhere = (jax.jit(own.step)(own.init(), first, machine)[1] for machine in (6, 7))
    assert np.isnan(placed.response)
    assert (nowhere.status, nowhere.response) == (REJECTED, np.inf)


@pytest.mark.parametrize("policy", ["random", "round-robin", "two-choices", "suitable"])
def test_a_rule_spreads_jobs_over_the_usable_machines_alone(policy):
    (rule,), usable = load_policies(policy), np.array([False, True, False, True, True])[:, None]
    streams = 3000
    each, machines = jnp.zeros(streams), jnp.zeros((5, streams))
    seen = js.Observation(
        *(each, each, each, each, each.astype(int) + 5, machines, machines, machines > 0, machines, machines),
        tiebreak=jnp.arange(5)[:, None] + machines.astype(int),
        usable=usable & (machines == 0),
    )._replace(backlog=jax.random.uniform(jax.random.key(0), machines.shape))
    last = jnp.resize(jnp.array([1, 3, 4]), streams)
    chosen = jax.jit(rule.act)(None, last, seen, jax.random.split(jax.random.key(1), streams))[1]
    np.testing.assert_allclose(np.bincount(chosen, minlength=5), 1000 * usable[:, 0], rtol=0.1)


@pytest.mark.slow
def test_the_accelerators_form_and_64_bit_mode_agree_with_the_cpus(as_on_a_gpu):
    config = replace(CONFIG, chunk=2)
    expected = run("peak-ewma", troubled(), config=config)
    with as_on_a_gpu():
        assert_same_jobs(run("peak-ewma", troubled(), config=config), expected)
    with jax.enable_x64(True):
        assert_same_jobs(run("peak-ewma", troubled(), js.Workload(**BUSY.settings()), config), expected)


@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda: js.Group(1, discipline="lifo"), "discipline"),
        (lambda: js.Group(1, max_jobs=0), "max_jobs"),
        (lambda: js.Group(1, mtbf=10), "mtbf needs mttr"),
        (lambda: js.Group(1, idle_watts=9, busy_watts=1), "busy_watts"),
        (lambda: replace(SHARED, outages=[js.Outage(start=0, machine=6, count=2)]), "machine 7 does not exist"),
        (lambda: js.Client(cancels=True), "cancels needs a timeout"),
        (lambda: js.Client(retry_on=["lost"]), "retry_on"),
        (lambda: js.Autoscale(target=60), "target"),
        (lambda: js.Autoscale(schedule=[[5, 1]]), "schedule"),
        (lambda: replace(SHARED, autoscale=js.Autoscale(target=0.5, min_machines=8)), "autoscale.min_machines"),
        (
            lambda: run("random", replace(SHARED, autoscale=js.Autoscale(target=0.5)), js.Workload(rate=1e-6)),
            "autoscale.period",
        ),
    ],
)
def test_a_bad_setting_gets_one_line_that_names_the_key(make, key):
    with pytest.raises(js.InputError, match=key) as refusal:
        make()
    assert "\n" not in str(refusal.value)
