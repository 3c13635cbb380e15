"""What every algorithm of the pool must do, on every problem."""

import itertools
import statistics
from functools import cache

import numpy as np
import pytest

from jaxsched import ALGORITHMS, Instance, generate_instances, run_pool
from jaxsched.batch.instance import PROBLEMS, UNRELATED
from jaxsched.batch.registry import MIN_MIN
from tests.batch import plain

TABLE_3 = {
    "12345": "random greedy aco pso ga-random bestbfds ga-minmin aco-ga pso-ga mlpt-ga drl",
    "1235": "rr spt lpts mlpts lpt-ns mlpt-ns",
    "13": "lpt lpt-bfd-ns",
    "134": "bfd bfds ns bfd-ns",
    "4": "ffd ff",
}
ROUTES = {
    "lpts": [plain.lpt_route],
    "mlpts": [plain.mlpt_route],
    "bfds": [plain.bfd_route],
    "ns": [plain.move_or_swap_route],
    "bestbfds": [plain.best_bfd_route],
    "lpt-ns": [plain.lpt_route, plain.move_or_swap_route],
    "mlpt-ns": [plain.mlpt_route, plain.move_or_swap_route],
    "bfd-ns": [plain.bfd_route, plain.move_or_swap_route],
    "lpt-bfd-ns": [plain.lpt_route, plain.bfd_route, plain.move_or_swap_route],
}
EVERY = [*ALGORITHMS.values(), MIN_MIN]
CASES = [(problem, algorithm.name) for problem in PROBLEMS for algorithm in EVERY if problem in algorithm.problems]
TINY, PAPER = 24, 30


@cache
def instances(problem):
    """Tiny ones with ties, zeros and binding capacities, then the paper's, then awkward ones."""
    random, packing = np.random.default_rng(1), problem == "bin-packing"

    def one(tasks, nodes, capacity, sizes=lambda shape: random.integers(0, 12, shape)):
        shape = (tasks, nodes) if problem in UNRELATED else (tasks,)
        return Instance.of(problem, sizes(shape), nodes, capacity or (20 if packing else None))

    tiny = [one(random.integers(1, 7), random.integers(1, 5), [None, 12, 16][i % 3]) for i in range(TINY)]
    paper = generate_instances(problem, PAPER, tasks=(None, 60), nodes=(2, 10), capacity=250 if packing else None)
    awkward = [
        one(5, 3, None, np.zeros),
        one(128, 32, 1000, lambda shape: np.full(shape, 7)),
        *(one(60, 32, 150, lambda shape: random.integers(20, 100, shape)) for _ in range(4)),
        one(40, 30, 1.7, lambda shape: random.random(shape)),
        one(30, 6, 4e17, lambda shape: 10 ** random.uniform(-9, 17, shape)),
        one(6, 4, 5, lambda shape: random.integers(1, 9, shape) + 5 * (np.indices(shape)[0] == 2)),
    ]
    return [*tiny, *paper, *awkward]


@cache
def outcomes(problem):
    return run_pool(instances(problem), EVERY, assignments=True)


@cache
def optima(problem):
    return [plain.optimum(instance) for instance in instances(problem)[:TINY]]


def results(problem, name):
    """(instance, assignment, objective, feasible, work) for each instance."""
    table = outcomes(problem)
    column = table.algorithms.index(name)
    for row, instance in enumerate(instances(problem)):
        assignment = table.assignment[row, column, : instance.tasks].tolist()
        yield instance, assignment, *(part[row, column] for part in (table.objective, table.feasible, table.work))


def test_the_pool_is_table_3():
    expected = {name: [PROBLEMS[int(n) - 1] for n in key] for key, names in TABLE_3.items() for name in names.split()}
    assert {name: list(algorithm.problems) for name, algorithm in ALGORITHMS.items()} == expected
    assert len(expected) == 25


@pytest.mark.parametrize(
    ("problem", "name"), [pytest.param(*case, marks=[pytest.mark.short] * (case[0] == "makespan")) for case in CASES]
)
def test_every_task_is_placed_and_the_scores_are_true(problem, name):
    for instance, assignment, objective, feasible, work in results(problem, name):
        sizes = plain.table(instance)
        assert all(0 <= node < instance.nodes for node in assignment)
        assert objective == pytest.approx(plain.objective(problem, sizes, assignment), rel=1e-12, abs=1e-12)
        assert feasible == (max(plain.loads_of(sizes, assignment)) <= instance.capacity)
        assert work >= instance.tasks
    assert not outcomes(problem).capped.any()


@pytest.mark.parametrize(("problem", "name"), CASES)
def test_nothing_beats_the_optimum(problem, name):
    for (_, _, objective, feasible, _), optimum in zip(results(problem, name), optima(problem), strict=False):
        assert not feasible or objective >= optimum - 1e-9


