"""Which engine a run gets, which of its parts are compiled, and how its tables grow."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from jaxsched.dispatch.analysis.load import check_suited
from jaxsched.dispatch.engine.cores import Cores
from jaxsched.dispatch.engine.discipline import Discipline
from jaxsched.dispatch.engine.events import Events
from jaxsched.dispatch.engine.fifo import Fifo
from jaxsched.dispatch.engine.llm.discipline import Replicas
from jaxsched.dispatch.engine.loop import Engine
from jaxsched.dispatch.engine.view import View
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import JobFields, Source, power_of_two
from jaxsched.errors import InputError

# Rows beyond a power of two: a step may take two, and tables that far apart do not collide in a CPU's cache.
SPARE_ROWS = 16


def engine_for(
    source: Source,
    fleet: Fleet,
    *,
    held: int,
    estimates: bool = False,
    tracks_jobs: bool = False,
    reads: Collection[str] = Observation._fields,
    keeps_jobs: bool = True,
    of_tasks: bool = False,
) -> Engine:
    """The cheapest engine that runs the jobs of `source` on `fleet`, with a capacity for `held` attempts at once.

    Of the observation's fields, only those that a policy `reads` are sure to be right. With `keeps_jobs` a job that
    ends has all its fields. With `of_tasks` it is to run the tasks of the jobs, inside `Workflows`.
    """
    if source.graphs and not of_tasks:
        raise InputError(
            "these jobs have widths, estimates or several tasks, which only compare, size, sweep and the agent `queue` "
            "take; --no-widths reads a log without the first two"
        )
    check_suited(source, fleet)
    view = View(
        tracks_jobs=tracks_jobs,
        backlogs="backlog" in reads and not fleet.is_llm,
        counts=tracks_jobs and "unfinished" in reads,
        responses=tracks_jobs and any(name in reads for name in ("finished", "mean_response", "peak_response")),
    )
    fields = JobFields(estimates, source.has_tokens, bool(source.sharing), of_tasks)
    capacity = power_of_two(held) + SPARE_ROWS
    if fleet.needs_events or source.concurrency or of_tasks:
        discipline: Discipline = Replicas() if fleet.is_llm else Cores()
        one_deadline = type(source) is Workload and not of_tasks
        return Events(capacity, fleet.most_slots, fields, view, discipline, keeps_jobs, one_deadline)
    has_queues = view.counts or view.responses or fleet.queue_limit is not None
    return Fifo(capacity if has_queues else 0, fleet.most_slots, fields, view)


def most_held(fleet: Fleet, jobs: int) -> int:
    """The most attempts that a stream of so many `jobs` can hold at once."""
    client = fleet.client
    if client and client.retries:
        return jobs * (1 + client.retries if client.timeout and not client.cancels else 1)
    if fleet.queue_limit is None:
        return jobs
    on_machines = sum(group.count * (group.slots + fleet.queue_limit) for group in fleet.groups)
    return min(jobs, on_machines + fleet.queue_limit + 1)


def grown(states: Any, like: Any) -> Any:
    """On the host, `states` [streams, ...] for an engine of greater capacity, whose state for one stream is `like`."""

    def grow(old: Any, new: Any) -> Any:
        more = [(0, size - before) for size, before in zip(new.shape, old.shape[1:], strict=True)]
        return old if old.shape[1:] == new.shape else np.pad(old, [(0, 0), *more])

    return jax.tree.map(grow, states, like)
