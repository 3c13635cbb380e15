"""Sums that outlast float32."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

NEVER = 1e30  # seconds until what will not happen; infinity would make NaN


def add_exactly(value: Array, residue: Array, term: Array) -> tuple[Array, Array]:
    """Add `term` to `value + residue`, keeping what rounding drops as the new residue (Knuth's two-sum).

    Without it, a backlog of one day would never shrink by gaps of a millisecond.
    """
    total = value + term
    taken = total - value
    residue = residue + ((value - (total - taken)) + (term - taken))
    value = total + residue
    return value, residue - (value - total)


def add_small(value: Array, residue: Array, term: Array) -> tuple[Array, Array]:
    """A cheaper `add_exactly` for a total of positive terms. Its residue grows, so fold that in now and then."""
    total = value + term
    return total, residue + (term - (total - value))


class Precise(NamedTuple):
    """A moment or a total as the sum of two float32 numbers. After a day it still tells nanoseconds apart."""

    value: Any
    residue: Any  # less than the value's last digit

    @classmethod
    def of(cls, numbers: Any) -> "Precise":
        """From float64, on the host."""
        exact = np.minimum(numbers, float(np.float32(NEVER)))
        value = np.asarray(exact, np.float32)
        return cls(value, np.asarray(exact - value, np.float32))

    @classmethod
    def full(cls, shape: int | tuple[int, ...], value: float = 0.0) -> "Precise":
        return cls(jnp.full(shape, value, jnp.float32), jnp.zeros(shape, jnp.float32))

    def plus(self, term: ArrayLike) -> "Precise":
        # The minimum also keeps a product from fusing into the sum, where it could round differently in each use.
        return Precise(*add_exactly(self.value, self.residue, jnp.minimum(term, NEVER)))

    def summed(self, term: ArrayLike) -> "Precise":
        """A quicker `plus` for totals (Kahan's). It may round the term, so moments that should coincide would not."""
        term = term + self.residue
        value = self.value + term
        return Precise(value, term - (value - self.value))

    def minus(self, other: "Precise") -> Array:
        return (self.value - other.value) + (self.residue - other.residue)

    def is_before(self, other: "Precise") -> Array:
        return jnp.where(self.value == other.value, self.residue < other.residue, self.value < other.value)

    def least(self) -> "Precise":
        """Of an array of them."""
        value = jnp.min(self.value)
        return Precise(value, jnp.where(self.value == value, self.residue, jnp.inf).min())

    def on_host(self) -> np.ndarray:
        return np.asarray(self.value, np.float64) + np.asarray(self.residue)


NOUGHT, NOT_DUE = Precise(np.float32(0), np.float32(0)), Precise(np.float32(NEVER), np.float32(0))
