"""What every algorithm of the pool must do, on every problem."""

import itertools
import statistics
from functools import cache

import numpy as np
import pytest

from jaxsched import ALGORITHMS, Instance, run_pool
from tests.batch import plain
from tests.batch.cases import EVERY, PAPER, PROBLEMS, ROUNDED, TINY, instances, outcomes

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
SLOW = pytest.mark.slow
MARKS = {"makespan": [pytest.mark.short]}  # the other four are slow
EACH_PROBLEM = pytest.mark.parametrize("problem", [pytest.param(one, marks=MARKS.get(one, SLOW)) for one in PROBLEMS])


def each_case(applies=lambda problem, algorithm: True):
    cases = [(problem, one) for problem in PROBLEMS for one in EVERY if problem in one.problems]
    chosen = [pytest.param(p, one.name, marks=MARKS.get(p, SLOW)) for p, one in cases if applies(p, one)]
    return pytest.mark.parametrize(("problem", "name"), chosen)


@cache
def optima(problem):
    return [plain.optimum(instances(problem)[row]) for row in TINY]


def results(problem, name, rows=range(ROUNDED.stop)):
    """(instance, assignment, objective, feasible, work) for each of these instances."""
    table = outcomes(problem, name)
    for row in rows:
        instance = instances(problem)[row]
        assignment = table.assignment[row, 0, : instance.tasks].tolist()
        yield instance, assignment, *(part[row, 0] for part in (table.objective, table.feasible, table.work))


def test_the_pool_is_table_3():
    expected = {name: [PROBLEMS[int(n) - 1] for n in key] for key, names in TABLE_3.items() for name in names.split()}
    assert {name: list(algorithm.problems) for name, algorithm in ALGORITHMS.items()} == expected
    assert len(expected) == 25


@each_case()
def test_every_task_is_placed_and_the_scores_are_true(problem, name):
    for instance, assignment, objective, feasible, work in results(problem, name):
        sizes = plain.table(instance)
        assert all(0 <= node < instance.nodes for node in assignment)
        assert objective == pytest.approx(plain.objective(problem, sizes, assignment), rel=1e-12, abs=1e-12)
        assert feasible == (max(plain.loads_of(sizes, assignment)) <= instance.capacity)
        assert work >= instance.tasks
    assert outcomes(problem, name).feasible[PAPER].all()
    assert not outcomes(problem, name).capped.any()


@each_case()
def test_nothing_beats_the_optimum(problem, name):
    for (_, _, objective, feasible, _), optimum in zip(results(problem, name, TINY), optima(problem), strict=True):
        assert not feasible or objective >= optimum - 1e-9


@each_case(lambda problem, algorithm: algorithm.name in ROUTES and problem != "unrelated-balance")
def test_searches_take_the_plain_loops_moves_and_count_its_work(problem, name):
    routes = ROUTES[name]
    if not problem.startswith("unrelated"):
        routes = [plain.lpt_route if route is plain.mlpt_route else route for route in routes]
    ends, starts = results(problem, name, PAPER[:8]), results(problem, ALGORITHMS[name].start.name, PAPER[:8])
    for (instance, assignment, *_, work), (_, start, *_, earlier) in zip(ends, starts, strict=True):
        capacity = instance.capacity if problem == "bin-packing" else None
        expected, more = plain.search(problem, plain.table(instance), start, routes, capacity)
        expected = np.unique(expected, return_inverse=True)[1].tolist() if capacity else expected
        assert (assignment, work) == (expected, earlier + more)


@each_case(lambda problem, algorithm: algorithm.start)
def test_no_algorithm_ends_worse_than_its_start(problem, name):
    ends, starts = results(problem, name), results(problem, ALGORITHMS[name].start.name)
    for (instance, _, objective, feasible, work), (*_, first, kept, less) in zip(ends, starts, strict=True):
        assert work > less or instance.tasks == 1
        assert not kept or (feasible and objective <= first * (1 + 1e-12))


@each_case(lambda problem, algorithm: algorithm.name in ROUTES)
def test_a_search_stops_only_where_no_neighbour_is_better(problem, name):
    def rank(loads):
        if problem == "bin-packing":
            return max(loads) > instance.capacity, -sum(load**2 for load in loads)
        if problem == "unrelated-balance":
            return round(statistics.pstdev(loads) + sum(loads), 6)
        return sorted(loads, reverse=True)

    for instance, assignment, *_ in results(problem, name, PAPER[:10]):
        sizes = plain.table(instance)
        capacity = instance.capacity if problem == "bin-packing" else None
        better = min(plain.neighbours(sizes, assignment, ROUTES[name], capacity), key=rank)
        assert rank(better) >= rank(plain.loads_of(sizes, assignment))


