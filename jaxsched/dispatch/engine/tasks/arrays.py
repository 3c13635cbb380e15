"""Task graphs, and the pools of slots behind a central queue, as the arrays that compiled code reads."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.tables import NONE, get
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.graphs import Graphs, starts_of
from jaxsched.dispatch.workloads.jobs import Job, power_of_two

LEAST_ROWS = 2**12  # tables are padded, so that workloads share compiled code
DEVIATIONS = 4  # with random outages, no task may need this many more slots than are usually up


class GraphArrays(NamedTuple):
    """Those of `Graphs`, and what else is known of all tasks."""

    first_task: Any
    first_edge: Any
    child: Any
    parents: Any  # [tasks] how many
    length: Any
    width: Any
    estimate: Any
    delay: Any
    type: Any
    user: Any


class TaskArrays(NamedTuple):
    graphs: GraphArrays | None  # None if each job is a task that needs one slot
    lengths: Any  # the mean and the coefficient of variation of those that are drawn, or None
    estimate_error: Any  # None for none
    mean_pace: Any  # [job types] over the slots
    least_pace: Any  # [job types]
    # The rest is for a central queue. Its fleet's arrays have an entry for each pool, and not for each machine.
    params: Any = None  # the policy's
    by_pace: Any = None  # [job types, pools] the pools, fastest first
    paces_differ: Any = None  # None unless they do, among the pools
    first_machine: Any = None  # [pools]
    widest: Any = None  # that a task can be and still start one day


class Needs(NamedTuple):
    """What a central queue is told of a task, beside its `Job`."""

    width: Any
    rank: Any  # its critical path
    owner: Any  # its user, or else its job's first row, or else NONE


def _padded(column: np.ndarray | None, dtype: type) -> np.ndarray | None:
    if column is None:
        return None
    return np.pad(column.astype(dtype), (0, max(power_of_two(len(column)), LEAST_ROWS) - len(column)))


def graph_arrays(graphs: Graphs) -> GraphArrays:
    whole = {name: getattr(graphs, name) for name in ("first_task", "first_edge", "child", "width", "type", "user")}
    whole["parents"] = np.bincount(graphs.edges()[1], minlength=len(graphs.length))
    real = {"length": graphs.length, "estimate": graphs.length if graphs.estimate is None else graphs.estimate}
    return GraphArrays(
        **{name: _padded(column, np.int32) for name, column in whole.items()},
        **{name: _padded(column, np.float32) for name, column in (real | {"delay": graphs.delay}).items()},
    )


def as_task(tasks: TaskArrays, job: Job) -> tuple[Job, Needs]:
    """A job that has only one task, with that task's estimate."""
    estimate, width, user = job.length if job.estimate is None else job.estimate, jnp.int32(1), jnp.asarray(NONE)
    if graphs := tasks.graphs:
        estimate, width = get((graphs.estimate, graphs.width), job.graph)
        user = user if graphs.user is None else get(graphs.user, job.graph)
    return job._replace(estimate=estimate), Needs(width, estimate * get(tasks.mean_pace, job.type), user)


def pace_in(fleet: FleetArrays, job_type: Array, pool: Any) -> Array:
    return jnp.asarray(fleet.pace).at[job_type, pool].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _widest(fleet: Fleet) -> int:
    """All the slots, unless so many machines fail at random that they are never all up together."""
    mean, variance = 0.0, 0.0
    for group in fleet.groups:
        up = group.mtbf / (group.mtbf + group.mttr) if group.mtbf and group.mttr else 1
        mean += group.count * group.slots * up
        variance += group.count * group.slots**2 * up * (1 - up)
    return min(round(mean + DEVIATIONS * variance**0.5), fleet.slots)


def pooled(arrays: FleetArrays, fleet: Fleet, params: Any) -> FleetArrays:
    """For a central queue. Slots that nothing tells apart are one pool: a group's or, with outages, a machine's."""
    first = np.arange(arrays.width, dtype=np.int32)
    if not arrays.changes:
        counts = np.array([group.count for group in fleet.groups])
        first, group_of = np.minimum(starts_of(counts)[:-1], fleet.machines - 1), np.repeat(range(len(counts)), counts)
        totals: dict[str, Any] = {
            name: np.bincount(group_of, column[: fleet.machines], len(counts)).astype(column.dtype)
            for name in ("slots", "price", "idle_watts", "busy_watts")
            for column in [getattr(arrays, name)]
        }
        none: dict[str, Any] = dict.fromkeys(("match", "speed", "most_running"))
        arrays = arrays._replace(pace=arrays.pace[:, first], **totals, **none)
    by_pace = np.argsort(arrays.pace, axis=1, kind="stable").astype(np.int32)
    queue = {"params": params, "by_pace": by_pace, "first_machine": first, "widest": np.int32(_widest(fleet))}
    paces_differ = np.True_ if np.ptp(arrays.pace, axis=1).any() else None
    return arrays._replace(tasks=arrays.tasks._replace(**queue, paces_differ=paces_differ))
