"""DRL: a network that places one task at a time by scoring each node, so it serves any number of nodes."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from jaxsched.batch.evaluate import Solution
from jaxsched.batch.instance import Instance
from jaxsched.batch.sequential import add, at, fold, integer, put, sorting_work
from jaxsched.runtime.runs import load_tree

FEATURES, WIDTHS = 12, (16, 16)
WEIGHTS = Path(__file__).parent / "weights"


class NodeScorer(nn.Module):
    @nn.compact
    def __call__(self, features: Array) -> Array:
        for width in WIDTHS:
            features = nn.relu(nn.Dense(width, precision="highest")(features))
        return nn.Dense(1, use_bias=False, precision="highest")(features)[..., 0]


def scores(parameters: Any, features: Array) -> Array:
    return jnp.asarray(NodeScorer().apply(parameters, features))


def new_parameters(key: Array) -> Any:
    return NodeScorer().init(key, jnp.zeros((1, FEATURES), jnp.float32))


@cache
def shipped_parameters(problem: str) -> Any:
    like = jax.eval_shape(lambda: new_parameters(jax.random.key(0)))
    return load_tree(WEIGHTS / f"{problem}.safetensors", like)


class Outlook(NamedTuple):
    """What the policy knows about an instance before it starts."""

    order: Array  # [max_tasks]: longest first, by each task's least size
    lengths: Array  # [max_tasks]: those least sizes, in that order
    remaining: Array  # [max_tasks]: the least sizes that come after each position, summed
    typical: Array  # their mean, which is the unit of every feature
    smallest: Array
    target: Array  # the load to aim at: a bin's capacity, or else an even share


def outlook_of(instance: Instance) -> Outlook:
    real, least = jnp.arange(instance.max_tasks) < instance.tasks, instance.sizes
    if instance.unrelated:
        least = jnp.min(least, 1, where=(jnp.arange(instance.max_nodes) < instance.nodes)[None], initial=jnp.inf)
    order = jnp.argsort(jnp.where(real, -least, jnp.inf))
    least = jnp.where(real, least, 0)
    total = least.sum()
    typical = jnp.where(total > 0, total / instance.tasks, 1)
    target = instance.kind.target_load(instance, total)
    return Outlook(
        order, least[order], total - jnp.cumsum(least[order]), typical, least[order[instance.tasks - 1]], target
    )


def _waste(outlook: Outlook, room: Array, position: Array) -> Array:
    """What would be left of each bin's room after the two largest later tasks that fit."""
    for _ in range(2):
        position = jnp.maximum(jnp.searchsorted(-outlook.lengths, -room, method="scan_unrolled"), position + 1)
        room -= outlook.lengths.at[position].get(mode="fill", fill_value=0)
    return room


def observe(instance: Instance, outlook: Outlook, loads: Array, position: Array) -> tuple[Array, Array, Array]:
    """Features [max_nodes, FEATURES] for the task at `position`, the nodes that it may take, and its size on each."""
    numbers = jnp.arange(instance.max_nodes)
    sizes = jnp.broadcast_to(instance.sizes[outlook.order[position]], loads.shape)
    kind, finish = instance.kind, loads + sizes
    real = numbers < kind.candidates(instance, jnp.sum(loads > 0))

    def least(values: Array, among: Array) -> Array:
        return jnp.min(jnp.where(among, values, jnp.inf))

    allowed = real & (kind.fits(instance, finish) | (finish <= least(finish, real)))
    columns = (
        finish - least(finish, allowed),
        finish + least(-finish, allowed),
        sizes - least(sizes, allowed),
        loads - least(loads, real),
        finish + least(-loads, real),
        finish - outlook.target,
        finish + outlook.smallest - outlook.target,
        4 * _waste(outlook, outlook.target - finish, position) if kind.packing else (finish - outlook.target) / 4,
        sizes,
        jnp.where(loads > 0, 0, outlook.typical),
        outlook.remaining[position] / instance.nodes,
        outlook.smallest,
    )
    features = jnp.stack([jnp.broadcast_to(column, loads.shape) for column in columns], 1) / outlook.typical
    return (4 * features / (1 + jnp.abs(features))).astype(jnp.float32), allowed, sizes


def follow(instance: Instance, score: Callable[[Array], Array]) -> Solution:
    """Give each task to the allowed node with the highest score. A unit of work is one neuron for one node."""
    outlook = outlook_of(instance)

    def step(position: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        assignment, loads, work = state
        features, allowed, sizes = observe(instance, outlook, loads, position)
        node = jnp.argmax(jnp.where(allowed, score(features), -jnp.inf))
        work += allowed.sum() * (sum(WIDTHS) + 1)
        if instance.kind.packing:
            work += jnp.sum(loads > 0)  # the open bins that were tried for room
        return put(assignment, node, at(outlook.order, position)), add(loads, at(sizes, node), node), work

    start = jnp.zeros(instance.max_tasks, jnp.int32), jnp.zeros(instance.max_nodes), integer(0)
    assignment, _, work = fold(instance.tasks, step, start)
    return Solution(instance.kind.tidy(instance, assignment), work + sorting_work(instance.tasks))


def drl(instance: Instance, key: Array) -> Solution:
    return follow(instance, partial(scores, shipped_parameters(instance.problem)))
