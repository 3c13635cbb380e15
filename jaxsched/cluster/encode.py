"""From a cluster to the arrays of a `MixProblem`."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from jaxsched.cluster.matching import avoided, matches, ports_clash
from jaxsched.cluster.model import (
    HOST,
    MAX_SHAPES,
    ZONE,
    AntiAffinity,
    Cluster,
    Pods,
    SpreadRule,
)
from jaxsched.cluster.offers import Offers
from jaxsched.cluster.problem import MixProblem, Spreads
from jaxsched.errors import InputError, counted

MOST_CLIQUES = 4  # each slows the search a little
MAX_CELLS = 150_000_000  # pods times shapes


class Encoded(NamedTuple):
    problem: MixProblem
    pods: list[list[int]]  # for each shape, its indices into `Cluster.pods`
    zones: list[str]
    unplaced: dict[int, str]  # why these of `Cluster.pods` fit no node


class _Tally(NamedTuple):
    """A spread constraint, with the pods and the offers that it counts."""

    members: frozenset[int]
    counted: bytes
    by_zone: bool
    max_skew: int
    min_domains: int


class _Rules:
    """The constraints between the pods that fit somewhere, with their selectors resolved to indices of pods."""

    def __init__(self, cluster: Cluster, offers: Offers, placed: Sequence[int]) -> None:
        self.cluster, self.offers, self.selection = cluster, offers, cache(self._selection)
        self.by_namespace, owners = defaultdict(list), defaultdict(set)
        for index in placed:
            self.by_namespace[cluster.pods[index].namespace].append(index)
            for rule in cluster.pods[index].anti_affinity:
                owners[rule].add(index)
        self.avoided = {rule: self.selection(rule) for rule in owners if rule.topology == HOST}
        tallies = [self._one_in_a_zone(rule, own) for rule, own in owners.items() if rule.topology == ZONE]
        tallies += [self._spread(cluster.pods[i], spread) for i in placed for spread in cluster.pods[i].spreads]
        self.tallies = [each for each in dict.fromkeys(tallies) if self._count(each.members) > each.max_skew]

    def _count(self, indices: Collection[int]) -> int:
        return sum(self.cluster.pods[index].count for index in indices)

    def _selection(self, rule: AntiAffinity) -> frozenset[int]:
        namespaces = list(self.by_namespace) if rule.namespaces is None else rule.namespaces
        near = (index for namespace in namespaces for index in self.by_namespace[namespace])
        return frozenset(index for index in near if matches(self.cluster.pods[index].labels, rule.selector))

    def _without_daemons(self, pods: Pods, rule: AntiAffinity, what: str) -> frozenset[int]:
        if daemon := next((daemon for daemon in self.cluster.daemons if avoided(daemon, rule)), None):
            raise InputError(f"{pods.full_name}: {what} that selects DaemonSet {daemon.full_name} is not modelled")
        return self.selection(rule)

    def _one_in_a_zone(self, rule: AntiAffinity, owners: set[int]) -> _Tally:
        pods, zones = self.cluster.pods[min(owners)], len(self.offers.zones)
        members = self._without_daemons(pods, rule, "anti-affinity by zone")
        if members and members != owners:
            raise InputError(f"{pods.full_name}: anti-affinity by zone is modelled only among pods that all have it")
        if (count := self._count(members)) > zones:
            raise InputError(
                f"{pods.full_name}: anti-affinity allows one such pod in a zone, and there are {count:,} pods and "
                f"{counted(zones, 'zone')}; name more with --zones"
            )
        return _Tally(members, np.ones(len(self.offers.type), bool).tobytes(), True, 1, zones + 1)

    def _spread(self, pods: Pods, spread: SpreadRule) -> _Tally:
        members = self._without_daemons(pods, AntiAffinity(HOST, spread.selector, (pods.namespace,)), "a spread")
        nodes = self.offers.selected(pods) | (not spread.honor_affinity)
        nodes &= self.offers.tolerated(pods) | (not spread.honor_taints)
        return _Tally(members, nodes.tobytes(), spread.topology == ZONE, spread.max_skew, spread.min_domains)

    def clashes(self, examples: Sequence[int]) -> np.ndarray:
        """[shapes, shapes], given a pod of each shape."""
        pods, clash = [self.cluster.pods[index] for index in examples], np.zeros((len(examples),) * 2, bool)
        with_ports = [shape for shape, each in enumerate(pods) if each.host_ports]
        for shape, each in enumerate(pods):
            for rule in (rule for rule in each.anti_affinity if rule.topology == HOST):
                clash[shape] |= np.isin(examples, list(self.avoided[rule]))
            if each.host_ports:
                clash[shape, with_ports] |= np.array([ports_clash(each, pods[other]) for other in with_ports])
        return clash | clash.T

    def spreads(self, examples: Sequence[int]) -> Spreads:
        tallies, offers = self.tallies, self.offers
        members = np.array([[index in each.members for each in tallies] for index in examples], bool)
        nodes = np.frombuffer(b"".join(each.counted for each in tallies), bool).reshape(-1, len(offers.type)).T
        by_zone = np.array([each.by_zone for each in tallies], bool)
        indices = np.where(np.pad(members, ((0, 1), (0, 0))), np.arange(len(tallies)), len(tallies))
        return Spreads(
            members,
            nodes,
            np.array([nodes[offers.zone == zone].any(0) & by_zone for zone in range(len(offers.zones))]),
            by_zone,
            np.array([each.max_skew for each in tallies], int),
            np.array([each.min_domains for each in tallies], int),
            np.sort(indices, axis=1)[:, : members.sum(1).max()],
        )


def _whole(offers: Offers, requests: Sequence[tuple[Fraction, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """Requests and free amounts, each resource in the largest unit that divides all its requests."""
    sizes, free = np.array(requests, object), offers.free.copy()
    for column, name in enumerate(offers.resources):
        amounts = sizes[:, column].tolist()
        unit = common_divisor(amounts) or 1
        sizes[:, column], free[:, column] = sizes[:, column] // unit, free[:, column] // unit
        if max(amounts) > 2**45 * unit:
            raise InputError(f"the requests for {name} have more than 13 digits between them; round them up")
    return sizes.astype(float), np.clip(free, -1, 2**52).astype(float)


def common_divisor(amounts: Sequence[Fraction]) -> Fraction:
    return Fraction(math.gcd(*(a.numerator for a in amounts)), math.lcm(*(a.denominator for a in amounts)))


def _fitting(sizes: np.ndarray, free: np.ndarray, limit: np.ndarray) -> np.ndarray:
    """[offers, shapes]: how many pods of a shape fit on an empty node, up to `limit`."""
    most = np.outer((free >= 0).all(1), limit).astype(np.int32)
    for size, room in zip(sizes.T, free.clip(0).T, strict=True):
        most[:, size > 0] = np.minimum(most[:, size > 0], room[:, None] // size[size > 0])
    return most


def _cliques(clash: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """[shapes, cliques]: the largest sets of shapes of which a node holds one pod in all, as with a host port.

    Each becomes a resource of which a node has 1, so that the bound sees it.
    """
    cliques, open_ = [], clash.diagonal().copy()
    while open_.any():
        clique, candidates = np.zeros_like(open_), open_.copy()
        while candidates.any():
            clique[shape := (candidates * counts).argmax()] = True
            candidates &= clash[shape] & ~clique
        open_ &= ~clique
        cliques += [clique] if clique.sum() > 1 else []
    return np.array(sorted(cliques, key=lambda clique: -(clique @ counts))[:MOST_CLIQUES]).reshape(-1, len(counts)).T


def _refuse_many(shapes: int, pods: int) -> None:
    if shapes > (limit := min(MAX_SHAPES, MAX_CELLS // pods)):
        raise InputError(
            f"the pods have {shapes:,} different requests and constraints, and the limit for {pods:,} pods is "
            f"{limit:,}; round the requests up, or solve each node pool alone"
        )


def encode(cluster: Cluster) -> Encoded:
    offers, total = Offers(cluster), sum(pods.count for pods in cluster.pods)
    distinct: dict[tuple[Fraction, ...], int] = {}
    size_of = [distinct.setdefault(offers.request(pods), len(distinct)) for pods in cluster.pods]
    _refuse_many(len(distinct), total)
    sizes, free = _whole(offers, list(distinct))
    fits = _fitting(sizes, free, np.ones(len(sizes))).T > 0
    usable = [np.packbits(offers.allowed(pods) & fits[size]) for pods, size in zip(cluster.pods, size_of, strict=True)]
    unplaced = {index: offers.why_not(pods) for index, pods in enumerate(cluster.pods) if not usable[index].any()}
    placed = [index for index in range(len(cluster.pods)) if index not in unplaced]
    if not placed:
        raise InputError(f"no pod fits any node. {cluster.pods[0].full_name}: {unplaced[0]}")

    rules, selected_by, alike = _Rules(cluster, offers, placed), defaultdict(list), defaultdict(list)
    for number, members in enumerate([*rules.avoided.values(), *(tally.members for tally in rules.tallies)]):
        for index in members:
            selected_by[index].append(number)
    for index in placed:
        own = cluster.pods[index].anti_affinity, cluster.pods[index].host_ports
        alike[size_of[index], usable[index].tobytes(), own, *selected_by[index]].append(index)
    _refuse_many(len(shapes := list(alike.values())), total)

    examples = [indices[0] for indices in shapes]
    counts = np.array([sum(cluster.pods[index].count for index in indices) for indices in shapes])
    sizes, clash = sizes[[size_of[index] for index in examples]], rules.clashes(examples)
    sizes = np.hstack([sizes, cliques := _cliques(clash, counts)])
    free = np.pad(free, ((0, 0), (0, cliques.shape[1])), constant_values=1)
    allowed = np.unpackbits([usable[index] for index in examples], axis=1, count=len(free)).T
    whole = MixProblem(
        counts=counts,
        sizes=sizes,
        clash=clash,
        most=_fitting(sizes, free, np.where(clash.diagonal(), 1, counts)) * allowed,
        free=np.minimum(free, counts @ sizes),
        price=np.array([float(kind.price) for kind in offers.kinds]),
        type=np.array(offers.type),
        zone=offers.zone,
        max_nodes=np.array([math.inf if kind.max_nodes is None else kind.max_nodes for kind in cluster.types], float),
        spreads=rules.spreads(examples),
    )
    return Encoded(whole.with_offers(whole.undominated(whole.kind)), shapes, offers.zones, unplaced)
