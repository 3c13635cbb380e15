"""Tables of node types as users bring them, and the nodes that a cluster has today."""

from fractions import Fraction
from pathlib import Path

import pytest

import jaxsched
from tests.cluster.objects import GI, TERM, ZONE, container, node, pod, read, write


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
