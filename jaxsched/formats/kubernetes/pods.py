"""What one pod asks of the scheduler: its requests, and the constraints that it requires.

The requests follow `PodRequests` in k8s.io/component-helpers, after the API server's defaults.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache

from jaxsched.cluster import model
from jaxsched.cluster.model import HOST, ZONE, AntiAffinity, HostPort, Pods, Requirement, Selector, SpreadRule
from jaxsched.errors import InputError
from jaxsched.formats.kubernetes import schema
from jaxsched.formats.vectors import UNITS

OLD_LABELS = {
    "beta.kubernetes.io/os": "kubernetes.io/os",
    "beta.kubernetes.io/arch": model.ARCH,
    "beta.kubernetes.io/instance-type": model.INSTANCE_TYPE,
    "failure-domain.beta.kubernetes.io/zone": ZONE,
}
_QUANTITY = re.compile(r"(\+?(?:\d{1,30}\.?\d{0,30}|\.\d{1,30}))(?:([eE][+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE]|))")
Amounts = Counter[str]  # of fractions


@lru_cache(maxsize=4096)
def _quantity(resource: str, value: str | float) -> Fraction:
    if not (found := _QUANTITY.fullmatch(str(value).strip())):
        raise InputError(f"{resource} {str(value)[:40]!r} is not a quantity such as 2, 500m or 2Gi")
    exact = Fraction(found[1] + (found[2] or "")) * Fraction(UNITS[found[3] or ""])
    return Fraction(math.ceil(exact * 1000), 1000)


def _amounts(quantities: schema.Quantities) -> Amounts:
    return Counter({resource: _quantity(resource, value) for resource, value in quantities.items()})


def _peak(spec: schema.PodSpec, of: Callable[[schema.Container], schema.Quantities]) -> Amounts:
    """The most that runs at once: an init container with the sidecars before it, or all containers and sidecars."""
    sidecars, peak = Amounts(), Amounts()
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            sidecars += _amounts(of(container))
        else:
            peak |= sidecars + _amounts(of(container))
    return peak | sum((_amounts(of(container)) for container in spec.containers), sidecars)


def requests_of(pod: schema.Pod, defaults: schema.Quantities) -> dict[str, Fraction]:
    """`defaults` are a LimitRange's, for a container that has neither a request nor a limit."""
    spec, status = pod.spec, pod.status

    def asked(container: schema.Container) -> schema.Quantities:
        return defaults | container.resources.limits | container.resources.requests

    # While a pod is resized in place, it holds the most of what it asks for, was granted, and runs with.
    reports = (*status.container_statuses, *status.init_container_statuses)
    granted = {each.name: each.allocated_resources for each in reports if each.allocated_resources}
    running = granted | {each.name: each.resources.requests for each in reports if each.resources}
    refused = any((each.type, each.reason) == ("PodResizePending", "Infeasible") for each in status.conditions)
    total = Amounts() if refused and running else _peak(spec, asked)
    for held in filter(None, (granted, running)):
        total |= _peak(spec, lambda container: held.get(container.name, asked(container)))  # noqa: B023

    # A limit of the whole pod is its request only if no container names the resource; huge pages always take it.
    named = {resource for container in (*spec.containers, *spec.init_containers) for resource in asked(container)}
    limits = {r: q for r, q in spec.resources.limits.items() if r not in named or r.startswith("hugepages-")}
    for resource, amount in _amounts(limits | spec.resources.requests).items():
        if resource in ("cpu", "memory") or resource.startswith("hugepages-"):
            total[resource] = amount
    total += _amounts(spec.overhead)
    return {name: Fraction(amount if name == "cpu" else math.ceil(amount)) for name, amount in total.items()}


def _requirements(selector: schema.LabelSelector, renamed: Mapping[str, str]) -> Selector:
    found = [(key, "In", [value]) for key, value in selector.match_labels.items()]
    for each in selector.match_expressions:
        if each.operator in ("Gt", "Lt") and not re.fullmatch(r"[+-]?\d{1,19}", " ".join(each.values)):
            raise InputError(f"{each.operator} on {each.key} takes one whole number")
        found.append((each.key, each.operator, each.values))
    return tuple(sorted(Requirement(renamed.get(key, key), op, tuple(values)) for key, op, values in found))


