"""The search, the bound and the check, against brute force and published figures."""

import json
from dataclasses import replace
from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import jaxsched
from jaxsched.cluster import solve
from jaxsched.cluster.bound import fluid_bound, fractional_worth, whole_worth
from jaxsched.cluster.budget import Budget
from jaxsched.cluster.check import Check
from jaxsched.cluster.encode import encode
from jaxsched.cluster.exact import Exact
from jaxsched.cluster.model import HOST, ZONE, Cluster, HostPort, Node, NodeType, Pods, Requirement, SpreadRule
from jaxsched.formats.clusters import ClusterFiles, read_cluster
from tests.cluster import brute_force


def written(folder, cluster):
    (pods := folder / "pods.json").write_text(json.dumps(brute_force.objects(cluster)))
    (types := folder / "types.csv").write_text(brute_force.type_table(cluster))
    return pods, types


def is_valid(cluster, row):
    """Judged by the brute force's own rules."""
    apps, types = ({each["name"]: each for each in cluster[key]} for key in ("apps", "types"))
    nodes = [
        (types[name], zone or types[name]["zone"], [])
        for name, zone in zip(row["node_types"], row["node_zones"], strict=True)
    ]
    for name, node in zip(row["task_names"], row["assignment"], strict=True):
        if node >= 0:
            nodes[node][2].append(apps[name.removeprefix("default/")])
    return brute_force.is_valid(cluster, [(kind, zone or "a", pods) for kind, zone, pods in nodes])


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr(solve, "LEAST_WORK", 0.3)


