"""What a batch problem is: an objective, its change on a move, a lower bound and random instances.

The algorithms ask the problem whatever depends on the capacity, or on whether nodes are bins. Methods that take `loads`
are array code for one padded instance, whose padded nodes have load 0. Those that take single loads work on scalars.
"""

from abc import ABC, abstractmethod
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsched.batch.sequential import Rank
from jaxsched.errors import InputError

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
    @property
    def max_nodes(self) -> int: ...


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

    linear: Any = 0.0
    square: Any = 0.0
    centre: Any = 0.0
    penalty: Any = 0.0
    limit: Any = 0.0


class Standing(NamedTuple):
    """Where a search stands, and the scales of its instance. All are in the unit of the sizes."""

    best: Any  # the best objective so far
    spread: Any  # the `Spread` of the search's present solution
    bound: Any
    unit: Any  # the least difference between two loads
    typical: Any  # the mean size
    spacing: Any  # between neighbouring sizes, and so about the finest step that a swap changes a load by


class Annealing(NamedTuple):
    """The settings of one cycle of annealing."""

    hot: Array  # the first temperature
    cold: Array  # the last
    energy: Energy
    ceiling: Array | None = None  # with no load above it, a solution is a new record


def swap_temperatures(standing: Standing, style: Array) -> Pair:
    """Where a cycle starts and ends on identical nodes, for an energy that is linear in the loads."""
    hot = jnp.maximum(0.05 * 10**style * standing.spacing, 0.4 * standing.unit)
    return hot, jnp.maximum(0.001 * standing.spacing, 0.1 * standing.unit)


