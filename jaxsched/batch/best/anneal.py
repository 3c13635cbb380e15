"""The inner loop of `best` on a fixed number of nodes: simulated annealing by moves, swaps and short rotations."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsched.batch.best.proposals import Guide, exchange, rotation
from jaxsched.batch.draws import draw
from jaxsched.batch.evaluate import add_up_loads, spread_of
from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.problem import Energy, Standing
from jaxsched.batch.sequential import Rank, add, at, before, fold, integer, put, row, when
from jaxsched.runtime.kernels.call import kernel

LEAST_STAGE = 2_048  # steps at one temperature, after which the solution is compared with the record
# A step goes uphill by at most -ln(uniform) temperatures; a table of that saves a logarithm for every proposal.
UPHILL = -np.log((np.arange(1024) + 0.5) / 1024).astype(np.float32)


class Turn(NamedTuple):
    """The part of a cycle that one call takes."""

    steps: Any
    begins: Any  # where the cycle stands before it, from 0 (hot) to 1 (cold)
    ends: Any
    record: Rank  # of the best solution so far
    goal: Any  # the objective at which the search is over
    scales: Standing  # without `best` and `spread`


class Chain(NamedTuple):
    steps: Array  # taken so far
    assignment: Array
    loads: Array
    above: Array  # how many loads are above the ceiling
    # Each node remembers a task that was lately on it, which serves as a random member without any lists to keep.
    recent: Array


class Best(NamedTuple):
    rank: Rank
    assignment: Array  # meaningless until the rank is below the turn's record


def _step(
    instance: Instance, guide: Guide, seed: Array, energy: Energy, temperature: Array, ceiling: Array, chain: Chain
) -> Chain:
    """Make a proposal, and accept it by Metropolis's rule."""

    def rise(node: Array, change: Array) -> Array:
        old = at(chain.loads, node)
        excess = jnp.maximum(old + change - energy.limit, 0) - jnp.maximum(old - energy.limit, 0)
        cost = change * (energy.linear + energy.square * (2 * (old - energy.centre) + change)) + energy.penalty * excess
        return cost * at(guide.prices, node) if instance.unrelated else cost

    def accept(chain: Chain) -> Chain:
        _, assignment, loads, above, _ = chain
        for real, task, node in proposal.moves:
            assignment = put(assignment, jnp.where(real, node, at(assignment, task)), task)
        for node, change in proposal.changes:
            old = at(loads, node)
            loads, above = add(loads, change, node), above + (old + change > ceiling) - (old > ceiling)
        return chain._replace(assignment=assignment, loads=loads, above=above)

    bits = draw(seed, chain.steps)
    proposal = (rotation if instance.unrelated else exchange)(instance, guide, chain.assignment, chain.recent, bits)
    if not instance.unrelated:
        (_, task, _), (home, _) = proposal.moves[0], proposal.changes[0]
        chain = chain._replace(recent=put(chain.recent, task, home))
    uphill = temperature * at(UPHILL, (draw(bits, 0) >> 5) & 1023)
    accepted = proposal.valid & (sum(rise(*each) for each in proposal.changes) <= uphill)
    return when(accepted, accept, chain._replace(steps=chain.steps + 1))


def anneal(
    instance: Instance, guide: Guide, turn: Turn, assignment: Array, style: Array, seed: Array
) -> tuple[Array, Best, Array]:
    """One chain's turn. Returns where it ends, the best solution that it passed, and the steps taken."""
    kind = instance.kind

    def stage(state: tuple[Chain, Best]) -> tuple[Chain, Best]:
        """Anneal at one temperature. It ends early once no load is above the ceiling, which makes a new record."""
        chain, best = state
        standing = turn.scales._replace(best=best.rank[1], spread=spread_of(instance, chain.loads))
        hot, cold, energy, ceiling = kind.annealing(instance, standing, style)
        if ceiling is None:  # then only a first solution within the capacity ends a stage early
            ceiling = jnp.where(best.rank[0] > 0, instance.capacity, -1)
        temperature = hot * (cold / hot) ** (turn.begins + (turn.ends - turn.begins) * chain.steps / turn.steps)
        above = fold(instance.nodes, lambda node, above: above + (at(chain.loads, node) > ceiling), integer(0))
        end = chain.steps + jnp.maximum(LEAST_STAGE, 16 * instance.nodes + instance.tasks)
        step = partial(_step, instance, guide, seed, energy, temperature, ceiling)
        chain = lax.while_loop(lambda c: (c.steps < end) & (c.above > 0), step, chain._replace(above=above))
        rank = kind.rank(instance, chain.loads)
        best = when(before(rank, best.rank), lambda _: Best(rank, chain.assignment), best)
        return chain._replace(steps=chain.steps + instance.nodes), best  # ranking is work too

    def goes_on(state: tuple[Chain, Best]) -> Array:
        chain, best = state
        return (chain.steps < turn.steps) & ~kind.meets(best.rank, turn.goal)

    recent = jnp.zeros(instance.max_nodes, jnp.int32)
    start = Chain(integer(0), assignment, add_up_loads(instance, assignment), integer(0), recent)
    chain, best = lax.while_loop(goes_on, stage, (start, Best(turn.record, jnp.zeros_like(assignment))))
    return chain.assignment, best, chain.steps


@jax.jit
def anneal_chains(
    instance: Instance, guide: Guide, turn: Turn, assignments: Array, styles: Array, seeds: Array
) -> tuple[Array, Best, Array]:
    """A turn of several chains. Returns where each ends, the best solution of any, and the steps of all."""
    ends, bests, steps = kernel(anneal, (None, None, None, 0, 0, 0), lanes=1)(
        instance, guide, turn, assignments, styles, seeds
    )
    return ends, row(bests, jnp.lexsort(bests.rank[::-1])[0] if len(seeds) > 1 else 0), steps.sum()
