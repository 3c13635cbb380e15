"""The cheapest mix found for a cluster, checked, with a bound on how much cheaper any could be."""

import math
import time
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import product

import numpy as np

from jaxsched.cluster.bound import Bound, fluid_bound
from jaxsched.cluster.budget import Budget
from jaxsched.cluster.check import Check, Usage
from jaxsched.cluster.encode import Encoded, common_divisor, encode
from jaxsched.cluster.exact import solve_exactly
from jaxsched.cluster.model import Cluster, Node
from jaxsched.cluster.patterns import greedy
from jaxsched.cluster.problem import MixProblem, Placement
from jaxsched.cluster.program import dive, relax
from jaxsched.cluster.repair import Packing
from jaxsched.cluster.search import Search, as_packing
from jaxsched.errors import InputError

LEAST_WORK = 4.0  # in the nominal seconds of a `Budget`; many shapes get up to six times as much
FEW_ROWS = 40  # with this few shapes, there is time for a second linear program, and for restarts
MOST_ROWS = 1_000  # with more shapes, the linear program is too slow to help


@dataclass(frozen=True)
class Mix:
    nodes: list[Node]
    usage: list[Usage]  # of each node
    cost: Fraction  # for an hour
    lower_bound: Fraction
    unplaced: dict[int, str]  # why these of `Cluster.pods` fit no node; the mix and the bound are for the others
    seconds: float


def _with_spread_caps(problem: MixProblem, hosts: bool) -> MixProblem:
    """Limit the pods of a shape on a node to what its zone may hold, which loses no mix.

    With `hosts`, also to the skew of its spreads over hosts. That loses the mixes in which every host has such a pod.
    """
    spreads, most = problem.spreads, problem.most.copy()
    for members, counted, zones, by_zone, skew, min_domains in zip(*(each.T for each in spreads[:6]), strict=True):
        if by_zone or hosts:
            even = by_zone and zones.sum() >= min_domains
            cap = (problem.counts @ members + skew * (zones.sum() - 1)) // zones.sum() if even else skew
            most[np.ix_(counted, members)] = most[np.ix_(counted, members)].clip(max=cap)
    return replace(problem, most=most)


def _starts(problem: MixProblem, random: np.random.Generator, budget: Budget) -> tuple[list[Placement], Bound]:
    """Mixes that may yet break spreads, and a bound. Zones that offer the same are taken as one."""

    def merged(hosts: bool) -> tuple[MixProblem, np.ndarray]:
        capped = _with_spread_caps(problem, hosts)
        offers = capped.undominated(np.zeros_like(problem.kind))
        return capped.with_offers(offers), offers

    def unmerged(placement: Placement, offers: np.ndarray) -> Placement:
        return placement._replace(offers=offers[placement.offers])

    loose, offers = merged(hosts=False)
    bound = fluid_bound(loose, loose.price, budget)
    starts, strict, guide, over_hosts = [], loose, bound, not problem.spreads.by_zone.all()
    if over_hosts:
        strict, strict_offers = merged(hosts=True)
        guide = fluid_bound(strict, strict.price, budget)
        # A few large nodes can each take their share of a spread. A charge for each node leads to them.
        for charge in (0, bound.cost / 100, bound.cost / 5) if guide.cost > 1.005 * bound.cost else ():
            charged = replace(loose, price=loose.price + charge)
            starts.append(unmerged(greedy(charged, bound.values, random, budget), offers))
        if len(problem.counts) <= FEW_ROWS and (first := greedy(loose, bound.values, random, budget)).offers.size:
            bound = relax(loose, first, bound, 0.12, random, budget)[1]
        offers = strict_offers
    first = greedy(strict, guide.values, random, budget)
    starts.append(unmerged(first, offers))
    if len(problem.counts) <= MOST_ROWS and len(first.offers):
        share = 0.25 if len(problem.spreads.by_zone) else 0.35  # spreads need more time after this
        relaxed, guide = relax(strict, first, guide, share, random, budget)
        starts.append(unmerged(dive(strict, relaxed, 1.7 * share, random, budget), offers))
        bound = bound if over_hosts else guide
        if (relaxed.rents > 0).any():
            bound = max(
                bound, fluid_bound(loose, loose.price + relaxed.rents[loose.type], budget), key=lambda b: b.cost
            )
    return starts, bound


def _cheapest_start(search: Search, starts: list[Placement]) -> Packing | None:
    """Mend the starts, from the cheapest, while one may yet beat the best."""
    price, budget, best, share = search.problem.price, search.budget, None, 0.3
    for start, upward in product(sorted(starts, key=lambda start: price[start.offers].sum()), (False, True)):
        if best is None or (budget.used < 0.9 and price[start.offers].sum() < search.cost(best)):
            packing, share = search.settled(start, upward, budget.used + share), 0.07
            best = packing if search.cost(packing) < search.cost(best) else best
    return best


