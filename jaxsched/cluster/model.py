"""Pods, node types and the constraints between them, in Kubernetes' terms. Amounts are exact fractions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
ARCH, INSTANCE_TYPE = "kubernetes.io/arch", "node.kubernetes.io/instance-type"
MAX_PODS, MAX_SHAPES, MAX_TYPES = 100_000, 5_000, 10_000

Labels = Mapping[str, str]
Amounts = Mapping[str, Fraction]  # by resource: CPU in cores, memory in bytes


class Requirement(NamedTuple):
    key: str
    operator: str  # In, NotIn, Exists, DoesNotExist, Gt or Lt
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.key} {self.operator} {','.join(self.values)}".strip()


Selector = tuple[Requirement, ...]  # all must hold


class Taint(NamedTuple):
    key: str
    value: str
    effect: str  # NoSchedule or NoExecute


class Toleration(NamedTuple):
    key: str  # empty for any key
    value: str | None  # None for any value
    effect: str  # empty for any effect


class HostPort(NamedTuple):
    port: int
    protocol: str
    address: str  # empty for every address


class AntiAffinity(NamedTuple):
    """The pod shares no host, or no zone, with another that the selector matches."""

    topology: str  # HOST or ZONE
    selector: Selector
    namespaces: tuple[str, ...] | None  # None for all


class SpreadRule(NamedTuple):
    """The counts of matching pods in any two hosts, or zones, differ by at most `max_skew`."""

    topology: str  # HOST or ZONE
    selector: Selector
    max_skew: int
    min_domains: int = 1  # with fewer hosts or zones than this, none may hold more than `max_skew`
    honor_affinity: bool = True  # whether only the nodes that the pod selects count
    honor_taints: bool = False  # whether only the nodes whose taints it tolerates count


@dataclass(frozen=True)
class Pods:
    """One pod, the replicas of a workload, or the pod that a DaemonSet puts on each node."""

    name: str
    requests: Amounts
    count: int = 1
    namespace: str = ""
    labels: Labels = field(default_factory=dict)
    node_terms: tuple[Selector, ...] = ((),)  # a node must match one of them
    tolerations: tuple[Toleration, ...] = ()
    host_ports: tuple[HostPort, ...] = ()
    anti_affinity: tuple[AntiAffinity, ...] = ()
    spreads: tuple[SpreadRule, ...] = ()
    volume_terms: tuple[Selector, ...] = ((),)  # a node must match one of these too, but spreads take no notice of them

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


@dataclass(frozen=True)
class NodeType:
    name: str
    price: Fraction  # for an hour
    allocatable: Amounts  # "pods" is the most pods; of a resource that is not named, the node has none
    labels: Labels = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    max_nodes: int | None = None


@dataclass(frozen=True)
class Cluster:
    pods: Sequence[Pods]
    types: Sequence[NodeType]
    daemons: Sequence[Pods] = ()
    zones: Sequence[str] = ()  # where a type that has no zone label can be had


class Node(NamedTuple):
    type: int  # an index into `Cluster.types`
    zone: str  # empty if no constraint depends on it
    pods: tuple[int, ...]  # indices into `Cluster.pods`, one for each replica


def quantity_words(resource: str, amount: Fraction | float) -> str:
    """An amount as Kubernetes' users write it."""
    if resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-"):
        for power, unit in ((40, "Ti"), (30, "Gi"), (20, "Mi")):
            if amount >= 2**power:
                return f"{round(float(amount) / 2**power, 2):,.10g}{unit}"
    return f"{round(float(amount), 3):,.12g}"
