"""Arrival rates that vary. Each function describes the job at `index` of a stream.

None depends on earlier draws, so any part of a stream can be drawn on its own.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.runtime import draws

BURST_JOBS = 100
CYCLE_POINTS = 2**14  # enough for the steepest cycle's factors to be right to 0.1%

Bits = Callable[[Array], Array]  # a random word from a counter


def calm_in_runs(bits: Bits, index: Array) -> Array:
    """Each run of 100 jobs is a burst or a lull, with equal chance."""
    return bits(index // BURST_JOBS) >> 31 == 1


def bridge_chances(burst_jobs: float) -> np.ndarray:
    """For `calm_in_chain`: the chance of a job's state, given that the jobs 1, 2, 4... before and after it have it.

    Beyond 8 mean runs two states' correlation is under 1e-6, so they are drawn independently.
    """
    correlation = (1 - 2 / burst_jobs) ** 2.0 ** np.arange(math.ceil(math.log2(8 * burst_jobs)))
    return ((1 + correlation) ** 2 / (2 + 2 * correlation**2)).astype(np.float32)


def calm_in_chain(bits: Bits, index: Array, chances: Array) -> Array:
    """The state of a symmetric two-state Markov chain, found by halving the interval around `index`."""
    levels = len(chances)

    def halve(turn: Array, interval: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (start, left, right), level = interval, levels - 1 - turn
        middle = start + (1 << level)
        state = left == (draws.uniform(bits(middle)) < jnp.where(left == right, chances[level], 0.5))
        after = index >= middle
        return jnp.where(after, middle, start), jnp.where(after, state, left), jnp.where(after, right, state)

    start = index >> levels << levels
    left, right = (bits(end) >> 31 == 1 for end in (start, start + 2**levels))
    return lax.fori_loop(np.int32(0), np.int32(levels), halve, (start, left, right))[1]  # type: ignore[no-any-return]


@lru_cache(16)
def cycle_factors(amplitude: float) -> np.ndarray:
    """The factor on the mean gap under a rate of 1 + `amplitude` x sin(2 pi t / period), at even shares of its jobs.

    With the angle counted from the trough, the jobs expected so far are angle - amplitude x sin(angle). That is
    Kepler's equation, which Newton's method solves from pi for any amplitude below 1.
    """
    expected = (np.linspace(0, 2 * math.pi, CYCLE_POINTS + 1) + math.pi / 2 - amplitude) % (2 * math.pi)
    angle = np.full_like(expected, math.pi)
    for _ in range(10):
        angle -= (angle - amplitude * np.sin(angle) - expected) / (1 - amplitude * np.cos(angle))
    return (1 / (1 - amplitude * np.cos(angle))).astype(np.float32)


def cycle_factor(index: Array, factors: ArrayLike, cycle_jobs: ArrayLike) -> Array:
    """Between the two of the `cycle_factors` that are nearest to the job's place in its cycle."""
    place = (lax.rem(index, cycle_jobs).astype(jnp.float32) + 0.5) / jnp.asarray(cycle_jobs, jnp.float32) * CYCLE_POINTS
    before = jnp.minimum(place.astype(jnp.int32), CYCLE_POINTS - 1)
    low, high = lax.dynamic_slice_in_dim(jnp.asarray(factors), before, 2, allow_negative_indices=False)
    return low + (place - before) * (high - low)  # type: ignore[no-any-return]
