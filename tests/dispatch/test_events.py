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
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine import blocks
from jaxsched.dispatch.engine.choice import engine_for
from jaxsched.dispatch.engine.fifo import Fifo
from jaxsched.dispatch.engine.outcome import FAILED, REJECTED, TIMED_OUT
from jaxsched.dispatch.model.checks import TooManyJobs
from jaxsched.dispatch.policies.haproxy_ring import shares
from jaxsched.dispatch.simulate import simulate
from tests.dispatch.combined import all_in_one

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
    guards = {"eject_after": 3, "eject_for": 2, "eject_interval": 1, "max_requests": 30, "max_active_retries": 9}
    guards["max_ejected_percent"] = 25
    return js.Fleet(
        groups,
        queue_limit=queue_limit,
        timeout=timeout,
        priority={"io": 1},
        outages=[js.Outage(start=5, duration=4, count=8), js.Outage(start=20, machine=5)],
        detection_delay=1,
        silent_outages=silent,
        client=js.Client(timeout=1, cancels=cancels, retries=retries, backoff=0.1, jitter=0.5, budget=0.2, **guards),
        autoscale=js.Autoscale(
            target=0.7, period=2, stabilization=6, startup=1, drain_limit=0.5, schedule=[[0, 2], [15, 6]], repeat=25
        ),
    )


