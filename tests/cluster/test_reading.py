"""Kubernetes' objects and tables of node types, as users bring them."""

import json
import re
from fractions import Fraction
from pathlib import Path

import pandas as pd
import pytest
import yaml

import jaxsched
from jaxsched.formats.clusters import ClusterFiles, read_cluster
from jaxsched.formats.tables import TableOptions

GI, REQUIRED = 2**30, "requiredDuringSchedulingIgnoredDuringExecution"
HOST, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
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


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*objects, types=TYPES):
    Path("pods.json").write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))
    Path("types.csv").write_text(types)
    return Path("pods.json"), Path("types.csv")


def read(*objects, types=TYPES, **more):
    pods, types = write(*objects, types=types)
    return read_cluster(ClusterFiles([pods], types, **more))


def counts(named):
    return {pods.name: pods.count for pods in named.cluster.pods}


SIDECAR = {"restartPolicy": "Always"}
RESIZING = {"containerStatuses": [{"name": "c", "allocatedResources": {"cpu": "3"}}]}
REFUSED = {"conditions": [{"type": "PodResizePending", "reason": "Infeasible", "status": "True"}]}


@pytest.mark.parametrize(
    ("spec", "cores"),
    [
        ({"containers": [cpu("1500m"), cpu(0.5)]}, 2),
        ({"containers": [cpu("1e-4"), cpu("100u")]}, Fraction(2, 1000)),
        ({"containers": [container(limits={"cpu": 3}), container({"cpu": 0}, {"cpu": 5})]}, 3),
        ({"initContainers": [cpu(2), cpu(3)]}, 3),
        ({"initContainers": [cpu(2, **SIDECAR)]}, 3),
        ({"initContainers": [cpu(2, **SIDECAR), cpu(4)]}, 6),
        ({"initContainers": [cpu(4), cpu(2, **SIDECAR)]}, 4),
        ({"initContainers": [cpu(2)], "overhead": {"cpu": "250m"}}, Fraction(9, 4)),
        ({"resources": {"requests": {"cpu": 5}}, "overhead": {"cpu": 1}}, 6),
        ({"resources": {"limits": {"cpu": 5}}}, 1),
        ({"resources": {"limits": {"cpu": 5}}, "containers": [container()]}, 5),
        ({"status": RESIZING}, 3),
        ({"status": RESIZING | REFUSED, "containers": [cpu(90)]}, 3),
    ],
)
def test_a_request_follows_the_schedulers_rule(spec, cores):
    assert read(pod(**spec)).cluster.pods[0].requests["cpu"] == cores


def test_each_resource_has_its_own_peak_and_memory_rounds_up_to_bytes():
    spec = {
        "containers": [container({"cpu": 1, "memory": "1.1Gi"})],
        "initContainers": [container({"cpu": 2, "memory": "1G"})],
    }
    assert read(pod(**spec)).cluster.pods[0].requests == {"cpu": 2, "memory": 1181116007}


def test_a_manifest_gets_what_admission_would_add():
    limits = {"kind": "LimitRange", "metadata": {}, "spec": {"limits": [{"type": "Container", "default": {"cpu": 2}}]}}
    runtime = {"kind": "RuntimeClass", "metadata": {"name": "kata"}, "overhead": {"podFixed": {"cpu": 1}}}
    bare = workload("Deployment", template={"containers": [container(), cpu(0.5)], "runtimeClassName": "kata"})
    assert read(limits, runtime, bare).cluster.pods[0].requests == {"cpu": 3.5}


def test_workloads_count_the_pods_that_run_at_once():
    scaler = {"scaleTargetRef": {"kind": "Deployment", "name": "scaled"}, "minReplicas": 4}
    hook = workload("Job", "hook")
    hook["metadata"]["annotations"] = {"helm.sh/hook": "test"}
    named = read(
        workload("Deployment", "one"),
        workload("Deployment", "none", replicas=0),
        workload("Deployment", "scaled"),
        {"kind": "HorizontalPodAutoscaler", "metadata": {}, "spec": scaler},
        workload("StatefulSet", "set", replicas=3),
        workload("ReplicaSet", "set", replicas=2) | {"metadata": {"name": "alone"}},
        workload("Job", "job", parallelism=5, completions=2),
        workload("Job", "done") | {"status": {"conditions": [{"type": "Complete", "status": "True"}]}},
        {"kind": "CronJob", "metadata": {"name": "cron"}, "spec": {"jobTemplate": workload("Job", parallelism=2)}},
        {"kind": "Service", "metadata": {"name": "one"}, "spec": {}},
        hook,
    )
    assert counts(named) == {"one": 1, "scaled": 4, "set": 3, "alone": 2, "job": 2, "cron": 2}
    assert "1 Helm hook" in named.account and "1 job finished" in named.account


