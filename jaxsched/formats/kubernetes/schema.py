"""The fields of Kubernetes' objects that bear on scheduling. All others are dropped as an object is converted."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import field

Quantities = dict[str, str | int | float]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Policy = Literal["Honor", "Ignore"]


class Fields(msgspec.Struct, rename="camel"):
    pass


class Expression(Fields):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]
    values: list[str] = []


class LabelSelector(Fields):
    """Also a term of a node selector."""

    match_labels: dict[str, str] = {}
    match_expressions: list[Expression] = []
    match_fields: list[Expression] = []


class NodeSelector(Fields):
    node_selector_terms: list[LabelSelector] = []


class NodeAffinity(Fields):
    required: NodeSelector | None = field(name="requiredDuringSchedulingIgnoredDuringExecution", default=None)


class PodTerm(Fields):
    topology_key: str
    label_selector: LabelSelector | None = None
    namespaces: list[str] = []
    namespace_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    mismatch_label_keys: list[str] = []


class PodAffinity(Fields):
    required: list[PodTerm] = field(name="requiredDuringSchedulingIgnoredDuringExecution", default_factory=list)


class Affinity(Fields):
    node_affinity: NodeAffinity = field(default_factory=NodeAffinity)
    pod_affinity: PodAffinity = field(default_factory=PodAffinity)
    pod_anti_affinity: PodAffinity = field(default_factory=PodAffinity)


class SpreadConstraint(Fields):
    topology_key: str
    max_skew: Positive
    when_unsatisfiable: Literal["DoNotSchedule", "ScheduleAnyway"] = "DoNotSchedule"
    label_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    min_domains: Positive = 1
    node_affinity_policy: Policy = "Honor"
    node_taints_policy: Policy = "Ignore"


class Toleration(Fields):
    """Also a node's taint."""

    key: str = ""
    operator: Literal["", "Equal", "Exists"] = "Equal"
    value: str = ""
    effect: str = ""


class Resources(Fields):
    requests: Quantities = {}
    limits: Quantities = {}


class Port(Fields):
    container_port: int = 0
    host_port: int = 0
    protocol: str = "TCP"
    host_ip: str = field(name="hostIP", default="")


class Container(Fields):
    name: str = ""
    resources: Resources = field(default_factory=Resources)
    restart_policy: str = ""
    ports: list[Port] = []


class Claim(Fields):
    claim_name: str = ""


class Volume(Fields):
    persistent_volume_claim: Claim | None = None


class PodSpec(Fields):
    containers: Annotated[list[Container], msgspec.Meta(min_length=1)]
    init_containers: list[Container] = []
    resources: Resources = field(default_factory=Resources)
    overhead: Quantities = {}
    runtime_class_name: str = ""
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = field(default_factory=Affinity)
    tolerations: list[Toleration] = []
    topology_spread_constraints: list[SpreadConstraint] = []
    host_network: bool = False
    resource_claims: list[Any] = []
    volumes: list[Volume] = []


class Owner(Fields):
    kind: str
    name: str


class Metadata(Fields):
    name: str = ""
    namespace: str = ""
    creation_timestamp: str = ""
    labels: dict[str, str] = {}
    owner_references: list[Owner] = []
    deletion_timestamp: str = ""


class Condition(Fields):
    type: str = ""
    status: str = ""
    reason: str = ""


class ContainerStatus(Fields):
    name: str = ""
    allocated_resources: Quantities | None = None
    resources: Resources | None = None


class Status(Fields):
    phase: str = ""
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []


class Pod(Fields):
    """Also a workload's template."""

    spec: PodSpec
    metadata: Metadata = field(default_factory=Metadata)
    status: Status = field(default_factory=Status)


class JobTemplate(Fields):
    spec: "WorkloadSpec"


class ClaimTemplate(Fields):
    metadata: Metadata = field(default_factory=Metadata)


class WorkloadSpec(Fields):
    template: Pod | None = None
    job_template: JobTemplate | None = None
    replicas: Count | None = None
    parallelism: Count | None = None
    completions: Count | None = None
    suspend: bool = False
    volume_claim_templates: list[ClaimTemplate] = []


class Controller(Fields):
    spec: WorkloadSpec
    metadata: Metadata
    status: Status = field(default_factory=Status)


class NodeSpec(Fields):
    taints: list[Toleration] = []


class Node(Fields):
    metadata: Metadata
    spec: NodeSpec = field(default_factory=NodeSpec)


class VolumeAffinity(Fields):
    required: NodeSelector | None = None


class PersistentVolumeSpec(Fields):
    claim_ref: Metadata = field(default_factory=Metadata)
    node_affinity: VolumeAffinity = field(default_factory=VolumeAffinity)


class PersistentVolume(Fields):
    spec: PersistentVolumeSpec
    status: Status = field(default_factory=Status)


class AutoscalerSpec(Fields):
    scale_target_ref: Owner
    min_replicas: Count = 1


class Autoscaler(Fields):
    spec: AutoscalerSpec
    metadata: Metadata


class Limit(Fields):
    type: str
    max: Quantities = {}
    min: Quantities = {}
    default: Quantities = {}
    default_request: Quantities = {}


class LimitRangeSpec(Fields):
    limits: list[Limit] = []


class LimitRange(Fields):
    spec: LimitRangeSpec
    metadata: Metadata


class Overhead(Fields):
    pod_fixed: Quantities = {}


class Scheduling(Fields):
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []


class RuntimeClass(Fields):
    metadata: Metadata
    overhead: Overhead = field(default_factory=Overhead)
    scheduling: Scheduling = field(default_factory=Scheduling)