def _node_terms(spec: schema.PodSpec, daemon: bool) -> tuple[Selector, ...]:
    always = _requirements(schema.LabelSelector(spec.node_selector), OLD_LABELS)
    required = spec.affinity.node_affinity.required
    terms = [term for term in required.node_selector_terms if term != schema.LabelSelector()] if required else []
    if any(term.match_fields for term in terms) and not daemon:  # a DaemonSet ties each of its pods to a node so
        raise InputError("its affinity for a node by name is not modelled")
    found = tuple(always + _requirements(term, OLD_LABELS) for term in terms) if required else (always,)
    if any(need.key == HOST and need.operator == "In" for term in found for need in term) and not daemon:
        raise InputError("its affinity for a node by name is not modelled")
    return found


def _topology(key: str, what: str) -> str:
    if (key := OLD_LABELS.get(key, key)) not in (HOST, ZONE):
        raise InputError(f"its required {what} over {key} is not modelled, only that over hosts and zones")
    return key


def _own(labels: Mapping[str, str], keys: Sequence[str], operator: str) -> Selector:
    return tuple(Requirement(key, operator, (labels[key],)) for key in keys if key in labels)


def _anti_affinity(pod: schema.Pod, namespace: str) -> Iterator[AntiAffinity]:
    for term in pod.spec.affinity.pod_anti_affinity.required:
        if term.label_selector is None:  # which matches no pod
            continue
        selector = _requirements(term.label_selector, {}) + _own(pod.metadata.labels, term.match_label_keys, "In")
        selector += _own(pod.metadata.labels, term.mismatch_label_keys, "NotIn")
        namespaces: tuple[str, ...] | None = tuple(term.namespaces or [namespace])
        match None if term.namespace_selector is None else _requirements(term.namespace_selector, {}):
            case ():
                namespaces = None
            case (("kubernetes.io/metadata.name", "In", names),):
                namespaces = (*term.namespaces, *names)
            case (*_,):
                raise InputError("its anti-affinity selects namespaces by label, which is not modelled")
        yield AntiAffinity(_topology(term.topology_key, "anti-affinity"), selector, namespaces)


def _spreads(pod: schema.Pod) -> Iterator[SpreadRule]:
    for each in pod.spec.topology_spread_constraints:
        if each.when_unsatisfiable == "DoNotSchedule" and each.label_selector:
            own = _own(pod.metadata.labels, each.match_label_keys, "In")
            honors = each.node_affinity_policy == "Honor", each.node_taints_policy == "Honor"
            if selector := _requirements(each.label_selector, {}) + own:  # the scheduler counts no pod for an empty one
                yield SpreadRule(
                    _topology(each.topology_key, "spread"), selector, each.max_skew, each.min_domains, *honors
                )


def _host_ports(spec: schema.PodSpec) -> Iterator[HostPort]:
    for container in (*spec.containers, *(each for each in spec.init_containers if each.restart_policy == "Always")):
        for port in container.ports:
            if number := port.host_port or port.container_port * spec.host_network:
                yield HostPort(number, port.protocol or "TCP", "" if port.host_ip == "0.0.0.0" else port.host_ip)


def as_pods(pod: schema.Pod, name: str, namespace: str, defaults: schema.Quantities, daemon: bool) -> Pods:
    """Raises an InputError, which does not yet name the pod, for a required constraint that is not modelled."""
    spec, anti_affinity, spreads = pod.spec, tuple(_anti_affinity(pod, namespace)), tuple(_spreads(pod))
    if spec.affinity.pod_affinity.required:
        raise InputError("its required affinity for other pods is not modelled")
    if spec.resource_claims:
        raise InputError("its resourceClaims are not modelled")
    if daemon and (spreads or any(rule.topology == ZONE for rule in anti_affinity)):
        raise InputError("a DaemonSet's required spread, or its anti-affinity by zone, is not modelled")
    tolerations = (
        model.Toleration(each.key, None if each.operator == "Exists" else each.value, each.effect)
        for each in spec.tolerations
    )
    return Pods(
        name,
        requests_of(pod, defaults),
        namespace=namespace,
        labels=pod.metadata.labels,
        node_terms=_node_terms(spec, daemon),
        tolerations=tuple(tolerations),
        host_ports=tuple(_host_ports(spec)),
        anti_affinity=anti_affinity,
        spreads=spreads,
    )
