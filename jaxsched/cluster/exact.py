"""The optimum of a small cluster, with its proof: an integer program over all patterns that could improve on a mix."""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from jaxsched.cluster.bound import Bound
from jaxsched.cluster.budget import Budget
from jaxsched.cluster.problem import MixProblem, Placement

MOST_CELLS, MOST_BRANCHES = 20_000_000, 100
COLUMNS_A_SECOND = 250  # that HiGHS can be given, for each second of the budget


class Exact(NamedTuple):
    placement: Placement | None
    proved: bool  # that no mix is cheaper than the better of this one and the known one


def _all_patterns(problem: MixProblem, budget: Budget) -> np.ndarray | None:
    patterns = np.zeros((1, len(problem.counts)), np.int32)
    for shape, most in enumerate(problem.most.max(0)):
        if (cells := len(patterns) * (1 + int(most)) * (sum(problem.most.shape) + 50)) > MOST_CELLS:
            return None
        more = np.repeat(patterns, most, axis=0)
        more[:, shape] = np.tile(np.arange(1, most + 1), len(patterns))
        patterns = np.vstack([patterns, more[problem.holding(more).any(1) & ~problem.clashing(more)]])
        budget.charge(30, 4 * cells)
    return patterns[1:]


def _columns(problem: MixProblem, patterns: np.ndarray, values: np.ndarray, gap: float) -> Placement:
    """Each pattern on the offers that cost at most `gap` more than it is worth, and that no unlimited one beats."""
    useful = problem.holding(patterns) & (problem.price <= (patterns @ values)[:, None] + gap)
    beaten = np.zeros((problem.kind.max() + 1, len(patterns)), bool)
    for offer in np.argsort(problem.price, kind="stable"):
        useful[:, offer] &= ~beaten[problem.kind[offer]]
        beaten[problem.kind[offer]] |= useful[:, offer] & np.isinf(problem.max_nodes[problem.type[offer]])
    rows, offers = np.nonzero(useful)
    return Placement(offers, patterns[rows])


class _Program:
    """Rows over the numbers of nodes of each column, and over further whole variables that the spreads add."""

    def __init__(self, most_nodes: np.ndarray) -> None:
        self.upper: list[float] = most_nodes.tolist()
        self.rows: list[tuple[dict[int, float], float, float]] = []

    def variable(self, upper: float) -> int:
        self.upper.append(upper)
        return len(self.upper) - 1

    def require(self, low: float, of_nodes: np.ndarray, high: float, others: dict[int, float] | None = None) -> None:
        terms = {int(column): float(of_nodes[column]) for column in np.flatnonzero(of_nodes)}
        self.rows.append((terms | (others or {}), low, high))

    def constraint(self) -> LinearConstraint:
        rows, lows, highs = zip(*self.rows, strict=True)
        cells = [(row, column, factor) for row, terms in enumerate(rows) for column, factor in terms.items()]
        row, column, factor = zip(*cells, strict=True)
        return LinearConstraint(sparse.csr_array((factor, (row, column)), (len(rows), len(self.upper))), lows, highs)


def _add_spread(program: _Program, problem: MixProblem, columns: Placement, spread: int) -> None:
    spreads, pods, none = problem.spreads, problem.counts.sum(), np.zeros(0)
    counted, skew = spreads.counted[columns.offers, spread], spreads.max_skew[spread]
    counts = columns.patterns @ spreads.members[:, spread] * counted
    if spreads.by_zone[spread]:
        zones = np.flatnonzero(spreads.zones[:, spread])
        level = program.variable(pods * (len(zones) >= spreads.min_domains[spread]))
        for zone in zones:
            program.require(0, counts * (problem.zone[columns.offers] == zone), skew, {level: -1})
        return
    level, enough_hosts = program.variable(pods), program.variable(1)
    program.require(0, counted, np.inf, {enough_hosts: -spreads.min_domains[spread]})
    program.require(-np.inf, none, 0, {level: 1, enough_hosts: -pods})
    for count in np.unique(counts[counted]):
        seen = program.variable(1)  # whether some host has this count
        program.require(-np.inf, counted & (counts == count), 0, {seen: -pods})
        program.require(-np.inf, none, count + pods, {level: 1, seen: pods})
        program.require(0, none, np.inf, {level: 1, seen: skew - count})


def solve_exactly(problem: MixProblem, bound: Bound, known_cost: float, budget: Budget) -> Exact:
    if (patterns := _all_patterns(problem, budget)) is None:
        return Exact(None, False)
    # A mix costs at least the bound plus what any one of its nodes costs beyond its worth.
    columns = _columns(problem, patterns, bound.values, known_cost * (1 + 1e-9) - bound.cost)
    seconds = np.clip(budget.seconds, 2, 20) if np.isfinite(known_cost) else 20
    if not 0 < len(columns.offers) <= COLUMNS_A_SECOND * seconds:
        return Exact(None, False)
    program = _Program(np.where(columns.patterns, problem.counts // columns.patterns.clip(1), np.inf).min(1))
    for count, row in zip(problem.counts, columns.patterns.T, strict=True):
        program.require(count, row, count)
    for kind in np.flatnonzero(np.isfinite(problem.max_nodes)):
        program.require(0, problem.type[columns.offers] == kind, problem.max_nodes[kind])
    for spread in range(len(problem.spreads.by_zone)):
        _add_spread(program, problem, columns, spread)
    costs = np.zeros(len(program.upper))
    costs[: len(columns.offers)] = problem.price[columns.offers]
    options = {"mip_rel_gap": 0, "node_limit": MOST_BRANCHES, **budget.highs_options(0.7), "presolve": False}
    costs *= 1e4 / (costs.max() or 1)
    found = milp(
        costs, integrality=1, bounds=Bounds(0, program.upper), constraints=program.constraint(), options=options
    )
    budget.charge(3_000 + (200 + 5 * (found.mip_node_count or 0)) * len(costs), 0)
    if found.x is None:
        return Exact(None, found.status == 2 and np.isinf(known_cost))
    nodes = np.repeat(np.arange(len(columns.offers)), found.x[: len(columns.offers)].round().astype(int))
    return Exact(Placement(columns.offers[nodes], columns.patterns[nodes]), found.status == 0)
