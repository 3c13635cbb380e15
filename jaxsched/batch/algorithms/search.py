"""Local search over pairs of nodes (HCCMS, Algorithm 2): take the best neighbour until none improves.

A neighbour pools the tasks of two nodes and splits them again by a route. A move changes two nodes, so only their
pairs are split anew, and the best split of every other pair is remembered.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jaxsched.batch.algorithms.routes import ROUTES, Pooled, Split, workspace
from jaxsched.batch.algorithms.rules import LONGEST_FIRST, ordered
from jaxsched.batch.evaluate import Solution, size_on, spread_if_needed
from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.problem import Pair
from jaxsched.batch.sequential import Rank, add, at, before, fold, integer, pick, put, when

MOVES_PER_TASK = 100  # after which a search gives up
NONE = -1  # for a route or a node


class Schedule(NamedTuple):
    """A solution in which each node has a linked list of its tasks, by their positions in the order of length."""

    assignment: Array
    loads: Array
    heads: Array  # [max_nodes]: the first position of each list
    links: Array  # [max_tasks]: the next position, or `max_tasks` at the end

    def prepend(self, instance: Instance, order: Array, position: Array, node: Array) -> "Schedule":
        task, links = at(order, position), put(self.links, at(self.heads, node), position)
        loads = add(self.loads, size_on(instance, task, node), node)
        return Schedule(put(self.assignment, node, task), loads, put(self.heads, position, node), links)


class Neighbours(NamedTuple):
    """The best split of each pair of nodes, with the lower node first; and the workspace of the routes."""

    routes: Array  # [max_nodes, max_nodes]: an index into `ROUTES`, or NONE if no split improves
    loads: Array  # [max_nodes, max_nodes, 2]
    pooled: Pooled
    split: Split


class Move(NamedTuple):
    rank: Rank
    nodes: tuple[Array, Array]


class Search(NamedTuple):
    schedule: Schedule
    neighbours: Neighbours
    changed: tuple[Array, Array]  # the nodes of the last move, or NONE if all pairs must be split anew
    moves: Array
    improving: Array


def _schedule_of(instance: Instance, order: Array, assignment: Array) -> Schedule:
    def step(count: Array, schedule: Schedule) -> Schedule:
        position = instance.tasks - 1 - count
        return schedule.prepend(instance, order, position, at(assignment, at(order, position)))

    blank, heads = jnp.zeros_like(order), jnp.full(instance.max_nodes, instance.max_tasks, jnp.int32)
    return fold(instance.tasks, step, Schedule(blank, jnp.zeros(instance.max_nodes), heads, blank))


def _pool(instance: Instance, order: Array, schedule: Schedule, first: Array, second: Array, old: Pooled) -> Pooled:
    """Merge the lists of two nodes."""

    def step(state: tuple[Pooled, Array, Array]) -> tuple[Pooled, Array, Array]:
        pooled, mine, theirs = state
        position, in_second = jnp.minimum(mine, theirs), theirs < mine
        following = at(schedule.links, position)
        pooled = pooled.with_task(instance, position, at(order, position), in_second)
        return pooled, *pick(in_second, (mine, following), (following, theirs))

    start = old.emptied(first, second, schedule.loads), at(schedule.heads, first), at(schedule.heads, second)
    return lax.while_loop(lambda state: jnp.minimum(*state[1:]) < instance.max_tasks, step, start)[0]


def _apply(instance: Instance, order: Array, pooled: Pooled, split: Split, schedule: Schedule) -> Schedule:
    """Rebuild the lists and the loads of the two nodes."""
    for node in pooled.nodes:
        heads = put(schedule.heads, instance.max_tasks, node)
        schedule = schedule._replace(heads=heads, loads=put(schedule.loads, 0, node))

    def step(count: Array, schedule: Schedule) -> Schedule:
        slot = pooled.length - 1 - count
        node = jnp.where(at(split.to_second, slot), pooled.nodes[1], pooled.nodes[0])
        return schedule.prepend(instance, order, at(pooled.positions, slot), node)

    return fold(pooled.length, step, schedule)


def _follow(instance: Instance, route: Array, pooled: Pooled, split: Split) -> Split:
    return lax.switch(route, [partial(way, instance) for way in ROUTES], pooled, split)


def _best_split(instance: Instance, routes: Array, pooled: Pooled, split: Split) -> tuple[Split, Array, Pair]:
    """The workspace after trying each route; the route that improves most, or NONE; and the loads that it gives."""
    kind, old = instance.kind, pooled.loads
    rank = partial(kind.change, instance, pooled.spread, old)

    def attempt(index: Array, state: tuple[Split, Array, Pair]) -> tuple[Split, Array, Pair]:
        split, best, loads = state
        split = _follow(instance, at(routes, index), pooled, split)
        improves = kind.improves(instance, pooled.spread, old, split.loads)
        better = improves & ((best == NONE) | before(rank(split.loads), rank(loads)))
        return split, *pick(better, (at(routes, index), split.loads), (best, loads))

    count = jnp.where(kind.worth_splitting(old), jnp.sum(routes != NONE), 0)
    return fold(count, attempt, (split._replace(work=split.work + pooled.length), integer(NONE), old))


def local_search(instance: Instance, key: Array, start: Array, *, routes: Array) -> Solution:
    """Improve the assignment `start`. `routes` holds indices into `ROUTES`, and then NONE."""
    kind, nodes = instance.kind, instance.kind.nodes_in_use(instance, start)
    order, sorting = ordered(instance, LONGEST_FIRST)

    def examine(schedule: Schedule, first: Array, second: Array, known: Neighbours) -> Neighbours:
        pooled = _pool(instance, order, schedule, first, second, known.pooled)
        split, route, new = _best_split(instance, routes, pooled, known.split)
        loads = put(put(known.loads, new[0], first, second, 0), new[1], first, second, 1)
        return Neighbours(put(known.routes, route, first, second), loads, pooled, split)

    def make(move: Move, state: tuple[Schedule, Neighbours]) -> tuple[Schedule, Neighbours]:
        schedule, known = state
        pooled = _pool(instance, order, schedule, *move.nodes, known.pooled)
        split = _follow(instance, at(known.routes, *move.nodes), pooled, known.split)
        # Where other moves change a move's worth, a remembered gain may be gone.
        better = kind.improves(instance, pooled.spread, pooled.loads, split.loads)
        schedule = when(better, partial(_apply, instance, order, pooled, split), schedule)
        return schedule, known._replace(pooled=pooled, split=split)

    def step(search: Search) -> Search:
        schedule, known, (one, other), moves, _ = search
        spread = spread_if_needed(instance, schedule.loads)

        def visit(first: Array, second: Array, state: tuple[Neighbours, Move]) -> tuple[Neighbours, Move]:
            stale = (one == NONE) | (first == one) | (first == other) | (second == one) | (second == other)
            known = when(stale, partial(examine, schedule, first, second), state[0])

            def compare(best: Move) -> Move:
                old = at(schedule.loads, first), at(schedule.loads, second)
                new = at(known.loads, first, second, 0), at(known.loads, first, second, 1)
                move = Move(kind.change(instance, spread, old, new), (first, second))
                return pick((best.nodes[0] == NONE) | before(move.rank, best.rank), move, best)

            return known, when(at(known.routes, first, second) != NONE, compare, state[1])

        split = known.split._replace(work=known.split.work + nodes * (nodes - 1) // 2)
        state = known._replace(pooled=known.pooled._replace(spread=spread), split=split), no_move
        known, best = fold(nodes, lambda first, state: fold(nodes, partial(visit, first), state, first + 1), state)
        found = best.nodes[0] != NONE
        schedule, known = when(found, partial(make, best), (schedule, known))
        # For the same reason, such a search looks at all pairs afresh before it stops.
        return Search(schedule, known, best.nodes, moves + 1, found | (kind.coupled & (one != NONE)))

    pooled, split = workspace(instance)
    no_move = Move(kind.change(instance, pooled.spread, pooled.loads, pooled.loads), (integer(NONE), integer(NONE)))
    pairs = instance.max_nodes, instance.max_nodes
    known = Neighbours(jnp.zeros(pairs, jnp.int8), jnp.zeros((*pairs, 2)), pooled, split)
    begun = Search(_schedule_of(instance, order, start), known, no_move.nodes, integer(0), jnp.array(True))
    end = lax.while_loop(
        lambda search: search.improving & (search.moves < MOVES_PER_TASK * instance.tasks), step, begun
    )
    return Solution(kind.tidy(instance, end.schedule.assignment), sorting + end.neighbours.split.work, end.improving)


def search_along(*routes: Callable[..., Any]) -> Partial:
    """A method for the pool. Its routes are traced, so that all searches share their compiled code."""
    indices = sorted(map(ROUTES.index, routes))
    return Partial(local_search, routes=np.array(indices + [NONE] * (len(ROUTES) - len(indices))))
