"""The state of a fleet with a central queue."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.loop import Stream
from jaxsched.dispatch.engine.outages import Outages
from jaxsched.dispatch.engine.precision import NOT_DUE, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, FreeRows, get, put, select, table_of
from jaxsched.dispatch.engine.tasks.arrays import Needs
from jaxsched.dispatch.engine.tasks.pools import Pools
from jaxsched.dispatch.engine.usage import Usage

RETRIED = np.int32(-1)  # a fate beside the statuses of an outcome: the task goes back into the queue


class Heap(NamedTuple):
    """One heap, with its root."""

    links: Heaps
    first: Node

    @classmethod
    def empty(cls, rows: int, key: Any, removable: bool = True) -> "Heap":
        return cls(Heaps.empty(rows, key, removable), Node(NONE, key))

    @property
    def due(self) -> Precise:
        """The first moment, if the keys begin with one."""
        return select(self.first.row >= 0, self.first.key[0], NOT_DUE)  # type: ignore[no-any-return]

    def push(self, row: Array, key: Any) -> "Heap":
        return Heap(*self.links.push(self.first.row, Node(row, key)))

    def pop(self) -> "Heap":
        return Heap(*self.links.pop(self.first.row))

    def remove(self, row: Array) -> "Heap":
        return Heap(*self.links.remove(self.first.row, row))


class Queue(NamedTuple):
    """The waiting tasks, in a list without gaps that is quick to search."""

    length: Any
    rows: Any  # [rows] the first `length` count
    place: Any  # [rows] each task's in that list
    by_score: Heap | None  # None if scores change as tasks wait

    @classmethod
    def empty(cls, rows: int, key: Any) -> "Queue":
        return cls(ZERO, table_of(NONE, rows), table_of(NONE, rows), key and Heap.empty(rows, key))

    def add(self, row: Array, key: Any) -> "Queue":
        rows, place = put(self.rows, self.length, row), put(self.place, row, self.length)
        return Queue(self.length + 1, rows, place, self.by_score and self.by_score.push(row, key))

    def remove(self, row: Array) -> "Queue":
        last, gap = get(self.rows, self.length - 1), get(self.place, row)
        by_score = self.by_score and self.by_score.remove(row)
        return Queue(self.length - 1, put(self.rows, gap, last), put(self.place, last, gap), by_score)


class Entry(NamedTuple):
    """A task as it came to the queue."""

    number: Any  # in the order of their coming
    arrival: Precise
    job: Any  # a `Job` with an estimate and no gap
    needs: Needs


class Run(NamedTuple):
    """What is to happen to a task that has left the queue."""

    fate: Any  # a status, or RETRIED
    started: Precise
    share: Any  # its last in `Pools`; NONE if it holds no slots


class State(NamedTuple):
    stream: Stream
    rows: FreeRows
    entries: Entry  # [rows], like the next four
    runs: Run
    retried: Any  # how often
    set_aside: Any  # links the running tasks that a reservation counts on, while it is worked out
    passed_up: Any  # links the tasks that wait for faster slots, during a round of scheduling
    booked: Any  # [shares] seconds until those would leave each share, during that round
    queue: Queue
    ends: Heap  # when each task that has left the queue meets its fate
    expected: Heap | None  # when each running task ends by its estimate; None if the policy never asks
    pools: Pools
    held: Any  # [owners] slots; None if the policy never asks
    may_start: Any  # whether something has happened since the last round of scheduling
    outages: Outages | None
    next_change: Precise
    usage: Usage  # only for its samples
    retries: Any
    too_large: Any

    @property
    def now(self) -> Precise:
        return self.stream.now

    def with_fate(self, row: Array, run: Run, at: Precise) -> "State":
        ends = self.ends.push(row, (at, get(self.entries.number, row)))
        return self._replace(runs=put(self.runs, row, run), ends=ends)

    def with_more_held(self, owner: Array, slots: Array) -> "State":
        if self.held is None:
            return self
        return self._replace(held=put(self.held, owner, get(self.held, owner) + jnp.asarray(slots)))
