"""Reading and changing one row of some arrays, and branching. A row is a machine or an attempt, and NONE is neither."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

Tree = TypeVar("Tree")
Result = TypeVar("Result")

NONE, ZERO = np.int32(-1), np.int32(0)
NO, YES = np.False_, np.True_

# The conditions of the branches and loops around the code that is being traced.
_guards: ContextVar[tuple[Callable[[], Any], ...]] = ContextVar("guards", default=())


@partial(jax.jit, inline=True)
def _get(array: Array, row: Array) -> Array:
    return lax.dynamic_index_in_dim(array, row, keepdims=False, allow_negative_indices=False)


@partial(jax.jit, inline=True)
def _put(array: Array, row: Array, value: Array) -> Array:
    return array.at[row].set(value.astype(array.dtype), mode="drop", wrap_negative_indices=False)


def get(arrays: Tree, row: Any) -> Tree:
    """That row of every array in the tree. For NONE it is any row."""
    return jax.tree.map(lambda array: _get(array, row), arrays)


def put(arrays: Tree, row: Any, values: Any) -> Tree:
    """The arrays with that row set to the `values`. For NONE nothing changes."""
    return jax.tree.map(lambda array, value: _put(array, row, value), arrays, values)


def table_of(row: Tree, rows: int) -> Tree:
    """Arrays with `rows` copies of `row`."""
    return jax.tree.map(lambda value: jnp.broadcast_to(value, (rows, *jnp.shape(value))), row)


def select(flag: Any, new: Tree, old: Any) -> Tree:
    """`new` if `flag`, and else `old`. It is for small values: `when` does not copy tables."""
    return jax.tree.map(lambda one, other: jnp.where(flag, one, other), new, old)


def _guarded(flag: Callable[[Tree], Any], function: Callable[[Tree], Result]) -> Callable[[Tree], Result]:
    """`function`, in which `repeat` knows that the stream runs it only if `flag` holds."""
    outer = _guards.get()

    def traced(tree: Tree) -> Result:
        token = _guards.set((*outer, lambda: flag(tree)))
        try:
            return function(tree)
        finally:
            _guards.reset(token)

    return traced


def _is_taken() -> Array:
    return reduce(jnp.logical_and, (guard() for guard in _guards.get()), jnp.asarray(True))


def traced_once(function: Callable[..., Result]) -> Callable[..., Result]:
    """`jax.jit`, for a function that may `repeat`. Programs that differ only in their policy share its trace."""

    @jax.jit
    def within(taken: Array, *arguments: Any) -> Result:
        token = _guards.set((lambda: taken,))
        try:
            return function(*arguments)
        finally:
            _guards.reset(token)

    return lambda *arguments: within(_is_taken(), *arguments)


def branch(flag: Array, yes: Callable[[Tree], Result], no: Callable[[Tree], Result], tree: Tree) -> Result:
    """`lax.cond`, for branches that may `repeat`."""
    return lax.cond(flag, _guarded(lambda _: flag, yes), _guarded(lambda _: ~jnp.asarray(flag), no), tree)  # type: ignore[no-any-return]


def when(flag: Any, change: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`change(tree)` if `flag`, and else `tree`. A Python bool decides while the code is traced."""
    if isinstance(flag, bool):
        return change(tree) if flag else tree
    return branch(flag, change, lambda tree: tree, tree)


def repeat(goes_on: Callable[[Tree], Any], body: Callable[[Tree], Tree], start: Tree) -> Tree:
    """`lax.while_loop` for a loop that follows links.

    Under `vmap` a stream also runs the branches that it does not take, where stale links may form a circle. So the
    loop ends at once there.
    """
    taken = _is_taken()
    return lax.while_loop(lambda tree: taken & goes_on(tree), _guarded(goes_on, body), start)


def row_if(flag: Any, row: Any) -> Array:
    return jnp.where(flag, row, NONE)


def count(flags: Any) -> Array:
    """How many of the `flags` are set: for a single one, 0 or 1."""
    return jnp.sum(flags, dtype=jnp.int32)


def first_marked(flags: Array) -> Array:
    """The first row that is set, or NONE."""
    first = jnp.where(flags, jnp.arange(len(flags), dtype=jnp.int32), len(flags)).min()
    return row_if(first < len(flags), first)


class FreeRows(NamedTuple):
    """Which rows of a table are free. A table grows by rows at its end, which need no particular values."""

    used: Any  # how many rows are
    untouched: Any  # the first row that has never been used
    last_freed: Any  # the head of a list of the free rows before that one
    freed_before: Any  # [rows] the links of that list

    @classmethod
    def of(cls, rows: int) -> "FreeRows":
        return cls(ZERO, ZERO, NONE, table_of(NONE, rows))

    @property
    def left(self) -> Array:
        return len(self.freed_before) - self.used

    def take(self) -> tuple["FreeRows", Array]:
        reuses = self.last_freed >= 0
        last_freed = row_if(reuses, get(self.freed_before, self.last_freed))
        after = FreeRows(self.used + 1, self.untouched + count(~reuses), last_freed, self.freed_before)
        return after, jnp.where(reuses, self.last_freed, self.untouched)

    def give_back(self, row: Array) -> "FreeRows":
        return FreeRows(self.used - 1, self.untouched, row, put(self.freed_before, row, self.last_freed))
