"""Lower bounds on the cost, from a value for each shape of pod.

If no node can hold pods worth more than its price, then no mix costs less than all pods are worth. Any values give a
bound once they are scaled to meet that (Farley, 1990), so it does not rest on a solver's tolerance or convergence.
"""

from typing import NamedTuple

import numpy as np

from jaxsched.cluster.budget import Budget
from jaxsched.cluster.problem import MixProblem

MOST_BRANCHES = 1_000_000  # that one level may make
DEPTH = 12  # of the branch and bound, in shapes on a node; with more, the fractional bound is close


class Bound(NamedTuple):
    cost: float
    values: np.ndarray  # [shapes], scaled so that no node in unlimited supply is worth more than its price


def bound_from(problem: MixProblem, values: np.ndarray, worth: np.ndarray) -> Bound:
    """The best bound over all scales of `values`, given the most that each offer's pods can be worth."""
    limits = np.minimum(problem.max_nodes[problem.type], problem.counts.sum())
    scales = problem.price[worth > 0] / worth[worth > 0]
    # A node that is worth more than its price takes the excess off the bound, as often as it can be had.
    bounds = scales * (values @ problem.counts) - (np.outer(scales, worth) - problem.price).clip(0) @ limits
    return Bound(bounds.max(), values * scales[bounds.argmax()]) if len(scales) else Bound(0.0, 0 * values)


def fluid_bound(problem: MixProblem, prices: np.ndarray, budget: Budget) -> Bound:
    """Values for pods that could be poured: each offer splits its price among its limits, and a pod pays the least.

    The limits are the resources and `most`. Multiplicative weights move the price to those that the pods fill first.
    `prices` may be above the offers' own, by a rent on the types that are scarce.
    """
    allowed, tiny = problem.most > 0, np.float32(1e-30)
    sizes = (problem.sizes / problem.sizes.max(0).clip(1)).astype(np.float32)
    per_size = (problem.sizes.max(0) / problem.free.clip(1)).astype(np.float32)
    per_pod = (1 / problem.most.clip(1)).astype(np.float32)
    price = (prices / (prices.max() or 1)).clip(1e-9).astype(np.float32)[:, None]
    barred = np.where(allowed, 0, np.inf).astype(np.float32)
    on_sizes, on_pods = np.ones_like(per_size), allowed / np.float32(allowed.shape[1])
    steps = int(np.clip(0.06 * budget.seconds / (3e-8 * allowed.size), 30, 400))
    for sharpness in np.geomspace(10, 500, steps, dtype=np.float32):
        total = on_sizes.sum(1, keepdims=True) + on_pods.sum(1, keepdims=True)
        on_sizes, on_pods = on_sizes / total, on_pods / total
        costs = price * ((on_sizes * per_size) @ sizes.T + on_pods * per_pod) + barred
        excess = sharpness * (costs / costs.min(0).clip(tiny) - 1)
        least = excess.min(1, keepdims=True)
        demand = np.exp(-(excess - least).clip(max=30)) * allowed  # by offer, up to a factor
        demand *= (problem.counts / np.exp(-excess.clip(max=30)).sum(0)).astype(np.float32)
        by_size, by_pod = (demand @ sizes) * per_size, demand * per_pod
        mean = (on_sizes * by_size).sum(1, keepdims=True) + (on_pods * by_pod).sum(1, keepdims=True) + tiny
        rate = min(np.float32(1), 8 / sharpness)
        on_sizes = (on_sizes * (1 + rate * ((by_size / mean).clip(0.1, 3) - 1))).clip(1e-5)
        on_pods = (on_pods * (1 + rate * ((by_pod / mean).clip(0.1, 3) - 1))).clip(1e-8)
        budget.charge(35, 15 * allowed.size)
    total = on_sizes.sum(1, keepdims=True, dtype=float) + on_pods.sum(1, keepdims=True, dtype=float)
    shares = ((on_sizes / problem.free.clip(1)) @ problem.sizes.T + on_pods / problem.most.clip(1)) / total
    values = (prices[:, None] * shares + barred).min(0)
    return bound_from(problem, values, np.minimum(prices, fractional_worth(problem, values, budget)[0]))


def fractional_worth(problem: MixProblem, values: np.ndarray, budget: Budget) -> tuple[np.ndarray, np.ndarray]:
    """The most that each offer's pods are worth if they may be cut, and the prices of its resources that show it."""
    offers = np.arange(len(problem.price))
    weights = np.ones_like(problem.free) / problem.free.shape[1]
    worth, prices = np.full(len(offers), np.inf), np.zeros_like(weights)
    for step in range(25):
        # One knapsack, whose sizes are a weighted mean of the shares of each resource.
        per_size = weights / problem.free.clip(1)
        share = per_size @ problem.sizes.T
        density = values / share
        order = np.argsort(-density, axis=1)
        filled = np.take_along_axis(share * problem.most, order, 1).cumsum(1)
        last = order[offers, (filled >= 1).argmax(1)]
        critical = np.where(filled[:, -1] >= 1, density[offers, last], 0)[:, None]
        taken = problem.most * (density > critical)
        found = critical[:, 0] + (taken * (values - critical * share)).sum(1)
        prices[found < worth] = (critical * per_size)[found < worth]
        worth = np.minimum(worth, found)
        rest = (1 - (taken * share).sum(1)) / share[offers, last]
        load = (taken @ problem.sizes + rest[:, None] * problem.sizes[last]) / problem.free.clip(1)
        weights = weights * np.exp(np.tanh(3 * (load - 1)) * 1.5 * 0.85**step)
        weights /= weights.sum(1, keepdims=True)
        budget.charge(30, 25 * share.size)
    return worth, prices


