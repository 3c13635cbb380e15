"""The nodes from which a pod can reach its persistent volumes. A cloud's disks are mostly tied to one zone."""

from collections.abc import Iterable
from itertools import product

from jaxsched.cluster.model import HOST, ZONE, Requirement, Selector
from jaxsched.errors import InputError
from jaxsched.formats.kubernetes import schema


def _term(term: schema.LabelSelector) -> Selector:
    """A storage driver may have its own key for the zone, as in topology.gke.io/zone. A cluster is in one region."""
    if term.match_fields or any(each.key == HOST for each in term.match_expressions):
        raise InputError("a local volume ties it to one node, which is not modelled")
    return tuple(
        Requirement(ZONE if each.key.endswith("/zone") else each.key, each.operator, tuple(each.values))
        for each in term.match_expressions
        if not each.key.endswith("region") and each.values != [""]  # Azure's disks outside zones have an empty one
    )


def volume_terms(volumes: Iterable[schema.PersistentVolume]) -> tuple[Selector, ...]:
    """A node that matches one of these terms can reach all the volumes."""
    terms: list[Selector] = [()]
    for volume in volumes:
        if required := volume.spec.node_affinity.required:
            pairs = product(terms, map(_term, required.node_selector_terms))
            terms = sorted({tuple(sorted({*before, *own})) for before, own in pairs})
    return tuple(terms)
