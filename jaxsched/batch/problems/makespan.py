"""The earliest finish on identical nodes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.problems.problem import (
    Annealing,
    Bound,
    Energy,
    Pair,
    Problem,
    Spread,
    Standing,
    Tasks,
    overflow,
    swap_temperatures,
)
from jaxsched.batch.sequential import Rank


def evenest_loads(sizes: np.ndarray, nodes: int, whole: bool) -> np.ndarray:
    """Loads at least as even as any schedule's, heaviest first.

    Of the q x nodes + r longest tasks, some r nodes hold at least r x (q + 1), and so at least the shortest that many.
    That bounds the sum of the r heaviest loads from below, and the concave hull of those bounds is the answer.
    """
    sums = np.concatenate([[0], np.cumsum(np.sort(sizes)[::-1])])
    longest = np.arange(1, len(sums))
    rounds, rest = np.divmod(longest - 1, nodes)
    least = np.zeros(nodes + 1)
    np.maximum.at(least, rest + 1, sums[longest] - sums[longest - (rest + 1) * (rounds + 1)])
    least[nodes] = sums[-1]
    hull, heights = [0], least.tolist()
    for right in range(1, nodes + 1):
        while len(hull) > 1:
            left, middle = hull[-2:]
            slope = (heights[middle] - heights[left]) / (middle - left)
            if slope > (heights[right] - heights[middle]) / (right - middle):
                break
            hull.pop()
        hull.append(right)
    widths = np.diff(hull)
    totals, counts = np.repeat(np.diff(least[hull]), widths), np.repeat(widths, widths)
    if not whole:
        return totals / counts
    return totals // counts + (np.arange(nodes) - np.repeat(hull[:-1], widths) < totals % counts)


def next_record(standing: Standing) -> Array:
    """The makespan to aim at. Records that came in tiny steps would each cost a copy of the assignment."""
    steps = jnp.floor((standing.best - standing.bound) / (50 * standing.unit))
    return standing.best - standing.unit * jnp.maximum(steps, 1)


class Makespan(Problem):
    name = "makespan"
    minimizes = "the largest load"
    peak = True
    size_range = (30, 120)

    def objective(self, instance: Tasks, loads: Any) -> Any:
        return loads.max()

    def excess(self, instance: Tasks, loads: Any) -> Any:
        # The lowest makespan is also the one most likely to keep the capacity.
        return overflow(instance, loads).max()

    def tie_break(self, instance: Tasks, loads: Any) -> Any:
        return (loads**2).sum()

    def change(self, instance: Tasks, spread: Spread, old: Pair, new: Pair) -> Rank:
        """The heaviest node first, then the furthest fall; so a search goes on where nodes share the makespan."""
        return -jnp.maximum(*old), jnp.maximum(*new), (new[0] + new[1]) - (old[0] + old[1])

    def annealing(self, instance: Tasks, standing: Standing, style: Array) -> Annealing:
        ceiling = next_record(standing)
        energy = Energy(penalty=1, limit=jnp.where(style > 0.4, ceiling, standing.bound))
        return Annealing(*swap_temperatures(standing, style), energy, ceiling)

    def bound(self, instance: Tasks, whole: bool, seconds: float) -> Bound:
        return Bound(evenest_loads(instance.sizes, int(instance.nodes), whole).max(), np.ones(instance.nodes))
