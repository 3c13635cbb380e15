"""Which nodes a pod may use, and which pods it may not meet, by the rules of kube-scheduler's filters."""

import re

from jaxsched.cluster.model import AntiAffinity, Labels, Pods, Requirement, Selector, Taint


def meets(labels: Labels, requirement: Requirement) -> bool:
    key, operator, values = requirement
    if operator in ("In", "NotIn"):
        return (labels.get(key) in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (key in labels) == (operator == "Exists")
    if not re.fullmatch(r"[+-]?\d+", labels.get(key, "")):
        return False
    return int(labels[key]) > int(values[0]) if operator == "Gt" else int(labels[key]) < int(values[0])


def matches(labels: Labels, selector: Selector) -> bool:
    return all(meets(labels, requirement) for requirement in selector)


def selects_node(pods: Pods, labels: Labels) -> bool:
    return any(matches(labels, term) for term in pods.node_terms)


def tolerates(pods: Pods, taint: Taint) -> bool:
    return any(
        key in ("", taint.key) and value in (None, taint.value) and effect in ("", taint.effect)
        for key, value, effect in pods.tolerations
    )


def avoided(pods: Pods, rule: AntiAffinity) -> bool:
    return (rule.namespaces is None or pods.namespace in rule.namespaces) and matches(pods.labels, rule.selector)


def ports_clash(one: Pods, other: Pods) -> bool:
    return any(
        (a.port, a.protocol) == (b.port, b.protocol) and (a.address == b.address or not (a.address and b.address))
        for a in one.host_ports
        for b in other.host_ports
    )
