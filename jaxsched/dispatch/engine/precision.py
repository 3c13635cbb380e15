"""Sums that outlast float32."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

NEVER = 1e30  # seconds until what will not happen; infinity would make NaN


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
        """Knuth's two-sum, which keeps what rounding drops as the new residue."""
        term = jnp.minimum(term, NEVER)  # this also keeps a product from fusing into the sum, and rounding two ways
        total = self.value + term
        taken = total - self.value
        residue = self.residue + ((self.value - (total - taken)) + (term - taken))
        value = total + residue
        return Precise(value, residue - (value - total))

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
