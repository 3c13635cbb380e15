"""Checking a mix against the cluster as it was read, in exact arithmetic.

It shares no code with the search, on purpose: it states each of Kubernetes' rules a second time.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from fractions import Fraction
from functools import cache
from itertools import product
from typing import NamedTuple

from jaxsched.cluster.model import HOST, ZONE, Cluster, Labels, Node, Pods, Selector, SpreadRule


class Usage(NamedTuple):
    """What one node's pods request, by resource."""

    pods: dict[str, Fraction]
    daemons: dict[str, Fraction]


def _holds(selector: Selector, labels: Labels) -> bool:
    for key, operator, values in selector:
        value = labels.get(key)
        if operator in ("Gt", "Lt"):
            numeric = value and value[value[0] in "+-" :].isdecimal()
            met = numeric and (int(str(value)) - int(values[0])) * (1 if operator == "Gt" else -1) > 0
        else:
            found = value is not None if operator in ("Exists", "DoesNotExist") else value in values
            met = found if operator in ("In", "Exists") else not found
        if not met:
            return False
    return True


def _total(everyone: Sequence[Pods]) -> dict[str, Fraction]:
    total = defaultdict(Fraction, pods=Fraction(len(everyone)))
    for pods in everyone:
        for resource, amount in pods.requests.items():
            total[resource] += amount
    return dict(total)


class Check:
    def __init__(self, cluster: Cluster, nodes: Sequence[Node]) -> None:
        self.cluster, self.nodes = cluster, nodes
        self._selects, self._tolerates = cache(self._selects_node), cache(self._tolerates_type)
        self._daemons = cache(self._daemons_on)
        self.usage = [
            Usage(_total([cluster.pods[index] for index in node.pods]), _total(self._daemons(node.type, node.zone)))
            for node in nodes
        ]
        self.cost = sum((cluster.types[node.type].price for node in nodes), Fraction(0))

    def _selects_node(self, terms: tuple[Selector, ...], kind: int, zone: str) -> bool:
        labels = {**self.cluster.types[kind].labels, **({ZONE: zone} if zone else {})}
        return any(_holds(term, labels) for term in terms)

    def _tolerates_type(self, tolerations: tuple, kind: int) -> bool:
        for key, value, effect in self.cluster.types[kind].taints:
            if not set(product((key, ""), (value, None), (effect, ""))) & set(tolerations):
                return False
        return True

    def _may_run(self, pods: Pods, kind: int, zone: str) -> bool:
        return self._selects(pods.node_terms, kind, zone) and self._tolerates(pods.tolerations, kind)

    def _daemons_on(self, kind: int, zone: str) -> list[Pods]:
        return [daemon for daemon in self.cluster.daemons if self._may_run(daemon, kind, zone)]

    def faults(self, unplaced: Collection[int] = ()) -> Iterator[str]:
        """Each rule that the mix breaks. It must hold every pod but those of `unplaced`."""
        cluster, placed = self.cluster, Counter(index for node in self.nodes for index in node.pods)
        for index, pods in enumerate(cluster.pods):
            if placed[index] != pods.count * (index not in unplaced):
                yield f"{pods.full_name} is placed {placed[index]} times"
        for kind, count in Counter(node.type for node in self.nodes).items():
            if (limit := cluster.types[kind].max_nodes) is not None and count > limit:
                yield f"there are {count} nodes of {cluster.types[kind].name}"
        in_zones: dict[str, list[Pods]] = defaultdict(list)
        for node, usage in zip(self.nodes, self.usage, strict=True):
            yield from self._node_faults(node, usage)
            in_zones[node.zone] += [cluster.pods[index] for index in node.pods]
        for everyone in in_zones.values():
            yield from _meetings(everyone, len(everyone), ZONE)
        spreads: dict[tuple, Pods] = {}
        for pods in (cluster.pods[index] for index in placed):
            spreads |= {(each, pods.namespace, pods.node_terms, pods.tolerations): pods for each in pods.spreads}
        for (spread, *_), pods in spreads.items():
            if (skew := self._skew(pods, spread)) > spread.max_skew:
                yield f"{pods.full_name} has a skew of {skew} over {spread.topology}"

    def _node_faults(self, node: Node, usage: Usage) -> Iterator[str]:
        kind, own = self.cluster.types[node.type], [self.cluster.pods[index] for index in node.pods]
        if node.zone and node.zone not in ([kind.labels[ZONE]] if ZONE in kind.labels else self.cluster.zones):
            yield f"{kind.name} is not offered in {node.zone}"
        for resource in {*usage.pods, *usage.daemons}:
            if usage.pods.get(resource, 0) + usage.daemons.get(resource, 0) > kind.allocatable.get(resource, 0):
                yield f"a node of {kind.name} has too little {resource}"
        for pods in own:
            if not self._may_run(pods, node.type, node.zone):
                yield f"{pods.full_name} may not run on {kind.name}"
            if not self._selects(pods.volume_terms, node.type, node.zone):
                yield f"{pods.full_name} cannot reach its volumes from {kind.name}"
        everyone = own + self._daemons(node.type, node.zone)
        yield from _meetings(everyone, len(own), HOST)
        ports = [(place, port) for place, pods in enumerate(everyone) for port in pods.host_ports]
        for (first, a), (second, b) in product(ports, ports):
            if first < min(second, len(own)) and a[:2] == b[:2] and len({a.address, b.address} - {""}) < 2:
                yield f"{everyone[first].full_name} shares host port {a.port}"

    def _skew(self, pods: Pods, spread: SpreadRule) -> int:
        def counts_on(kind: int, zone: str) -> bool:
            selected = not spread.honor_affinity or self._selects(pods.node_terms, kind, zone)
            return selected and (not spread.honor_taints or self._tolerates(pods.tolerations, kind))

        counts: dict[str | int, int] = {}
        for index, kind in enumerate(self.cluster.types) if spread.topology == ZONE else ():
            zones = [kind.labels[ZONE]] if ZONE in kind.labels else self.cluster.zones
            counts |= {zone: 0 for zone in zones if zone not in counts and counts_on(index, zone)}
        peers = {
            index
            for index, other in enumerate(self.cluster.pods)
            if other.namespace == pods.namespace and _holds(spread.selector, other.labels)
        }
        for number, node in enumerate(self.nodes):
            if counts_on(node.type, node.zone):
                domain = node.zone if spread.topology == ZONE else number
                counts[domain] = counts.get(domain, 0) + sum(index in peers for index in node.pods)
        return max(counts.values(), default=0) - (min(counts.values()) if len(counts) >= spread.min_domains else 0)


def _meetings(everyone: Sequence[Pods], movable: int, topology: str) -> Iterator[str]:
    """Anti-affinities broken among the pods of one host or zone. Those from `movable` on are DaemonSets'."""
    for place, pods in enumerate(everyone):
        for _, selector, namespaces in (rule for rule in pods.anti_affinity if rule.topology == topology):
            for other_place, other in enumerate(everyone if place < movable else everyone[:movable]):
                near = other_place != place and (namespaces is None or other.namespace in namespaces)
                if near and _holds(selector, other.labels):
                    yield f"{pods.full_name} meets {other.full_name}"