@pytest.mark.parametrize("between", [[], [workload("ReplicaSet", "web-5d8", "Deployment/web", replicas=2)]])
def test_pods_beside_their_controllers_count_once(between):
    live = [pod(f"web-5d8-{i}", "ReplicaSet/web-5d8") for i in range(2)]
    named = read(*live, live[0], *between, workload("Deployment", "web", replicas=2), pod("old", phase="Succeeded"))
    assert counts(named) == {"web-5d8-0": 1, "web-5d8-1": 1}
    assert "1 finished pod" in named.account and "1 repeated object" in named.account


def test_the_pods_of_a_daemon_set_take_their_share_of_every_node():
    pinned = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}]}
    agents = [pod(f"agent-{i}", "DaemonSet/agent", affinity={"nodeAffinity": {REQUIRED: pinned}}) for i in range(5)]
    proxy = pod("proxy-n", "Node/n", nodeName="n", containers=[cpu(0.5)])
    files = write(*agents, proxy, workload("Deployment", replicas=6))
    row = jaxsched.cheapest_nodes(files[0], capacity="cpu=4").row
    assert (row["nodes"], row["daemon_load"]) == (3, {"cpu": 4.5})


def test_a_daemon_set_gives_its_pods_the_affinity_that_they_lost():
    term = {"matchExpressions": [{"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["large"]}]}
    template = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}}}
    files = write(pod("d-1", "DaemonSet/d"), workload("DaemonSet", "d", template=template), pod(containers=[cpu(2)]))
    assert jaxsched.cheapest_nodes(*files).row["node_types"] == ["small"]


def test_yaml_folders_and_streams_of_json_give_the_same_pods():
    objects = [workload("Deployment", replicas=3), pod(labels={"env": "1.10", "on": "yes"})]
    expected = read(*objects).cluster
    Path("chart/templates").mkdir(parents=True)
    text = "---\n# Source: empty.yaml\n---\n" + yaml.safe_dump_all(objects).replace("'", "")
    Path("chart/templates/all.yml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    Path("rendered.txt").write_text(text)
    Path("stream.json").write_text("\n".join(json.dumps(each, indent=1) for each in objects))
    listed = json.loads(Path("pods.json").read_text()) | {"metadata": {"resourceVersion": ""}}
    Path("kubectl.yaml").write_text(yaml.safe_dump(listed))
    for name in ("kubectl.yaml", "chart", "rendered.txt", "stream.json"):
        assert read_cluster(ClusterFiles([Path(name)], Path("types.csv"))).cluster == expected


def test_where_chooses_by_namespace_kind_and_the_start_of_a_name():
    objects = pod("web-1"), pod("webby"), workload("Job", "job")
    assert [*counts(read(*objects, table=TableOptions(where=["name!=web", "kind=Pod"])))] == ["webby"]


TERM = {"topologyKey": HOST, "labelSelector": {"matchLabels": {"a": "b"}}}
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


@pytest.mark.parametrize(
    "table",
    [
        "name,price,cpu,memory\nm,0.25,3920m,14.5Gi\nx,NaN,1,1Gi\nTotal,0.25,4920m,15.5Gi\n",
        "Instance type;USD per hour;vCPUs;Memory (GiB)\r\nm;0,25;3,92;14,5\r\n",
        "name,vcpu,memory_mib,allocatable_cpu_milli,allocatable_memory_mib,price\nm,4,16384,3920,14848,$0.25\nx,1,1,1,1,\n",
    ],
)
def test_spellings_of_one_table_of_types(table):
    (kind,) = read(pod(containers=[container({"cpu": 1, "memory": "1Gi"})]), types=table).cluster.types
    assert (kind.name, kind.price) == ("m", 0.25)
    assert kind.allocatable == {"cpu": Fraction(392, 100), "memory": 14.5 * GI, "pods": 110}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("name,price,cpu,memory\nm,1,4,16\n", "write a unit"),
        ("name,price,cpu,memory\nm,1,4000,16Gi\n", "millicores"),
        ("name,price,cpu\nm,1,4\n", "how much memory"),
        ("name,cpu,memory\nm,4,16Gi\n", "no column 'price'"),
        ("name,price,cpu,memory\nm,0,4,16Gi\n", "row 2: price '0' makes any number of nodes free"),
        ("name,price,cpu,memory\nm,1,4,16Gi\nm,2,4,16Gi\n", "row 3: name 'm' is listed twice"),
        ("name,price,cpu,memory,taints\nm,1,4,16Gi,gpu\n", "row 2: taints 'gpu' is not a list"),
    ],
)
def test_a_doubtful_table_of_types_is_refused(table, cause):
    with pytest.raises(jaxsched.InputError, match=cause):
        read(pod(containers=[container({"cpu": 1, "memory": "1Gi"})]), types=table)


