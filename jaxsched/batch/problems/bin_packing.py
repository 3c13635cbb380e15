"""The fewest bins of one capacity."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.problems.problem import (
    Bound,
    Pair,
    Problem,
    Spread,
    Tasks,
    added_overflow,
    fall_of,
    overflow,
    rounding_of,
)
from jaxsched.batch.sequential import Rank, integer
from jaxsched.errors import InputError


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


def by_resource(instance: Tasks) -> tuple[np.ndarray, np.ndarray]:
    """An unpadded instance's sizes as [tasks, resources], and its capacity as [resources]."""
    return instance.sizes.reshape(len(instance.sizes), -1), np.atleast_1d(instance.capacity)


def _holding(instance: Tasks, assignment: Array, marked: Array) -> Array:
    """[max_nodes]: 1 for each bin that holds a marked task."""
    return jnp.zeros(instance.max_nodes, jnp.int32).at[assignment].max(marked.astype(jnp.int32), mode="drop")


class BinPacking(Problem):
    name = "bin-packing"
    minimizes = "the number of bins in use"
    node_word = "bin"
    packing = True
    size_range = (10, 100)
    default_capacity: Any = 1_000

    def checked_capacity(self, capacity: Any) -> np.ndarray:
        if (limit := super().checked_capacity(capacity)) == np.inf:
            raise InputError(f"{self.name} needs the capacity of a bin; pass --capacity")
        return limit

    def most_nodes(self, sizes: Any, tasks: Any, capacity: Any) -> Any:
        """A bin that refuses a task holds more than the capacity less the largest size, in one resource at least."""
        xp, axis = sizes.__array_namespace__(), np.ndim(tasks)
        room = capacity - sizes.max(axis)
        refusing = xp.floor(xp.where(room > 0, sizes.sum(axis) / xp.where(room > 0, room, 1), np.inf) * (1 + 1e-12))
        return xp.minimum(refusing.sum(tuple(range(axis, refusing.ndim))) + 1, tasks).astype(int)

    def objective(self, instance: Tasks, loads: Any) -> Any:
        """The bins that carry load."""
        return (loads > 0).reshape(len(loads), -1).any(1).sum() * 1.0

    def objective_of(self, instance: Tasks, assignment: Array, loads: Array) -> Array:
        """A bin that holds only tasks of size zero has no load, but is in use."""
        return self.objective(instance, _holding(instance, assignment, jnp.arange(len(assignment)) < instance.tasks))

    def objective_scale(self, scale: Any) -> Any:
        return 1

    def worst_objective(self, instance: Tasks) -> Array:
        return 2 * instance.tasks

    def tie_break(self, instance: Tasks, loads: Any) -> Any:
        """Uneven loads are closer to emptying a bin."""
        return -(loads**2).sum()

    def training_cost(self, instance: Tasks, loads: Array) -> Array:
        """Falkenauer's measure: minus the mean squared fill of the bins."""
        return self.tie_break(instance, loads / instance.capacity) / self.objective(instance, loads)

    def candidates(self, instance: Tasks, opened: Array) -> Array:
        """Empty bins are all alike, so the first stands for the rest."""
        return jnp.minimum(opened + 1, instance.nodes)

    def is_open(self, load: Array) -> Array:
        return load > 0

    def target_load(self, instance: Tasks, total: Array) -> Array:
        return instance.capacity

    def tidy(self, instance: Tasks, assignment: Array) -> Array:
        """Number the bins in use from 0 without gaps, and put tasks of size zero in the first."""
        sized = (instance.sizes > 0).reshape(len(assignment), -1).any(1)
        used = _holding(instance, assignment, sized)
        return jnp.where(sized, (jnp.cumsum(used) - used)[assignment], 0).astype(assignment.dtype)

    def placement(self, instance: Tasks, spread: Spread, load: Array, finish: Array) -> Rank:
        """Best fit."""
        return overflow(instance, finish), -load

    def nodes_in_use(self, instance: Tasks, assignment: Array) -> Array:
        return integer(assignment.max()) + 1

    def worth_splitting(self, loads: Pair) -> Array:
        return (loads[0] > 0) & (loads[1] > 0)

    def fill_limit(self, instance: Tasks, total: Array) -> Array:
        return instance.capacity

    def fill_target(self, instance: Tasks, total: Array) -> Array:
        """What the first bin must hold for the rest to fit in the second."""
        return jnp.maximum(total - instance.capacity, 0)

    def prefers_under(self, shortfall: Array, overshoot: Array) -> Array:
        return shortfall == 0

    def change(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Rank:
        emptied = jnp.asarray((new[0] == 0) | (new[1] == 0), float)
        return added_overflow(instance, old, new), -emptied, -((new[0] - old[0]) * (new[0] - old[1]))

    def improves(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Array:
        excess, rounding = added_overflow(instance, old, new), rounding_of(old)
        return (excess < -rounding) | ((excess <= 0) & (fall_of(old, new) < -rounding))

    def searchable(self, instance: Any) -> Any:
        """A task too large for any bin counts as filling one, so that the rest are packed as well as they can be."""
        capacity = np.where(instance.capacity > 0, instance.capacity, 1.0)  # 0 if every task that needs it is too large
        return replace(instance, sizes=np.minimum(instance.sizes, capacity[None]), capacity=capacity)

    def finished(self, instance: Tasks, assignment: np.ndarray) -> np.ndarray:
        """A task of size zero must not keep a bin in use."""
        sized = instance.sizes.reshape(len(assignment), -1).any(1)
        return np.where(sized, assignment, assignment[sized.argmax()])

    def as_reported(self, instance: Tasks, assignment: np.ndarray) -> tuple[np.ndarray, int]:
        used, assignment = np.unique(assignment, return_inverse=True)
        return assignment, len(used)

    def exact_objective(self, instance: Tasks, loads: np.ndarray, denominator: int) -> float:
        return float(len(loads))

    def reference_loads(self, instance: Tasks, loads: np.ndarray, bound: float) -> dict[str, float]:
        return {"capacity": float(instance.capacity)}

    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        return Bound(fewest_bins(instance.sizes, float(instance.capacity), whole), np.ones(instance.nodes))
