"""Random numbers as a pure function of (seed, purpose, stream, step).

This is Threefry-2x32, JAX's own generator, written without a loop: on a CPU `jax.random` runs its rounds as a loop
that nothing fuses with, at several times the cost.
"""

import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

Key = tuple[ArrayLike, ArrayLike]
Words = tuple[Array, Array]
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


@partial(jax.jit, inline=True)
def threefry(key: Key, first: ArrayLike, second: ArrayLike) -> Words:
    """Two random 32-bit words for each pair of counters. All four inputs broadcast."""
    k0, k1, x0, x1 = jnp.broadcast_arrays(*(jnp.asarray(word).astype(jnp.uint32) for word in (*key, first, second)))
    keys = (k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA))
    x0, x1 = x0 + k0, x1 + k1
    for group in range(5):
        for shift in ROTATIONS[group % 2]:
            x0 = x0 + x1
            x1 = ((x1 << shift) | (x1 >> (32 - shift))) ^ x0
        x0, x1 = x0 + keys[(group + 1) % 3], x1 + keys[(group + 2) % 3] + np.uint32(group + 1)
    return x0, x1


def purpose_key(seed: ArrayLike, purpose: str) -> Key:
    """The key for one kind of draw, independent of every other kind."""
    return seed, np.uint32(zlib.crc32(purpose.encode()))


def to_key(words: Words) -> Array:
    """Typed keys, for `jax.random`."""
    return jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl="threefry2x32")


def key_bits(key: Array) -> Words:
    """The two words of each key. They are random bits if the key was derived: split, folded or from `threefry`."""
    data = jax.random.key_data(key)
    return data[..., 0], data[..., 1]


def spread_bits(bits: Array, index: Array) -> Array:
    """A word for each `index` [n, ...] from one random word [...], by MurmurHash3's cheap finalizer."""
    word = bits[None] + index.astype(jnp.uint32) * np.uint32(0x9E3779B9)
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def uniform(bits: Array) -> Array:
    """Uniform on the open interval (0, 1)."""
    return ((bits >> 9).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-23


def exponential(bits: Array) -> Array:
    """Mean 1. It uses 31 bits, so the tail reaches a probability of 2e-10."""
    return -jnp.log(jnp.minimum(((bits >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24))


def normal(bits: Array) -> Array:
    return 2.0**0.5 * jax.lax.erf_inv(2 * uniform(bits) - 1)


def below(bits: Array, count: ArrayLike) -> Array:
    """A uniform integer from 0 to `count` - 1."""
    count = jnp.asarray(count, jnp.int32)
    return jnp.minimum((uniform(bits) * count.astype(jnp.float32)).astype(jnp.int32), count - 1)
