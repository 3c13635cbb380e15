"""The nodes that can be had, and which of them each pod may use."""

from collections.abc import Callable, Hashable
from fractions import Fraction

import numpy as np

from jaxsched.cluster.matching import avoided, matches, meets, ports_clash, selects_node, tolerates
from jaxsched.cluster.model import ZONE, Cluster, Labels, NodeType, Pods, quantity_words
from jaxsched.errors import InputError


class Offers:
    """Every type in every zone that matters, with what the DaemonSets leave of it. Arrays have a row for each."""

    def __init__(self, cluster: Cluster) -> None:
        everyone = [*cluster.pods, *cluster.daemons]
        zonal = next((pods for pods in everyone if _depends_on_zone(pods)), None)
        self.type: list[int] = []
        self.labels: list[Labels] = []
        for index, kind in enumerate(cluster.types):
            if zonal and ZONE not in kind.labels and not cluster.zones:
                raise InputError(
                    f"{zonal.full_name} has a constraint on zones, and type {kind.name} is in none; "
                    "name the zones, as in --zones us-east-1a,us-east-1b, or also pass kubectl's nodes"
                )
            for zone in cluster.zones if zonal and ZONE not in kind.labels else [kind.labels.get(ZONE, "")]:
                self.type.append(index)
                self.labels.append({**kind.labels, ZONE: zone})
        self.kinds: list[NodeType] = [cluster.types[index] for index in self.type]
        zones, self.zone = np.unique([each[ZONE] if zonal else "" for each in self.labels], return_inverse=True)
        self.zones: list[str] = zones.tolist()
        self._known: dict[Hashable, np.ndarray] = {}
        self.daemons = [(daemon, self.selected(daemon) & self.tolerated(daemon)) for daemon in cluster.daemons]
        self.resources = sorted({"pods", *(name for pods in everyone for name in pods.requests if pods.requests[name])})
        self.free = np.array(
            [[kind.allocatable.get(name, 0) for name in self.resources] for kind in self.kinds], object
        )
        for daemon, runs in self.daemons:
            self.free[runs] -= self.request(daemon)

    def request(self, pods: Pods) -> tuple[Fraction, ...]:
        return tuple(Fraction(1 if name == "pods" else pods.requests.get(name, 0)) for name in self.resources)

    def _each(self, key: Hashable, test: Callable[[int], bool]) -> np.ndarray:
        if key not in self._known:
            self._known[key] = np.array([test(offer) for offer in range(len(self.type))])
        return self._known[key]

    def selected(self, pods: Pods) -> np.ndarray:
        return self._each(("terms", pods.node_terms), lambda offer: selects_node(pods, self.labels[offer]))

    def tolerated(self, pods: Pods) -> np.ndarray:
        return self._each(pods.tolerations, lambda offer: all(tolerates(pods, t) for t in self.kinds[offer].taints))

    def near_volumes(self, pods: Pods) -> np.ndarray:
        terms = pods.volume_terms
        return self._each(("terms", terms), lambda offer: any(matches(self.labels[offer], term) for term in terms))

    def allowed(self, pods: Pods) -> np.ndarray:
        allowed = self.selected(pods) & self.tolerated(pods) & self.near_volumes(pods)
        for daemon, runs in self.daemons:
            if _clash(pods, daemon):
                allowed = allowed & ~runs
        return allowed

    def why_not(self, pods: Pods) -> str:
        """The first of the scheduler's filters that leaves no node for a pod."""
        if not (selected := self.selected(pods)).any():
            needs = [need for term in pods.node_terms for need in term]
            unmet = [need for need in needs if not any(meets(labels, need) for labels in self.labels)]
            return f"no type has the labels that it requires ({'; '.join(map(str, dict.fromkeys(unmet or needs)))})"
        if not (selected := selected & self.near_volumes(pods)).any():
            needs = [need for term in pods.volume_terms for need in term]
            return f"no type that it selects can reach its volumes ({'; '.join(map(str, dict.fromkeys(needs)))})"
        if not (selected & self.tolerated(pods)).any():
            taint = next(taint for taint in self.kinds[selected.argmax()].taints if not tolerates(pods, taint))
            return f"each type that it selects has a taint that it does not tolerate, such as {taint.key}"
        if not (allowed := self.allowed(pods)).any():
            daemon = next(daemon for daemon, runs in self.daemons if _clash(pods, daemon) and runs[selected].any())
            return f"its anti-affinity or a host port keeps it from the nodes of DaemonSet {daemon.full_name}"
        after = " after DaemonSets" * bool(self.daemons)
        for name, need, most in zip(self.resources, self.request(pods), self.free[allowed].max(0), strict=True):
            if need > most:
                has = quantity_words(name, max(most, 0))
                return (
                    f"it needs {quantity_words(name, need)} of {name}, and the types that it may use have {has}{after}"
                )
        return f"no type that it may use has enough of all its resources at once{after}"


def _depends_on_zone(pods: Pods) -> bool:
    keys = [need.key for term in (*pods.node_terms, *pods.volume_terms) for need in term]
    return ZONE in [*keys, *(rule.topology for rule in pods.anti_affinity), *(rule.topology for rule in pods.spreads)]


def _clash(one: Pods, other: Pods) -> bool:
    avoids = (avoided(b, rule) for a, b in ((one, other), (other, one)) for rule in a.anti_affinity)
    return any(avoids) or ports_clash(one, other)