def _restarted(search: Search, best: Packing | None, least: float) -> Packing | None:
    """Short searches from other starts. Spreads over hosts keep the local search near its first nodes."""
    problem, random, budget = search.problem, search.random, search.budget
    choices = _with_spread_caps(problem, hosts=False), _with_spread_caps(problem, hosts=True)
    while budget.used < 0.75 and search.cost(best) > 1.03 * least:
        # Each start has other prices, and sets out to use fewer nodes or more.
        prices = problem.price * random.lognormal(0, 0.5, len(problem.max_nodes))[problem.type]
        prices += least * random.choice([0, 0.01, 0.2])
        start = greedy(replace(choices[random.integers(2)], price=prices), search.values, random, budget)
        if packing := search.settled(start, bool(random.integers(2)), budget.used + 0.02):
            packing = search.improved(packing, least, budget.used + 0.015)
            best = packing if search.cost(packing) < search.cost(best) else best
    return best


def _search(encoded: Encoded, cluster: Cluster, seed: int, budget: Budget) -> tuple[Packing, Fraction | None]:
    """The best packing, and a lower bound or else None if it is proved optimal."""
    problem, random = encoded.problem, np.random.default_rng(seed)
    starts, bound = _starts(problem, random, budget)
    # Every cost is a multiple of the prices' common divisor. The factor covers the rounding in the bound's sums.
    step = common_divisor([cluster.types[kind].price for kind in problem.type]) or Fraction(1)
    least = math.ceil(Fraction(max(bound.cost, 0) * (1 - 1e-9)) / step) * step
    search = Search(problem, bound.values, random, budget)
    if best := _cheapest_start(search, starts):
        best = search.improved(best, float(least), budget.used + 0.02)
    cost = search.cost(best)
    if best and cost <= least * (1 + 1e-12):
        return best, least
    placement, proved = solve_exactly(problem, bound, cost, budget)
    if placement and problem.price[placement.offers].sum() < cost:
        best = as_packing(placement)
    if not (proved or problem.spreads.by_zone.all()) and len(problem.counts) <= FEW_ROWS:
        best = _restarted(search, best, float(least))
    if best is None:
        pods = cluster.pods[encoded.pods[search.obstacle or 0][0]]
        limits = ["the limits on nodes"] * bool(np.isfinite(problem.max_nodes).any())
        rules = ["the rules on spreading and anti-affinity"] * bool(len(problem.spreads.by_zone))
        raise InputError(
            f"{'no mix exists' if proved else 'the search found no mix'} within {' and '.join(limits + rules)}: "
            f"{pods.full_name} is left without a place; allow more nodes or zones"
        )
    return (best, None) if proved else (search.improved(best, float(least), 1), least)


def _nodes(encoded: Encoded, cluster: Cluster, packing: Packing) -> list[Node]:
    """The nodes by type and zone, with the pods of each shape dealt out in the input's order."""
    problem, on_nodes = encoded.problem, [list[int]() for _ in packing.offers]
    replicas = (index for shape in encoded.pods for index in shape for _ in range(cluster.pods[index].count))
    for node, index in zip(packing.node[np.lexsort((packing.node, packing.shape))], replicas, strict=True):
        on_nodes[node].append(index)
    return sorted(
        Node(int(problem.type[offer]), encoded.zones[problem.zone[offer]], tuple(sorted(pods)))
        for offer, pods in zip(packing.offers, on_nodes, strict=True)
    )


def cheapest_mix(cluster: Cluster, time_limit: float | None = None, seed: int = 0) -> Mix:
    """Without a `time_limit`, the work is fixed by the number of shapes, and the same seed gives the same mix."""
    began, budget = time.perf_counter(), Budget(time_limit or 1, by_clock=time_limit is not None)
    encoded = encode(cluster)
    budget.seconds = time_limit or LEAST_WORK * min(1 + len(encoded.pods) / 50, 6)
    packing, bound = _search(encoded, cluster, seed, budget)
    check = Check(cluster, _nodes(encoded, cluster, packing))
    bound = check.cost if bound is None else bound
    if fault := next(check.faults(encoded.unplaced), "the bound is above the cost" if bound > check.cost else ""):
        raise RuntimeError(f"the mix failed its check, which is a bug in jaxsched: {fault}")
    return Mix(list(check.nodes), check.usage, check.cost, bound, encoded.unplaced, time.perf_counter() - began)
