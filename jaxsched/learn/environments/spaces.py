"""The spaces of the pure environments.

Libraries recognize a space by gymnax's classes, so those are used where gymnax is installed. It is no dependency,
because it caps the versions of JAX and Gymnasium.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Discrete(NamedTuple):
    """The integers from 0 to `n` - 1."""

    n: int
    shape: tuple[int, ...] = ()
    dtype: Any = jnp.int32

    def sample(self, key: Array) -> Array:
        return jax.random.randint(key, self.shape, 0, self.n, self.dtype)

    def contains(self, x: Array) -> Array:
        return jnp.logical_and(x >= 0, x < self.n)


class Box(NamedTuple):
    """Arrays whose entries lie from `low` to `high`."""

    low: float
    high: float
    shape: tuple[int, ...]
    dtype: Any = jnp.float32

    def sample(self, key: Array) -> Array:
        return jax.random.uniform(key, self.shape, self.dtype, self.low, self.high)

    def contains(self, x: Array) -> Array:
        return jnp.all((x >= self.low) & (x <= self.high))


def space(kind: type, *arguments: Any) -> Any:
    """`kind(*arguments)`, or gymnax's space of the same name."""
    if find_spec("gymnax"):
        kind = getattr(import_module("gymnax.environments.spaces"), kind.__name__)
    return kind(*arguments)