@pytest.mark.parametrize("seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(20, 80))])
def test_small_clusters_with_every_constraint_get_the_optimum(seed, tmp_path, short_search):
    cluster = brute_force.random_cluster(seed)
    optimum, homeless = brute_force.optimum(cluster)
    if optimum is None:
        with pytest.raises(jaxsched.InputError, match="no mix exists|no pod fits|one such pod in a zone"):
            jaxsched.cheapest_nodes(*written(tmp_path, cluster), zones=cluster["zones"])
        return
    row = jaxsched.cheapest_nodes(*written(tmp_path, cluster), zones=cluster["zones"]).row
    assert row["objective"] == row["lower_bound"] == optimum
    assert list(row["unplaced"]) == [f"default/{name}" for name in homeless]
    assert is_valid(cluster, row)


@pytest.mark.parametrize("seed", range(100, 112))
def test_the_heuristics_alone_give_a_valid_mix_and_bound(seed, tmp_path, monkeypatch, short_search):
    monkeypatch.setattr(solve, "solve_exactly", lambda *_: Exact(None, False))
    solvable = (brute_force.random_cluster(seed + 100 * step) for step in range(20))
    cluster, optimum = next((each, cost) for each in solvable if (cost := brute_force.optimum(each)[0]))
    row = jaxsched.cheapest_nodes(*written(tmp_path, cluster), zones=cluster["zones"]).row
    assert row["lower_bound"] <= optimum <= row["objective"]
    assert is_valid(cluster, row)


@pytest.mark.parametrize("seed", range(4))
def test_a_mix_of_many_replicas_is_valid(seed, tmp_path, short_search):
    cluster = brute_force.random_cluster(seed) | {"zones": ["a", "b", "c"]}  # as many as any minDomains asks for
    for app in cluster["apps"]:
        app |= {"replicas": 23 * app["replicas"], "alone_in_zone": False} | dict.fromkeys(
            ["pool", "not_zone", "disk_zone"]
        )
    for kind in cluster["types"]:
        kind |= {"max_nodes": None, "zone": None, "tainted": False} | {key: 4 * kind[key] for key in ("cpu", "memory")}
    row = jaxsched.cheapest_nodes(*written(tmp_path, cluster), zones=cluster["zones"]).row
    assert row["feasible"] and is_valid(cluster, row)


def test_the_bound_sees_a_host_port_that_many_shapes_share():
    pods = [Pods(f"p{i}", {"cpu": Fraction(i)}, 9, host_ports=(HostPort(80, "TCP", ""),)) for i in range(1, 9)]
    problem = encode(Cluster(pods, [NodeType("n", Fraction(1), {"cpu": 99, "pods": 99})])).problem
    assert fluid_bound(problem, problem.price, Budget(1)).cost == pytest.approx(72, rel=0.01)


def test_the_check_judges_random_placements_as_the_brute_force_does(tmp_path):
    random, verdicts = np.random.default_rng(0), []
    for seed in range(40):
        cluster = brute_force.random_cluster(seed, most_pods=4)
        pods, types = written(tmp_path, cluster)
        read = read_cluster(ClusterFiles([pods], types, zones=cluster["zones"])).cluster
        replicas = np.repeat(range(len(read.pods)), [each.count for each in read.pods])
        for _ in range(60):
            homes, nodes, plain = random.integers(4, size=len(replicas)), [], []
            for home in np.unique(homes):
                kind, own = int(random.integers(3)), replicas[homes == home].tolist()
                zone = cluster["types"][kind]["zone"] or str(random.choice(cluster["zones"]))
                nodes.append(Node(kind, zone, tuple(own)))
                plain.append((cluster["types"][kind], zone, [cluster["apps"][index] for index in own]))
            verdicts.append(brute_force.is_valid(cluster, plain))
            assert verdicts[-1] == (not list(Check(read, nodes).faults()))
    assert 0.1 < np.mean(verdicts) < 0.9


def plain_cluster(seed, shapes, most=4):
    random = np.random.default_rng(seed)
    requests = random.integers(1, 30, (shapes, 2)).tolist()
    pods = [
        Pods(f"p{i}", {"cpu": c, "memory": m}, int(random.integers(1, most + 1))) for i, (c, m) in enumerate(requests)
    ]
    sizes = random.integers(30, 90, (4, 2)).tolist()
    types = [NodeType(f"t{c}", Fraction(3 * c + m, 7), {"cpu": c, "memory": m, "pods": 6}) for c, m in sizes]
    return Cluster(pods, types)


def test_the_check_is_exact_and_counts_every_pod():
    node = NodeType("n", Fraction(1), {"cpu": Fraction(3, 10), "pods": 9})
    cluster, three = Cluster([Pods("p", {"cpu": Fraction(1, 10)}, 3)], [node]), [Node(0, "", (0, 0, 0))]
    assert not list(Check(cluster, three).faults())
    assert list(Check(cluster, [Node(0, "", (0, 0))]).faults()) == ["p is placed 2 times"]
    larger = replace(cluster, pods=[Pods("p", {"cpu": Fraction(1, 10) + Fraction(1, 10**30)}, 3)])
    assert list(Check(larger, three).faults()) == ["a node of n has too little cpu"]


@pytest.mark.parametrize("seed", range(8))
def test_the_worth_of_a_node_is_bounded_at_any_width_and_found_at_a_large_one(seed):
    problem, budget = encode(plain_cluster(seed, 6)).problem, Budget(1)
    values = problem.sizes.sum(1) * np.random.default_rng(seed).uniform(0.8, 1.2, len(problem.counts))
    patterns = np.array(list(product(*(range(count + 1) for count in problem.counts))))
    fractional, prices = fractional_worth(problem, values, budget)
    for offer, free in enumerate(problem.free):
        best = (patterns[(patterns @ problem.sizes <= free).all(1)] @ values).max()
        narrow, wide = (whole_worth(problem, offer, values, prices[offer], 1, width, budget) for width in (1, 10**5))
        assert min(fractional[offer], narrow[0]) >= best - 1e-9
        assert wide[0] == pytest.approx(best) == (wide[1] @ values).max()


@pytest.mark.parametrize("seed", range(3))
def test_the_bound_reaches_the_linear_program_over_all_patterns(seed):
    problem = encode(plain_cluster(seed, 5, most=6)).problem
    patterns = np.array(list(product(*(range(count + 1) for count in problem.counts))))
    rows, offers = np.nonzero(((patterns @ problem.sizes)[:, None] <= problem.free).all(2))
    program = linprog(problem.price[offers], -patterns[rows].T, -problem.counts).fun
    bound = solve._starts(problem, np.random.default_rng(0), Budget(4))[1].cost
    assert 0.999 * program <= bound <= program * (1 + 1e-9)


def test_a_seed_fixes_the_mix(short_search):
    first, again = (solve.cheapest_mix(plain_cluster(0, 25), seed=3) for _ in range(2))
    assert first.nodes == again.nodes and first.lower_bound == again.lower_bound < first.cost


def test_many_replicas_spread_evenly_over_a_few_hosts_and_every_zone(short_search):
    def app(name, count):
        spreads = tuple(SpreadRule(key, (Requirement("app", "In", (name,)),), 1) for key in (HOST, ZONE))
        return Pods(name, {"cpu": Fraction(1)}, count, labels={"app": name}, spreads=spreads)

    types = [
        NodeType("large", Fraction(10), {"cpu": 40, "pods": 99}),
        NodeType("small", Fraction(2), {"cpu": 4, "pods": 99}),
    ]
    mix = solve.cheapest_mix(Cluster([app("a", 60), app("b", 31), app("c", 29)], types, zones="xyz"))
    assert mix.cost == 30 and [node.zone for node in mix.nodes] == ["x", "y", "z"]


@pytest.mark.slow
@pytest.mark.parametrize("row", range(4))
def test_real_pods_cost_at_most_the_best_known(row, shared, tmp_path):
    known = pd.read_csv(shared / "reference/node-mix.csv").iloc[row]
    pods = pd.read_csv(shared / "data/vector-packing/openb_pod_list_default.csv").query("num_gpu == 0")
    pods.head(int(known["first_cpu_only_pods"])).to_csv(tmp_path / "pods.csv", index=False)
    types = pd.read_csv(shared / "data/nodes/aws-instances.csv")
    types[types["name"].str.fullmatch(r"[cmr]7i\.\w*large")].to_csv(tmp_path / "types.csv", index=False)
    found = jaxsched.cheapest_nodes(tmp_path / "pods.csv", tmp_path / "types.csv").row
    assert 0.999 * known["lower_bound"] <= found["lower_bound"] <= found["objective"] <= 1.005 * known["best_found"]
