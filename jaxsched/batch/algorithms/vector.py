"""Rules for vector packing, after Panigrahy, Talwar, Uyeda and Wieder. Sizes count as shares of a node's capacity."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxsched.batch.evaluate import Solution
from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.vector_packing import empty_node
from jaxsched.batch.sequential import Rank, add, argmin, argsort_keys, at, fold, integer, put, sorting_work, when


def first_fit_decreasing(instance: Instance, key: Array) -> Solution:
    """Tasks by the sum of their shares, the largest first, each to the first node with room.

    A task with room nowhere goes to the node that is least full. A unit of work is one node tried.
    """
    (capacity, unit), blank = empty_node(instance), jnp.zeros(instance.max_tasks, jnp.int32)
    shares = (instance.sizes * unit[None]).sum(1)
    order = argsort_keys(instance.tasks, -shares)

    def place(position: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        assignment, rooms, work = state
        task = at(order, position)
        size = at(instance.sizes, task)

        def least_full(_: Array) -> Array:
            return argmin(instance.nodes, lambda node: (-(at(rooms, node) * unit).sum(),))[0]

        full = lax.while_loop(
            lambda n: (n < instance.nodes) & jnp.any(size > at(rooms, n)), lambda n: n + 1, integer(0)
        )
        node = when(full == instance.nodes, least_full, full)
        return put(assignment, node, task), add(rooms, -size, node), work + jnp.minimum(full + 1, instance.nodes)

    rooms = jnp.tile(capacity[None], (instance.max_nodes, 1))
    assignment, _, work = fold(instance.tasks, place, (blank, rooms, sorting_work(instance.tasks)))
    return Solution(assignment, work)


class Filling(NamedTuple):
    assignment: Array
    queue: Array  # the tasks that wait, from the index of the next to be placed
    node: Array  # the one that is open
    room: Array  # [resources]: what is free on it
    work: Array


def _node_by_node(instance: Instance, match: Callable[[Array, Array], Array]) -> Solution:
    """Fill one node after another, each time with the task that fits and matches the node's free room best.

    `match(shares, room)` scores each resource, and resources count by their total demand. A unit of work is one waiting
    task weighed against one node.
    """
    capacity, unit = empty_node(instance)
    demand = (instance.sizes * unit[None]).sum(0)

    def place(placed: Array, state: Filling) -> Filling:
        def choose(room: Array, must_fit: bool) -> tuple[Array, Array]:
            """The best waiting task's place in the queue, and whether it is too large."""

            def rank(place: Array) -> Rank:
                task = at(state.queue, place)
                size = at(instance.sizes, task)
                score = (demand * match(size * unit, room * unit)).sum()
                return integer(jnp.any(size > room) & must_fit), -score, task

            place, (too_large, _, _) = argmin(instance.tasks, rank, placed)
            return place, too_large > 0

        place, nothing_fits = choose(state.room, must_fit=True)
        opens = nothing_fits & (placed > 0)
        place = when(opens, lambda _: choose(capacity, must_fit=False)[0], place)
        task, node = at(state.queue, place), state.node + opens
        return Filling(
            put(state.assignment, node % instance.nodes, task),  # where the nodes run out, they are overfilled in turn
            put(state.queue, at(state.queue, placed), place),
            node,
            jnp.where(opens, capacity, state.room) - at(instance.sizes, task),
            state.work + (1 + opens) * (instance.tasks - placed),
        )

    tasks = jnp.arange(instance.max_tasks, dtype=jnp.int32)
    end = fold(instance.tasks, place, Filling(jnp.zeros_like(tasks), tasks, integer(0), capacity, integer(0)))
    return Solution(end.assignment, end.work)


def dot_product(instance: Instance, key: Array) -> Solution:
    """The task whose sizes have the largest dot product with the free room."""
    return _node_by_node(instance, lambda shares, room: shares * room)


def norm_based(instance: Instance, key: Array) -> Solution:
    """The task whose sizes are nearest to the free room, in the Euclidean norm."""
    return _node_by_node(instance, lambda shares, room: -((shares - room) ** 2))
