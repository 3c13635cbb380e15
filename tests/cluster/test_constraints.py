"""Where pods may go: affinity, spreads, taints and volumes, and the refusal of what is not modelled."""

import json

import pytest

import jaxsched
from tests.cluster.objects import (
    HOST,
    REQUIRED,
    TERM,
    ZONE,
    container,
    counts,
    cpu,
    node,
    pod,
    read,
    workload,
    write,
)

BY_NAME = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}]}


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"affinity": {"podAffinity": {REQUIRED: [TERM]}}}, "affinity for other pods"),
        ({"affinity": {"podAntiAffinity": {REQUIRED: [TERM | {"topologyKey": "rack"}]}}}, "anti-affinity over rack"),
        (
            {"affinity": {"podAntiAffinity": {REQUIRED: [TERM | {"namespaceSelector": TERM["labelSelector"]}]}}},
            "by label",
        ),
        ({"topologySpreadConstraints": [TERM | {"topologyKey": "rack", "maxSkew": 1}]}, "spread over rack"),
        ({"topologySpreadConstraints": [TERM | {"topologyKey": ZONE, "maxSkew": 1}]}, "--zones"),
        ({"affinity": {"nodeAffinity": {REQUIRED: BY_NAME}}}, "node by name"),
        ({"nodeName": "n"}, "nodeName"),
        ({"resourceClaims": [{"name": "gpu"}]}, "resourceClaims"),
        ({"containers": [cpu("2 cores")]}, "not a quantity"),
        ({"containers": []}, "containers"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(spec, cause, cli):
    write(pod(), workload("Deployment", "culprit", template=spec))
    refusal = cli("solve", "pods.json", "--node-types", "types.csv").refusal
    assert cause in refusal and "culprit" in refusal


def test_preferences_are_ignored():
    spread = TERM | {"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    assert read(pod(topologySpreadConstraints=[spread])).cluster.pods[0].spreads == ()


@pytest.mark.parametrize(
    ("operator", "value", "chosen"), [("Gt", "5", "b"), ("Lt", "5", "a"), ("DoesNotExist", None, "c")]
)
def test_operators_of_node_affinity(operator, value, chosen):
    term = {"matchExpressions": [{"key": "generation", "operator": operator, "values": value and [value]}]}
    selective = pod(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{}, term]}}})
    types = "name,price,cpu,labels\nfive,1,2,generation=5\na,2,2,generation=4\nb,3,2,generation=10\nc,4,2,\n"
    assert jaxsched.cheapest_nodes(*write(selective, types=types)).row["node_types"] == [chosen]


def test_anti_affinity_stays_in_its_namespace_and_revision():
    def nodes(term, other_namespace, other_hash):
        avoiding = {"affinity": {"podAntiAffinity": {REQUIRED: [TERM | term]}}}
        first, second = (
            pod("a", labels={"a": "b", "hash": "1"}, **avoiding),
            pod("b", labels={"a": "b", "hash": other_hash}),
        )
        second["metadata"]["namespace"] = other_namespace
        return jaxsched.cheapest_nodes(write(first, second)[0], capacity="cpu=8").row["nodes"]

    assert [nodes({}, "default", "2"), nodes({}, "x", "2"), nodes({"namespaceSelector": {}}, "x", "2")] == [2, 1, 2]
    assert [nodes({"matchLabelKeys": ["hash"]}, "default", revision) for revision in "12"] == [2, 1]


def test_pods_that_fit_nowhere_are_named_with_the_reason_and_the_others_are_placed(cli):
    types = "name,price,cpu,labels,taints\nplain,1,4,,\nspecial,2,8,pool=x,gpu:NoSchedule\n"
    gpu = container(limits={"nvidia.com/gpu": 1})
    odd = (
        pod("big", containers=[cpu(6)]),
        pod("ssd", nodeSelector={"disk": "ssd"}),
        pod("x", nodeSelector={"pool": "x"}),
    )
    write(pod(), *odd, pod("gpu", containers=[gpu]), types=types)
    ran = cli("solve", "pods.json", "--node-types", "types.csv", "--json")
    (row,) = json.loads(ran.out)["results"]
    assert (ran.code, row["feasible"], row["assignment"]) == (1, False, [0, -1, -1, -1, -1])
    causes = "needs 6 of cpu, and the types that it may use have 4", "disk In ssd", "taint", "1 of nvidia.com/gpu"
    assert [cause in why for cause, why in zip(causes, row["unplaced"].values(), strict=True)] == [True] * 4


