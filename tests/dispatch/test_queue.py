"""The central queue and task graphs, job by job against a plain loop, SimPy and formulas."""

import math

import numpy as np
import pytest
import simpy

from eval.peers.easy import easy_starts
from jaxsched import Client, Fleet, Group, InputError, Outage, QueuePolicy, trace_of_tasks
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine import blocks
from jaxsched.dispatch.engine.outcome import STATUS
from jaxsched.dispatch.engine.tasks.queue import CHUNK
from jaxsched.dispatch.policies.queue import QUEUED
from jaxsched.dispatch.policies.registry import FIXED
from jaxsched.dispatch.simulate import simulate
from jaxsched.runtime.kernels.call import trying
from tests.dispatch.plain_queue import PlainTask, job_results, replay


def random_tasks(seed, jobs, most_tasks, widest, gap, users=False):
    """Whole seconds, so that ties are common and exact. Lengths are over 0, but for the last job's."""
    rng, tasks, arrival = np.random.default_rng(seed), [], 0
    for job in range(jobs):
        arrival, user, own = arrival + int(rng.exponential(gap)) * bool(job), rng.integers(4) if users else None, []
        for _ in range(rng.integers(1, most_tasks + 1)):
            length, late = int(rng.integers(1, 30)), int(rng.integers(40)) * (bool(own) and rng.random() < 0.2)
            width = int(rng.integers(1, widest + 1)) if rng.random() < 0.5 else 1
            parents = [other for other in own if rng.random() < 0.35]
            own.append(PlainTask(job, arrival + late, length, width, length + int(rng.integers(20)), user, parents))
        tasks += own
    return tasks


def as_trace(tasks):
    place = {task: index for index, task in enumerate(tasks)}
    columns = {
        name: [getattr(task, name) for task in tasks] for name in ("arrival", "length", "width", "estimate", "job")
    }
    user = None if tasks[0].user is None else [task.user for task in tasks]
    return trace_of_tasks(**columns, user=user, parents=[[place[one] for one in task.parents] for task in tasks])


def run(policy, trace, fleet, **config):
    policy = (QUEUED | FIXED).get(policy, policy)
    return simulate([policy], trace, fleet, RunConfig(**{"recorded": 1, "recorded_tasks": 1024} | config))[0]


def check(policy, tasks, fleet, **config):
    speeds = [group.speed for group in fleet.groups for _ in range(group.count * group.slots)]
    slots, client = fleet.most_slots, fleet.client or Client()
    downtimes = [(one.machine * slots + i, one.start, one.end) for one in fleet.downtimes() for i in range(slots)]
    replay(tasks, policy, speeds, downtimes, client.retries, client.backoff)
    totals = run(policy, as_trace(tasks), fleet, **config)
    found = zip(totals.outcomes.status[:, 0], totals.outcomes.response[:, 0].tolist(), strict=True)
    assert [(STATUS[status], response) for status, response in found] == job_results(tasks)
    if totals.schedule:
        _, waits, _, statuses = totals.schedule
        arrivals = {task.job: task.arrival for task in reversed(tasks)}
        for task, wait, status in zip(tasks, waits, statuses, strict=False):
            assert (None if status < 0 else STATUS[status]) == task.status
            assert task.status != "completed" or arrivals[task.job] + wait == task.start
    return totals


def slow(*policies):
    return [pytest.param(policy, marks=pytest.mark.slow) for policy in policies]


@pytest.mark.parametrize("policy", ["easy", *slow("fcfs", "shortest-first", "fair-share")])
def test_wide_jobs_agree_with_the_plain_loop(policy):
    for seed in range(12):
        tasks = random_tasks(seed, 150, 1, 13, 2 + seed, users=True)
        totals = check(policy, tasks, Fleet([Group(4, slots=3)]))
        done = [task for task in tasks if task.status == "completed"]
        assert totals.sums["rejected"] == totals.sums["too_large"] == sum(task.width == 13 for task in tasks)
        assert totals.sums["busy"] == sum(task.length * task.width for task in done)
        slowdowns = [max((task.end - task.arrival) / max(task.length, 10), 1) for task in done]
        assert totals.sums["bounded_slowdown"] == pytest.approx(sum(slowdowns))