def _price_table(prices: np.ndarray, free: np.ndarray, values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Rows of prices for the resources, each of which bounds what the later shapes can add to a node.

    The first is `prices`, which suits an empty node. Others suit one that is short of a resource, or takes small pods.
    """
    weights, alone = prices * free / (prices @ free + 1e-100), np.eye(len(free))
    directions = np.vstack([weights, alone, weights + alone]) / free.clip(1)
    density = values / (directions @ sizes.T).clip(1e-12)
    densest_later = np.maximum.accumulate(density[:, ::-1], axis=1)[:, ::-1]
    scales = densest_later[:, np.linspace(0, len(values) - 1, 6).astype(int)]
    scaled = (scales[..., None] * directions[:, None]).reshape(-1, len(free))
    return np.vstack([np.outer([1, 0.97, 0.9, 0], prices), scaled])


def whole_worth(
    problem: MixProblem, offer: int, values: np.ndarray, prices: np.ndarray, enough: float, width: int, budget: Budget
) -> tuple[float, np.ndarray]:
    """A bound on what whole pods on one offer are worth, which is at least `enough`, and patterns worth more than that.

    This is a branch and bound, a level at a time. A branch adds some pods of one shape, which is smaller than those
    before it. Of each level, the `width` branches with the highest bounds go on, and the next one's bound stands for
    the rest. Clashes between different shapes are ignored.
    """
    free, most = problem.free[offer], problem.most[offer]
    gain = values - problem.sizes @ prices
    slack = prices @ free + most @ gain.clip(0) - enough
    shapes = np.flatnonzero((most > 0) & (values > 0) & (gain > -slack))
    shapes = shapes[np.argsort(-(problem.sizes[shapes] / free.clip(1)).max(1), kind="stable")]
    if not len(shapes):
        return enough, np.zeros((0, len(values)), np.int32)
    table = _price_table(prices, free, values[shapes], problem.sizes[shapes])
    gains = (values[shapes] - table @ problem.sizes[shapes].T).clip(0) * most[shapes]
    later = np.hstack([gains[:, :0:-1].cumsum(1)[:, ::-1], np.zeros((len(table), 1))])

    # A piece is a number of copies of one shape. A branch has the room `left`, and the pieces of its `path`.
    rank = np.repeat(np.arange(len(shapes)), most[shapes])
    copies = np.arange(len(rank)) - np.searchsorted(rank, rank) + 1
    size, value = problem.sizes[shapes[rank]] * copies[:, None], values[shapes[rank]] * copies
    promise = value - size @ prices + later[0, rank]
    left, worth, last, path = free[None], np.zeros(1), np.full(1, -1), np.zeros((1, 0), int)
    unexplored, found, width = enough, [], min(width, MOST_BRANCHES // len(rank))
    for depth in range(DEPTH):
        open_ = (rank > last[:, None]) & (promise > (unexplored - worth - left @ prices)[:, None])
        for resource in range(len(free)):
            open_ &= size[:, resource] <= left[:, resource, None]
        parent, piece = np.nonzero(open_)
        left, worth, last = left[parent] - size[piece], worth[parent] + value[piece], rank[piece]
        parts = (slice(first, first + 10_000) for first in range(0, len(piece) + 1, 10_000))
        bound = worth + np.concatenate([(table @ left[part].T + later[:, last[part]]).min(0) for part in parts])
        budget.charge(50, 4 * open_.size + 4 * len(table) * len(piece))
        best = np.flatnonzero(worth > enough)
        for child in best[np.argsort(-worth[best], kind="stable")[:8]]:
            pieces = [*path[parent[child]], piece[child]]
            found.append(np.bincount(shapes[rank[pieces]], copies[pieces], len(values)))
        unexplored = max(unexplored, worth.max(initial=0))
        kept = np.flatnonzero(bound > unexplored)
        kept = kept[np.argsort(-bound[kept], kind="stable")]
        if len(kept) > (cut := width * (depth < DEPTH - 1)):
            unexplored = bound[kept[cut]]
        if not len(kept := kept[:cut]):
            break
        left, worth, last, path = (
            left[kept],
            worth[kept],
            last[kept],
            np.column_stack([path[parent[kept]], piece[kept]]),
        )
    return unexplored, np.array(found, np.int32).reshape(-1, len(values))
