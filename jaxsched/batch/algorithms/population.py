"""Metaheuristics: a genetic algorithm, a particle swarm and an ant colony. Each keeps the best solution it has seen.

All count work by one rule. A new solution costs a unit for each look at a task on a node, and then `_ranking_work`.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsched.batch.algorithms.routes import Pooled, mlpt, reassign, workspace
from jaxsched.batch.algorithms.rules import LONGEST_FIRST, Placed, ordered, place, preference, with_room
from jaxsched.batch.draws import below, draw, stream_of, uniform
from jaxsched.batch.evaluate import Solution, add_up_loads, size_on
from jaxsched.batch.instance import Instance
from jaxsched.batch.sequential import Rank, argmin, at, before, fold, integer, pick, put, row, when

MEMETIC_EVERY = 4  # MLPT-GA makes every fourth child by the MLPT route
INERTIA, ATTRACTION = 0.7298, 1.4962  # Clerc and Kennedy's constriction
SQUADS = 4  # of a swarm, which fly in turn. Were all to follow the last generation's best, it would be 0.5% worse
EVAPORATION, LEAST_PHEROMONE, DEPOSIT = 0.2, 0.1, 1.0


class Member(NamedTuple):
    """A solution; or a population, with a leading axis on each array."""

    assignment: Array
    rank: Rank


def _ranked(instance: Instance, assignment: Array) -> Member:
    return Member(assignment, instance.kind.rank(instance, add_up_loads(instance, assignment)))


def _ranking_work(instance: Instance) -> Array:
    return instance.tasks + instance.nodes


def _best(population: Member) -> Member:
    return row(population, argmin(len(population.assignment), partial(row, population.rank))[0])


def _better(new: Member, old: Member) -> Member:
    """The new one only if it ranks strictly better."""
    return when(before(new.rank, old.rank), lambda _: new, old)


def _founders(instance: Instance, stream: Array, size: int, first: Array | None = None) -> tuple[Member, Array]:
    """Random assignments that keep the capacity where they can, led by `first` if there is one; and the work."""

    def found(index: Array) -> tuple[Member, Array]:
        def choose(placed: Placed, task: Array) -> tuple[Array, Array]:
            return with_room(instance, placed.loads, task, below(draw(stream, 0, index, task), instance.nodes))

        assignment, _, _, work = place(instance, jnp.arange(instance.max_tasks), choose)
        if first is not None:
            assignment, work = pick(index == 0, (first, integer(0)), (assignment, work))
        return _ranked(instance, assignment), work + _ranking_work(instance)

    members, work = lax.map(found, jnp.arange(size))
    return members, work.sum()


def _rebalanced(instance: Instance, order: Array, parent: Member, bits: Array) -> tuple[Member, Array]:
    """Split the heaviest node and a random other again by the MLPT route, and keep the result if it ranks better."""
    loads = add_up_loads(instance, parent.assignment)
    heaviest, _ = argmin(instance.nodes, lambda node: (-at(loads, node),))
    other = (heaviest + 1 + below(bits, instance.nodes - 1)) % instance.nodes

    def gather(position: Array, pooled: Pooled) -> Pooled:
        task = at(order, position)
        node = at(parent.assignment, task)
        # Writing every task and keeping only some is quicker than a branch that cannot be predicted.
        longer = pooled.with_task(instance, position, task, node == other)
        return longer._replace(length=pooled.length + ((node == heaviest) | (node == other)))

    pooled, split = workspace(instance)
    pooled = fold(instance.tasks, gather, pooled.emptied(heaviest, other, loads))  # MLPT needs no `total`
    split = mlpt(instance, pooled, split)
    child = _ranked(instance, reassign(pooled, split, order, parent.assignment))
    return _better(child, parent), split.work + _ranking_work(instance) + instance.nodes


def _evolve(
    instance: Instance, stream: Array, first: Array | None, size: int, generations: Array, memetic: bool = False
) -> Solution:
    order, sorting = ordered(instance, LONGEST_FIRST) if memetic else (integer(0), 0)

    def generation(number: Array, state: tuple[Member, Array]) -> tuple[Member, Array]:
        old, work = state

        def tournament(bits: Array) -> Array:
            one, other = below(draw(bits, 0), size), below(draw(bits, 1), size)
            return jnp.where(before(row(old.rank, other), row(old.rank, one)), other, one)

        def crossed(bits: Array) -> tuple[Member, Array]:
            mother, father = (at(old.assignment, tournament(draw(bits, parent))) for parent in (0, 1))
            luck = draw(bits, 2, jnp.arange(instance.max_tasks, dtype=jnp.int32))
            mutates = luck <= jnp.minimum(2**32 // instance.tasks, 2**32 - 1).astype(jnp.uint32)  # one, on average
            genes = jnp.where(luck & 1 == 0, mother, father)
            genes = jnp.where(mutates, below(draw(luck, 0), instance.nodes, jnp.int32), genes)
            return _ranked(instance, genes), integer(0)

        def routed(bits: Array) -> tuple[Member, Array]:
            """A child that takes the route has one parent and no mutation, so that its gains add up."""
            return _rebalanced(instance, order, row(old, tournament(draw(bits, 0))), draw(bits, 3))

        def breed(index: Array) -> tuple[Member, Array]:
            bits = draw(stream, number + 1, index)
            ways = [lambda _: (_best(old), integer(0)), crossed, *[routed] * memetic]
            return lax.switch(integer(index > 0) + (memetic & (index % MEMETIC_EVERY == 1)), ways, bits)

        children, routing = lax.map(breed, jnp.arange(size))
        return children, work + routing.sum() + (size - 1) * (instance.tasks + _ranking_work(instance))

    last, work = fold(generations, generation, _founders(instance, stream, size, first))
    return Solution(instance.kind.tidy(instance, _best(last).assignment), sorting + work)


def genetic(instance: Instance, key: Array, generations: Array, *, population: int) -> Solution:
    """Tournaments of two, uniform crossover, mutation to a random node, and one elite."""
    return _evolve(instance, stream_of(key, 1), None, population, generations)


def seeded_genetic(instance: Instance, key: Array, start: Array, generations: Array, *, population: int) -> Solution:
    """`genetic`, with the assignment `start` among the founders."""
    return _evolve(instance, stream_of(key, 2), start, population, generations)


def memetic(instance: Instance, key: Array, generations: Array, *, population: int) -> Solution:
    """`genetic`, with the MLPT route as a second way to make a child."""
    return _evolve(instance, stream_of(key, 3), None, population, generations, memetic=True)


class Particle(NamedTuple):
    number: Array
    position: Array
    velocity: Array
    best: Member  # that it has seen


def swarm(instance: Instance, key: Array, generations: Array, *, population: int) -> Solution:
    """A particle has a coordinate from 0 to 1 for each task, which picks its node, and is drawn to the best seen."""
    stream, width = stream_of(key, 4), instance.nodes.astype(jnp.float32)
    founders, work = _founders(instance, stream, population)

    def per_node(lengths: Array) -> Array:
        """Particles often land exactly between two nodes, so XLA must not multiply by a rounded reciprocal."""
        return lengths / (width + 0 * lengths)

    def fly(number: Array, leader: Member, one: Particle) -> Particle:
        luck = draw(stream, number + 1, one.number, jnp.arange(instance.max_tasks, dtype=jnp.int32))
        own, shared = (each.assignment.astype(jnp.float32) + 0.5 - one.position * width for each in (one.best, leader))
        pull = per_node(uniform(luck, jnp.float32) * own + uniform(luck << 16, jnp.float32) * shared)
        velocity = jnp.clip(INERTIA * one.velocity + ATTRACTION * pull, -0.5, 0.5)
        position = one.position + velocity
        # Walls reflect: clamping would pile tasks on the first and last nodes.
        position = jnp.minimum(jnp.abs(position), 2 - position)
        here = _ranked(instance, jnp.minimum(position * width, width - 1).astype(jnp.int32))
        return Particle(one.number, position, velocity, _better(here, one.best))

    def generation(number: Array, state: tuple[Member, Particle]) -> tuple[Member, Particle]:
        def turn(leader: Member, squad: Particle) -> tuple[Member, Particle]:
            squad = lax.map(partial(fly, number, leader), squad)
            return _better(_best(squad.best), leader), squad

        return lax.scan(turn, *state)

    positions = per_node(founders.assignment.astype(jnp.float32) + 0.5)
    particles = Particle(jnp.arange(population), positions, jnp.zeros_like(positions), founders)
    squads = jax.tree.map(lambda leaf: leaf.reshape(math.gcd(population, SQUADS), -1, *leaf.shape[1:]), particles)
    leader, _ = fold(generations, generation, (_best(founders), squads))
    work += generations * population * (instance.tasks + _ranking_work(instance))
    return Solution(instance.kind.tidy(instance, leader.assignment), work)


def colony(instance: Instance, key: Array, generations: Array, *, population: int) -> Solution:
    """A MAX-MIN ant system with pheromone on task-node pairs. Ants place the longest task first.

    A node's visibility falls with how much worse it is than the greedy choice, measured in sizes of the task.
    """
    kind, stream = instance.kind, stream_of(key, 5)
    order, sorting = ordered(instance, LONGEST_FIRST)

    def choose(pheromone: Array, bits: Array, placed: Placed, task: Array) -> tuple[Array, Array]:
        candidates, rank = kind.candidates(instance, placed.opened), preference(instance, placed.loads, task)
        greedy, least = argmin(candidates, rank)
        scale, luck = 4 / jnp.maximum(size_on(instance, task, greedy), jnp.finfo(float).tiny ** 0.1), draw(bits, task)

        def clock(node: Array) -> Rank:
            """A roulette wheel as a race: the first of several exponential clocks wins in proportion to its rate."""
            *excess, value = rank(node)
            allowed = kind.is_open(at(placed.loads, node)) | (node == greedy)
            allowed &= excess[0] <= least[0] if excess else True
            distance = (1 + jnp.abs(value - least[-1]) * scale).astype(jnp.float32)
            wait = -jnp.log(uniform(draw(luck, node) | 256, jnp.float32))
            return (jnp.where(allowed, wait * distance**4 / at(pheromone, task, node), jnp.inf),)

        return argmin(candidates, clock)[0], 2 * candidates

    def generation(number: Array, state: tuple[Array, Member, Array]) -> tuple[Array, Member, Array]:
        pheromone, best, work = state

        def ant(index: Array, state: tuple[Member, Array]) -> tuple[Member, Array]:
            tour = place(instance, order, partial(choose, pheromone, draw(stream, number, index)))
            found = Member(tour.assignment, kind.rank(instance, tour.loads))
            return _better(found, state[0]), state[1] + tour.work + _ranking_work(instance)

        best, work = fold(population, ant, (best, work))

        def update(task: Array, pheromone: Array) -> Array:
            faded = jnp.maximum(at(pheromone, task) * (1 - EVAPORATION), LEAST_PHEROMONE)
            return put(pheromone, faded + DEPOSIT * (jnp.arange(len(faded)) == at(best.assignment, task)), task)

        return fold(instance.tasks, update, pheromone), best, work + instance.tasks * instance.nodes

    nothing = Member(jnp.zeros(instance.max_tasks, jnp.int32), (jnp.array(jnp.inf, float),) * 3)
    pheromone = jnp.ones((instance.max_tasks, instance.max_nodes), jnp.float32)
    _, best, work = fold(generations, generation, (pheromone, nothing, sorting))
    return Solution(kind.tidy(instance, best.assignment), work)
