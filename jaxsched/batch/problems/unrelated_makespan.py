"""The earliest finish where a task's size depends on its node."""

import time
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.problems.makespan import Makespan, evenest_loads, next_record
from jaxsched.batch.problems.problem import (
    Annealing,
    Bound,
    Energy,
    Pair,
    Spread,
    Standing,
    Tasks,
    fall_of,
    rounding_of,
)

LP_CELLS = 20_000  # past this many sizes the LP's dual is climbed instead of solved
ASCENT_CELLS = 300_000_000  # sizes that the climb may visit in all


def _priced(sizes: np.ndarray, prices: np.ndarray) -> tuple[float, np.ndarray]:
    """The total cost, and the loads, when every task takes its cheapest node."""
    nodes = np.argmin(sizes * prices, 1)
    loads = np.bincount(nodes, sizes[np.arange(len(sizes)), nodes], sizes.shape[1])
    return float((loads * prices).sum()), loads


def _lp_prices(sizes: np.ndarray, seconds: float) -> np.ndarray | None:
    """The dual solution of: minimize the makespan when tasks may be split among nodes."""
    from scipy import optimize, sparse

    tasks, nodes = sizes.shape
    typical = sizes.min(1).mean() or 1
    cells = np.arange(sizes.size)
    # The solver fails on vast entries, and lowering them keeps the prices sound.
    loads = sparse.coo_array((np.minimum(sizes / typical, 1e9).ravel(), (cells % nodes, cells)), (nodes, sizes.size))
    result = optimize.linprog(
        np.append(np.zeros(sizes.size), 1),
        A_ub=sparse.hstack([loads, -np.ones((nodes, 1))]),
        b_ub=np.zeros(nodes),
        A_eq=sparse.coo_array((np.ones(sizes.size), (cells // nodes, cells)), (tasks, sizes.size + 1)),
        b_eq=np.ones(tasks),
        method="highs-ipm",
        options={"time_limit": seconds},
    )
    prices = np.maximum(-result.ineqlin.marginals, 0) if result.success else np.zeros(nodes)
    return prices / prices.mean() if prices.any() else None


def climb(sizes: np.ndarray, prices: np.ndarray, deadline: float, raised: Callable[..., np.ndarray]) -> Bound:
    """Subgradient ascent on the prices of the nodes. Any prices give a true bound, so it may stop at any time.

    `raised(prices, loads, step)` gives the next prices, which are higher on the heavy nodes.
    """
    even = np.ones(len(prices))
    best, step = Bound(_priced(sizes, even)[0], even), 0.1
    for _ in range(min(ASCENT_CELLS // sizes.size, 300)):
        value, loads = _priced(sizes, prices)
        step *= 1.1 if value > best.value else 0.9
        best = max(best, Bound(value, prices), key=lambda bound: bound.value)
        if loads.std() == 0 or time.perf_counter() > deadline:
            break
        prices = raised(prices, loads, step)
    return best


def _climbed_prices(sizes: np.ndarray, deadline: float) -> np.ndarray:
    typical, heading = np.median(sizes, 0), np.zeros(sizes.shape[1])

    def raised(prices: np.ndarray, loads: np.ndarray, step: float) -> np.ndarray:
        share = max((loads * prices).mean(), loads.mean() * 1e-3)
        heading[:] = 0.7 * heading + 0.3 * np.minimum(loads / share - 1, 3)
        prices = prices * np.exp(min(step, 0.5) * heading)
        return prices / prices.mean()

    start = 1 / typical if typical.all() else np.ones(len(typical))
    return climb(sizes, start / start.mean(), deadline, raised).prices


class UnrelatedMakespan(Makespan):
    name = "unrelated-makespan"
    unrelated = True
    total_breaks_ties = True

    def tie_break(self, instance: Tasks, loads: Any) -> Any:
        return loads.sum()

    def improves(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Array:
        fall, rounding = fall_of(old, new), rounding_of(old)
        return (fall > rounding) | ((fall >= 0) & (new[0] + new[1] < old[0] + old[1] - rounding))

    def annealing(self, instance: Tasks, standing: Standing, style: Array) -> Annealing:
        # Priced load is least at the LP's solution. A soft penalty suits a target near it, and a hard one a record.
        ceiling, scale = next_record(standing), 3**style * standing.typical
        limit = ceiling - jnp.maximum(0.8 - style, 0) * (ceiling - standing.bound)
        return Annealing(0.05 * scale, 0.003 * scale, Energy(linear=1, penalty=0.5 * 5**style, limit=limit), ceiling)

    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        sizes, nodes, deadline = instance.sizes, int(instance.nodes), time.perf_counter() + seconds
        prices = _lp_prices(sizes, min(0.75 * seconds, 1e6)) if sizes.size <= LP_CELLS else None
        if prices is None:
            prices = _climbed_prices(sizes, deadline)
        # Recomputed from the prices, the bound does not rest on the solver's tolerances.
        value = _priced(sizes, prices)[0] / nodes
        value = np.ceil(value * (1 - 1e-12)) if whole else value
        return Bound(max(value, evenest_loads(sizes.min(1), nodes, whole).max()), prices)