def test_an_arm_type_is_known_by_its_name():
    types = "name,price,cpu\nm7g.large,1,2\nt2a-standard-2,1,2\nStandard_D2ps_v5,1,2\ng4dn.xlarge,2,4\n"
    files = write(pod(nodeSelector={"kubernetes.io/arch": "amd64"}), types=types)
    assert jaxsched.cheapest_nodes(*files).row["node_types"] == ["g4dn.xlarge"]


def test_a_gpu_of_another_maker_is_not_nvidias():
    types = "name,price,gpus,gpu_name\namd,1,1,radeon-pro-v520\nnvidia,2,1,t4\n"
    files = write(pod(containers=[container(limits={"nvidia.com/gpu": 1})]), types=types)
    assert jaxsched.cheapest_nodes(*files).row["node_types"] == ["nvidia"]


def test_a_table_of_pods_may_use_other_units_and_resources():
    Path("pods.csv").write_text("pod,cpu_milli,memory,disks,replicas\nweb,500,2Gi,1,8\n")
    Path("types.csv").write_text("name,price,cpu,memory_gib,disks\nfew,1,4,16,3\nmany,2.5,4,16,8\n")
    row = jaxsched.cheapest_nodes("pods.csv", "types.csv").row
    assert (row["node_types"], row["total_load"]) == (["many"], {"cpu": 4, "disks": 8, "memory": 16 * GI})
    Path("pods.csv").write_text("pod,cpu,memory\nweb,1,2\n")
    with pytest.raises(jaxsched.InputError, match="give it a unit"):
        jaxsched.cheapest_nodes("pods.csv", "types.csv")


def test_todays_nodes_give_the_zones_and_the_cost_to_beat():
    master = node(
        "m", "unlisted", "c", taints=[{"key": "node-role.kubernetes.io/control-plane", "effect": "NoSchedule"}]
    )
    spread = [TERM | {"topologyKey": ZONE, "maxSkew": 1}]
    pods = [pod(name, labels={"a": "b"}, topologySpreadConstraints=spread) for name in "xy"]
    files = write(*pods, pod("etcd", nodeName="m"), node("1", "large"), node("2", "large", "b"), master)
    mix = jaxsched.cheapest_nodes(*files, node_where="name=small")
    assert (mix.row["objective"], mix.row["cost_today"], mix.row["node_zones"]) == (0.2, 0.7, ["a", "b"])
    assert "this mix costs 71.4% less" in str(mix)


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


def test_a_daemon_set_on_most_of_todays_nodes_needs_no_label_that_the_table_lacks():
    def daemon_load(*objects):
        apps = [pod(name, nodeName=name) for name in "123"]
        return jaxsched.cheapest_nodes(*write(*objects, *apps)).row["daemon_load"]["cpu"]

    selector = {"nodeSelector": {"cloud.google.com/gke-netd-ready": "true"}}
    agents = [pod(f"d-{name}", "DaemonSet/d", nodeName=name, **selector) for name in "12"]
    today = node("1", "large")
    today["metadata"]["labels"] |= selector["nodeSelector"]
    assert daemon_load(*agents) == daemon_load(workload("DaemonSet", template=selector), today) == 3
    assert daemon_load(agents[0]) == 0