def volume(claim, *zones, key="topology.ebs.csi.aws.com/zone"):
    region = {"key": "topology.kubernetes.io/region", "operator": "In", "values": ["r"]}
    terms = [{"matchExpressions": [{"key": key, "operator": "In", "values": [zone]}, region]} for zone in zones]
    spec = {"claimRef": {"namespace": "default", "name": claim}}
    spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}} if terms else None
    return {"kind": "PersistentVolume", "metadata": {"name": claim}, "spec": spec}


def claiming(name, *claims, **more):
    return pod(name, nodeName="n", volumes=[{"persistentVolumeClaim": {"claimName": c}} for c in claims], **more)


def zones_of_pods(*objects, zones="a,b,c"):
    row = jaxsched.cheapest_nodes(*write(*objects), zones=zones).row
    return [row["node_zones"][home] if home >= 0 else None for home in row["assignment"]], row


def test_a_pod_stays_in_the_zone_of_its_volumes():
    volumes = volume("in-a", "a"), volume("ab", "a", "b"), volume("bc", "b", "c"), volume("far", "z"), volume("nfs")
    pods = claiming("x", "in-a", "nfs"), claiming("y", "ab", "bc"), claiming("lost", "far")
    zones, row = zones_of_pods(*pods, *volumes)
    assert (zones, row["objective"]) == (["a", "b", None], 0.2)
    assert f"its volumes ({ZONE} In z)" in row["unplaced"]["default/lost"]
    replicas = workload("StatefulSet", "db", replicas=2, volumeClaimTemplates=[{"metadata": {"name": "data"}}])
    assert zones_of_pods(replicas, volume("data-db-0", "c"), volume("data-db-1", "a"))[0] == ["c", "a"]
    assert zones_of_pods(replicas)[1]["nodes"] == 1


def test_a_spread_counts_the_zones_that_a_volume_rules_out():
    spread = {"labels": {"a": "b"}, "topologySpreadConstraints": [TERM | {"topologyKey": ZONE, "maxSkew": 1}]}
    pods = claiming("x", "in-a", **spread), pod("y", **spread)
    assert zones_of_pods(*pods, volume("in-a", "a"), zones="a,b")[0] == ["a", "b"]


def test_volumes_that_are_unknown_or_local_are_refused():
    with pytest.raises(jaxsched.InputError, match="default/db has a volume .* kubectl get pv"):
        read(claiming("db", "data"), node("1", "large"), node("2", "large", "b"))
    with pytest.raises(jaxsched.InputError, match="default/db: a local volume"):
        read(claiming("db", "data"), volume("data", "n", key=HOST))
    assert counts(read(claiming("db", "data"), node("1", "large"))) == {"db": 1}


def test_the_pods_of_a_manifest_have_their_controllers_labels():
    apart = TERM | {"labelSelector": {"matchLabels": {"job-name": "w"}}}
    job = workload("Job", parallelism=3, template={"affinity": {"podAntiAffinity": {REQUIRED: [apart]}}})
    assert jaxsched.cheapest_nodes(write(job)[0], capacity="cpu=8").row["nodes"] == 3
    spread = {"topologyKey": ZONE, "maxSkew": 1, "labelSelector": {}, "matchLabelKeys": ["pod-template-hash"]}
    web = workload("Deployment", replicas=3, template={"topologySpreadConstraints": [spread]})
    assert zones_of_pods(web)[0] == ["a", "b", "c"]