@pytest.mark.parametrize(
    "policy", [pytest.param("least-work", marks=pytest.mark.optimised), *slow("critical-path", "fair-share")]
)
def test_wide_graphs_agree_with_the_plain_loop(policy):
    for seed in range(12):
        check(policy, random_tasks(seed, 40, 9, 8 + (seed % 4 == 0), 15 + 4 * seed), Fleet.of(8))


def test_heft_waits_for_faster_machines_as_the_plain_loop_does():
    fleet = Fleet([Group(1, speed=0.25), Group(1, speed=4), Group(1, speed=0.5), Group(1)])
    for seed in range(12):
        tasks = random_tasks(seed, 20, 9, 1, 10 + 3 * seed)
        for task, more in zip(tasks, np.random.default_rng(seed).permutation(256), strict=False):
            task.estimate += more / 256  # so that no two slots tie for a booking
        check("critical-path", tasks, fleet)


def test_a_fork_join_ends_as_under_the_heft_of_saga():
    """The ends were recorded from anrg-saga 2.0.2, by `saga_ends` in eval/quality/queues.py."""
    ends = [0.64516, 3.54839, 6.35945, 5.80645, 6.12903, 6.64516, 6.43463, 4.85569, 8.25806]
    length, parents = [2, 9, 4, 7, 1, 6, 3, 8, 5], [[], *[[0]] * 7, range(1, 8)]
    trace = trace_of_tasks([0] * 8 + [1], length, parents=parents)
    _, wait, execution, _ = run("critical-path", trace, Fleet([Group(1, speed=x) for x in (0.7, 1, 1.9, 3.1)])).schedule
    np.testing.assert_allclose((wait + execution)[:9], ends, atol=1e-5)


@pytest.mark.optimised
def test_outages_and_retries_on_unlike_machines_agree_with_the_plain_loop():
    failures = 0
    for seed in range(12):
        rng = np.random.default_rng(seed)
        outages = [Outage(machine=int(rng.integers(5)), start=40.0 * i + 7, duration=25.0) for i in range(14)]
        outages.append(Outage(machine=seed % 5, start=400.0))
        groups = [Group(2, speed=0.5, slots=2), Group(3, speed=2, slots=2)]
        fleet = Fleet(groups, outages=outages, client=Client(retries=1, backoff=3.0 * (seed % 2)))
        totals = check("easy", tasks := random_tasks(seed, 30, 5, 10, 25), fleet)
        assert totals.sums["retries"] == sum(task.retried for task in tasks) > 0
        failures += totals.sums["failed"]
    assert failures


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["easy", "least-work"])
def test_a_queue_of_several_chunks_agrees_with_the_plain_loop(policy):
    """With graphs and outages, for a fixed score and for one that changes."""
    outages = [Outage(machine=i % 5, start=40.0 * i + 7, duration=25.0) for i in range(14)]
    groups = [Group(2, speed=0.5, slots=2), Group(3, speed=2, slots=2)]
    fleet = Fleet(groups, outages=[*outages, Outage(machine=0, start=400.0)], client=Client(retries=1, backoff=3.0))
    check(policy, tasks := random_tasks(0, 160, 4, 10, 1), fleet)
    waited = [(task.ready, task.start) for task in tasks if task.start is not None and not task.retried]
    assert max(sum(ready <= now < start for ready, start in waited) for now, _ in waited) > 2 * CHUNK


@pytest.mark.slow
def test_tables_grow_and_are_updated_in_place(monkeypatch):
    monkeypatch.setattr(blocks, "FIRST_CAPACITY", 16)
    with trying() as trial:
        totals = check("easy", random_tasks(0, 12, 9, 4, 2), Fleet.of(4), streams=8)
    assert len(trial.built) > 1 and not any(module.copies for _, _, module in trial.built)
    assert len(set(totals.sums["wait"])) == 1


