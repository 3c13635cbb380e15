"""Loops and indexing for the sequential code of one instance, which `kernel` compiles.

Loops stop at the instance's own counts, so padding costs nothing. Arrays of indices may be narrow, but every integer
that is read from them has the default width, so that counters and indices mix freely.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

State = TypeVar("State")
Rank = tuple[Array, ...]  # compared lexicographically; the lower is the better

# Ciura's gaps for Shell's sort, continued by a factor of 2.25.
GAPS = np.array([1, 4, 10, 23, 57, 132, 301, 701, 1577, 3548, 7983, 17961, 40412, 90927], np.int32)
COUNTED_KEYS = 128


def integer(value: ArrayLike) -> Array:
    return lax.convert_element_type(value, jax.dtypes.canonicalize_dtype(int))


def _corner(index: Sequence[ArrayLike], dimensions: int) -> list[Any]:
    return [integer(i) for i in (*index, *[0] * (dimensions - len(index)))]


def at(array: Any, *index: ArrayLike) -> Array:
    """`array[index]`, except that a negative index does not wrap around."""
    rest, corner = array.shape[len(index) :], _corner(index, array.ndim)
    value = lax.dynamic_slice(array, corner, (1,) * len(index) + rest, allow_negative_indices=False).reshape(rest)
    return integer(value) if array.dtype.kind == "i" and not rest else value


def put(array: Array, value: ArrayLike, *index: ArrayLike) -> Array:
    """`array` with `value` at `index`."""
    update = lax.convert_element_type(value, array.dtype).reshape((1,) * len(index) + array.shape[len(index) :])
    return lax.dynamic_update_slice(array, update, _corner(index, array.ndim), allow_negative_indices=False)


def add(array: Array, value: ArrayLike, *index: ArrayLike) -> Array:
    return put(array, at(array, *index) + value, *index)


def row(tree: State, index: ArrayLike) -> State:
    """One entry of the first axis of every array."""
    return jax.tree.map(lambda leaf: at(leaf, index), tree)


def pick(condition: ArrayLike, first: State, second: State) -> State:
    """`jnp.where` on two pytrees. It touches every element, so long arrays need `when`."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), first, second)


def when(condition: ArrayLike, change: Callable[[State], State], state: State) -> State:
    """`change(state)` if the condition holds, and else `state`."""
    return lax.cond(condition, change, lambda same: same, state)


def fold(stop: ArrayLike, body: Callable[[Array, State], State], state: State, start: ArrayLike = 0) -> State:
    """Apply `state = body(i, state)` for i from `start` up to `stop`."""
    return lax.while_loop(lambda c: c[0] < stop, lambda c: (c[0] + 1, body(*c)), (integer(start), state))[1]


def fill(array: Array, count: ArrayLike, value: Callable[[Array], ArrayLike]) -> Array:
    """`array` with `value(i)` at each of its first `count` indices."""
    return fold(count, lambda i, array: put(array, value(i), i), array)


def total(count: ArrayLike, term: Callable[[Array], ArrayLike]) -> Array:
    """The sum of the first `count` terms."""
    return fold(count, lambda i, so_far: so_far + term(i), jnp.zeros(()))


def before(first: Sequence[Array], second: Sequence[ArrayLike]) -> Array:
    """Whether the `first` rank is strictly the lower."""
    lower = first[-1] < second[-1]
    for x, y in zip(first[-2::-1], second[-2::-1], strict=True):
        lower = (x < y) | ((x == y) & lower)
    return lower


def argmin(stop: ArrayLike, rank: Callable[[Array], Rank], start: ArrayLike = 0) -> tuple[Array, Rank]:
    """The first index from `start` up to `stop` with the lowest rank, and that rank. There must be one."""

    def step(index: Array, best: tuple[Array, Rank]) -> tuple[Array, Rank]:
        other = rank(index)
        return pick(before(other, best[1]), (index, other), best)

    first = integer(start)
    return fold(stop, step, (first, rank(first)), first + 1)


def argsort(count: Array, rank: Callable[[Array], Rank], into: Array) -> Array:
    """The indices below `count` by rank, with ties in order, written over the front of `into`. It is Shell's sort."""

    def insert(gap: Array, item_at: Array, items: Array) -> Array:
        item = at(items, item_at)
        own = (*rank(item), item)

        def misplaced(state: tuple[Array, Array]) -> Array:
            hole, items = state
            other = at(items, hole - gap)
            return (hole >= gap) & before(own, (*rank(other), other))

        def shift(state: tuple[Array, Array]) -> tuple[Array, Array]:
            hole, items = state
            return hole - gap, put(items, at(items, hole - gap), hole)

        hole, items = lax.while_loop(misplaced, shift, (item_at, items))
        return put(items, item, hole)

    def sweep(number: Array, items: Array) -> Array:
        gap = at(GAPS, sweeps - 1 - number)
        return fold(count, lambda i, items: insert(gap, i, items), items, gap)

    # A gap that leaves only a few items to each of its chains is not worth a sweep.
    sweeps = lax.while_loop(lambda i: (i < len(GAPS)) & (4 * at(GAPS, i) < count), lambda i: i + 1, integer(1))
    return fold(sweeps, sweep, fill(into, count, lambda i: i))


def argsort_keys(count: Array, keys: Array) -> Array:
    """`argsort` by one array of keys. In a short one, counting each key's predecessors is quicker: it has no branch."""
    indices = jnp.arange(len(keys), dtype=jnp.int32)
    if len(keys) > COUNTED_KEYS:
        return argsort(count, lambda index: (at(keys, index),), indices)
    real = jnp.where(indices < count, keys, jnp.inf)

    def file(index: Array, order: Array) -> Array:
        earlier = before((real, indices), (at(keys, index), index.astype(jnp.int32)))
        return put(order, index, earlier.sum(dtype=jnp.int32))

    return fold(count, file, jnp.zeros_like(indices))


def sorting_work(count: Array) -> Array:
    """A sort is booked as count x ceil(log2(count)) comparisons."""
    return count * (8 * count.dtype.itemsize - lax.clz(jnp.maximum(count - 1, 0)))
