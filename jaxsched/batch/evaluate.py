"""The loads and the score of an assignment, for one padded instance."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.problem import Spread
from jaxsched.batch.sequential import add, at, fold, total


class Solution(NamedTuple):
    assignment: Array  # [max_tasks]: a node for each task
    work: ArrayLike  # task-node evaluations and comparisons
    capped: ArrayLike = False  # whether a search ran into its limit of steps


class Evaluation(NamedTuple):
    objective: Array
    total: Array  # the sum of the loads
    feasible: Array
    placed: Array  # whether every task is on a node that exists


def size_on(instance: Instance, task: ArrayLike, node: ArrayLike) -> Array:
    return at(instance.sizes, task, node) if instance.unrelated else at(instance.sizes, task)


def sizes_taken(instance: Instance, sizes: np.ndarray, assignment: np.ndarray) -> np.ndarray:
    """Each task's entry of `sizes` on its node, in NumPy."""
    return sizes[np.arange(len(assignment)), assignment] if instance.unrelated else sizes


def loads_of(instance: Instance, assignment: Array) -> Array:
    """The load of each node, as [max_nodes], or as [max_nodes, resources] where there are several."""
    sizes = jnp.asarray(instance.sizes)
    if instance.unrelated:
        sizes = jnp.take_along_axis(sizes, assignment[:, None], 1, mode="clip")[:, 0]
    return jnp.zeros((instance.max_nodes, *sizes.shape[1:]), sizes.dtype).at[assignment].add(sizes, mode="drop")


def add_up_loads(instance: Instance, assignment: Array) -> Array:
    """The loads of a complete assignment, as a loop that passes over no padding."""

    def step(task: Array, loads: Array) -> Array:
        node = at(assignment, task)
        return add(loads, size_on(instance, task, node), node)

    return fold(instance.tasks, step, jnp.zeros(instance.max_nodes))


def spread_of(instance: Instance, loads: Array) -> Spread:
    mean = total(instance.nodes, lambda node: at(loads, node)) / instance.nodes
    return Spread(mean, total(instance.nodes, lambda node: (at(loads, node) - mean) ** 2))


def spread_if_needed(instance: Instance, loads: Array) -> Spread:
    """The spread of the loads, if the problem ranks placements and moves by it."""
    return spread_of(instance, loads) if instance.kind.coupled else Spread(jnp.zeros(()), jnp.zeros(()))


def evaluate(instance: Instance, assignment: Array) -> Evaluation:
    """Score an assignment, whoever made it."""
    kind, real, loads = instance.kind, jnp.arange(instance.max_tasks) < instance.tasks, loads_of(instance, assignment)
    placed = jnp.all(((assignment >= 0) & (assignment < instance.nodes)) | ~real)
    objective = kind.objective_of(instance, assignment, loads)
    return Evaluation(objective, loads.sum(), placed & (kind.excess(instance, loads) == 0), placed)