@pytest.mark.parametrize("problem", PROBLEMS)
def test_generated_instances_are_always_feasible_and_the_rest_is_masked(problem):
    table = outcomes(problem)
    assert table.applicable[0].tolist() == [problem in algorithm.problems for algorithm in EVERY]
    assert (table.feasible == table.applicable)[TINY : TINY + PAPER].all()
    assert (np.isnan(table.objective) == ~table.applicable).all()


@pytest.mark.parametrize(("problem", "name"), [case for case in CASES if case[1] != "min-min"])
def test_no_algorithm_ends_worse_than_its_start(problem, name):
    start = ALGORITHMS[name].start or ALGORITHMS[name]
    for (*_, objective, feasible, work), (*_, first, kept, less) in zip(
        results(problem, name), results(problem, start.name), strict=True
    ):
        assert work >= less
        assert not kept or (feasible and objective <= first * (1 + 1e-12))


@pytest.mark.parametrize(("problem", "name"), [case for case in CASES if case[1] in ROUTES])
def test_a_search_stops_only_where_no_neighbour_is_better(problem, name):
    def rank(loads):
        if problem == "bin-packing":
            return max(loads) > instance.capacity, -sum(load**2 for load in loads)
        if problem == "unrelated-balance":
            return round(statistics.pstdev(loads) + sum(loads), 6)
        return sorted(loads, reverse=True)

    for instance, assignment, *_ in itertools.islice(results(problem, name), TINY, TINY + 10):
        sizes = plain.table(instance)
        capacity = instance.capacity if problem == "bin-packing" else None
        better = min(plain.neighbours(sizes, assignment, ROUTES[name], capacity), key=rank)
        assert rank(better) >= rank(plain.loads_of(sizes, assignment))


@pytest.mark.parametrize("problem", PROBLEMS)
def test_what_lies_in_the_padding_changes_nothing(problem):
    batch = Instance.stack(instances(problem)[: TINY + PAPER]).padded(128, 32)
    for row in range(len(batch)):
        batch.sizes[row, batch.tasks[row] :] = 999
        if batch.unrelated:
            batch.sizes[row, :, batch.nodes[row] :] = 1
    padded = run_pool(batch, EVERY, assignments=True)
    np.testing.assert_array_equal(padded.assignment, outcomes(problem).assignment[: len(batch)])
    np.testing.assert_array_equal(padded.work, outcomes(problem).work[: len(batch)])


@pytest.mark.parametrize("problem", PROBLEMS)
def test_no_algorithm_is_an_alias(problem):
    table = outcomes(problem)
    columns = np.flatnonzero(table.applicable[0, : len(ALGORITHMS)])
    for one, other in itertools.combinations(columns, 2):
        assert (table.assignment[:, one] != table.assignment[:, other]).any(), [EVERY[one].name, EVERY[other].name]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_the_metaheuristics_and_the_network_have_learned_something(problem):
    def mean(name):
        return outcomes(problem).objective[TINY : TINY + PAPER, outcomes(problem).algorithms.index(name)].mean()

    assert max(map(mean, ["aco", "pso", "ga-random", "mlpt-ga"])) < mean("random")
    assert mean("drl") < mean("greedy")


def plain_rule(problem, name, sizes, capacity):
    given, nodes = range(len(sizes)), len(sizes[0])
    greedy = {"bin-packing": plain.best_fit(capacity), "unrelated-balance": plain.least_added_cost}
    greedy = greedy.get(problem, plain.earliest_finish)
    share = capacity if problem == "bin-packing" else sum(row[0] for row in sizes) / nodes
    match name:
        case "rr":
            return [task % nodes for task in given]
        case "min-min" if problem != "bin-packing":
            return plain.min_min(sizes)
    order, rank = {
        "greedy": (given, greedy),
        "lpt": (plain.longest_first(sizes), greedy),
        "spt": (plain.shortest_first(sizes), greedy),
        "min-min": (plain.shortest_first(sizes), greedy),
        "bfd": (plain.longest_first(sizes), plain.best_fit(share)),
        "ff": (given, plain.first_fit(capacity)),
        "ffd": (plain.longest_first(sizes), plain.first_fit(capacity)),
    }[name]
    return plain.place(sizes, order, rank)


RULES = ("greedy", "rr", "lpt", "spt", "bfd", "ff", "ffd", "min-min")


@pytest.mark.parametrize(("problem", "name"), [case for case in CASES if case[1] in RULES])
def test_rules_agree_with_plain_python(problem, name):
    for instance, assignment, *_ in itertools.islice(results(problem, name), TINY, TINY + PAPER):
        assert assignment == plain_rule(problem, name, plain.table(instance), instance.capacity)
