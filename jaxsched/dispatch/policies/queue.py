"""Policies for a central queue, which choose the task that starts next instead of a machine for each job."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import Policy


class Task(NamedTuple):
    """A waiting task, as a queue policy sees it. Fields are float32 numbers, and times are estimates in seconds."""

    estimate: Array  # of its length, on a matching machine of speed 1
    width: Array  # the slots that it needs at once
    type: Array  # an int32 index into the workload's `types`
    critical_path: Array  # from its start to its job's end, on average machines: HEFT's upward rank
    slots: Array  # in the fleet
    # The rest change while it waits. A policy that reads none of them scores each task only once.
    wait: Array  # since it became ready
    deadline: Array  # until its job's; infinite when there is none
    remaining_work: Array  # the slot-seconds of its job's tasks that have not ended
    held: Array  # slots that its user's tasks hold now or, where jobs have no users, its job's
    free: Array  # slots in the fleet
    waiting: Array  # tasks in the queue


CHANGING = frozenset(Task._fields[Task._fields.index("wait") :])


@dataclass(frozen=True, eq=False, repr=False)
class QueuePolicy(Policy):
    """A pure JAX function that scores one waiting `Task`: `act(task)` or, with `params`, `act(params, task)`.

    The task with the highest score starts as soon as enough slots are free, and on a tie the one that came first. It
    gets the free slots that run it fastest. With `backfill`, others may start while it waits, in order of their scores,
    if by the estimates that does not delay it (EASY). With `waits_for_faster`, it passes up free slots if it would
    finish sooner on busy ones (HEFT).
    """

    act: Callable[..., Any]
    _: KW_ONLY
    backfill: bool = False
    waits_for_faster: bool = False
    ignores_padding: bool = True


def in_order(task: Task) -> Any:
    return np.float32(0)


def shortest(task: Task) -> Array:
    return -task.estimate


def longest_path(task: Task) -> Array:
    return task.critical_path


def least_work(task: Task) -> Array:
    return -task.remaining_work


def fewest_held(task: Task) -> Array:
    return -task.held


_QUEUED = [
    QueuePolicy(
        in_order,
        name="fcfs",
        sees="widths",
        picks="Tasks start in order of arrival, so one that does not fit holds up all the others.",
        real_balancer=True,
    ),
    QueuePolicy(
        in_order,
        name="easy",
        sees="widths, estimates",
        picks="In order of arrival, but a later task may start if it does not delay the first that waits.",
        backfill=True,
    ),
    QueuePolicy(
        shortest,
        name="shortest-first",
        sees="widths, estimates",
        picks="The task with the shortest estimate. Others may start if they do not delay it.",
        backfill=True,
    ),
    QueuePolicy(
        longest_path,
        name="critical-path",
        sees="widths, estimates, graphs",
        picks="The task with the longest chain of work after it, on the machines where it would finish first.",
        backfill=True,
        waits_for_faster=True,
    ),
    QueuePolicy(
        least_work,
        name="least-work",
        sees="widths, estimates, graphs",
        picks="A task of the job with the least work left. Others may start if they do not delay it.",
        backfill=True,
    ),
    QueuePolicy(
        fewest_held,
        name="fair-share",
        sees="widths, estimates, users",
        picks="A task of the user, or else the job, with the fewest slots. Others may start if they do not delay it.",
        backfill=True,
    ),
]
QUEUED = {policy.name: policy for policy in _QUEUED}
