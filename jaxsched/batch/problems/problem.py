"""What a batch problem is: an objective, its change on a move, a lower bound and random instances.

Methods that take `loads` are array code for one padded instance, so `vmap` vectorizes them. Padded nodes have load 0.
Methods that take single loads work element by element, on scalars or on arrays of any shape.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

Rank = tuple[Array, ...]  # compared in order, the lowest first
Pair = tuple[Array, Array]  # the loads of two nodes


class Tasks(Protocol):
    """The arrays of one `Instance`."""

    @property
    def sizes(self) -> Any: ...
    @property
    def tasks(self) -> Any: ...
    @property
    def nodes(self) -> Any: ...
    @property
    def capacity(self) -> Any: ...


class Bound(NamedTuple):
    value: float
    prices: np.ndarray  # the worth of a unit of load on each node, with mean 1: the dual solution on unrelated nodes


class Spread(NamedTuple):
    """The mean of the loads and their squared deviations from it, which unlike raw squares do not cancel."""

    mean: Array
    squares: Array


class Energy(NamedTuple):
    """What annealing minimizes, summed over the nodes.

    A node costs its price x (linear x load + square x (load - centre)^2 + penalty x the load past `limit`).
    """

    linear: float = 0.0
    square: float = 0.0
    centre: float = 0.0
    penalty: float = 0.0
    limit: float = 0.0


class Standing(NamedTuple):
    """Where a search stands, and the scales of its instance. All are in the unit of the sizes."""

    best: float  # the best objective so far
    bound: float
    loads: np.ndarray  # of the search's present solution
    unit: float  # the least difference between two loads
    typical: float  # the mean size
    spacing: float  # between neighbouring sizes, and so about the finest step that a swap changes a load by


class Annealing(NamedTuple):
    """The settings of one cycle of annealing."""

    hot: float  # the first temperature
    cold: float  # the last
    energy: Energy
    ceiling: float | None = None  # with no load above it, a solution is a new record


def swap_temperatures(standing: Standing, style: float) -> tuple[float, float]:
    """Where a cycle starts and ends on identical nodes, for an energy that is linear in the loads."""
    hot = max(0.05 * 10**style * standing.spacing, 0.4 * standing.unit)
    return hot, max(0.001 * standing.spacing, 0.1 * standing.unit)


def spread_of(instance: Tasks, loads: Array) -> Spread:
    mean = loads.sum() / instance.nodes
    return Spread(mean, jnp.sum(jnp.where(jnp.arange(len(loads)) < instance.nodes, loads - mean, 0) ** 2))


def overflow(instance: Tasks, load: Any) -> Any:
    """How far a load is above the capacity."""
    xp = load.__array_namespace__()
    return xp.maximum(load - xp.broadcast_to(instance.capacity, load.shape), 0)


def added_overflow(instance: Tasks, old: Pair, new: Pair) -> Array:
    before = overflow(instance, old[0]) + overflow(instance, old[1])
    return overflow(instance, new[0]) + overflow(instance, new[1]) - before


def fall_of(old: Pair, new: Pair) -> Array:
    """How much lighter the heavier of two nodes becomes."""
    return jnp.maximum(*old) - jnp.maximum(*new)


def rounding_of(old: Pair) -> Array:
    """The most that rounding could change two loads by."""
    total = old[0] + old[1]
    return 64 * jnp.finfo(jnp.result_type(total, float)).eps * total


class Problem(ABC):
    """A way to judge an assignment of tasks to nodes. Each problem is one subclass, and one line in the registry."""

    name: str
    minimizes: str  # the objective, in words
    unrelated = False  # whether a task has a size for each node
    packing = False  # whether nodes are bins: they have a capacity, open as needed, and the objective counts them
    vector = False  # whether sizes, loads and the capacity have a last axis of resources
    peak = False  # whether the objective is the largest load
    coupled = False  # whether a move between two nodes changes the worth of moves between other nodes
    size_range: tuple[int, int]  # of generated sizes, both ends included
    default_capacity: Any = None  # of generated instances

    def size_shape(self, tasks: int, nodes: int, resources: int) -> tuple[int, ...]:
        """The shape of one instance's sizes."""
        return (tasks, nodes) if self.unrelated else (tasks, resources) if self.vector else (tasks,)

    @abstractmethod
    def objective(self, instance: Tasks, loads: Any) -> Any:
        """The number to minimize. `loads` is a JAX or NumPy array; Python integers in it give an exact result."""

    def excess(self, instance: Tasks, loads: Any) -> Any:
        """How far the loads are from keeping the capacity: 0 if they keep it."""
        return overflow(instance, loads).sum()

    def tie_break(self, instance: Tasks, loads: Any) -> Any:
        """Among solutions with one objective, the lower is preferred."""
        return 0 * loads.sum()

    def rank(self, instance: Tasks, loads: Any) -> Rank:
        """(excess, objective, tie-break): the order in which solutions are preferred."""
        return self.excess(instance, loads), self.objective(instance, loads), self.tie_break(instance, loads)

    def training_cost(self, instance: Tasks, loads: Array) -> Array:
        """What a learner minimizes: the objective, unless that is too flat to learn from."""
        return self.objective(instance, loads)

    def placement(self, instance: Tasks, spread: Spread, load: Array, finish: Array) -> Rank:
        """How a greedy step ranks a node whose `load` a task would raise to `finish`."""
        return (finish,)

    @abstractmethod
    def change(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Rank:
        """How a local search ranks a move that changes the loads of two nodes, comparably with other pairs."""

    def improves(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Array:
        """Whether such a move is a gain by more than rounding could explain."""
        return fall_of(old, new) > rounding_of(old)

    def annealing(self, instance: Tasks, standing: Standing, style: float) -> Annealing:
        """How `best` anneals on a fixed number of nodes. By default it evens out the loads.

        No one setting suits all instances, so each cycle draws a `style`, from cool and soft (0) to hot and hard (1).
        """
        hot, cold = swap_temperatures(standing, style)
        energy = Energy(0, 1, standing.loads.mean(), standing.typical, min(instance.capacity, 1e300))
        # Squares make the barriers between even schedules high, so the hottest cycles start far above the deviation.
        return Annealing(max(4 * hot**2, 100 ** (2 * style - 1) * standing.best**2), 4 * cold**2, energy)

    @abstractmethod
    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        """A lower bound on the objective, whatever the capacity allows. It runs on the host, on an unpadded instance.

        `whole` says that all sizes are whole numbers. With few `seconds` the bound may be weaker.
        """