def assert_same_jobs(ours, theirs):
    np.testing.assert_array_equal(ours.outcomes.machine, theirs.outcomes.machine)
    np.testing.assert_array_equal(ours.outcomes.status, theirs.outcomes.status)
    np.testing.assert_allclose(ours.outcomes.wait, theirs.outcomes.wait, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(ours.outcomes.execution, theirs.outcomes.execution, rtol=1e-5, atol=1e-6)
    for name, values in theirs.sums.items():
        np.testing.assert_allclose(ours.sums[name], values, rtol=1e-4, err_msg=name)


def assert_identical(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


def test_a_fleet_gets_the_fifo_engine_whenever_that_can_serve():
    assert isinstance(engine_for(BUSY, replace(LIMITED, client=js.Client(), priority={"io": 0}), held=1), Fifo)
    assert not isinstance(engine_for(BUSY, on_events(LIMITED), held=1), Fifo)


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


# An engine is compiled for what its policy reads and for the traits of a proxy, so one policy of each kind runs alone.
ALONE = ["round-robin", "least-request", "peak-ewma", "envoy-least-request", "haproxy-random", "scorer"]


@pytest.mark.slow
@pytest.mark.parametrize("policy", [*ALONE, lambda seen: seen.lowest(seen.backlog), "the others"])
def test_so_it_does_for_every_policy_and_behind_a_cap_that_is_never_reached(policy):
    others = [name for name in js.POLICIES if name not in ALONE]
    policies = all_in_one(others) if policy == "the others" else load_policies(policy)
    capped = replace(UNLIKE, groups=[replace(group, max_jobs=10**6) for group in UNLIKE.groups])
    for ours, theirs in zip(*(simulate(policies, BUSY, fleet, CONFIG) for fleet in (capped, UNLIKE)), strict=True):
        assert_same_jobs(ours, theirs)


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


@pytest.mark.slow
@pytest.mark.parametrize("fleet", [SHARED, js.Fleet.of(7)], ids=["shared cores", "the shortcut"])
def test_an_overloaded_fleet_outgrows_its_buffers_and_loses_no_job(monkeypatch, fleet):
    workload = replace(BUSY, rate=100)
    expected, capacities, advance = run("least-request", fleet, workload), set(), blocks.advance
    assert expected.histogram.sum() == 2 * workload.jobs
    monkeypatch.setattr(blocks, "LONE_CAPACITY", 32)
    monkeypatch.setattr(blocks, "advance", lambda *call: capacities.add(call[0].engine.capacity) or advance(*call))
    assert_identical(run("least-request", fleet, workload), expected)
    assert min(capacities) < 64 and max(capacities) > 700

    monkeypatch.setattr(blocks, "MAX_UNFINISHED_JOBS", 32)
    with pytest.raises(TooManyJobs, match="holds 32 unfinished jobs"):
        run("least-request", fleet, workload)


@pytest.mark.parametrize("fleet", [LIMITED, on_events(LIMITED)], ids=["the shortcut", "events"])
def test_the_warm_up_and_jobs_outside_the_window_run_but_do_not_count(fleet):
    whole = run("peak-ewma", fleet)
    part = run("peak-ewma", fleet, config=replace(CONFIG, warm_up=300, window=(0, 30), record_every=7))
    assert_identical(part.outcomes, jax.tree.map(lambda column: column[::7], whole.outcomes))
    for stream in range(2):
        arrival = BUSY.trace(CONFIG.seed, stream).arrival
        jobs = jax.tree.map(lambda column, stream=stream: column[:, stream], whole.outcomes)
        counted, start = (np.arange(BUSY.jobs) >= 300) & (arrival < 30), arrival[300]
        done, ends = counted & (jobs.status == 0), arrival + jobs.response
        expected = {
            "jobs": counted.sum(),
            "rejected": (counted & (jobs.status == REJECTED)).sum(),
            "wait": jobs.wait[done].sum(),
            "early_response": jobs.response[:700][done[:700]].sum(),
            "duration": arrival[-1] - start,
            "busy": np.clip(ends - start, 0, jobs.execution).sum(),
            "machine_seconds": 5 * (ends.max() - start),
        }
        assert {name: part.sums[name][stream] for name in expected} == pytest.approx(expected, rel=1e-5)
        assert part.histogram[stream].sum() == done.sum()


@pytest.mark.slow
def test_random_outages_start_as_they_go_on():
    flaky = js.Fleet([js.Group(8, mtbf=3000, mttr=1000)], detection_delay=1e6)
    totals = run("round-robin", flaky, js.Workload(jobs=1), RunConfig(streams=1000, recorded=1000))
    assert totals.sums["failed"].sum() <= 1  # the balancer knows which machines are down
    assert (totals.outcomes.machine > 0).mean() == pytest.approx(0.25, abs=0.04)


@pytest.mark.slow
def test_float32_holds_for_a_day_long_job_that_shares_its_core_with_short_ones():
    arrival, short = np.linspace(0, 86_000, 20_001), 0.001
    trace = js.Trace.of(arrival, [86_400, *[short] * 20_000])
    response = run(lambda seen: 0 * seen.type, SHARED, trace).outcomes.response[:, 0]
    np.testing.assert_allclose(response[0], 86_400 + 20_000 * short, rtol=3e-7)
    np.testing.assert_allclose(response[1:], 2 * short, rtol=1e-5)


FEWEST = js.Policy(lambda params, memory, seen, key: (memory, seen.lowest(seen.unfinished)), tracks_jobs=True)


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
    assert_same_jobs(run(policy, SHARED), run(FEWEST, SHARED))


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
    (rule,), usable = load_policies(policy), jnp.array([False, True, False, True, True])

    def choose(last, key):
        backlog, nothing = jax.random.uniform(key, (5,)), jnp.zeros(5)
        seen = js.Observation(
            0, 0, 0, 0, 5, backlog, nothing, nothing > 0, nothing, nothing, jnp.arange(5), usable=usable
        )
        return rule.act(None, last, seen, jax.random.fold_in(key, 99))[1]

    chosen = jax.jit(jax.vmap(choose))(jnp.tile(jnp.array([1, 3, 4]), 1000), jax.random.split(jax.random.key(1), 3000))
    np.testing.assert_allclose(np.bincount(chosen, minlength=5), 1000 * usable, rtol=0.1)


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


@pytest.mark.slow
def test_a_fleet_that_scales_to_zero_pays_for_nothing_and_holds_its_jobs_until_it_is_back():
    trace, scheduled = js.Trace.of([0, 5, 15, 29], np.ones(4)), js.Autoscale(schedule=[[0, 2], [10, 0], [20, 2]])
    totals = run("round-robin", js.Fleet([js.Group(2)], autoscale=scheduled), trace)
    assert (totals.outcomes.response[:, 0].tolist(), totals.sums["machine_seconds"][0]) == ([1, 1, 6, 1], 40)

    # The first period is busy and the second idle. The job at 100 then waits for a start-up.
    woken = js.Autoscale(target=0.5, min_machines=0, initial=1, stabilization=0, startup=7)
    totals = run("round-robin", js.Fleet([js.Group(2)], autoscale=woken), js.Trace.of([0, 100], [1, 1]))
    assert (totals.outcomes.response[:, 0].tolist(), totals.sums["machine_seconds"][0]) == ([1, 8], 30 + 8)


@pytest.mark.slow
@pytest.mark.parametrize(("busy", "machines"), [(0.5, 1), (0.668, 1), (0.672, 2)])
def test_the_autoscaler_reads_whole_percents_of_the_request(busy, machines):
    """Half a slot is requested, so full machines read 200%. It acts above 1.1 x 121%, and 133.6% reads as 133%."""
    fleet = js.Fleet([js.Group(4)], autoscale=js.Autoscale(target=1.21, request=0.5, initial=1, period=10))
    totals = run("round-robin", fleet, js.Trace.of([0, 19], [10 * busy, 0]))
    assert totals.sums["machine_seconds"][0] == 10 + 9 * machines


@pytest.mark.slow
def test_envoy_panics_when_under_half_of_the_machines_are_healthy():
    def failed(policy, down):
        fleet = js.Fleet([js.Group(10)], outages=[js.Outage(start=0, count=down)])
        return run(policy, fleet, replace(BUSY, rate=1)).sums["failed"].mean() / BUSY.jobs

    assert failed("envoy-least-request", 5) == 0
    assert failed("envoy-least-request", 6) == pytest.approx(0.6, abs=0.06)


@pytest.mark.slow
def test_haproxys_random_queues_a_job_for_a_full_machine_though_another_is_idle():
    """One of two machines stays full. A job that draws it twice waits until the other has served a later job."""
    trace = js.Trace.of(np.arange(2000.0), [1e6] + [0.01] * 1999)
    outcomes = run("haproxy-random", js.Fleet([js.Group(2, max_jobs=1)]), trace).outcomes
    assert (outcomes.wait[:, 0] > 0).mean() == pytest.approx(shares(2)[outcomes.machine[0, 0]] ** 2, abs=0.03)


@pytest.mark.slow
def test_envoys_limit_on_ejections_counts_the_machine_that_would_go():
    """Every fourth job is sent to a dead machine until that is ejected, which takes a limit of a quarter."""
    trace, dead = js.Trace.of(np.arange(40) / 2, np.full(40, 0.1)), [js.Outage(start=0.25, machine=1)]

    def failed(percent):
        client = js.Client(eject_after=2, max_ejected_percent=percent)
        fleet = js.Fleet([js.Group(4)], outages=dead, detection_delay=100, client=client)
        return js.compare("round-robin", trace, fleet).rows[0]["failed"]

    assert failed(25) == 2
    with pytest.warns(js.InputWarning, match="allows no ejection"):
        assert failed(24) == 10