def test_fcfs_agrees_with_a_simpy_container():
    rng, starts = np.random.default_rng(0), {}
    arrival, length, width = rng.exponential(9, 500).cumsum(), rng.exponential(10, 500), rng.integers(1, 13, 500)
    clock = simpy.Environment()
    slots = simpy.Container(clock, 12, init=12)

    def job(number):
        yield clock.timeout(arrival[number])
        yield slots.get(width[number])
        starts[number] = clock.now
        yield clock.timeout(length[number])
        yield slots.put(width[number])

    for number in range(500):
        clock.process(job(number))
    clock.run()
    trace = trace_of_tasks(arrival, length, width=width, user=width)
    waits = run("fcfs", trace, Fleet([Group(4, slots=3)])).outcomes.wait[:, 0]
    np.testing.assert_allclose(waits, [starts[number] - arrival[number] for number in range(500)], atol=1e-4)


@pytest.mark.slow
def test_easy_agrees_with_another_loop_when_hundreds_of_jobs_run_and_wait():
    rng = np.random.default_rng(0)
    arrival, length = rng.integers(3, size=3000).cumsum() // 3, rng.integers(1, 200, 3000)
    width, estimate = rng.choice([1, 2, 40], 3000, p=[0.8, 0.17, 0.03]), length + rng.integers(100, size=3000)
    starts = easy_starts(*(column.tolist() for column in (arrival, length, width, estimate)), 400)
    trace = trace_of_tasks(arrival, length, width=width, estimate=estimate, user=width)
    waits = run("easy", trace, Fleet([Group(4, slots=100)])).outcomes.wait[:, 0]
    assert waits.tolist() == (starts - arrival).tolist() and waits.max() > 500


@pytest.mark.slow
def test_ready_tasks_go_to_a_dispatch_policy():
    """The machine with the least backlog is where one queue in order of arrival would start a task."""
    for seed in range(8):
        tasks = random_tasks(seed, 40, 9, 1, 15 + 4 * seed)
        for task in tasks:
            task.estimate = task.length
        replay(tasks, "fcfs", [1] * 4)
        responses = run("earliest-finish", as_trace(tasks), Fleet.of(4)).outcomes.response[:, 0]
        assert responses.tolist() == [response for _, response in job_results(tasks)]


def test_a_priority_beats_the_score_at_the_head_and_in_a_backfill():
    trace = trace_of_tasks([0, 1, 1, 1, 1], [10, 1, 5, 2, 8], width=[1, 2, 2, 1, 1], type=list("aabab"))
    waits = run("shortest-first", trace, Fleet([Group(2)], priority={"b": 1})).outcomes.wait[:, 0]
    assert waits.tolist() == [0, 14, 9, 15, 0]


def test_tasks_of_no_length_and_rows_in_any_order():
    trace = trace_of_tasks([5, 5, 5, 0], [4, 0, 3, 0], job="aaab", parents=[[1], [2], [], []], width=[1, 2, 1, 1])
    assert run("least-work", trace, Fleet.of(8)).outcomes.response[:, 0].tolist() == [0, 7]


@pytest.mark.parametrize(
    ("policy", "fleet", "message"),
    [
        ("round-robin", Fleet.of(4), "need up to 2 at once; choose from fcfs, easy.*--no-widths"),
        ("easy", Fleet([Group(4, discipline="shared")]), "does not model the fleet's discipline"),
        ("easy", Fleet([Group(4)], client=Client(timeout=1)), "does not model the fleet's timeout"),
        (QueuePolicy(lambda task: 1 if task.wait > 1 else 0), Fleet.of(4), "cannot be compiled.*jnp.where"),
        (QueuePolicy(lambda task: (task.wait, task.width)), Fleet.of(4), "one number"),
        (QueuePolicy(lambda task: task.width * math.nan), Fleet.of(4), "a waiting task a score of NaN"),
    ],
)
def test_what_does_not_suit_a_queue_is_refused(policy, fleet, message):
    with pytest.raises(InputError, match=message):
        run(policy, trace_of_tasks([0, 1], [1, 1], width=[2, 1]), fleet)
