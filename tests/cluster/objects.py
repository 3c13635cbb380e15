"""Small Kubernetes objects, and the files that hold them."""

import json
from pathlib import Path

from jaxsched.formats.clusters import ClusterFiles, read_cluster

GI, REQUIRED = 2**30, "requiredDuringSchedulingIgnoredDuringExecution"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
TERM = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"a": "b"}}}
TYPES = "name,price,cpu,memory\nsmall,0.10,2,8Gi\nlarge,0.35,8,32Gi\n"


def container(requests=None, limits=None, **more):
    return {"name": "c", "resources": {"requests": requests, "limits": limits}, **more}


def cpu(amount, **more):
    return container({"cpu": amount}, **more)


def pod(name="p", owner=None, phase="Running", labels=None, status=None, **spec):
    owners = owner and [dict(zip(("kind", "name"), owner.split("/"), strict=True))]
    metadata = {"name": name, "labels": labels, "ownerReferences": owners}
    spec, status = {"containers": [cpu(1)], **spec}, {"phase": phase, **(status or {})}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec, "status": status}


def workload(kind, name="w", owner=None, template=None, **spec):
    spec = {"template": {"spec": {"containers": [cpu(1)], **(template or {})}}, **spec}
    return {"apiVersion": "v1", "kind": kind, "metadata": pod(name, owner)["metadata"], "spec": spec}


def node(name, kind, zone="a", **spec):
    labels = {"node.kubernetes.io/instance-type": kind, ZONE: zone}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec}


def write(*objects, types=TYPES):
    Path("pods.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    Path("types.csv").write_text(types)
    return Path("pods.json"), Path("types.csv")


def read(*objects, types=TYPES, **more):
    pods, types = write(*objects, types=types)
    return read_cluster(ClusterFiles([pods], types, **more))


def counts(named):
    return {pods.name: pods.count for pods in named.cluster.pods}
