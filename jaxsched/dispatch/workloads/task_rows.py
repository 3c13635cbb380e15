"""From a table with a row for each task to a trace, which has a row for each job."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxsched.dispatch.model.checks import MAX_SECONDS
from jaxsched.dispatch.workloads.graphs import Graphs, starts_of
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError

MAX_WIDTH = 10**9
# The error for the first row that a mask marks, from the field that is at fault and the reason.
Fault = Callable[[str, np.ndarray, str], InputError]


def _by_position(field: str, bad: np.ndarray, why: str) -> InputError:
    return InputError(f"task {bad.argmax()}: its {field} {why}")


def _depths(parent: np.ndarray, child: np.ndarray, tasks: int, fault: Fault) -> np.ndarray:
    """The most edges on a path to each task, by Kahn's algorithm. It refuses a cycle."""
    first, children = starts_of(np.bincount(parent, minlength=tasks)).data, child[np.argsort(parent)].data
    unmet, depth = np.bincount(child, minlength=tasks), np.zeros(tasks, int)
    ready, unmet_of, depth_of = np.flatnonzero(unmet == 0).tolist(), unmet.data, depth.data
    for task in ready:
        for other in children[first[task] : first[task + 1]]:
            unmet_of[other] -= 1
            if not unmet_of[other]:
                depth_of[other] = depth_of[task] + 1
                ready.append(other)
    if len(ready) < tasks:
        stuck = unmet[parent] > 0
        behind, task, seen = dict(zip(child[stuck], parent[stuck], strict=True)), child[stuck][0], set()
        while task not in seen:  # a task that is stuck may only follow a cycle, so go back until on it
            seen.add(task)
            task = behind[task]
        raise fault("parents", np.arange(tasks) == task, "lead back to this task, a cycle; remove one dependency")
    return depth


@dataclass(frozen=True)
class TaskRows:
    """Columns with an entry for each task. Times are in seconds, and none of the lengths is missing."""

    arrival: np.ndarray
    length: np.ndarray
    width: np.ndarray | None = None
    estimate: np.ndarray | None = None  # NaN where there is none
    job: np.ndarray | None = None  # numbered from 0 by first appearance; None if each task is a job
    edges: tuple[np.ndarray, np.ndarray] | None = None  # the rows of each one's parent and child
    user: np.ndarray | None = None  # numbered from 0
    names: np.ndarray | None = None
    job_names: np.ndarray | None = None  # [jobs]

    def trace(self, type: Any, deadline: Any, types: Sequence[str] | None, fault: Fault = _by_position) -> Trace:
        """A job arrives with its first task that has no parent. It has that task's type and user, and the longest
        of its tasks' deadlines. The other arguments are those of `Trace.of`."""
        tasks, none = len(self.length), np.zeros(0, int)
        job, (parent, child) = np.arange(tasks) if self.job is None else self.job, self.edges or (none, none)
        width = np.ones(tasks) if self.width is None else self.width
        if (bad := ~((width >= 1) & (width <= MAX_WIDTH) & (width == width.round()))).any():
            raise fault("width", bad, "is not a whole number of slots, from 1 up")
        if (bad := ~((self.length >= 0) & (self.length <= MAX_SECONDS))).any():
            raise fault("length", bad, f"is not from 0 to {MAX_SECONDS:g} s")
        if (bad := ~np.isfinite(self.arrival)).any():
            raise fault("arrival", bad, "is not a number of seconds")
        order = np.lexsort([_depths(parent, child, tasks, fault), job] if (parent >= child).any() else [job])
        place, sizes = np.argsort(order), np.bincount(job)
        first, is_root = starts_of(sizes)[:-1], np.bincount(child, minlength=tasks) == 0
        arrival = np.minimum.reduceat(np.where(is_root, self.arrival, np.inf)[order], first)
        delay = np.maximum(self.arrival - arrival[job], 0)[order]
        if type is not None and types is None:
            names, type = np.unique(np.asarray(type, str), return_inverse=True)
            types = names.tolist()
        estimate = None if self.estimate is None else np.fmax(np.minimum(self.estimate, 100 * MAX_SECONDS), self.length)
        by_task = {"estimate": estimate, "type": type, "names": self.names}
        graphs = Graphs.of(
            sizes,
            place[parent],
            place[child],
            self.length[order],
            width[order],
            delay=delay if delay.any() else None,
            user=None if self.user is None else self.user[order][first],
            job_names=self.job_names,
            **{name: column[order] for name, column in by_task.items() if column is not None},
        )
        deadline = np.maximum.reduceat(np.asarray(deadline)[order], first) if np.ndim(deadline) else deadline
        type = None if graphs.type is None else graphs.type[first]
        trace = Trace.of(arrival, graphs.critical_path, type, deadline, types=types)
        return replace(trace, graphs=graphs, graph=np.argsort(arrival, kind="stable").astype(np.int32))


def _numbered(values: Any) -> np.ndarray:
    """From 0, by first appearance."""
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def trace_of_tasks(
    arrival: Any,
    length: Any,
    *,
    width: Any = None,
    estimate: Any = None,
    job: Any = None,
    parents: Sequence[Sequence[int]] | None = None,
    user: Any = None,
    type: Any = None,
    deadline: Any = None,
) -> Trace:
    """A trace from lists with an entry for each task. Times are in seconds, and `deadline` may be one number.

    A task needs `width` slots at once, and policies are told its `estimate`. Tasks with the same `job` form one, and
    `parents` has for each task the positions of those of its job that must end first. Fair share goes by `user`.
    """
    columns = [length, width, estimate, job, parents, user, type, deadline if np.ndim(deadline) else None]
    if not len(arrival) or any(len(column) != len(arrival) for column in columns if column is not None):
        raise InputError("arrival, length and the other lists must have one entry for each task, and not be empty")
    jobs, edges = None if job is None else _numbered(job), None
    if parents is not None:
        jobs = np.zeros(len(arrival), int) if jobs is None else jobs
        child = np.repeat(np.arange(len(jobs)), [len(own) for own in parents])
        parent = np.array([one for own in parents for one in own] or child)
        if parent.dtype.kind not in "iu":
            raise InputError("parents are positions in these lists, from 0; read_trace reads tables that name them")
        edges = parent, child
        if (bad := (parent < 0) | (parent >= len(jobs)) | (jobs[parent % len(jobs)] != jobs[child])).any():
            raise InputError(f"task {child[bad][0]}: its parent {parent[bad][0]} is no task of its job")
    numbers: Any = (None if column is None else np.asarray(column, float) for column in (arrival, *columns[:3]))
    rows = replace(TaskRows(*numbers), job=jobs, edges=edges, user=None if user is None else _numbered(user))
    return rows.trace(type, deadline, None)
