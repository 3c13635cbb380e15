"""A local search over the set of nodes, which honours every constraint."""

from dataclasses import dataclass

import numpy as np

from jaxsched.cluster.budget import Budget
from jaxsched.cluster.patterns import rough_worth
from jaxsched.cluster.problem import MixProblem, Placement
from jaxsched.cluster.repair import Packing, Repair, loads, with_nodes

NEIGHBOURS = 16  # the nodes, beside the new ones, among which pods may move in one trial


def as_packing(placement: Placement) -> Packing:
    node, shape = np.nonzero(placement.patterns)
    copies = placement.patterns[node, shape]
    return Packing(placement.offers, np.repeat(shape, copies), np.repeat(node, copies))


@dataclass
class Search:
    problem: MixProblem
    values: np.ndarray  # of each shape, from the bound
    random: np.random.Generator
    budget: Budget
    obstacle: int | None = None  # a shape that the last failed attempt could not place

    def cost(self, packing: Packing | None) -> float:
        return float(self.problem.price[packing.offers].sum()) if packing else np.inf

    def _supply(self, offers: np.ndarray) -> np.ndarray:
        """[types]: how many more nodes can be had."""
        return self.problem.max_nodes - np.bincount(self.problem.type[offers], minlength=len(self.problem.max_nodes))

    def _patterns(self, packing: Packing, nodes: np.ndarray) -> np.ndarray:
        patterns, on = np.zeros((len(nodes), len(self.values)), np.int32), np.isin(packing.node, nodes)
        np.add.at(patterns, (np.searchsorted(nodes, packing.node[on]), packing.shape[on]), 1)
        return patterns

    def _retyped(self, packing: Packing, nodes: np.ndarray, upward: bool = False) -> Packing:
        """These nodes on the cheapest offers that hold them, and that every spread counts alike. Empty ones go."""
        problem, offers, supply = self.problem, packing.offers.copy(), self._supply(packing.offers)
        for node, holds in zip(nodes, problem.holding(self._patterns(packing, nodes)), strict=True):
            supply[problem.type[own := offers[node]]] += 1
            holds &= (problem.kind == problem.kind[own]) & (supply[problem.type] > 0)
            if holds.any() and (upward or holds[own]):
                offers[node] = np.where(holds, problem.price, np.inf).argmin()
            supply[problem.type[offers[node]]] -= 1
        self.budget.charge(40 + 8 * len(nodes), len(nodes) * (10 * len(problem.price) + 0.02 * problem.most.size))
        in_use = np.bincount(packing.node, minlength=len(offers)) > 0
        return with_nodes(packing._replace(offers=offers), in_use, np.zeros(0))

    def in_zones(self, placement: Placement) -> Placement:
        """Each node in the zone, of those where it costs no more, that has fewest of the pods that it brings."""
        problem, offers = self.problem, placement.offers.copy()
        brings = placement.patterns @ (problem.spreads.members & problem.spreads.by_zone).astype(np.float32)
        holds = problem.holding(placement.patterns) & (problem.price <= problem.price[offers, None])
        holds &= np.isinf(problem.max_nodes[problem.type]) | (problem.type == problem.type[offers, None])
        counts = np.zeros((len(problem.spreads.zones), brings.shape[1]))
        for sweep in range(4 * (len(counts) > 1)):
            for node in np.argsort(-brings.sum(1), kind="stable"):
                counts[problem.zone[offers[node]]] -= brings[node] * (sweep > 0)
                crowding = counts @ brings[node] + 0.5 * self.random.random(len(counts))
                offers[node] = np.where(holds[node], crowding[problem.zone], np.inf).argmin()
                counts[problem.zone[offers[node]]] += brings[node]
            self.budget.charge(10 * len(offers), 3 * holds.size)
        return placement._replace(offers=offers)

    def settled(self, placement: Placement, upward: bool, until: float) -> Packing | None:
        """A packing that breaks nothing. What moving pods cannot mend gets larger nodes, if `upward`, or more nodes."""
        problem, packing = self.problem, as_packing(self.in_zones(placement))
        missing = np.repeat(np.arange(len(self.values)), problem.counts - placement.patterns.sum(0))
        packing = packing._replace(
            shape=np.r_[packing.shape, missing], node=np.r_[packing.node, np.full(len(missing), -1)]
        )
        if not len(packing.offers):
            self.obstacle = int(missing[0])
            return None
        for attempt in range(40):
            repair = Repair(problem, packing, np.ones(len(packing.offers), bool), self.random, self.budget)
            repair.place_waiting()
            repair.run(10 + len(packing.offers) // 4 * (attempt == 0), until)
            packing = self._retyped(repair.result(), repair.nodes, upward or attempt > 20)
            repair = Repair(problem, packing, np.ones(len(packing.offers), bool), self.random, self.budget)
            if not len(blamed := np.flatnonzero(repair.blamed())):
                return packing
            self.obstacle = int(packing.shape[blamed[0]])
            packing = self._with_more_nodes(packing, repair, self.random.permutation(blamed))
        return None

    def _with_more_nodes(self, packing: Packing, repair: Repair, blamed: np.ndarray) -> Packing:
        """Move a blamed pod from each of some nodes to a new node of its own, in a zone that suits it."""
        problem, offers, node = self.problem, packing.offers.tolist(), packing.node.copy()
        supply, in_zones = self._supply(packing.offers), repair.count[len(offers) :, :-1].copy()
        blamed = blamed[np.argsort(self.values[packing.shape[blamed]] * self.random.uniform(0.5, 1, len(blamed)))]
        for pod in blamed[np.unique(node[blamed], return_index=True)[1]]:
            shape, home = packing.shape[pod], node[pod]
            spreads = problem.spreads.members[shape] & problem.spreads.by_zone
            open_ = (problem.most[:, shape] > 0) & (supply[problem.type] > 0)
            if open_.any():
                in_zones[problem.zone[offers[home]]] -= spreads
                crowding = in_zones @ spreads + 0.5 * self.random.random(len(in_zones))
                offer = np.lexsort((problem.price, crowding[problem.zone], ~open_))[0]
                in_zones[problem.zone[offer]] += spreads
                supply[problem.type[offer]] -= 1
                node[pod] = len(offers)
                offers.append(offer)
            self.budget.charge(25, 20 * len(open_))
        return Packing(np.array(offers), packing.shape, node)

    def _replacements(self, pattern: np.ndarray, need: np.ndarray, open_: np.ndarray, most: float) -> np.ndarray | None:
        """Up to three offers that cost at most `most` and have `need` between them, to take the pods of `pattern`."""
        problem, random = self.problem, self.random
        if (need <= 0).all():
            return np.zeros(0, int)
        shapes = np.flatnonzero(pattern)
        offers = np.flatnonzero(open_ & (problem.price <= most))
        takes = problem.most[np.ix_(offers, shapes)] > 0
        if not takes.any():
            return None
        # The first two offers, if any, are drawn by their value for money with these pods.
        worth = rough_worth(takes * pattern[shapes], problem.sizes[shapes], self.values[shapes], problem.free[offers])
        free, price = problem.free[offers], problem.price[offers]
        appeal = ((worth + 1e-12) / (price + 1e-12)).clip(1e-6, 1e6)
        appeal = (appeal / appeal.max()) ** random.choice([2, 20])
        first = random.choice(len(offers), (24, 2), p=appeal / appeal.sum())
        used = np.arange(2) < random.integers(3, size=(24, 1))
        rest = need - (free[first] * used[..., None]).sum(1)
        # The last offer is one of the cheapest that make up the rest, and that take the pods that the others cannot.
        homeless = ~(takes[first] & used[..., None]).any(1) * (random.random() < 0.8)
        enough = (free >= rest[:, None]).all(2) & (homeless.astype(np.float32) @ (~takes).T.astype(np.float32) == 0)
        total = (price[first] * used).sum(1, keepdims=True) + price
        enough &= total <= most
        self.budget.charge(80, 400 * len(offers) + 20 * takes.size)
        if not enough.any():
            return None
        merit = np.where(enough, random.random(enough.shape) * (random.random() < 0.5) - total / most, -np.inf)
        row = random.choice(np.flatnonzero(enough.any(1)))
        return offers[[*first[row][used[row]], merit[row].argmax()]]

    def _trial(self, packing: Packing, allowance: float) -> Packing | None:
        """Trade a few wasteful nodes for others that cost at most `allowance` more, and fit the pods again."""
        problem, random, nodes = self.problem, self.random, len(packing.offers)
        price, zone = problem.price[packing.offers], problem.zone[packing.offers]
        waste = (price - np.bincount(packing.node, self.values[packing.shape], nodes)).clip(0) + 0.003 * price + 1e-12
        rank = np.log(waste) + random.gumbel(size=nodes)
        one_zone = random.random() < 0.8
        order = np.argsort(-(rank + 100 * one_zone * (zone == zone[rank.argmax()])))
        # The first few go. The pods may also move to those that follow, of whose spare room a random part is counted.
        gone, near = np.split(order[: NEIGHBOURS + 3], [random.choice([1, 2, 2, 3, 4])])
        kept, evicted = ~np.isin(np.arange(nodes), gone), packing.shape[np.isin(packing.node, gone)]
        spare = (problem.free[packing.offers] - loads(problem, packing))[near].sum(0)
        need = problem.sizes[evicted].sum(0) - spare * random.choice([0, random.random() ** 2, 0.95])
        supply = self._supply(packing.offers[kept])
        open_ = (supply[problem.type] > 0) & (np.isin(problem.zone, zone[gone]) | (not one_zone))
        self.budget.charge(70, 25 * len(packing.node) + 40 * nodes)
        added = self._replacements(np.bincount(evicted), need, open_, price[gone].sum() + allowance + 1e-300)
        if added is None or not len(added) + len(near) or (self._supply(np.r_[packing.offers[kept], added]) < 0).any():
            return None
        among = np.r_[np.isin(np.flatnonzero(kept), near), np.ones(len(added), bool)]
        repair = Repair(problem, with_nodes(packing, kept, added), among, random, self.budget)
        if len(repair.nodes) > 4 * NEIGHBOURS:  # a spread's level has changed, and too many nodes feel it
            return None
        repair.place_waiting()
        if not repair.run(8, 1):
            return None
        changed = self._retyped(repair.result(), repair.nodes)
        # A spread's number of hosts, and so its level, changes when an empty node goes.
        first = np.arange(len(changed.offers)) == 0
        broken = problem.spreads.by_zone.size and Repair(problem, changed, first, random, self.budget).broken()
        return None if broken else changed

    def improved(self, packing: Packing, bound: float, until: float) -> Packing:
        """The best packing met on a walk that takes cheaper ones, equal ones and, when it is stuck, dearer ones."""
        best, idle = packing, 0
        while self.budget.used < until and self.cost(best) > bound * (1 + 1e-4):
            node_price = self.cost(best) / len(best.offers)
            leeway = 0.3 * node_price * self.random.random() ** 2 * (idle > 30 + 3 * len(best.offers))
            tie = node_price * self.random.choice([1e-9, -1e-9])  # half of the trials may keep the cost as it is
            allowance = max(self.cost(best) + leeway - self.cost(packing), 0) + tie
            packing, idle = self._trial(packing, allowance) or packing, idle + 1
            if self.cost(packing) < self.cost(best) * (1 - 1e-12):
                best, idle = packing, 0
        return best
