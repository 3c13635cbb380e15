"""Pairing heaps over the rows of a table. Any number of heaps share the links, and each is known by its root.

A push takes constant time, and a pop or a removal amortized logarithmic time (Fredman, Sedgewick, Sleator and Tarjan).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine.tables import NONE, get, put, repeat, row_if, select, table_of, when


class Node(NamedTuple):
    row: Any  # NONE for the root of an empty heap
    key: Any  # a tree of numbers, compared in order


def is_before(one: Any, other: Any) -> Array:
    """The lexicographic order. Whole numbers are compared by their difference, so a counter may wrap around."""
    before = None
    for a, b in zip(jax.tree.leaves(one)[::-1], jax.tree.leaves(other)[::-1], strict=True):
        less = a - b < 0 if jnp.issubdtype(a.dtype, jnp.integer) else a < b
        before = less if before is None else less | ((a == b) & before)
    return jnp.asarray(before)


class Heaps(NamedTuple):
    """Arrays are [rows]. The least key is at the root."""

    key: Any
    child: Any  # the first
    sibling: Any  # the next
    previous: Any  # the sibling before, or else the parent; None if only roots ever leave

    @classmethod
    def empty(cls, rows: int, key: Any, removable: bool) -> "Heaps":
        return table_of(cls(key, NONE, NONE, NONE if removable else None), rows)

    def node(self, row: Array) -> Node:
        return Node(row, get(self.key, row))

    def _link(self, one: Node, other: Node) -> tuple["Heaps", Node]:
        """Join two heaps, of which either may be empty."""
        swaps = (one.row < 0) | ((other.row >= 0) & is_before(other.key, one.key))
        root, below = select(swaps, other, one), jnp.where(swaps, one.row, other.row)
        first, previous = row_if(below >= 0, get(self.child, root.row)), self.previous
        if previous is not None:
            previous = put(put(previous, below, root.row), first, below)
        child = put(self.child, row_if(below >= 0, root.row), below)
        return Heaps(self.key, child, put(self.sibling, below, first), previous), root

    def _next(self, row: Array) -> Array:
        return row_if(row >= 0, get(self.sibling, row))

    def push(self, root: Array, new: Node) -> tuple["Heaps", Node]:
        """Add a node to the heap at `root`. Like the next two methods, it returns the new root."""
        heaps = self._replace(key=put(self.key, new.row, new.key), child=put(self.child, new.row, NONE))
        return heaps._link(heaps.node(root), new)

    def pop(self, root: Array) -> tuple["Heaps", Node]:
        """Take out the root: link its children in pairs from the first, and then those pairs from the last."""

        def link_pair(loop: tuple[Heaps, Array, Array, Array]) -> tuple[Heaps, Array, Array, Array]:
            heaps, one, other, pairs = loop
            rest = get(heaps.sibling, other)
            heaps, pair = heaps._link(heaps.node(one), heaps.node(other))
            heaps = heaps._replace(sibling=put(heaps.sibling, pair.row, pairs))
            return heaps, rest, heaps._next(rest), pair.row

        def link_last(loop: tuple[Heaps, Node, Array]) -> tuple[Heaps, Node, Array]:
            heaps, joined, pairs = loop
            rest = get(heaps.sibling, pairs)
            return *heaps._link(joined, heaps.node(pairs)), rest

        first = get(self.child, root)
        start = self, first, self._next(first), jnp.asarray(NONE)
        heaps, odd, _, pairs = repeat(lambda loop: loop[2] >= 0, link_pair, start)
        last, pairs = jnp.where(odd >= 0, odd, pairs), jnp.where(odd >= 0, pairs, heaps._next(pairs))
        return repeat(lambda loop: loop[2] >= 0, link_last, (heaps, heaps.node(last), pairs))[:2]

    def remove(self, root: Array, row: Array) -> tuple["Heaps", Node]:
        """Take any `row` out of the heap at `root`."""

        def cut(heaps: Heaps) -> Heaps:
            before, after = get((heaps.previous, heaps.sibling), row)
            is_first = get(heaps.child, before) == row
            return heaps._replace(
                child=put(heaps.child, row_if(is_first, before), after),
                sibling=put(heaps.sibling, row_if(~is_first, before), after),
                previous=put(heaps.previous, after, before),
            )

        popped = when(row != root, cut, self).pop(row)
        return when(row != root, lambda both: both[0]._link(both[0].node(root), both[1]), popped)
