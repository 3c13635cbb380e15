"""The fewest bins of one capacity."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.problems.problem import (
    Bound,
    Pair,
    Problem,
    Rank,
    Spread,
    Tasks,
    added_overflow,
    fall_of,
    overflow,
    rounding_of,
)


def enough_bins(sizes: Any, tasks: Any, capacity: Any) -> Any:
    """So many bins that a task always finds room, however the earlier ones were placed. Leading axes are instances.

    A bin that refuses a task holds more than the capacity less the largest size, in one resource at least.
    """
    xp, axis = sizes.__array_namespace__(), np.ndim(tasks)
    room = capacity - sizes.max(axis)
    refusing = xp.floor(xp.where(room > 0, sizes.sum(axis) / xp.where(room > 0, room, 1), np.inf) * (1 + 1e-12))
    return xp.minimum(refusing.sum(tuple(range(axis, refusing.ndim))) + 1, tasks).astype(int)


def fewest_bins(sizes: np.ndarray, capacity: float, whole: bool) -> float:
    """Martello and Toth's L2, and Fekete and Schepers's dual feasible functions."""
    if capacity == 0:
        return max(int(np.count_nonzero(sizes)), 1)
    sizes = np.sort(np.minimum(sizes, capacity))
    if not whole:
        sizes = sizes * (1 - 1e-12)  # so that rounding cannot make a full bin look overfull
    sums = np.concatenate([[0], np.cumsum(sizes)])
    # Items over capacity - limit count as a whole bin, and those under the limit as nothing.
    limits = np.concatenate([[0], sizes[sizes <= capacity / 2]])
    low, high = np.searchsorted(sizes, limits), np.searchsorted(sizes, capacity - limits, "right")
    bounds = [np.max(len(sizes) - high + (sums[high] - sums[low]) / capacity), np.sum(sizes > capacity / 2)]
    for parts in range(2, 21):
        steps, left = np.divmod(sizes * (1 - 1e-15 * (capacity > 2**48)) * (parts + 1), capacity)
        bounds.append(np.sum(np.where(left == 0, steps / (parts + 1), steps / parts)))
    return max(np.ceil(max(bounds) - 1e-7), 1)


class BinPacking(Problem):
    name = "bin-packing"
    minimizes = "the number of bins in use"
    packing = True
    size_range = (10, 100)
    default_capacity: Any = 1_000

    def objective(self, instance: Tasks, loads: Any) -> Any:
        """The bins that carry load."""
        return (loads > 0).reshape(len(loads), -1).any(1).sum() * 1.0

    def tie_break(self, instance: Tasks, loads: Any) -> Any:
        """Uneven loads are closer to emptying a bin."""
        return -(loads**2).sum()

    def training_cost(self, instance: Tasks, loads: Array) -> Array:
        """Falkenauer's measure: minus the mean squared fill of the bins."""
        return self.tie_break(instance, loads / instance.capacity) / self.objective(instance, loads)

    def placement(self, instance: Tasks, spread: Spread, load: Array, finish: Array) -> Rank:
        """Best fit."""
        return overflow(instance, finish), -load

    def change(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Rank:
        emptied = jnp.asarray((new[0] == 0) | (new[1] == 0), float)
        return added_overflow(instance, old, new), -emptied, -((new[0] - old[0]) * (new[0] - old[1]))

    def improves(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Array:
        excess, rounding = added_overflow(instance, old, new), rounding_of(old)
        return (excess < -rounding) | ((excess <= 0) & (fall_of(old, new) < -rounding))

    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        return Bound(fewest_bins(instance.sizes, float(instance.capacity), whole), np.ones(instance.nodes))