@EACH_PROBLEM
def test_neither_padding_nor_the_other_algorithms_of_a_run_change_a_result(problem):
    batch = Instance.stack(instances(problem)[: PAPER.stop]).padded(128, 32)
    for row in range(len(batch)):
        batch.sizes[row, batch.tasks[row] :] = 999
        if batch.unrelated:
            batch.sizes[row, :, batch.nodes[row] :] = 1
    together = run_pool(batch, EVERY, assignments=True, device="cpu")
    for column, algorithm in enumerate(EVERY):
        alone = outcomes(problem, algorithm.name)
        for field in ("assignment", "work", "objective"):
            np.testing.assert_array_equal(getattr(together, field)[:, column], getattr(alone, field)[: len(batch), 0])
    assert together.applicable[0].tolist() == [problem in algorithm.problems for algorithm in EVERY]
    assert (np.isnan(together.objective) == ~together.applicable).all()


@EACH_PROBLEM
def test_no_algorithm_is_an_alias(problem):
    names = [name for name, algorithm in ALGORITHMS.items() if problem in algorithm.problems]
    for one, other in itertools.combinations(names, 2):
        assert (outcomes(problem, one).assignment != outcomes(problem, other).assignment).any(), (one, other)


@EACH_PROBLEM
def test_the_metaheuristics_and_the_network_beat_the_simplest_rival(problem):
    def mean(name):
        return outcomes(problem, name).objective[PAPER].mean()

    # The GA and the swarm try under 1,000 solutions, so they must beat the best of 1,000 random ones.
    copies = (instances(problem)[row][None][np.zeros(1000, int)] for row in PAPER)
    sampling = np.mean([run_pool(batch, "random", device="cpu").objective.min() for batch in copies])
    assert mean("ga-random") < sampling
    # In bin packing the swarm's flights overfill bins, and it does no better than its random founders.
    assert mean("pso") < (mean("random") if problem == "bin-packing" else sampling)
    assert mean("mlpt-ga") < (sampling if problem == "bin-packing" else mean("ga-random"))
    assert max(mean("aco"), mean("drl")) < mean("greedy")


def test_metaheuristics_are_charged_by_one_rule():
    """A new solution costs its looks at tasks on nodes, and then tasks + nodes for its rank."""
    tasks, nodes = 40, 5
    instance = Instance.of("makespan", np.arange(tasks), nodes)
    a_generation = {
        "ga-random": 19 * (tasks + tasks + nodes),  # the elite is free
        "pso": 20 * (tasks + tasks + nodes),
        "aco": 8 * (2 * tasks * nodes + tasks + nodes) + tasks * nodes,  # and the pheromone fades
    }
    for name, expected in a_generation.items():
        less, more = run_pool(instance, [ALGORITHMS[name].with_budget(generations=n) for n in (10, 30)]).work[0]
        assert more - less == 20 * expected


def plain_rule(problem, name, sizes, capacity):
    """The assignment and the work."""
    given, nodes, packing = range(len(sizes)), len(sizes[0]), problem == "bin-packing"
    greedy = {"bin-packing": plain.best_fit(capacity), "unrelated-balance": plain.least_added_cost}
    greedy = greedy.get(problem, plain.earliest_finish)
    share = capacity if packing else sum(row[0] for row in sizes) / nodes
    match name:
        case "rr":
            return [task % nodes for task in given], len(sizes)
        case "min-min" if problem.startswith("unrelated"):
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
    assignment = plain.place(sizes, order, rank)
    chosen = [assignment[task] for task in order]
    if name in ("ff", "ffd"):
        looks = sum(node + 1 for node in chosen)
    elif packing or name == "bfd":  # the bins in use, and one more
        looks = sum(min(len(set(chosen[:placed])) + 1, nodes) for placed in given)
    else:
        looks = len(sizes) * nodes
    sorting = plain.sorting_work(len(sizes)) + problem.startswith("unrelated") * len(sizes) * nodes
    return assignment, looks + (order is not given) * sorting


RULES = ("greedy", "rr", "lpt", "spt", "bfd", "ff", "ffd", "min-min")


@each_case(lambda problem, algorithm: algorithm.name in RULES)
def test_rules_agree_with_plain_python(problem, name):
    for instance, assignment, *_, work in results(problem, name, PAPER):
        assert (assignment, work) == plain_rule(problem, name, plain.table(instance), instance.capacity)