def finite_capacity(instance: Tasks) -> Array:
    return jnp.minimum(instance.capacity, 1e300)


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
    node_word = "node"  # what reports call one
    total_breaks_ties = False  # whether, of two solutions with one objective, the lower total load is preferred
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

    def checked_capacity(self, capacity: Any) -> np.ndarray:
        """A user's capacity as an array. None means that there is no limit."""
        if capacity is not None and not (isinstance(capacity, Real) and float(capacity) > 0):
            raise InputError(f"the capacity must be a positive number, not {capacity!r}")
        return np.array(np.inf if capacity is None else capacity, float)

    def most_nodes(self, sizes: Any, tasks: Any, capacity: Any) -> Any:
        """Where nodes open as needed, so many that every task finds room; else None. Leading axes are instances."""
        return None

    # Judging a solution

    @abstractmethod
    def objective(self, instance: Tasks, loads: Any) -> Any:
        """The number to minimize. `loads` is a JAX or NumPy array; Python integers in it give an exact result."""

    def objective_of(self, instance: Tasks, assignment: Array, loads: Array) -> Array:
        """The objective of any assignment, even one that no algorithm of the pool would give."""
        return self.objective(instance, loads)

    def objective_scale(self, scale: Any) -> Any:
        """What the objective is multiplied by when the sizes and the capacity are multiplied by `scale`."""
        return scale

    def worst_objective(self, instance: Tasks) -> Array:
        """At least the objective of any assignment: no deviation of the loads exceeds half their sum."""
        return 2 * (instance.sizes.max(1) if self.unrelated else instance.sizes).sum()

    def fits(self, instance: Tasks, load: Array) -> Array:
        """Whether a node may hold this load. Further leading axes are nodes."""
        return load <= instance.capacity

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

    # Building a solution

    def candidates(self, instance: Tasks, opened: Array) -> Array:
        """How many nodes a greedy step weighs, when the first `opened` are in use."""
        return instance.nodes

    def is_open(self, load: Array) -> ArrayLike:
        """Whether a node with this load can take a task without opening."""
        return True

    def target_load(self, instance: Tasks, total: Array) -> Array:
        """The load that a node should end with, if all sizes sum to `total`."""
        return total / instance.nodes

    def bin_size(self, instance: Tasks, total: Array) -> Array:
        """The capacity of the nodes for a rule that treats them as bins."""
        return jnp.minimum(self.target_load(instance, total), instance.capacity)

    def tidy(self, instance: Tasks, assignment: Array) -> Array:
        """An algorithm's result in its final form."""
        return assignment

    def placement(self, instance: Tasks, spread: Spread, load: Array, finish: Array) -> Rank:
        """How a greedy step ranks a node whose `load` a task would raise to `finish`."""
        return (finish,)

    # Improving a solution

    def nodes_in_use(self, instance: Tasks, assignment: Array) -> Array:
        """How many nodes a local search from this assignment works on."""
        return instance.nodes

    def worth_splitting(self, loads: Pair) -> ArrayLike:
        """Whether a local search should pool the tasks of two nodes with these loads."""
        return True

    def fill_limit(self, instance: Tasks, total: Array) -> Array:
        """How far the BFD route fills the first of two nodes, whose tasks sum to `total`."""
        return total / 2

    def fill_target(self, instance: Tasks, total: Array) -> Array:
        """The load that the BestBFD route aims at for the first node."""
        return total / 2

    def prefers_under(self, shortfall: Array, overshoot: Array) -> Array:
        """Whether that route would rather end `shortfall` under its target than `overshoot` over it."""
        return shortfall <= overshoot

    @abstractmethod
    def change(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Rank:
        """How a local search ranks a move that changes the loads of two nodes, comparably with other pairs."""

    def improves(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Array:
        """Whether such a move is a gain by more than rounding could explain."""
        return fall_of(old, new) > rounding_of(old)

    # The solver `best`, and answers

    def searchable(self, instance: Any) -> Any:
        """The unpadded instance that `best` searches in place of this one."""
        return instance

    def finished(self, instance: Tasks, assignment: np.ndarray) -> np.ndarray:
        """The result of `best` in its final form."""
        return assignment

    def as_reported(self, instance: Tasks, assignment: np.ndarray) -> tuple[np.ndarray, int]:
        """An unpadded assignment as an answer shows it, and how many nodes that has."""
        return assignment, int(instance.nodes)

    def exact_objective(self, instance: Tasks, loads: np.ndarray, denominator: int) -> float:
        """The objective of an answer, whose loads are Python integers over a denominator."""
        return float(self.objective(instance, loads if denominator == 1 else loads * Fraction(1, denominator)))

    def reference_loads(self, instance: Tasks, loads: np.ndarray, bound: float) -> dict[str, float]:
        """The loads that a chart of an answer marks, by their names. A capacity far above all loads is left out."""
        marked = {"lower bound": bound} if self.peak else {"mean load": float(loads.mean())}
        return marked | ({"capacity": float(instance.capacity)} if instance.capacity <= 2 * loads.max() else {})

    def meets(self, rank: Any, goal: Any) -> Any:
        """Whether nothing can beat a solution of this rank, if no objective is below `goal`."""
        return ((rank[0] == 0) | self.peak) & (rank[1] <= goal)

    def annealing(self, instance: Tasks, standing: Standing, style: Array) -> Annealing:
        """How `best` anneals on a fixed number of nodes. By default it evens out the loads.

        No one setting suits all instances, so each cycle draws a `style`, from cool and soft (0) to hot and hard (1).
        """
        hot, cold = swap_temperatures(standing, style)
        energy = Energy(0, 1, standing.spread.mean, standing.typical, finite_capacity(instance))
        # Squares make the barriers between even schedules high, so the hottest cycles start far above the deviation.
        return Annealing(jnp.maximum(4 * hot**2, 100 ** (2 * style - 1) * standing.best**2), 4 * cold**2, energy)

    @abstractmethod
    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        """A lower bound on the objective, whatever the capacity allows. It runs on the host, on an unpadded instance.

        `whole` says that all sizes are whole numbers. With few `seconds` the bound may be weaker.
        """
