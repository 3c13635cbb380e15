"""The linear program over patterns (Gilmore and Gomory, 1961), by column generation, and a dive to whole nodes."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from jaxsched.cluster.bound import Bound, bound_from, fractional_worth, whole_worth
from jaxsched.cluster.budget import Budget
from jaxsched.cluster.patterns import Random, filled, greedy, joined, no_nodes, on_cheapest, opening, seeded, taken
from jaxsched.cluster.problem import MixProblem, Placement

WIDEST = 2_000  # the most branches in a level of the search for patterns


class Relaxed(NamedTuple):
    """A solution of the linear program."""

    cost: float
    columns: Placement  # the patterns worth keeping
    nodes: np.ndarray  # how many of each, in fractions
    values: np.ndarray  # the dual value of each shape
    price: np.ndarray  # of each offer, with its rent
    rents: np.ndarray  # the dual value of each type's limit


def _distinct(columns: Placement) -> Placement:
    rows = {(offer, row.tobytes()): i for i, (offer, row) in enumerate(zip(*columns, strict=True)) if row.any()}
    return taken(columns, np.array(list(rows.values()), int))


def _solved(problem: MixProblem, columns: Placement, budget: Budget) -> Relaxed:
    shapes, limited = np.flatnonzero(problem.counts), np.flatnonzero(np.isfinite(problem.max_nodes))
    limited = np.intersect1d(limited, problem.type)
    unit = np.median(problem.price[columns.offers]) or problem.price.max() or 1
    covers = sparse.csr_array(columns.patterns[:, shapes].T)
    uses = sparse.csr_array(problem.type[columns.offers] == limited[:, None])
    # Leaving a pod out costs more than any node, which keeps the program feasible when the limits on nodes bite.
    matrix = sparse.block_array([[-covers, -sparse.eye_array(len(shapes))], [uses, None]])
    costs = np.r_[problem.price[columns.offers] / unit, np.full(len(shapes), 10 * problem.price.max() / unit + 1)]
    limits = np.r_[-problem.counts[shapes], problem.max_nodes[limited]]
    found = linprog(costs, matrix, limits, method="highs-ds", options={"presolve": False})
    budget.charge(1500 + 2 * len(costs), 3 * found.nit * (matrix.nnz + 20 * len(shapes)))
    duals = -unit * found.ineqlin.marginals.clip(max=0)
    values, rents = np.zeros(len(problem.counts)), np.zeros(len(problem.max_nodes))
    values[shapes], rents[limited] = duals[: len(shapes)], duals[len(shapes) :]
    price, nodes = problem.price + rents[problem.type], found.x[: len(columns.offers)]
    loss = 1 - columns.patterns @ values / (price[columns.offers] + 1e-100)
    kept = np.argsort(np.where(nodes > 1e-9, -1, loss), kind="stable")[: 3 * len(shapes) + len(limited) + 100]
    return Relaxed(found.fun * unit, taken(columns, kept), nodes[kept], values, price, rents)


def _improving(problem: MixProblem, relaxed: Relaxed, values: np.ndarray, random: Random, budget: Budget) -> Placement:
    """New patterns: those in use with a few pods taken out, and a pod alone on each offer, all filled up again."""
    in_use = np.flatnonzero(relaxed.nodes > 1e-9)
    used = taken(relaxed.columns, random.choice(in_use, min(2 * len(in_use) + 60, 500) * bool(len(in_use))))
    rows, shapes = np.nonzero(used.patterns)
    out = random.random(len(rows)) * np.bincount(rows)[rows] < random.uniform(1, 2.5, len(used.offers))[rows]
    rows, shapes = rows[out], shapes[out]
    used.patterns[rows, shapes] -= random.integers(1, used.patterns[rows, shapes] + 1).astype(np.int32)
    offers = np.flatnonzero(problem.most.any(1))
    offers = np.r_[random.permutation(offers)[:100], used.offers[:100]]
    seeds = (random.random((len(offers), len(values))) * (problem.most[offers] > 0)).argmax(1)
    new = filled(problem, joined(used, seeded(problem, seeds, offers)), values, random, budget)
    new = on_cheapest(problem, new, relaxed.price)
    budget.charge(100, 30 * new.patterns.size)
    return taken(new, new.patterns @ relaxed.values > relaxed.price[new.offers] * (1 + 1e-6))


def _priced(
    problem: MixProblem, values: np.ndarray, price: np.ndarray, width: int, budget: Budget
) -> tuple[Bound, Placement]:
    """The bound that `values` give, and the patterns worth more than their price that the search for it met."""
    worth, prices = fractional_worth(problem, values, budget)
    found = [no_nodes(problem)]
    for offer in np.flatnonzero(worth > price * (1 + 1e-6)).tolist():
        most, patterns = whole_worth(problem, offer, values, prices[offer], price[offer] * (1 + 1e-6), width, budget)
        worth[offer] = min(worth[offer], most)
        patterns = patterns[~problem.clashing(patterns)]
        found.append(Placement(np.full(len(patterns), offer), patterns))
    return bound_from(problem, values, worth), joined(*found)


def relax(
    problem: MixProblem, start: Placement, bound: Bound, until: float, random: Random, budget: Budget
) -> tuple[Relaxed, Bound]:
    """Generate columns until the program meets its bound, or the share `until` of the budget is gone."""
    relaxed, width = _solved(problem, _distinct(start), budget), 30
    costs = [relaxed.cost]
    while budget.used < until and relaxed.cost > bound.cost * 1.0005:
        # Values part of the way to those of the best bound swing less from one round to the next (Wentges, 1997).
        steady = 0.5 * relaxed.values + 0.5 * bound.values
        new = _improving(problem, relaxed, steady if len(costs) % 2 else relaxed.values, random, budget)
        # The branch and bound is dear, so it waits until the greedy patterns have stopped helping.
        if len(costs) > 3 and costs[-1] > 0.9998 * costs[-3]:
            found, more = _priced(problem, steady if len(new.offers) else relaxed.values, relaxed.price, width, budget)
            bound = found if found.cost > bound.cost else bound
            width = min(2 * width, WIDEST) if len(more.offers) < 10 else width
            if not len((new := joined(new, more)).offers) and width == WIDEST:
                break
        relaxed = _solved(problem, _distinct(joined(relaxed.columns, new)), budget)
        costs.append(relaxed.cost)
    return relaxed, bound


def dive(problem: MixProblem, relaxed: Relaxed, until: float, random: Random, budget: Budget) -> Placement:
    """Open the nodes that the program is surest of, solve it again for the other pods, and so on."""
    nodes, values = [], relaxed.values
    while (relaxed.nodes > 1e-9).any():
        order = np.argsort(-relaxed.nodes, kind="stable")[: (relaxed.nodes > 1e-9).sum()]
        copies = np.floor(relaxed.nodes[order] + 1e-6)
        if not copies.any():
            copies[: 1 + int(relaxed.nodes.sum() / (8 if budget.used < until else 2))] = 1
        problem, added = opening(problem, taken(relaxed.columns, order), copies)
        nodes.append(added)
        offers, patterns = relaxed.columns
        columns = Placement(offers, np.minimum(patterns, problem.most[offers]))
        if not columns.patterns.any():
            break
        relaxed = _solved(problem, _distinct(on_cheapest(problem, _distinct(columns), relaxed.price)), budget)
        for _ in range(3 if budget.used < until else 1):
            if not len((new := _improving(problem, relaxed, relaxed.values, random, budget)).offers):
                break
            relaxed = _solved(problem, _distinct(joined(relaxed.columns, new)), budget)
    return joined(*nodes, greedy(problem, values, random, budget))
