"""From Kubernetes' objects to the pods that need a node, each counted once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from jaxsched.cluster.model import Labels, Pods
from jaxsched.errors import InputError, counted
from jaxsched.formats.kubernetes import schema
from jaxsched.formats.kubernetes.documents import read_objects
from jaxsched.formats.kubernetes.pods import OLD_LABELS, as_pods
from jaxsched.formats.kubernetes.volumes import volume_terms
from jaxsched.formats.tables import comma_list

WORKLOADS = (
    "Deployment",
    "StatefulSet",
    "ReplicaSet",
    "ReplicationController",
    "Rollout",
    "Job",
    "CronJob",
    "DaemonSet",
)
SCHEMAS: dict[str, type] = dict.fromkeys(WORKLOADS, schema.Controller) | {
    "Pod": schema.Pod,
    "Node": schema.Node,
    "PersistentVolume": schema.PersistentVolume,
    "HorizontalPodAutoscaler": schema.Autoscaler,
    "LimitRange": schema.LimitRange,
    "RuntimeClass": schema.RuntimeClass,
}
CONTROLLER_LABELS = {  # that a controller adds to its pods, with a value that is the workload's own
    "Deployment": ["pod-template-hash"],
    "Rollout": ["rollouts-pod-template-hash"],
    "StatefulSet": ["controller-revision-hash"],
} | dict.fromkeys(["Job", "CronJob"], ["job-name", "batch.kubernetes.io/job-name"])
CONTROL_PLANE = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")


class ObjectKey(NamedTuple):
    kind: str
    namespace: str
    name: str


@dataclass
class Inventory:
    pods: list[Pods] = field(default_factory=list)
    daemons: list[Pods] = field(default_factory=list)
    nodes: list[Labels] = field(default_factory=list)  # today's, without the control plane
    widespread: set[str] = field(default_factory=set)  # the DaemonSets that most of today's nodes run, by full name
    with_unknown_volumes: list[str] = field(default_factory=list)  # pods whose volumes exist and are not in the files
    left_out: Counter[tuple[str, str]] = field(default_factory=Counter)  # by a noun and what follows it
    notes: list[str] = field(default_factory=list)


def _has_containers(value: Any, depth: int = 5) -> bool:
    if not (isinstance(value, dict) and depth):
        return False
    return isinstance(value.get("containers"), list) or any(_has_containers(v, depth - 1) for v in value.values())


def _is_daemon(raw: dict[str, Any]) -> bool:
    """Whether this is a DaemonSet, one of its pods, or a static pod."""
    match raw:
        case {"kind": "DaemonSet"} | {"metadata": {"ownerReferences": [{"kind": "DaemonSet" | "Node"}, *_]}}:
            return True
    return False


class _Reader:
    def __init__(self, paths: Sequence[Path], where: Sequence[str]) -> None:
        self.found, self.conditions = Inventory(), [_condition(text) for text in where]
        self.objects: dict[ObjectKey, Any] = {}
        self.files: dict[ObjectKey, Path] = {}
        self.ignored = Counter[str]()
        for path in paths:
            for file, raw in read_objects(path):
                self._add(file, raw)
        self.least_replicas = {
            key._replace(
                kind=each.spec.scale_target_ref.kind, name=each.spec.scale_target_ref.name
            ): each.spec.min_replicas
            for key, each in self._all("HorizontalPodAutoscaler")
        }
        self.volumes = {  # by the namespace and the name of their claim
            (each.spec.claim_ref.namespace, each.spec.claim_ref.name): each
            for _, each in self._all("PersistentVolume")
            if each.status.phase != "Released"
        }
        self.defaults: dict[str, schema.Quantities] = defaultdict(dict)
        for key, limit_range in self._all("LimitRange"):
            for each in (limit for limit in limit_range.spec.limits if limit.type == "Container"):
                self.defaults[key.namespace] |= each.min | each.max | each.default | each.default_request

    def _all(self, *kinds: str) -> list[tuple[ObjectKey, Any]]:
        return [(key, each) for key, each in self.objects.items() if key.kind in kinds]

    def _wanted(self, key: ObjectKey, on_every_node: bool) -> bool:
        """Whether --where keeps an object. Values for one field are alternatives, and a name also matches as a prefix.

        What runs on every node does so whichever pods are chosen, so only != leaves it out.
        """
        equal: dict[str, list[bool]] = defaultdict(list)
        for name, sign, value in self.conditions:
            same = getattr(key, name) == value or name == "name" and key.name.startswith(value + "-")
            if sign == "!=" and same:
                return False
            equal[name] += [same] * (sign == "=")
        return on_every_node or all(any(found) for found in equal.values() if found)

    def _add(self, file: Path, raw: dict[str, Any]) -> None:
        metadata = raw["metadata"] if isinstance(raw.get("metadata"), dict) else {}
        name = metadata.get("name") or f"{metadata.get('generateName', 'unnamed-')}{len(self.objects)}"
        key = ObjectKey(raw["kind"], str(metadata.get("namespace") or "default"), str(name))
        runs_pods = key.kind in ("Pod", *WORKLOADS) or key.kind != "PodTemplate" and _has_containers(raw.get("spec"))
        annotations = metadata["annotations"] if isinstance(metadata.get("annotations"), dict) else {}
        if key.kind == "Kustomization" and "spec" not in raw:
            raise InputError(f"{file} patches other files; pass the output of kubectl kustomize")
        if runs_pods and not self._wanted(key, _is_daemon(raw)):
            self.found.left_out["object", "by --where"] += 1
        elif runs_pods and "helm.sh/hook" in annotations and "status" not in raw:
            self.found.left_out["Helm hook", ""] += 1
        elif key.kind in SCHEMAS:
            try:
                converted: Any = msgspec.convert(raw, SCHEMAS[key.kind], strict=False)
            except msgspec.ValidationError as error:
                raise InputError(f"{file}: {key.kind} {key.name}: {error}") from None
            if self.objects.setdefault(key, converted) != converted:
                raise InputError(f"{file}: {key.kind} {key.name} is also in {self.files[key]}, and differs; keep one")
            self.found.left_out["repeated object", ""] += key in self.files
            self.files[key] = file
        elif runs_pods:
            raise InputError(
                f"{file}: {key.kind} {key.name} has containers, and jaxsched cannot tell how many pods it makes; "
                f"pass kubectl's pods in its place, or leave it out with --where kind!={key.kind}"
            )
        else:
            self.ignored[key.kind or "without a kind"] += 1

    def _owners(self, key: ObjectKey) -> Iterator[ObjectKey]:
        """An object's controller, that one's controller, and so on."""
        metadata = self.objects[key].metadata
        for owner in metadata.owner_references:
            yield (above := key._replace(kind=owner.kind, name=owner.name))
            # A controller in between may not be in the files, but it is named after its own.
            stem = owner.name.rpartition("-")[0]
            if above in self.objects and key.kind == "Pod" and owner.kind != "Pod":
                yield from self._owners(above)
            elif owner.kind in ("ReplicaSet", "Job") and key.kind == "Pod":
                kinds = ["CronJob"] if owner.kind == "Job" else ["Deployment", "Rollout"]
                yield from (key._replace(kind=kind, name=stem) for kind in kinds)

    def _pods(self, key: ObjectKey, pod: schema.Pod, daemon: bool = False, own_claims: Sequence[str] = ()) -> Pods:
        admitted, spec = bool(pod.status.phase), pod.spec
        claims = [*own_claims, *(claim.claim_name for each in spec.volumes if (claim := each.persistent_volume_claim))]
        # The volumes of a manifest are yet to be made, wherever its pods go.
        running = spec.node_name if admitted else self.objects[key].metadata.creation_timestamp
        if claims and running and not (daemon or self.volumes):
            self.found.with_unknown_volumes.append(f"{key.namespace}/{key.name}")
        try:
            if spec.node_name and not admitted:
                raise InputError("its nodeName ties it to one node, which is not modelled")
            if not admitted and (
                runtime := self.objects.get(ObjectKey("RuntimeClass", "default", spec.runtime_class_name))
            ):
                spec.overhead = spec.overhead or runtime.overhead.pod_fixed
                spec.node_selector |= runtime.scheduling.node_selector
                spec.tolerations += [each for each in runtime.scheduling.tolerations if each not in spec.tolerations]
            pods = as_pods(pod, key.name, key.namespace, {} if admitted else self.defaults[key.namespace], daemon)
            volumes = filter(None, (self.volumes.get((key.namespace, claim)) for claim in claims))
            return pods if daemon else replace(pods, volume_terms=volume_terms(volumes))
        except InputError as error:
            mend = f"change it, or leave it out with --where name!={key.name}"
            raise InputError(f"{self.files[key]}: {key.kind} {key.namespace}/{key.name}: {error}; {mend}") from None

    def read_nodes(self) -> set[str]:
        """Read the nodes. Returns the names of the control plane's nodes."""
        control_plane = set()
        for key, node in self._all("Node"):
            if any(taint.key in CONTROL_PLANE and taint.effect != "PreferNoSchedule" for taint in node.spec.taints):
                control_plane.add(key.name)
            else:
                self.found.nodes.append({OLD_LABELS.get(k, k): value for k, value in node.metadata.labels.items()})
        self.found.left_out["node", "of the control plane"] += len(control_plane)
        return control_plane

    def read_pods(self, control_plane: set[str]) -> tuple[set[ObjectKey], dict[ObjectKey, Pods]]:
        """Read the pods. Returns the controllers that have live pods, and the largest pod of each DaemonSet."""
        live, daemons, static, hosts = set[ObjectKey](), dict[ObjectKey, Pods](), defaultdict(list), set()
        copies_of = Counter[str]()
        for key, pod in self._all("Pod"):
            if pod.status.phase in ("Succeeded", "Failed") or pod.metadata.deletion_timestamp:
                finished = pod.status.phase in ("Succeeded", "Failed")
                self.found.left_out[("finished pod", "") if finished else ("pod", "being deleted")] += 1
                continue
            live.update(owners := list(self._owners(key)))
            if pod.spec.node_name in control_plane:
                self.found.left_out["pod", "on the control plane"] += 1
                continue
            hosts.add(pod.spec.node_name)
            if daemon_set := next((owner for owner in owners if owner.kind == "DaemonSet"), None):
                one = replace(self._pods(key, pod, daemon=True), name=daemon_set.name)
                copies_of[one.full_name] += 1
                largest = Counter(daemons.get(daemon_set, one).requests) | Counter(one.requests)
                daemons[daemon_set] = replace(one, requests=largest)  # type: ignore[arg-type]
            elif any(owner.kind == "Node" for owner in owners):
                static[key._replace(name=key.name.removesuffix(f"-{pod.spec.node_name}"))].append((key, pod))
            else:
                self.found.pods.append(self._pods(key, pod))
        self.found.widespread = {name for name, count in copies_of.items() if 2 * count > len(hosts - {""})}
        for common, copies in static.items():  # a static pod that most nodes have, as kube-proxy may be, is a daemon
            if 2 * len(copies) > len(hosts - {""}) and copies[0][1].metadata.labels.get("tier") != "control-plane":
                daemons[common] = replace(self._pods(*copies[0], daemon=True), name=common.name)
            else:
                self.found.left_out["static pod", ""] += len(copies)
        return live, daemons

    def read_workloads(self, live: set[ObjectKey], daemons: dict[ObjectKey, Pods]) -> None:
        workloads = self._all(*WORKLOADS)
        running = {
            owner for key, each in workloads if key.kind == "Job" and not _ended(each) for owner in self._owners(key)
        }
        for key, workload in workloads:
            spec = workload.spec.job_template.spec if workload.spec.job_template else workload.spec
            if spec.template is None:
                raise InputError(f"{self.files[key]}: {key.kind} {key.name} has no template; pass the whole manifest")
            if key.kind == "DaemonSet":
                # Its pods have what admission added, but have lost its node affinity.
                own = self._pods(key, spec.template, daemon=True)
                daemons[key] = replace(daemons.get(key, own), node_terms=own.node_terms)
            elif (
                key in live
                or key in running
                or key.kind == "ReplicaSet"
                and any(o in self.objects for o in self._owners(key))
            ):
                self.found.left_out["controller", "whose pods are counted already"] += 1
            elif _ended(workload) or workload.spec.suspend:
                self.found.left_out["job", "finished or suspended"] += 1
            elif count := self._replicas(key, spec):
                spec.template.metadata.labels |= dict.fromkeys(CONTROLLER_LABELS.get(key.kind, []), key.name)
                self.found.pods += self._copies(key, spec.template, spec.volume_claim_templates, count)

    def _copies(
        self, key: ObjectKey, template: schema.Pod, claims: list[schema.ClaimTemplate], count: int
    ) -> list[Pods]:
        """A workload's pods. Those of a StatefulSet differ once their own volumes exist."""
        pods = []
        for ordinal in range(min(count, len(self.volumes)) if claims else 0):
            own = [f"{claim.metadata.name}-{key.name}-{ordinal}" for claim in claims]
            pods.append(replace(self._pods(key, template, own_claims=own), name=f"{key.name}-{ordinal}"))
        if rest := count - len(pods):
            pods.append(replace(self._pods(key, template, own_claims=[c.metadata.name for c in claims]), count=rest))
        return pods

    def _replicas(self, key: ObjectKey, spec: schema.WorkloadSpec) -> int:
        if key.kind in ("Job", "CronJob"):
            at_once = 1 if spec.parallelism is None else spec.parallelism
            return at_once if spec.completions is None else min(at_once, spec.completions)
        return 0 if spec.replicas == 0 else max(spec.replicas or 1, self.least_replicas.get(key, 1))

    def notes(self, daemons: dict[ObjectKey, Pods]) -> Iterator[str]:
        if self.ignored:
            yield f"Not read, with any pods that an operator makes for them: {comma_list(sorted(self.ignored))}."
        if unseen := sum(key.kind == "DaemonSet" and key not in self.objects for key in daemons):
            yield (
                f"The node affinity of {counted(unseen, 'DaemonSet')} is taken to allow every node, since pods do not "
                "show it. To have it read, get pods,daemonsets from kubectl."
            )
        if scaled := sum(key in self.objects for key in self.least_replicas) * (not self._all("Pod")):
            yield f"Autoscalers may raise the replicas of {counted(scaled, 'workload')} above those counted here."


def _ended(job: schema.Controller) -> bool:
    return any(each.type in ("Complete", "Failed") and each.status == "True" for each in job.status.conditions)


def _condition(text: str) -> tuple[str, ...]:
    if not (found := re.fullmatch(r"\s*(kind|namespace|name)\s*(!=|=)=?\s*(.*?)\s*", text)):
        raise InputError(f"--where {text!r}: Kubernetes' objects are chosen by kind, namespace or name, with = or !=")
    return found.groups()


def read_inventory(paths: Sequence[Path], where: Sequence[str] = ()) -> Inventory:
    reader = _Reader(paths, where)
    live, daemons = reader.read_pods(reader.read_nodes())
    reader.read_workloads(live, daemons)
    return replace(reader.found, daemons=list(daemons.values()), notes=list(reader.notes(daemons)))
