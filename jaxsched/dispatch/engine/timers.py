"""Each attempt's timer: its next timeout, or the moment of its retry.

Most timers are stopped long before they run out. So those of the table's first rows, which a healthy fleet uses again
and again, are not kept in order: they are searched only when one of them may be next. The others are in a heap.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.heap import Heaps, Node, is_before
from jaxsched.dispatch.engine.precision import NEVER, NOT_DUE, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, put, row_if, select, when

UNORDERED_ROWS = 64
NO_TIMER = Node(NONE, (NOT_DUE, ZERO))


class Timers(NamedTuple):
    """A timer's key is its moment, and then a number that orders those of one moment."""

    heaps: Heaps  # with the keys of all rows; a stopped timer's moment is NEVER
    root: Node
    unordered: Node  # the first of those rows' timers or, with NONE as its row, a key that is before them all

    @classmethod
    def none(cls, rows: int) -> "Timers":
        return cls(Heaps.empty(rows, NO_TIMER.key, True), NO_TIMER, NO_TIMER)

    @property
    def first(self) -> Node:
        """The next timer or, with NONE as its row, a lower bound on it."""
        return select((self.root.row >= 0) & is_before(self.root.key, self.unordered.key), self.root, self.unordered)

    def started(self, new: Node) -> "Timers":
        def push(timers: Timers) -> Timers:
            return Timers(*timers.heaps.push(timers.root.row, new), timers.unordered)

        is_first = (new.row < UNORDERED_ROWS) & is_before(new.key, self.unordered.key)
        heaps = self.heaps._replace(key=put(self.heaps.key, new.row, new.key))
        return when(new.row >= UNORDERED_ROWS, push, Timers(heaps, self.root, select(is_first, new, self.unordered)))

    def stopped(self, row: Array) -> "Timers":
        def remove(timers: Timers) -> Timers:
            return Timers(*timers.heaps.remove(timers.root.row, row), timers.unordered)

        moments, order = self.heaps.key
        heaps = self.heaps._replace(key=(moments._replace(value=put(moments.value, row, np.float32(NEVER))), order))
        unordered = self.unordered._replace(row=row_if(self.unordered.row != row, self.unordered.row))
        return when(row >= UNORDERED_ROWS, remove, Timers(heaps, self.root, unordered))

    def known_until(self, moment: Precise, rows_used: Any) -> "Timers":
        """The timers, such that `first` has its row unless it is later than `moment`."""

        def earlier(row: Array, first: Node) -> Node:
            other = self.heaps.node(row)
            return select(is_before(other.key, first.key), other, first)

        def search(_: Node) -> Node:
            return lax.fori_loop(ZERO, jnp.minimum(rows_used, UNORDERED_ROWS), earlier, NO_TIMER)  # type: ignore[no-any-return]

        may_be_due = (self.unordered.row < 0) & ~moment.is_before(self.unordered.key[0])
        return self._replace(unordered=when(may_be_due, search, self.unordered))
