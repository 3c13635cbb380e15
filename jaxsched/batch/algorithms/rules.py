"""Rules that place each task once and never move it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsched.batch.draws import below, draw, stream_of
from jaxsched.batch.evaluate import Solution, size_on, spread_if_needed
from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.bin_packing import BinPacking
from jaxsched.batch.sequential import (
    Rank,
    add,
    argmin,
    argsort_keys,
    at,
    fill,
    fold,
    integer,
    pick,
    put,
    sorting_work,
    total,
    when,
)

# Tasks are taken in ascending order of this factor times their length.
LONGEST_FIRST, AS_GIVEN, SHORTEST_FIRST = -1, 0, 1


class Placed(NamedTuple):
    """The tasks that have been placed so far."""

    assignment: Array
    loads: Array
    opened: Array  # one more than the highest node in use
    work: Array


# From what has been placed and the next task, to that task's node and the work of choosing it.
Choice = Callable[[Placed, Array], tuple[Array, Array]]


def ordered(instance: Instance, factor: ArrayLike) -> tuple[Array, Array]:
    """The tasks by length, with ties as given, and the work of ordering them.

    On unrelated nodes a task's length is its mean size.
    """

    def summed_size(task: Array) -> Array:
        return total(instance.nodes, partial(size_on, instance, task))

    def sort(_: tuple[Array, Array]) -> tuple[Array, Array]:
        lengths, work = instance.sizes, sorting_work(instance.tasks)
        if instance.unrelated:
            lengths = fill(jnp.zeros(instance.max_tasks), instance.tasks, summed_size)
            work += instance.tasks * instance.nodes
        return argsort_keys(instance.tasks, factor * lengths), work

    return when(factor != AS_GIVEN, sort, (jnp.arange(instance.max_tasks, dtype=jnp.int32), integer(0)))


def place(instance: Instance, order: Array, choose: Choice) -> Placed:
    """Give each task, in this order, the node that `choose` returns."""

    def step(position: Array, placed: Placed) -> Placed:
        task = at(order, position)
        node, work = choose(placed, task)
        assignment, loads = put(placed.assignment, node, task), add(placed.loads, size_on(instance, task, node), node)
        return Placed(assignment, loads, jnp.maximum(placed.opened, node + 1), placed.work + work)

    nothing = Placed(jnp.zeros(instance.max_tasks, jnp.int32), jnp.zeros(instance.max_nodes), integer(0), integer(0))
    return fold(instance.tasks, step, nothing)


def preference(instance: Instance, loads: Array, task: Array) -> Callable[[Array], Rank]:
    """How the problem ranks each node for a task."""
    spread = spread_if_needed(instance, loads)

    def rank(node: Array) -> Rank:
        load = at(loads, node)
        return instance.kind.placement(instance, spread, load, load + size_on(instance, task, node))

    return rank


def with_room(instance: Instance, loads: Array, task: Array, first: Array) -> tuple[Array, Array]:
    """The node `first` or the next with room, in a ring; failing that, the least overfull. And how many were tried."""

    def finish(node: Array) -> Array:
        return at(loads, node) + size_on(instance, task, node)

    def full(node: Array) -> Array:
        return ~instance.kind.fits(instance, finish(node))

    node, tried = lax.while_loop(
        lambda state: full(state[0]) & (state[1] < instance.nodes),
        lambda state: (jnp.where(state[0] + 1 < instance.nodes, state[0] + 1, 0), state[1] + 1),
        (integer(first), integer(1)),
    )
    return when(full(node), lambda _: argmin(instance.nodes, lambda node: (finish(node),))[0], node), tried


def greedy(instance: Instance, stream: Array, placed: Placed, task: Array) -> tuple[Array, Array]:
    """The node that the problem prefers."""
    candidates = instance.kind.candidates(instance, placed.opened)
    return argmin(candidates, preference(instance, placed.loads, task))[0], candidates


def random_node(instance: Instance, stream: Array, placed: Placed, task: Array) -> tuple[Array, Array]:
    return with_room(instance, placed.loads, task, below(draw(stream, task), instance.nodes))


def round_robin(instance: Instance, stream: Array, placed: Placed, task: Array) -> tuple[Array, Array]:
    return with_room(instance, placed.loads, task, task % instance.nodes)


def first_fit(instance: Instance, stream: Array, placed: Placed, task: Array) -> tuple[Array, Array]:
    return with_room(instance, placed.loads, task, integer(0))


CHOICES = (greedy, random_node, round_robin, first_fit)


def list_schedule(instance: Instance, key: Array, *, order: ArrayLike, choice: ArrayLike) -> Solution:
    """List scheduling: take the tasks in an `order`, and give each a node by one of the `CHOICES`."""
    tasks, sorting = ordered(instance, order)
    ways = [partial(way, instance, stream_of(key, 0)) for way in CHOICES]
    placed = place(instance, tasks, partial(lax.switch, choice, ways))
    # First fit opens bins in order, so it leaves no gaps.
    assignment = when(choice != CHOICES.index(first_fit), partial(instance.kind.tidy, instance), placed.assignment)
    return Solution(assignment, sorting + placed.work)


def list_rule(order: int, choice: Callable[..., tuple[Array, Array]]) -> Partial:
    """A method for the pool. Its settings are traced, so that all such rules share their compiled code."""
    return Partial(list_schedule, order=order, choice=CHOICES.index(choice))


def _greedily(instance: Instance, key: Array, order: int) -> tuple[Array, Array]:
    tasks, sorting = ordered(instance, order)
    placed = place(instance, tasks, partial(greedy, instance, key))
    return placed.assignment, sorting + placed.work


def best_fit_decreasing(instance: Instance, key: Array) -> Solution:
    """Each task, longest first, to the fullest node with room. Nodes that are no bins hold the mean load."""
    capacity = instance.kind.bin_size(instance, instance.sizes.sum())
    assignment, work = _greedily(replace(instance, problem=BinPacking.name, capacity=capacity), key, LONGEST_FIRST)
    return Solution(instance.kind.tidy(instance, assignment), work)


class Plan(NamedTuple):
    """What Min-Min remembers of each task."""

    nodes: Array  # where it would finish first, or has been placed
    finishes: Array  # infinite once it has been placed
    work: Array


def min_min(instance: Instance, key: Array) -> Solution:
    """Again and again, place the task that can finish first. On identical nodes that is the shortest."""
    if not instance.unrelated:
        assignment, work = _greedily(instance, key, SHORTEST_FIRST)
        return Solution(instance.kind.tidy(instance, assignment), work)

    def place_next(_: Array, state: tuple[Plan, Array, Array]) -> tuple[Plan, Array, Array]:
        plan, loads, last_node = state

        def look_again(task: Array, plan: Plan) -> Plan:
            node, (finish,) = argmin(instance.nodes, lambda node: (at(loads, node) + size_on(instance, task, node),))
            return Plan(put(plan.nodes, node, task), put(plan.finishes, finish, task), plan.work + instance.nodes)

        def visit(task: Array, state: tuple[Plan, tuple[Array, Array]]) -> tuple[Plan, tuple[Array, Array]]:
            plan, earliest = state
            waiting = at(plan.finishes, task) < jnp.inf
            # A task's earliest finish changes only if its node has just been given work.
            plan = when(waiting & (at(plan.nodes, task) == last_node), partial(look_again, task), plan)
            finish = at(plan.finishes, task)
            return plan._replace(work=plan.work + waiting), pick(finish < earliest[0], (finish, task), earliest)

        plan, (finish, task) = fold(instance.tasks, visit, (plan, (jnp.array(jnp.inf, float), integer(0))))
        node = at(plan.nodes, task)
        return plan._replace(finishes=put(plan.finishes, jnp.inf, task)), put(loads, finish, node), node

    plan = Plan(jnp.zeros(instance.max_tasks, jnp.int32), jnp.zeros(instance.max_tasks), integer(0))
    plan, _, _ = fold(instance.tasks, place_next, (plan, jnp.zeros(instance.max_nodes), integer(0)))
    return Solution(plan.nodes, plan.work)
