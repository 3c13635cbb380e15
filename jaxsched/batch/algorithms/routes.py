"""Search routes: ways to split again the pooled tasks of two nodes (HCCMS, Algorithms 3 and 4).

A route writes its split over the one before, so that its cost follows the pooled tasks and not the whole instance.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxsched.batch.evaluate import size_on
from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.problem import Pair, Spread
from jaxsched.batch.sequential import Rank, argsort, at, before, fold, integer, pick, put, sorting_work, when


class Pooled(NamedTuple):
    """The tasks of two nodes, longest first. The first `length` slots of each array are in use."""

    nodes: tuple[Array, Array]
    loads: Pair  # of the two nodes now
    spread: Spread  # of all nodes now
    length: Array
    total: Array  # of the tasks' sizes on the first node
    positions: Array  # of the tasks among all tasks, longest first
    in_second: Array  # whether the second node holds the task now
    sizes: Array  # [max_tasks, 2] on the two nodes, or [max_tasks, 1] where those are equal

    def sizes_at(self, slot: Array) -> Pair:
        return at(self.sizes, slot, 0), at(self.sizes, slot, self.sizes.shape[1] - 1)

    def emptied(self, first: Array, second: Array, loads: Array) -> "Pooled":
        """The same arrays, ready for the tasks of two other nodes."""
        pair = at(loads, first), at(loads, second)
        return self._replace(nodes=(first, second), loads=pair, length=integer(0), total=jnp.zeros(()))

    def with_task(self, instance: Instance, position: Array, task: Array, in_second: Array) -> "Pooled":
        slot, size = self.length, size_on(instance, task, self.nodes[0])
        sizes = put(self.sizes, size, slot, 0)
        if instance.unrelated:
            sizes = put(sizes, size_on(instance, task, self.nodes[1]), slot, 1)
        positions, sides = put(self.positions, position, slot), put(self.in_second, in_second, slot)
        return self._replace(
            length=slot + 1, total=self.total + size, positions=positions, in_second=sides, sizes=sizes
        )


class Split(NamedTuple):
    loads: Pair
    to_second: Array  # for each slot, whether its task goes to the second node
    queue: Array  # room for a route to arrange the slots in
    work: Array  # of this split and all before it


def workspace(instance: Instance) -> tuple[Pooled, Split]:
    """The arrays that pooling and the routes write over."""
    zero, none = jnp.zeros(()), integer(0)
    slots, sides = jnp.zeros(instance.max_tasks, jnp.int32), jnp.zeros(instance.max_tasks, bool)
    sizes = jnp.zeros((instance.max_tasks, 1 + instance.unrelated))
    pooled = Pooled((none, none), (zero, zero), Spread(zero, zero), none, zero, slots, sides, sizes)
    return pooled, Split((zero, zero), sides, slots, none)


def _begun(split: Split, work: Array) -> Split:
    return split._replace(loads=(jnp.zeros(()), jnp.zeros(())), work=split.work + work)


def _give(pooled: Pooled, split: Split, slot: Array, to_second: Array) -> Split:
    (first, second), sizes = split.loads, pooled.sizes_at(slot)
    loads = pick(to_second, (first, second + sizes[1]), (first + sizes[0], second))
    return split._replace(loads=loads, to_second=put(split.to_second, to_second, slot))


def lpt(instance: Instance, pooled: Pooled, split: Split) -> Split:
    """Each task, longest first, goes where it finishes first."""

    def step(slot: Array, split: Split) -> Split:
        (first, second), sizes = split.loads, pooled.sizes_at(slot)
        return _give(pooled, split, slot, second + sizes[1] < first + sizes[0])

    return fold(pooled.length, step, _begun(split, 2 * pooled.length))


def mlpt(instance: Instance, pooled: Pooled, split: Split) -> Split:
    """The lighter node takes the task on which it most outdoes the other, the longest of equals (Algorithm 3)."""
    if not instance.unrelated:
        return lpt(instance, pooled, split)

    def rank(slot: Array) -> Rank:
        first, second = pooled.sizes_at(slot)
        return first - second, -first

    queue = argsort(pooled.length, rank, split.queue)

    def tied(place: Array) -> Array:
        return rank(at(queue, place - 1))[0] == rank(at(queue, place))[0]

    # The first node takes from the front of the queue, and the second from the back. Among ties both want the front
    # one, so the second works forwards through the last run of ties: it begins at `run`, and `cursor` to `end` is left.
    def step(_: Array, state: tuple[Split, Array, tuple[Array, ...]]) -> tuple[Split, Array, tuple[Array, ...]]:
        split, front, (run, cursor, end) = state

        def earlier_run(_: tuple[Array, ...]) -> tuple[Array, ...]:
            start = lax.while_loop(lambda place: (place > front) & tied(place), lambda place: place - 1, run - 1)
            return start, start, run

        run, cursor, end = when(cursor == end, earlier_run, state[2])
        to_second = split.loads[0] > split.loads[1]
        from_run = to_second | (front == run)
        split = _give(pooled, split, at(queue, jnp.where(from_run, cursor, front)), to_second)
        return split, front + ~from_run, (run, cursor + from_run, end)

    split = _begun(split._replace(queue=integer(0)), 2 * pooled.length + sorting_work(pooled.length))
    last_run: tuple[Array, ...] = (pooled.length,) * 3
    return fold(pooled.length, step, (split, integer(0), last_run))[0]._replace(queue=queue)


def _fill(pooled: Pooled, split: Split, target: Array, last: Array) -> Split:
    """The first node takes each task before the slot `last` that keeps it within `target`, and then that at `last`."""

    def step(slot: Array, split: Split) -> Split:
        fits = split.loads[0] + pooled.sizes_at(slot)[0] <= target
        return _give(pooled, split, slot, ~((slot == last) | (fits & (slot < last))))

    return fold(pooled.length, step, _begun(split, pooled.length))


def bfd(instance: Instance, pooled: Pooled, split: Split) -> Split:
    """Fill the first node up to a target, longest task first, and give the rest to the second."""
    return _fill(pooled, split, instance.kind.fill_limit(instance, pooled.total), pooled.length)


def best_bfd(instance: Instance, pooled: Pooled, split: Split) -> Split:
    """As `bfd`, but the first node may end just over its target if that comes closer (Algorithm 4)."""
    target = instance.kind.fill_target(instance, pooled.total)

    def step(slot: Array, state: tuple[Array, tuple[Array, Array]]) -> tuple[Array, tuple[Array, Array]]:
        load, closest = state
        reached = load + pooled.sizes_at(slot)[0]
        closer = (reached > target) & (reached - target < closest[0])
        return jnp.where(reached <= target, reached, load), pick(closer, (reached - target, slot), closest)

    load, (over, last) = fold(pooled.length, step, (jnp.zeros(()), (jnp.array(jnp.inf, float), pooled.length)))
    last = jnp.where(instance.kind.prefers_under(target - load, over), pooled.length, last)
    return _fill(pooled, split._replace(work=split.work + pooled.length), target, last)


class Swap(NamedTuple):
    rank: Rank
    loads: Pair
    leaving: Array  # a place in the queue, among the first node's tasks
    coming: Array  # likewise among the second node's


def move_or_swap(instance: Instance, pooled: Pooled, split: Split) -> Split:
    """The best split of those that move one task or swap two."""
    length, old = pooled.length, pooled.loads

    # The queue gets the first node's tasks, longest first, and then the second node's, shortest first.
    def separate(slot: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        sides, queue, own = state
        other = at(pooled.in_second, slot)
        return put(sides, other, slot), put(queue, slot, jnp.where(other, length - 1 - slot + own, own)), own + ~other

    sides, queue, own = fold(length, separate, (split.to_second, split.queue, integer(0)))

    def sizes(place: Array, end: Array) -> Pair:
        """One place past a node's tasks stands for no task, which makes a move a kind of swap."""
        return pick(place < end, pooled.sizes_at(at(queue, place)), (jnp.zeros(()), jnp.zeros(())))

    def swap(new: Pair, leaving: Array, coming: Array) -> Swap:
        return Swap(instance.kind.change(instance, pooled.spread, old, new), new, leaving, coming)

    def try_leaving(leaving: Array, best: Swap) -> Swap:
        out = sizes(leaving, own)

        def try_coming(coming: Array, best: Swap) -> Swap:
            back = sizes(coming, length)
            other = swap((old[0] - out[0] + back[0], old[1] + out[1] - back[1]), leaving, coming)
            return when(before(other.rank, best.rank), lambda _: other, best)

        return fold(length + 1, try_coming, best, own)

    best = fold(own + 1, try_leaving, swap(old, own, length))

    def send(place: Array, to_second: ArrayLike) -> Callable[[Array], Array]:
        return lambda sides: put(sides, to_second, at(queue, place))

    sides = when(best.leaving < own, send(best.leaving, True), sides)
    sides = when(best.coming < length, send(best.coming, False), sides)
    return Split(best.loads, sides, queue, split.work + 2 * own * (length - own) + length)


ROUTES = (lpt, mlpt, bfd, best_bfd, move_or_swap)  # of equally good splits, a search takes the earlier route's


def reassign(pooled: Pooled, split: Split, order: Array, assignment: Array) -> Array:
    """The assignment with the pooled tasks where the split puts them."""

    def step(slot: Array, assignment: Array) -> Array:
        node = jnp.where(at(split.to_second, slot), pooled.nodes[1], pooled.nodes[0])
        return put(assignment, node, at(order, at(pooled.positions, slot)))

    return fold(pooled.length, step, assignment)
