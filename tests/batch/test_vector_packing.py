"""Vector packing: its bound, its rules and `best`, against brute force and plain Python."""

import csv
from fractions import Fraction
from functools import cache

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsched import InputError, Instance, generate_instances, read_instances, run_pool, solve_instance
from jaxsched.batch.registry import VECTOR_RULES


def fits(tasks, capacity):
    return all(sum(needs) <= most for *needs, most in zip(*tasks, capacity, strict=True))


def optimum(sizes, capacity):
    """The fewest nodes, over all ways to fill one node with a subset of the tasks that are left."""

    @cache
    def fewest(left):
        subsets = (each for each in range(1, left + 1) if each & left == each)
        fitting = (each for each in subsets if fits([x for i, x in enumerate(sizes) if each >> i & 1], capacity))
        return min((1 + fewest(left - each) for each in fitting), default=0)

    return fewest(2 ** len(sizes) - 1)


def is_valid(sizes, capacity, assignment):
    return all(fits([sizes[i] for i in np.flatnonzero(assignment == node)], capacity) for node in set(assignment))


@st.composite
def tiny(draw):
    """Each resource has a unit of its own, so that no one power of ten makes them all whole."""
    units = Fraction(1, 1000), draw(st.sampled_from([1, Fraction(1, 10)])), 2**41
    sizes = draw(st.lists(st.tuples(*[st.integers(0, 10)] * 3), min_size=1, max_size=7))
    capacity = draw(st.tuples(*[st.integers(10, 21)] * 3))
    *sizes, capacity = ([x * unit for x, unit in zip(row, units, strict=True)] for row in (*sizes, capacity))
    return sizes, capacity


@settings(max_examples=40)
@given(tiny())
def test_against_brute_force(exact):
    sizes, capacity = exact
    instance = Instance.of("vector-packing", sizes, capacity=capacity)
    fewest = optimum(sizes, capacity)
    for name in (*VECTOR_RULES, "best"):
        answer = solve_instance(instance, name)
        assert answer.feasible and is_valid(sizes, capacity, answer.assignment)
        assert answer.lower_bound <= fewest <= answer.objective == len(set(answer.assignment))


def plain_rule(name, sizes, capacity):
    shares, nodes = sizes / capacity, []
    if name == "vector-ffd":
        for task in sorted(range(len(sizes)), key=lambda task: -shares[task].sum()):
            nodes += [[]] * ([] not in nodes)
            next(node for node in nodes if fits(sizes[[*node, task]], capacity)).append(task)
    waiting = [] if nodes else list(range(len(sizes)))
    while waiting:
        nodes.append(node := [])
        while fitting := [task for task in waiting if fits(sizes[[*node, task]], capacity)]:
            room = 1 - shares[node].sum(0)
            scores = shares[fitting] * room if name == "dot-product" else -((shares[fitting] - room) ** 2)
            node.append(fitting[np.argmax(scores @ shares.sum(0))])
            waiting.remove(node[-1])
    return [next(number for number, node in enumerate(nodes) if task in node) for task in range(len(sizes))]


@pytest.mark.parametrize("name", VECTOR_RULES)
def test_rules_under_vmap_equal_plain_python(name):
    capacity = (1024, 2048, 512)  # powers of two, so that both break ties alike
    batch = generate_instances("vector-packing", 12, tasks=(1, 30), sizes=(0, 500), capacity=capacity)
    found = jax.jit(jax.vmap(VECTOR_RULES[name].solve))(batch, jax.random.split(jax.random.key(0), 12)).assignment
    pooled = run_pool(batch, name, assignments=True)
    for row, instance in enumerate(batch):
        expected = plain_rule(name, instance.sizes[: instance.tasks], instance.capacity)
        assert found[row, : instance.tasks].tolist() == expected == pooled.assignment[row, 0, : instance.tasks].tolist()
        assert pooled.objective[row, 0] == max(expected) + 1


@pytest.mark.parametrize("name", [*VECTOR_RULES, "best"])
def test_sums_are_exact_in_every_resource(name):
    def nodes(last):
        sizes = [[0.1, 333333333], [0.1, 333333333], [0.1, last]]
        return solve_instance(Instance.of("vector-packing", sizes, capacity=[0.3, 1000000001]), name).objective

    assert (nodes(333333335), nodes(333333336)) == (1, 2)


