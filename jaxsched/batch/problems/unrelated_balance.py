"""The least deviation of the loads plus their total, where a task's size depends on its node."""

import time
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.problems.load_balance import deviation
from jaxsched.batch.problems.problem import (
    Annealing,
    Bound,
    Energy,
    Pair,
    Problem,
    Spread,
    Standing,
    Tasks,
    added_overflow,
    finite_capacity,
    overflow,
    rounding_of,
)
from jaxsched.batch.problems.unrelated_makespan import climb
from jaxsched.batch.sequential import Rank


def _rise(instance: Tasks, spread: Spread, *changes: Pair) -> Array:
    """What the objective gains when some loads change, each given as (old, new)."""
    extra = sum(new - old for old, new in changes)
    squares = spread.squares + sum((new - old) * (new + old - 2 * spread.mean) for old, new in changes)
    squares = jnp.maximum(squares - extra**2 / instance.nodes, 0)
    return extra + (jnp.sqrt(squares / instance.nodes) - jnp.sqrt(spread.squares / instance.nodes))


def _raised(prices: np.ndarray, loads: np.ndarray, step: float) -> np.ndarray:
    """The deviation is the most that offsets . loads can be, for offsets that sum to 0 and lie within a ball."""
    offsets = prices - 1 + 10 * step * (loads - loads.mean()) / loads.std() / len(loads)
    return 1 + offsets / max(1, np.sqrt((offsets**2).sum() * len(loads)))


class UnrelatedBalance(Problem):
    name = "unrelated-balance"
    minimizes = "the standard deviation of the loads plus their total"
    unrelated = True
    coupled = True
    size_range = (10, 100)

    def objective(self, instance: Tasks, loads: Any) -> Any:
        return deviation(instance, loads) + loads.sum()

    def placement(self, instance: Tasks, spread: Spread, load: Array, finish: Array) -> Rank:
        return overflow(instance, finish), _rise(instance, spread, (load, finish))

    def change(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Rank:
        return added_overflow(instance, old, new), _rise(instance, spread, (old[0], new[0]), (old[1], new[1]))

    def improves(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Array:
        excess, rise = self.change(instance, spread, old, new)
        return (excess < -rounding_of(old)) | ((excess <= 0) & (rise < -rounding_of(old)))

    def annealing(self, instance: Tasks, standing: Standing, style: Array) -> Annealing:
        # Near the present loads, the deviation is this quadratic.
        square = 1 / (2 * jnp.maximum(jnp.sqrt(instance.nodes * standing.spread.squares), standing.unit))
        energy = Energy(1, square, standing.spread.mean, 2 + 30 * style, finite_capacity(instance))
        return Annealing(0.003 * 30**style * standing.typical, 0.0001 * standing.typical, energy)

    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        return climb(instance.sizes, np.ones(instance.nodes), time.perf_counter() + seconds, _raised)
