"""The best solution so far, which all searches of one instance share."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Lock

import numpy as np

from jaxsched.batch.evaluate import sizes_taken
from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.problem import Bound


def host_loads(instance: Instance, assignment: np.ndarray) -> np.ndarray:
    """`evaluate.loads_of` in NumPy, for an unpadded instance. It needs no compilation."""
    if instance.kind.vector:
        return np.column_stack([np.bincount(assignment, sizes, instance.nodes) for sizes in instance.sizes.T])
    return np.bincount(assignment, sizes_taken(instance, instance.sizes, assignment), instance.nodes)


class Record:
    assignment: np.ndarray

    def __init__(self, instance: Instance, whole: bool, bound: Bound, deadline: float) -> None:
        self.instance, self.whole, self.bound = instance, whole, bound
        self.deadline = deadline  # by `time.perf_counter`, or infinite
        self.stopped_seconds = 0.0
        total = instance.sizes.min(1).sum() if instance.unrelated else instance.sizes.sum()
        # The objective that counts as meeting the bound, given the rounding of both.
        self.goal = float(bound.value * (1 + 1e-13) + (1e-6 if whole else 1e-15 * total / instance.nodes))
        self.rank = (np.inf, np.inf, np.inf)  # as `Problem.rank`
        self.stop, self._lock = Event(), Lock()

    @property
    def excess(self) -> float:
        return self.rank[0]

    @property
    def objective(self) -> float:
        return self.rank[1]

    def seconds_left(self) -> float:
        """None are left once the record has reached the bound."""
        return 0 if self.stop.is_set() else max(self.deadline - time.perf_counter(), 0)

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.stopped_seconds += (seconds := time.perf_counter() - began)
        self.deadline += seconds

    def offer(self, assignment: np.ndarray) -> None:
        """Keep a solution if it is the best yet."""
        kind, loads = self.instance.kind, host_loads(self.instance, assignment)
        excess, objective, tie_break = map(float, kind.rank(self.instance, loads))
        with self._lock:
            if (excess, objective, tie_break) < self.rank:
                self.rank, self.assignment = (excess, objective, tie_break), assignment.astype(int)
                if kind.meets(self.rank, self.goal):
                    self.stop.set()