def planted(nodes, resources):
    """Nodes of 40 cut into four tasks each, for nodes of 41. A last resource lets no node take a fifth."""
    random = np.random.default_rng(0)
    sizes = 1 + random.multinomial(36, [0.25] * 4, (nodes, resources)).transpose(0, 2, 1)
    sizes = np.column_stack([random.permutation(sizes.reshape(-1, resources)), np.ones(4 * nodes)])
    return Instance.of("vector-packing", sizes, capacity=[41] * resources + [4])


@pytest.mark.parametrize("nodes", [20, pytest.param(120, marks=[pytest.mark.slow, pytest.mark.optimised])])
def test_best_finds_a_planted_optimum_that_the_rules_miss(nodes):
    instance = planted(nodes, 4)
    assert run_pool(instance, VECTOR_RULES).objective.min() > nodes
    answer = solve_instance(instance)
    assert (answer.objective, answer.gap, answer.stranded.tolist()) == (nodes, 0, [nodes] * 4 + [0])
    assert is_valid(instance.sizes, instance.capacity, answer.assignment)


def test_the_bound_counts_tasks_that_cannot_share_a_node():
    """Any two of these clash in some resource, though each resource alone would fit on two nodes."""
    sizes = [[6, 6, 0], [6, 0, 6], [0, 6, 6]]
    assert solve_instance(Instance.of("vector-packing", sizes, capacity=[10] * 3), "ffd").lower_bound == 3


def test_the_binding_resource_and_what_is_stranded():
    answer = solve_instance(Instance.of("vector-packing", [[1, 0.7], [2, 0.8]], capacity=[8, 1]))
    assert (answer.binding, answer.stranded.tolist()) == (1, [13, 0.5])


def test_an_overfilled_node_does_not_hide_the_room_on_the_others():
    answer = solve_instance(Instance.of("vector-packing", [[1, 30], [1, 0.5]], capacity=[8, 10]))
    assert (answer.feasible, answer.binding, answer.stranded.tolist()) == (False, 1, [14, 9.5])


@pytest.mark.parametrize("name", [*VECTOR_RULES, "best"])
def test_too_few_nodes_or_too_large_a_task_is_infeasible(name):
    few = Instance.of("vector-packing", [[6, 1]] * 3, nodes=2, capacity=[10, 10])
    large = Instance.of("vector-packing", [[6, 8], [3, 0], [6, 0]], capacity=[10, 4])
    for instance in (few, large):
        answer = solve_instance(instance, name)
        assert (answer.feasible, answer.objective) == (False, 2)


@pytest.mark.parametrize("capacity", [None, 5, [5], [5, 0], [5, np.inf], [5] * 17])
def test_each_resource_needs_a_capacity(capacity):
    with pytest.raises(InputError, match="resources"):
        Instance.of("vector-packing", [[1, 2]], capacity=capacity)


def test_no_bound_is_above_a_published_optimum(shared):
    with open(shared / "reference/vector-packing.csv") as file:
        optima = {row["instance"]: int(row["optimum"]) for row in csv.DictReader(file)}
    assert len(optima) == 35
    for name, fewest in optima.items():
        (instance,) = read_instances(shared / f"data/vector-packing/{name}.vbp", "vector-packing").values()
        assert instance.tasks in (120, 121)
        assert (
            (instance.sizes.sum(0) / instance.capacity).max() <= instance.kind.bound(instance, True, 1).value <= fewest
        )


def test_the_public_pods_reach_their_bound(shared):
    capacity = {"cpu_milli": 128000, "memory_mib": 786432, "num_gpu": 8}
    path = shared / "data/vector-packing/openb_pod_list_default.csv"
    (pods,) = read_instances(path, "vector-packing", capacity=capacity).values()
    answer = solve_instance(pods)
    assert (answer.lower_bound, answer.binding) == (930, 2)
    assert answer.objective == 930 and is_valid(pods.sizes, pods.capacity, answer.assignment)
