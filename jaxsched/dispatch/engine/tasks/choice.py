"""The engine and the arrays for jobs with tasks and for queue policies, and the refusal of what does not suit them."""

from dataclasses import MISSING, fields
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.choice import SPARE_ROWS, engine_for
from jaxsched.dispatch.engine.loop import Engine
from jaxsched.dispatch.engine.tasks.arrays import LEAST_ROWS, TaskArrays, graph_arrays, pooled
from jaxsched.dispatch.engine.tasks.central import Central
from jaxsched.dispatch.engine.tasks.scheduler import Scheduler
from jaxsched.dispatch.engine.tasks.workflows import Workflows
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.machines import per_machine, slowdowns
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.policies.queue import CHANGING, QUEUED, QueuePolicy, Task
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import JobFields, Source, power_of_two
from jaxsched.errors import InputError

# The keys of a fleet that mean something to a central queue, by the table that they are in.
FLEET_KEYS = ("groups", "slowdown", "priority", "outages", "zones", "client")
GROUP_KEYS = ("type", "speed", "slots", "price", "mtbf", "mttr", "idle_watts", "busy_watts")
CLIENT_KEYS = ("retries", "retry_on", "backoff", "max_backoff", "jitter")


def has_tasks(policy: Policy, source: Source) -> bool:
    return source.graphs is not None or isinstance(policy, QueuePolicy)


def unqueued_keys(fleet: Fleet) -> list[str]:
    """The keys that the fleet sets, and that a central queue does not model."""
    tables: list[tuple[Any, Any]] = [(fleet, FLEET_KEYS), *((group, GROUP_KEYS) for group in fleet.groups)]
    return [
        field.name
        for table, allowed in tables + [(fleet.client, CLIENT_KEYS)] * bool(fleet.client)
        for field in fields(table)
        if field.name not in allowed and field.default not in (MISSING, getattr(table, field.name))
    ]


def check_tasks(policy: Policy, source: Source, fleet: Fleet) -> None:
    if source.concurrency and has_tasks(policy, source):
        raise InputError("--concurrency is for single jobs and dispatch policies; give these jobs a --rate")
    if isinstance(policy, QueuePolicy):
        if keys := unqueued_keys(fleet):
            raise InputError(
                f"{policy.name} keeps a central queue, which does not model the fleet's {keys[0]}; leave that out, or "
                "name a dispatch policy such as least-request (and pass --no-widths, if tasks are wide)"
            )
    elif source.graphs and (widest := source.graphs.widest.max()) > 1:
        raise InputError(
            f"{policy.name} gives each job one slot, and these need up to {widest:,} at once; choose from "
            f"{', '.join(QUEUED)} or a QueuePolicy of your own, or pass --no-widths to read the log without its widths"
        )


@lru_cache(64)
def fields_scored(policy: QueuePolicy) -> frozenset[str]:
    """The fields of a `Task` that the policy reads. It refuses one that cannot be compiled or gives no number."""
    task, params = Task(*[np.float32(1)] * len(Task._fields))._replace(type=np.int32(0)), policy.params  # type: ignore[arg-type]
    try:
        traced = jax.make_jaxpr(lambda task: policy.act(task) if params is None else policy.act(params, task))(task)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        mend = f"it must be JAX code, such as jnp.where in place of `if`, over a task's {', '.join(Task._fields)}"
        raise InputError(f"{policy.name} cannot be compiled: {cause}; {mend}") from error
    if [result.shape for result in traced.out_avals] != [()]:
        raise InputError(f"{policy.name} must give one number for a task, its score")
    jaxpr = traced.jaxpr
    used = {id(operand) for equation in jaxpr.eqns for operand in equation.invars} | set(map(id, jaxpr.outvars))
    return frozenset(name for name, variable in zip(Task._fields, jaxpr.invars, strict=True) if id(variable) in used)


def _paces(source: Source, fleet: Fleet) -> np.ndarray:
    """[job types, machines]"""
    return slowdowns(fleet, source.types) / per_machine(fleet, "speed")


def with_tasks(arrays: FleetArrays, policy: Policy, source: Source, fleet: Fleet, estimate_error: float) -> FleetArrays:
    paces, rates = _paces(source, fleet), source.rates() if isinstance(source, Workload) else None
    tasks = TaskArrays(
        graphs=graph_arrays(source.graphs) if source.graphs else None,
        lengths=rates and (rates.mean_length, rates.cv),
        estimate_error=np.float32(estimate_error) if estimate_error else None,
        mean_pace=np.average(paces, axis=1, weights=per_machine(fleet, "slots")).astype(np.float32),
        least_pace=paces.min(axis=1).astype(np.float32),
    )
    arrays = arrays._replace(tasks=tasks)
    return pooled(arrays, fleet, policy.params) if isinstance(policy, QueuePolicy) else arrays


def task_engine(
    policy: Policy, source: Source, fleet: Fleet, config: RunConfig, reads: frozenset[str], held: int
) -> Engine:
    """With a capacity for `held` tasks at once, or for the largest job. The policy `reads` these fields."""
    graphs, estimates = source.graphs, config.estimate_error > 0
    capacity = power_of_two(max(held, 2 * graphs.sizes.max() if graphs else 0)) + SPARE_ROWS
    of_jobs, of_tasks = JobFields(estimates, False, False, bool(graphs)), JobFields(True, False, False, True)
    engine: Any
    if isinstance(policy, QueuePolicy):
        differ = bool(np.ptp(_paces(source, fleet), axis=1).any())
        in_graphs = bool(graphs and (graphs.has_several_tasks or estimates or isinstance(source, Workload)))
        backfills = policy.backfill and bool(graphs and graphs.widest.max() > 1)
        rescores = bool(reads & (CHANGING if in_graphs else CHANGING - {"remaining_work"}))
        scheduler = Scheduler(policy.act, rescores, backfills, policy.waits_for_faster and differ)
        users = power_of_two(graphs.user.max() + 1) if graphs and graphs.user is not None else 0
        owners, shares = max(users, LEAST_ROWS // 4) if "held" in reads else None, power_of_two(max(fleet.slots, 256))
        engine = Central(capacity, of_tasks if in_graphs else of_jobs, scheduler, shares, owners, in_graphs)
        if not in_graphs:
            return engine  # type: ignore[no-any-return]
    else:
        shown: dict[str, Any] = {"tracks_jobs": policy.tracks_jobs, "reads": reads, "keeps_jobs": False}
        engine = engine_for(source, fleet, held=held, estimates=True, of_tasks=True, **shown)
    law = source.lengths if isinstance(source, Workload) and graphs and graphs.is_shape else None
    return Workflows(capacity, of_jobs, engine, law, config.recorded_tasks)
