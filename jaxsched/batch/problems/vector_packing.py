"""The fewest nodes of one shape, where a task needs several resources at once."""

from numbers import Real
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.problems.bin_packing import BinPacking, by_resource, fewest_bins
from jaxsched.batch.problems.problem import Bound, Tasks, overflow
from jaxsched.errors import InputError

MAX_RESOURCES = 16
CLIQUE_TASKS = 1_500  # distinct sizes, the largest first, among which conflicts are looked for
CLIQUE_STARTS = 16


def _most_in_conflict(sizes: np.ndarray, capacity: np.ndarray) -> int:
    """The size of a set of tasks of which no two fit on one node: a greedy clique in the graph of conflicts."""
    largest = (sizes / capacity).max(1)
    shapes, counts = np.unique(sizes[largest + largest.max() > 1 - 1e-9], axis=0, return_counts=True)
    chosen = np.argsort(-(shapes / capacity).max(1), kind="stable")[:CLIQUE_TASKS]
    conflicts = np.zeros((len(chosen),) * 2, bool)
    for needs, most in zip(shapes[chosen].T, capacity, strict=True):
        conflicts |= needs[:, None] + needs[None] > most
    # Equal tasks all join a clique if they conflict with each other, and otherwise one of them does.
    weights = np.where(conflicts.diagonal(), counts[chosen], 1)
    np.fill_diagonal(conflicts, True)
    degrees, best = conflicts @ weights, 0
    for shape in np.argsort(-degrees, kind="stable")[:CLIQUE_STARTS]:
        candidates, reach, size = np.ones(len(chosen), bool), degrees, 0
        while candidates.any():
            size += weights[shape]
            dropped = candidates & (~conflicts[shape] | (np.arange(len(chosen)) == shape))
            candidates, reach = candidates & ~dropped, reach - weights[dropped] @ conflicts[dropped]
            shape = np.argmax(np.where(candidates, reach, -1))
        best = max(best, size)
    return best


def empty_node(instance: Tasks) -> tuple[Array, Array]:
    """A node's room in each resource, and the share of that room that one unit is."""
    return instance.capacity, 1 / jnp.where(instance.capacity > 0, instance.capacity, 1)


class VectorPacking(BinPacking):
    """Bin packing with a last axis of resources. Its rules judge their own steps, in algorithms/vector.py."""

    name = "vector-packing"
    minimizes = "the number of nodes in use"
    node_word = "node"
    vector = True
    size_range = (100, 400)  # Caprara and Toth's first class
    default_capacity = (1_000, 1_000, 1_000)

    def checked_capacity(self, capacity: Any) -> np.ndarray:
        given = list(capacity) if np.ndim(capacity) == 1 else []
        if not (1 <= len(given) <= MAX_RESOURCES and all(isinstance(x, Real) and 0 < float(x) < np.inf for x in given)):
            wanted = f"a positive capacity for each of 1 to {MAX_RESOURCES} resources"
            raise InputError(f"{self.name} needs {wanted}, not {capacity!r}")
        return np.array(given, float)

    def fits(self, instance: Tasks, load: Array) -> Array:
        return (overflow(instance, load) == 0).all(-1)

    def tie_break(self, instance: Tasks, loads: Any) -> Any:
        return -((loads / instance.capacity[None]) ** 2).sum()

    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        """The most that any one resource needs, or the most tasks that each need a node of their own."""
        sizes, capacity = by_resource(self.searchable(instance))
        alone = max(fewest_bins(needs, most, whole) for needs, most in zip(sizes.T, capacity, strict=True))
        conflicts = _most_in_conflict(sizes if whole else sizes * (1 - 1e-12), capacity)
        return Bound(max(alone, conflicts), np.ones(instance.nodes))
