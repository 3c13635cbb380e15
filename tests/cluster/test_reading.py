"""Kubernetes' objects as users bring them: which pods there are, and what each requests."""

import json
from fractions import Fraction
from pathlib import Path

import pandas as pd
import pytest
import yaml

import jaxsched
from jaxsched.formats.clusters import ClusterFiles, read_cluster
from jaxsched.formats.tables import TableOptions
from tests.cluster.objects import (
    REQUIRED,
    container,
    counts,
    cpu,
    node,
    pod,
    read,
    workload,
    write,
)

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
    assert "1 Helm hook" in named.description and "1 job finished" in named.description


@pytest.mark.parametrize("between", [[], [workload("ReplicaSet", "web-5d8", "Deployment/web", replicas=2)]])
def test_pods_beside_their_controllers_count_once(between):
    live = [pod(f"web-5d8-{i}", "ReplicaSet/web-5d8") for i in range(2)]
    named = read(*live, live[0], *between, workload("Deployment", "web", replicas=2), pod("old", phase="Succeeded"))
    assert counts(named) == {"web-5d8-0": 1, "web-5d8-1": 1}
    assert "1 finished pod" in named.description and "1 repeated object" in named.description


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
