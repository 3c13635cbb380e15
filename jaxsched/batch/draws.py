"""Random numbers as a hash of counters, so that a draw depends neither on the padding nor on the order of the work."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def _mix(bits: Array) -> Array:
    # Wellons's lowbias32 hash.
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return bits ^ (bits >> 16)


def draw(stream: Array, *counters: ArrayLike) -> Array:
    """32 random bits for these counters, which can seed a further stream."""
    for counter in counters:
        stream = _mix(stream + (lax.convert_element_type(counter, np.uint32) + 1) * np.uint32(0x9E3779B9))
    return stream


def stream_of(key: Array, purpose: int) -> Array:
    """A stream for `draw`, from a key or its raw words."""
    words = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    return draw(jnp.uint32(purpose), *(words[i] for i in range(len(words))))


def uniform(bits: Array, dtype: Any = float) -> Array:
    """A number in [0, 1) from the high 24 bits."""
    return (bits >> 8).astype(np.int32).astype(dtype) * 2.0**-24


def below(bits: Array, count: ArrayLike, dtype: Any = int) -> Array:
    """An integer in [0, count)."""
    return (uniform(bits) * count).astype(dtype)
