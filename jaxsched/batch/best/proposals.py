"""The changes that annealing proposes, steered towards those that stand a chance."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsched.batch.draws import below, draw, uniform
from jaxsched.batch.evaluate import size_on
from jaxsched.batch.instance import Instance
from jaxsched.batch.sequential import at, integer

LOOKUP = 4096  # steps in the table from a size to a task of about that size
FAVOURITES = 8  # the cheapest nodes that an unrelated task tries


class Guide(NamedTuple):
    """Tables for the proposals."""

    prices: Any  # [max_nodes]
    # On identical nodes, whose tasks are sorted by size: the first task at or above each step of size.
    # On unrelated ones: each task's favourite nodes, cheapest first.
    nearest: Any
    fans: Any  # [max_nodes, max_tasks], on unrelated nodes: the tasks most easily drawn to or from each


class Proposal(NamedTuple):
    moves: tuple[tuple[Array, Array, Array], ...]  # (whether, task, to which node)
    changes: tuple[tuple[Array, Array], ...]  # (node, change of load); a node comes again only with no change
    valid: Array


def task_order(instance: Instance, prices: np.ndarray) -> np.ndarray:
    """Tasks by size. On unrelated nodes, those that lose least by leaving their cheapest node come first."""
    if not instance.unrelated:
        return np.argsort(instance.sizes, kind="stable")
    costs = np.partition(instance.sizes * prices, 1, 1)
    return np.argsort(costs[:, 1] - costs[:, 0], kind="stable")


def guide_of(instance: Instance, prices: np.ndarray, max_tasks: int, max_nodes: int) -> Guide:
    """The tables for an unpadded instance whose tasks are in the order of `task_order`."""
    tasks, nodes = int(instance.tasks), int(instance.nodes)
    padded_prices = np.pad(prices, (0, max_nodes - nodes))
    if not instance.unrelated:
        steps = np.linspace(0, instance.sizes[-1], LOOKUP)
        return Guide(padded_prices, np.searchsorted(instance.sizes, steps).astype(np.int32), None)
    costs = instance.sizes * prices
    losses = (costs - costs.min(1, keepdims=True)).astype(np.float32)
    nearest, fans = np.zeros((max_tasks, FAVOURITES), np.int32), np.zeros((max_nodes, max_tasks), np.int32)
    # Equally cheap nodes, and equally keen tasks, are shared out at random.
    losses += np.random.default_rng(0).random(losses.shape, np.float32) * np.float32(1e-6 * costs.min(1).mean())
    nearest[:tasks, :nodes] = _argsort_rows(losses)[:, :FAVOURITES]
    # On its cheapest node, a task ranks by what it would lose on the next, as only then is it often away.
    losses[np.arange(tasks), nearest[:tasks, 0]] = losses[np.arange(tasks), nearest[:tasks, 1]]
    fans[:nodes, :tasks] = _argsort_rows(losses.T)
    return Guide(padded_prices, nearest, fans)


def _argsort_rows(values: np.ndarray) -> np.ndarray:
    """A stable argsort of float32s that are not negative, whose bits sort as they do. NumPy's is far slower."""
    keys = np.ascontiguousarray(values).view(np.int32).astype(np.int64) << 32 | np.arange(values.shape[1])
    return np.sort(keys, 1).astype(np.int32)


def _log_uniform(bits: Array, count: Array) -> Array:
    """An integer in [0, count), with each power of two about as likely."""
    octaves = 8 * count.dtype.itemsize - lax.clz(count)
    return below(bits, jnp.minimum(2 << below(bits << 24, octaves), count))


def _early(bits: Array, count: Array) -> Array:
    """An integer in [0, count), with half the chance on the first eighth."""
    return integer(uniform(bits) ** 3 * count)


def exchange(instance: Instance, guide: Guide, assignment: Array, recent: Array, bits: Array) -> Proposal:
    """Up to two tasks of one node against up to two of another, most often of about the same size in all."""
    task, bits = below(bits, instance.tasks), draw(bits, 0)
    kind, more = bits & 15, draw(bits, 0)
    home = at(assignment, task)
    mate = at(recent, home)
    with_mate = (kind >= 10) & (mate != task) & (at(assignment, mate) == home)
    out = at(instance.sizes, task) + jnp.where(with_mate, at(instance.sizes, mate), 0)
    step = integer(jnp.minimum(out * ((LOOKUP - 1) / at(instance.sizes, instance.tasks - 1)), LOOKUP - 1))
    offset = 1 + _log_uniform(more, instance.tasks)
    near = jnp.where(with_mate, at(guide.nearest, step), task) + jnp.where(bits & 16 == 0, offset - with_mate, -offset)
    anywhere = (kind == 0) | (kind >= 14) | (near < 0) | (near >= instance.tasks)
    other = jnp.where(anywhere, below(more, instance.tasks), near)
    away = at(assignment, other)
    friend = at(recent, away)
    with_other = kind != 0
    with_friend = (kind >= 14) & (friend != other) & (at(assignment, friend) == away)
    back = jnp.where(with_other, at(instance.sizes, other), 0) + jnp.where(with_friend, at(instance.sizes, friend), 0)
    # A lone move goes to any node, so that an empty one can fill again.
    away = jnp.where(with_other, away, below(more, instance.nodes))
    moves = (
        (jnp.array(True), task, away),
        (with_mate, mate, away),
        (with_other, other, home),
        (with_friend, friend, home),
    )
    return Proposal(moves, ((home, back - out), (away, out - back)), home != away)


def rotation(instance: Instance, guide: Guide, assignment: Array, recent: Array, bits: Array) -> Proposal:
    """A task leaves its node, most often while another takes its place; it goes to that one's node or a favourite."""
    task, bits = _early(bits, instance.tasks), draw(bits, 0)
    kind, more = bits & 7, draw(bits, 0)
    home = at(assignment, task)
    reach = jnp.where(kind == 7, instance.tasks, jnp.minimum(3 * instance.tasks // instance.nodes + 4, instance.tasks))
    other = at(guide.fans, home, _early(more, reach))
    source = at(assignment, other)
    with_other = (kind >= 2) & (source != home)
    favourite = at(guide.nearest, task, _log_uniform(more << 16 | bits >> 16, jnp.minimum(instance.nodes, FAVOURITES)))
    away = jnp.where(with_other & (kind >= 5), source, favourite)
    arriving, leaving = size_on(instance, task, away), jnp.where(with_other, size_on(instance, other, source), 0)
    changes = (
        (home, jnp.where(with_other, size_on(instance, other, home), 0) - size_on(instance, task, home)),
        (away, arriving - jnp.where(away == source, leaving, 0)),
        (source, jnp.where(away == source, 0, -leaving)),
    )
    return Proposal(((jnp.array(True), task, away), (with_other, other, home)), changes, away != home)
