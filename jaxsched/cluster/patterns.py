"""Building patterns, which count the pods of each shape on one node. Spreads enter only through `MixProblem.most`."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from jaxsched.cluster.budget import Budget
from jaxsched.cluster.problem import MixProblem, Placement

Random = np.random.Generator


def joined(*parts: Placement) -> Placement:
    return Placement(*map(np.concatenate, zip(*parts, strict=True)))


def taken(columns: Placement, rows: np.ndarray) -> Placement:
    return Placement(columns.offers[rows], columns.patterns[rows])


def filled(problem: MixProblem, starts: Placement, values: np.ndarray, random: Random, budget: Budget) -> Placement:
    """Each pattern filled up greedily, with the pods of most value for their share of what is still free."""
    patterns, rows = starts.patterns.copy(), np.arange(len(starts.offers))
    sizes, values = problem.sizes.astype(np.float32), values.clip(1e-9 * values.max() + 1e-20).astype(np.float32)
    left = problem.free[starts.offers] - patterns @ problem.sizes
    open_ = patterns < problem.most[starts.offers]
    if clashes := (problem.clash.sum() > problem.clash.trace()):
        open_ &= sparse.csr_array(patterns) @ problem.clash == 0
    # A charge for each pod, on top of its share. The higher it is, the more a row favours large pods.
    fixed = (10 ** random.uniform(-3, 0.5, (len(rows), 1))).astype(np.float32)
    while len(rows):
        for size, room in zip(problem.sizes.T, left.T, strict=True):
            open_ &= size <= room[:, None]
        going = open_.any(1)
        rows, left, open_, fixed = rows[going], left[going], open_[going], fixed[going]
        score = values / ((1 / left.clip(1)).astype(np.float32) @ sizes.T + fixed) * open_
        shape = score.argmax(1)
        size, room = problem.sizes[shape], problem.most[starts.offers[rows], shape] - patterns[rows, shape]
        fitting = np.where(size > 0, left // size.clip(1), np.inf).min(1)
        copies = np.minimum(room, np.ceil(fitting / 3)).astype(np.int32)
        patterns[rows, shape] += copies
        left -= size * copies[:, None]
        open_[np.arange(len(rows)), shape] = copies < room
        if clashes:
            open_ &= ~problem.clash[shape]
        budget.charge(35, 6 * open_.size)
    return Placement(starts.offers, patterns)


def on_cheapest(problem: MixProblem, columns: Placement, price: np.ndarray) -> Placement:
    """Each pattern on the cheapest offer that holds it."""
    return columns._replace(offers=np.where(problem.holding(columns.patterns), price, np.inf).argmin(1))


def seeded(problem: MixProblem, shapes: np.ndarray, offers: np.ndarray) -> Placement:
    """A pod of each of these shapes, alone on a node."""
    patterns = np.zeros((len(shapes), len(problem.counts)), np.int32)
    patterns[np.arange(len(shapes)), shapes] = 1
    return Placement(offers, patterns)


def no_nodes(problem: MixProblem) -> Placement:
    return Placement(np.zeros(0, int), np.zeros((0, len(problem.counts)), np.int32))


def greedy(problem: MixProblem, values: np.ndarray, random: Random, budget: Budget) -> Placement:
    """Whole nodes for all pods, or for as many as the limits on nodes allow: the best value for money first."""
    nodes = [no_nodes(problem)]
    until = budget.used + 0.06
    while problem.most.any():
        # Each trial begins with a different pod, of those worth most, so that many of the trials can be used.
        shapes = np.flatnonzero(problem.most.any(0))
        shapes = np.resize(shapes[np.argsort(-values[shapes], kind="stable")], 64)
        worth = rough_worth((problem.most > 0) * problem.counts, problem.sizes, values, problem.free)
        appeal = np.minimum(problem.most @ values, worth) / (problem.price + 1e-100)
        chance = np.log(appeal + 1e-100) + 0.1 * random.gumbel(size=(len(shapes), len(appeal)))
        offers = np.where(problem.most[:, shapes].T > 0, chance, -np.inf).argmax(1)
        trials = filled(problem, seeded(problem, shapes, offers), values, random, budget)
        trials = on_cheapest(problem, trials, problem.price)
        ratio = trials.patterns @ values / (problem.price[trials.offers] + 1e-100)
        order = np.argsort(-ratio, kind="stable")
        # It uses the trials that come near the best, and is less choosy once it has had its share of the budget.
        order = order[ratio[order] >= (0.98 if budget.used < until else 0.7) * ratio[order[0]]]
        problem, added = opening(problem, taken(trials, order), np.full(len(order), problem.counts.max()))
        nodes.append(added)
        budget.charge(100, 30 * problem.most.size)
    return joined(*nodes)


def rough_worth(blend: np.ndarray, sizes: np.ndarray, values: np.ndarray, free: np.ndarray) -> np.ndarray:
    """What each offer's pods are worth, if it is filled with shapes in the proportions of its row of `blend`."""
    return blend @ values / ((blend @ sizes) / free.clip(1)).max(1).clip(1e-12)


def opening(problem: MixProblem, columns: Placement, copies: np.ndarray) -> tuple[MixProblem, Placement]:
    """Open up to so many nodes of each pattern in turn, while its pods and its type last. Also gives what is left."""
    counts, limits, opened = problem.counts.copy(), problem.max_nodes.copy(), []
    for row, (offer, pattern) in enumerate(zip(*columns, strict=True)):
        used = pattern > 0
        times = int(min(copies[row], limits[problem.type[offer]], (counts[used] // pattern[used]).min()))
        counts -= times * pattern
        limits[problem.type[offer]] -= times
        opened += [row] * times
    most = np.minimum(problem.most, counts.astype(np.int32)) * (limits[problem.type] > 0)[:, None]
    return replace(problem, counts=counts, max_nodes=limits, most=most), taken(columns, np.array(opened, int))