def test_a_part_of_the_pods_keeps_the_daemon_sets_and_claims_no_saving():
    others = [pod("agent-1", "DaemonSet/agent"), pod("dns")]
    for each in others:
        each["metadata"]["namespace"] = "kube-system"
    files = write(*others, pod(containers=[cpu(2)]), node("1", "large"))
    mix = jaxsched.cheapest_nodes(*files, where="namespace=default")
    assert (mix.row["tasks"], mix.row["node_types"]) == (1, ["large"]) and "this mix costs" not in str(mix)
    assert jaxsched.cheapest_nodes(*files, where="namespace!=kube-system").row["node_types"] == ["small"]


def test_the_pods_of_a_manifest_have_their_controllers_labels():
    apart = TERM | {"labelSelector": {"matchLabels": {"job-name": "w"}}}
    job = workload("Job", parallelism=3, template={"affinity": {"podAntiAffinity": {REQUIRED: [apart]}}})
    assert jaxsched.cheapest_nodes(write(job)[0], capacity="cpu=8").row["nodes"] == 3
    spread = {"topologyKey": ZONE, "maxSkew": 1, "labelSelector": {}, "matchLabelKeys": ["pod-template-hash"]}
    web = workload("Deployment", replicas=3, template={"topologySpreadConstraints": [spread]})
    assert zones_of_pods(web)[0] == ["a", "b", "c"]


def test_manifests_joined_without_a_separator_are_refused():
    Path("all.yaml").write_text("".join(yaml.safe_dump(workload("Deployment", name)) for name in "ab"))
    with pytest.raises(jaxsched.InputError, match=r"line \d+: a second kind; put a line of ---"):
        jaxsched.cheapest_nodes("all.yaml", capacity="cpu=4")


def test_no_output_has_a_secret_and_names_stay_text(cli):
    secret = pod("=1+1<b>", containers=[cpu(1, env=[{"name": "KEY", "value": "hunter2"}], args=["hunter2"])])
    secret["metadata"]["annotations"] = {"note": "hunter2"}
    write(secret, types="name,price,cpu\n=<i>$x^$,1,4\n")
    ran = cli("solve", "pods.json", "--node-types", "types.csv", "--out", "out")
    files = [path.read_bytes() for path in Path("out").iterdir()]
    assert ran.code == 0 and len(files) == 6 and not any(b"hunter2" in each for each in files)
    assert "<i>" not in Path("out/report.html").read_text()
    assert pd.read_csv("out/assignment.csv")["node_type"].tolist() == ["'=<i>$x^$"]
    Path("broken.yaml").write_text("kind: Pod\nenv:\n- value: *hunter2\n")
    refusal = cli("solve", "broken.yaml", "--capacity", "cpu=4").refusal
    assert "line 3" in refusal and "hunter2" not in ran.out + ran.err + refusal


@pytest.mark.parametrize(("name", "pods"), [("kubectl-pods.json", 3), ("deployments.yaml", 5)])
def test_the_shared_cases_on_one_shape(name, pods, shared, cli):
    (row,) = cli("solve", shared / "cases" / name, "--capacity", "cpu=4,memory=16Gi", "--json").results
    assert (row["tasks"], row["nodes"], row["gap"]) == (pods, 2, 0)


def test_the_manuals_example_prints_what_it_says(cli):
    page = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
    blocks = {
        language: re.search(rf"(?ms)^```{language}\n(.*?)^```", page)[1]
        for language in ("csv", "yaml", "text", "python")
    }
    Path("types.csv").write_text(blocks["csv"])
    Path("shop.yaml").write_text(blocks["yaml"])
    assert cli("solve", "shop.yaml", "--node-types", "types.csv").out == blocks["text"]
    exec(blocks["python"], {})
    assert Path("mix/report.html").exists()
