"""Fitting pods on a given set of nodes, by moves and swaps that lessen overload and broken constraints."""

from typing import NamedTuple

import numpy as np

from jaxsched.cluster.budget import Budget
from jaxsched.cluster.problem import MixProblem

MOVERS, PARTNERS, TARGETS = 8, 160, 40  # the most pods and nodes that one step weighs


class Packing(NamedTuple):
    offers: np.ndarray  # [nodes]
    shape: np.ndarray  # [pods]
    node: np.ndarray  # [pods]; -1 for a pod that has none yet


def with_nodes(packing: Packing, kept: np.ndarray, added: np.ndarray) -> Packing:
    """The nodes that the mask keeps, and then new empty ones of these offers."""
    number = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
    return Packing(np.r_[packing.offers[kept], added].astype(int), packing.shape, number[packing.node])


def loads(problem: MixProblem, packing: Packing) -> np.ndarray:
    """[nodes, resources]"""
    sizes, nodes = problem.sizes[packing.shape].T, len(packing.offers)
    return np.stack([np.bincount(packing.node + 1, size, nodes + 1)[1:] for size in sizes], axis=1)


class Repair:
    """The state of a search that moves pods among some of the nodes.

    A spread holds if the count in each of its domains is from some `level` to `max_skew` above it. The domains are
    the nodes and then the zones. A last shape stands for no pod, and a last spread for none, so that a move is a swap.
    """

    def __init__(
        self, problem: MixProblem, packing: Packing, among: np.ndarray, random: np.random.Generator, budget: Budget
    ) -> None:
        self.problem, self.packing, self.random, self.budget = problem, packing, random, budget
        spreads, self.nobody = problem.spreads, len(problem.counts)
        self.members = np.pad(spreads.members, (0, 1))
        self.spreads_of = spreads.of_shape
        count, domains = self._counts()
        self.level = self._levels(count, domains)
        self.top = self.level + np.append(spreads.max_skew, 0)
        outside = (domains & ((count < self.level) | (count > self.top))).any(1)
        self.nodes = np.flatnonzero(among | outside[: len(among)])
        rows = np.r_[self.nodes, len(among) : len(count)]
        self.count, self.domains = count[rows], domains[rows]

        offers, local = packing.offers[self.nodes], np.arange(len(self.nodes))
        self.pods = np.flatnonzero(np.isin(packing.node, np.append(self.nodes, -1)))
        self.shape, homes = packing.shape[self.pods], packing.node[self.pods]
        self.node = np.where(homes < 0, -1, np.searchsorted(self.nodes, homes))
        self.counted = np.pad(spreads.counted[offers], ((0, 0), (0, 1)))
        zone = len(local) + problem.zone[offers]
        self.domain = np.where(np.append(spreads.by_zone, False), zone[:, None], local[:, None])
        self.sizes = np.pad(problem.sizes, ((0, 1), (0, 0)))
        self.free = problem.free[offers]
        self.excess = loads(problem, Packing(offers, self.shape, self.node)) - self.free
        self.scale = 1 / problem.sizes[self.shape].mean(0).clip(1)  # overload is counted in mean pods
        # How many constraints a pod would break on a node: it is not allowed there, or it clashes with a pod there.
        self.breaks = np.pad(problem.most[offers] == 0, ((0, 0), (0, 1))).astype(np.int32)
        self.clash = problem.padded_clash
        clashing = (self.node >= 0) & problem.has_clash[self.shape]
        for node, shape in zip(self.node[clashing], self.shape[clashing], strict=True):
            self.breaks[node] += self.clash[shape]
        self.weight, self.strictness = np.ones(len(local)), 3.0
        budget.charge(150 + clashing.sum(), 20 * len(packing.node) + 6 * count.size + 3 * self.breaks.size)

    def _counts(self) -> tuple[np.ndarray, np.ndarray]:
        """[domains, spreads]: the pods that each spread counts, and whether it compares the domain."""
        spreads, (offers, shape, node) = self.problem.spreads, self.packing
        width, zones = self.members.shape[1], np.arange(len(spreads.zones))
        cells = ((node + 1)[:, None] * width + self.spreads_of[shape]).ravel()
        on_nodes = np.bincount(cells, minlength=(len(offers) + 1) * width).reshape(-1, width)[:, :-1]
        self.waiting, on_nodes = np.append(on_nodes[0], 0), on_nodes[1:] * spreads.counted[offers]
        in_zones = [on_nodes[self.problem.zone[offers] == zone].sum(0) for zone in zones]
        domains = np.pad(np.vstack([spreads.counted[offers] & ~spreads.by_zone, spreads.zones]), ((0, 0), (0, 1)))
        return np.pad(np.vstack([on_nodes, *in_zones]), ((0, 0), (0, 1))) * domains, domains

    def _levels(self, count: np.ndarray, domains: np.ndarray) -> np.ndarray:
        """For each spread, of the levels that its number of pods allows, the nearest to its least count now."""
        spreads, number = self.problem.spreads, domains.sum(0)
        mean = (count.sum(0) + self.waiting) / number.clip(1)
        now = count.min(0, where=domains, initial=len(self.packing.node))
        now = np.where(self.waiting > 0, now + self.random.integers(0, np.append(spreads.max_skew, 1) + 1), now)
        level = now.clip((np.ceil(mean) - np.append(spreads.max_skew, 0)).clip(0), np.floor(mean))
        return (level * (number >= np.append(spreads.min_domains, 0))).astype(int)

    def _change(
        self, node: np.ndarray, leaving: np.ndarray, arriving: np.ndarray, other: np.ndarray | None
    ) -> np.ndarray:
        """What it adds to a node's penalty if it trades one shape for another, with the `other` node."""
        excess = self.excess[node]
        after = excess + (self.sizes[arriving] - self.sizes[leaving])
        overload = np.maximum(after, 0) @ self.scale - np.maximum(excess, 0) @ self.scale
        broken = self.breaks[node, arriving] - self.clash[leaving, arriving]
        broken = broken - self.breaks[node, leaving] + self.clash[leaving, leaving]
        for shape, opposite, up in ((leaving, arriving, False), (arriving, leaving, True)) * (len(self.level) > 1):
            spread, here = self.spreads_of[shape], node[..., None]
            domain = self.domain[here, spread]
            felt = self.counted[here, spread] & ~self.members[opposite[..., None], spread]
            if other is not None:
                there = other[..., None]
                felt = felt & ~(self.counted[there, spread] & (self.domain[there, spread] == domain))
            above = self.count[domain, spread] + up  # the higher of the counts before and after
            rise = (above > self.top[spread]).astype(np.int8) - (above <= self.level[spread])
            broken = broken + (felt * (rise if up else -rise)).sum(-1)
        self.budget.charge(20 + 35 * (len(self.level) > 1), overload.size * (25 + 25 * self.spreads_of.shape[1]))
        return self.weight[node] * overload + self.strictness * broken

    def _move(self, pod: int, target: int) -> None:
        shape, spread = self.shape[pod], self.spreads_of[self.shape[pod]]
        for node, sign in ((self.node[pod], -1), (target, 1)):
            if node >= 0:
                self.excess[node] += sign * self.sizes[shape]
                self.breaks[node] += sign * self.clash[shape]
                self.count[self.domain[node, spread], spread] += sign * self.counted[node, spread]
        self.node[pod] = target

    def place_waiting(self) -> None:
        """Put each pod that has no node, the largest first, where it does least harm and leaves the most room."""
        waiting, nodes = np.flatnonzero(self.node < 0), np.arange(len(self.nodes))
        share = 1 / self.free.clip(1)
        for pod in waiting[np.argsort(-self.sizes[self.shape[waiting]] @ self.scale, kind="stable")]:
            harm = self._change(nodes, np.array(self.nobody), np.array(self.shape[pod]), None)
            fullness = ((self.excess + self.sizes[self.shape[pod]]) * share).max(1)
            self._move(pod, int((harm + 1e-3 * fullness).argmin()))

    def blamed(self) -> np.ndarray:
        """[pods]: whether moving it could mend something."""
        blamed = (self.excess > 0).any(1)[self.node] | (
            self.breaks[self.node, self.shape] > self.clash[self.shape, self.shape]
        )
        if len(self.level) > 1:
            short = (self.domains & (self.count < self.level)).any(0)
            here, spread = self.node[:, None], self.spreads_of[self.shape]
            surplus = self.count[self.domain[here, spread], spread] > np.where(short, self.level, self.top)[spread]
            blamed |= np.where(self.counted[here, spread], surplus, short[spread]).any(1)
        self.budget.charge(25, len(blamed) * (6 + 10 * self.spreads_of.shape[1]) + 2 * self.count.size)
        return blamed

    def broken(self) -> bool:
        """Whether some spread does not hold, on any of the nodes."""
        return bool((self.domains & ((self.count < self.level) | (self.count > self.top))).any())

    def run(self, patience: int, until: float) -> bool:
        """Whether all is mended before so many steps have failed to help. What resists gets a higher weight."""
        random, nodes = self.random, np.arange(len(self.nodes))
        while len(blamed := np.flatnonzero(self.blamed())) and patience > 0 and self.budget.used < until:
            home = self.node[blamed[random.integers(len(blamed))]]
            movers = random.permutation(blamed[self.node[blamed] == home])[:MOVERS]
            partners = np.flatnonzero(self.node != home)
            partners = (
                partners if len(partners) <= PARTNERS else partners[random.integers(len(partners), size=PARTNERS)]
            )
            targets = random.permutation(nodes[nodes != home])[:TARGETS]
            if not len(targets):
                break
            away = np.r_[self.node[partners], targets][None]
            ours, theirs = (
                self.shape[movers, None],
                np.r_[self.shape[partners], np.full(len(targets), self.nobody)][None],
            )
            change = self._change(np.array(home), ours, theirs, away) + self._change(away, theirs, ours, np.array(home))
            change = np.where(ours == theirs, np.inf, change)
            mover, partner = np.unravel_index((change + 1e-7 * random.random(change.shape)).argmin(), change.shape)
            if change[mover, partner] < 1e-9:
                self._move(movers[mover], away[0, partner])
                if partner < len(partners):
                    self._move(partners[partner], home)
            if change[mover, partner] > -1e-9:
                patience -= 1
                if (self.excess[home] > 0).any():
                    self.weight[home] *= 1.5
                else:
                    self.strictness *= 1.5
            self.budget.charge(40, 10 * change.size + 2 * len(self.node))
        return not len(blamed)

    def result(self) -> Packing:
        node = self.packing.node.copy()
        node[self.pods] = self.nodes[self.node]
        return self.packing._replace(node=node)
