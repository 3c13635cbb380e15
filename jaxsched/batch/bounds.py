"""Lower bounds on the objective of one instance. They run on the host, and hold whatever the capacity allows."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsched.batch.instance import Instance, in_whole_numbers

LP_CELLS = 20_000  # past this many sizes the LP's dual is climbed instead of solved
ASCENT_CELLS = 300_000_000  # sizes that the climb may visit in all


class Bound(NamedTuple):
    value: float
    prices: np.ndarray  # the worth of a unit of load on each node, with mean 1: the dual solution on unrelated nodes


def in_units(instance: Instance) -> tuple[Instance, float, bool]:
    """An unpadded instance in the largest unit that keeps its sizes whole; that unit; and whether there is one."""
    batch, scale = in_whole_numbers(instance.padded(int(instance.tasks), int(instance.nodes))[None])
    scaled = batch[0]
    heaviest = scaled.sizes.reshape(len(scaled.sizes), -1).max(1).sum()
    if heaviest >= 2**53 or not np.array_equal(scaled.sizes, np.rint(scaled.sizes)):
        return scaled, 1 / scale[0], False
    divisor = max(int(np.gcd.reduce(scaled.sizes.astype(np.int64), None)), 1)
    return (
        replace(scaled, sizes=scaled.sizes / divisor, capacity=np.floor(scaled.capacity / divisor)),
        divisor / scale[0],
        True,
    )


def _evenest_loads(sizes: np.ndarray, nodes: int, whole: bool) -> np.ndarray:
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
            if (heights[middle] - heights[left]) / (middle - left) > (heights[right] - heights[middle]) / (
                right - middle
            ):
                break
            hull.pop()
        hull.append(right)
    widths = np.diff(hull)
    totals, counts = np.repeat(np.diff(least[hull]), widths), np.repeat(widths, widths)
    if not whole:
        return totals / counts
    return totals // counts + (np.arange(nodes) - np.repeat(hull[:-1], widths) < totals % counts)


def _fewest_bins(sizes: np.ndarray, capacity: float, whole: bool) -> float:
    """Martello and Toth's L2, and Fekete and Schepers's dual feasible functions."""
    if capacity == 0:
        return max(int(np.count_nonzero(sizes)), 1)
    sizes = np.sort(np.minimum(sizes, capacity))
    if not whole:
        sizes = sizes * (1 - 1e-12)  # so that rounding cannot make a full bin look overfull
    sums = np.concatenate([[0], np.cumsum(sizes)])
    # Items over capacity - limit count as a whole bin, and those under the limit as nothing.
    limits = np.concatenate([[0], sizes[sizes <= capacity / 2]])
    low, high = np.searchsorted(sizes, limits), np.searchsorted(sizes, capacity - limits, "right")
    bounds = [np.max(len(sizes) - high + (sums[high] - sums[low]) / capacity), np.sum(sizes > capacity / 2)]
    for parts in range(2, 21):
        steps, left = np.divmod(sizes * (1 - 1e-15 * (capacity > 2**48)) * (parts + 1), capacity)
        bounds.append(np.sum(np.where(left == 0, steps / (parts + 1), steps / parts)))
    return max(np.ceil(max(bounds) - 1e-7), 1)


def _priced(sizes: np.ndarray, prices: np.ndarray) -> tuple[float, np.ndarray]:
    """The total cost, and the loads, when every task takes its cheapest node."""
    nodes = np.argmin(sizes * prices, 1)
    loads = np.bincount(nodes, sizes[np.arange(len(sizes)), nodes], sizes.shape[1])
    return float(loads @ prices), loads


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


def _climb(sizes: np.ndarray, balance: bool, deadline: float) -> Bound:
    """Raise the prices of heavy nodes, step by step. Any prices give a true bound, so it may stop at any time."""
    nodes = sizes.shape[1]
    prices = np.ones(nodes)
    best, step, heading = Bound(_priced(sizes, prices)[0], prices), 0.1, np.zeros(nodes)
    if not balance and (typical := np.median(sizes, 0)).all():
        prices = (1 / typical) / (1 / typical).mean()
    for _ in range(min(ASCENT_CELLS // sizes.size, 300)):
        value, loads = _priced(sizes, prices)
        step *= 1.1 if value > best.value else 0.9
        best = max(best, Bound(value, prices), key=lambda bound: bound.value)
        if loads.std() == 0 or time.perf_counter() > deadline:
            break
        if balance:
            # Deviation is the most that (prices - 1) . loads can be, for offsets that sum to 0 within this ball.
            offsets = prices - 1 + 10 * step * (loads - loads.mean()) / loads.std() / nodes
            prices = 1 + offsets / max(1, np.linalg.norm(offsets) * nodes**0.5)
        else:
            heading = 0.7 * heading + 0.3 * np.minimum(loads / max(value / nodes, loads.mean() * 1e-3) - 1, 3)
            prices = prices * np.exp(min(step, 0.5) * heading)
            prices /= prices.mean()
    return best


def bound_in_units(instance: Instance, whole: bool, seconds: float = np.inf) -> Bound:
    """The bound for an instance from `in_units`. On unrelated nodes, less time may give a weaker one."""
    sizes, nodes, deadline = instance.sizes, int(instance.nodes), time.perf_counter() + seconds
    if instance.problem == "bin-packing":
        return Bound(_fewest_bins(sizes, float(instance.capacity), whole), np.ones(nodes))
    if not instance.unrelated:
        loads = _evenest_loads(sizes, nodes, whole)
        return Bound(loads.max() if instance.problem == "makespan" else loads.std(), np.ones(nodes))
    if instance.problem == "unrelated-balance":
        return _climb(sizes, True, deadline)
    prices = _lp_prices(sizes, min(0.75 * seconds, 1e6)) if sizes.size <= LP_CELLS else None
    if prices is None:
        prices = _climb(sizes, False, deadline).prices
    # Recomputed from the prices, the bound does not rest on the solver's tolerances.
    value = _priced(sizes, prices)[0] / nodes
    value = np.ceil(value * (1 - 1e-12)) if whole else value
    return Bound(max(value, _evenest_loads(sizes.min(1), nodes, whole).max()), prices)
