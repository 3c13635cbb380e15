"""The tasks that wait in a central queue."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.precision import NOT_DUE, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, Tree, get, put, repeat, select, table_of

CHUNK = 64  # rows that are looked at together, in a CPU's vectors
ANY_WIDTH = np.int32(2**31 - 1)


def over_chunks(tables: Any, rows: Array, add: Callable[[Array, Any, Tree], Tree], start: Tree) -> Tree:
    """Fold `add(first row, chunk, value)` over the chunks of some `tables` that cover so many `rows`."""

    def step(number: Array, value: Tree) -> Tree:
        first = number * CHUNK
        cut = partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=CHUNK, allow_negative_indices=False)
        return add(first, jax.tree.map(cut, tables), value)

    return lax.fori_loop(ZERO, lax.div(rows + CHUNK - 1, np.int32(CHUNK)), step, start)  # type: ignore[no-any-return]


class Heap(NamedTuple):
    """One heap, with its root."""

    links: Heaps
    first: Node

    @classmethod
    def empty(cls, rows: int, key: Any, removable: bool) -> "Heap":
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
        return self.pop() if self.links.previous is None else Heap(*self.links.remove(self.first.row, row))


class Waiting(NamedTuple):
    row: Any
    width: Any
    seconds: Any  # its estimate, on the fastest slots
    key: Any  # None if scores change as tasks wait


class Queue(NamedTuple):
    """A list without gaps and in no order, which is searched a chunk at a time, and a heap for its first task."""

    length: Any
    tasks: Waiting  # [places] the first `length` count
    place: Any  # [rows] each task's
    by_key: Heap | None

    @classmethod
    def empty(cls, rows: int, key: Any, removable: bool) -> "Queue":
        tasks = table_of(Waiting(NONE, ANY_WIDTH, np.float32(0), key), rows + CHUNK)
        return cls(ZERO, tasks, table_of(NONE, rows), key and Heap.empty(rows, key, removable))

    def add(self, task: Waiting) -> "Queue":
        tasks, place = put(self.tasks, self.length, task), put(self.place, task.row, self.length)
        return Queue(self.length + 1, tasks, place, self.by_key and self.by_key.push(task.row, task.key))

    def remove(self, row: Array) -> "Queue":
        """The last in the list fills the gap."""
        length, gap = self.length - 1, get(self.place, row)
        last = get(self.tasks, length)
        tasks = put(self.tasks, gap, last)
        tasks = tasks._replace(width=put(tasks.width, length, ANY_WIDTH))
        return Queue(length, tasks, put(self.place, last.row, gap), self.by_key and self.by_key.remove(row))

    def least_width(self) -> Array:
        """No waiting task is narrower."""
        least = jnp.asarray(ANY_WIDTH)
        return over_chunks(self.tasks.width, self.length, lambda _, some, least: jnp.minimum(least, some.min()), least)

    def search(
        self, suits: Callable[[Waiting, Tree], Array], visit: Callable[[Waiting, Tree], Tree], start: Tree
    ) -> Tree:
        """Fold `visit(task, value)` over the tasks that suit. `suits(tasks, value)` takes one task or a chunk."""

        def chunk(first: Array, tasks: Waiting, value: Tree) -> Tree:
            def first_suiting(after: Array, value: Tree) -> Array:
                places = first + jnp.arange(CHUNK, dtype=jnp.int32)
                return jnp.where(suits(tasks, value) & (places > after), places, ANY_WIDTH).min()

            def one(loop: tuple[Array, Tree]) -> tuple[Array, Tree]:
                value = visit(get(self.tasks, loop[0]), loop[1])
                return first_suiting(loop[0], value), value

            return repeat(lambda loop: loop[0] < self.length, one, (first_suiting(first - 1, value), value))[1]

        return over_chunks(self.tasks, self.length, chunk, start)
