"""`best`, the lower bounds and exact scoring."""

import csv
import itertools
import math
import time
from fractions import Fraction

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

from jaxsched import InputError, Instance, generate_instances, read_instances, run_pool, solve_instance
from jaxsched.batch.best import budget, search
from jaxsched.batch.generate import draw_instances
from jaxsched.batch.problems import unrelated_makespan
from jaxsched.batch.problems.registry import PAPER_PROBLEMS as PROBLEMS
from jaxsched.batch.problems.registry import find_problem
from jaxsched.batch.registry import RULES
from jaxsched.batch.units import in_units
from jaxsched.runtime import devices
from tests.batch import plain


def lower_bound(instance):
    scaled, unit, whole = in_units(instance)
    return instance.kind.bound(scaled, whole, math.inf).value * unit


@st.composite
def tiny(draw, problem):
    tasks, nodes = draw(st.integers(1, 6)), draw(st.integers(1, 4))
    shape = (tasks, nodes) if find_problem(problem).unrelated else (tasks,)
    sizes = np.reshape(draw(st.lists(st.integers(0, 20), min_size=math.prod(shape), max_size=math.prod(shape))), shape)
    # Whole numbers, a common factor, short decimals and long ones take different paths.
    unit = draw(st.sampled_from([1, 6, 0.25, 2.0**-70]))
    capacity = draw(st.integers(20, 45) if problem == "bin-packing" else st.sampled_from([None, None, 25]))
    return Instance.of(problem, sizes * unit, nodes, capacity and (capacity + 0.5 * (unit < 0.1)) * unit)


@pytest.mark.parametrize("problem", PROBLEMS)
@settings(max_examples=60)
@given(data=st.data())
def test_no_bound_is_above_the_optimum(problem, data):
    instance = data.draw(tiny(problem))
    optimum = plain.optimum(instance)
    assert 0 <= lower_bound(instance) <= (math.inf if optimum is None else optimum * (1 + 1e-12))


@pytest.mark.parametrize("problem", PROBLEMS)
@settings(max_examples=12)
@given(data=st.data())
def test_best_gives_true_answers_and_on_a_few_tasks_the_optimum(problem, data):
    instance = data.draw(tiny(problem))
    answer, sizes = solve_instance(instance), plain.table(instance)
    assert answer.objective == pytest.approx(plain.objective(problem, sizes, answer.assignment.tolist()), rel=1e-12)
    assert answer.feasible == (max(plain.loads_of(sizes, answer.assignment)) <= instance.capacity)
    optimum = plain.optimum(instance)
    assert answer.feasible == (optimum is not None)
    assert not answer.feasible or answer.lower_bound <= answer.objective == pytest.approx(optimum, rel=1e-12)


def check_planted_optimum(problem, **options):
    """Six nodes filled exactly by four tasks each, and on unrelated nodes slower anywhere else."""
    random = np.random.default_rng(0)
    sizes = random.integers(40, 60, (6, 3))
    sizes = np.column_stack([sizes, 200 - sizes.sum(1)]).ravel()
    if find_problem(problem).unrelated:
        sizes = sizes[:, None] + random.integers(0, 2, (24, 6)) * (np.arange(24)[:, None] // 4 != np.arange(6))
    sizes = random.permutation(sizes)
    instance = Instance.of(problem, sizes, *((None, 200) if problem == "bin-packing" else (6, None)))
    answer = solve_instance(instance, **options)
    assert answer.objective == {"bin-packing": 6, "load-balance": 0, "unrelated-balance": 1200}.get(problem, 200)
    assert (answer.gap, answer.feasible) == (0, True)
    assert answer.work > 1_000  # the start was not enough


@pytest.mark.parametrize("problem", PROBLEMS)
def test_best_finds_a_planted_optimum_and_stops_there(problem):
    check_planted_optimum(problem)


@pytest.mark.slow
@pytest.mark.parametrize("problem", ["unrelated-makespan", "bin-packing"])
def test_so_do_the_many_short_chains_of_an_accelerator_with_64_bits_on(problem, monkeypatch):
    monkeypatch.setattr(budget, "ACCELERATOR_CHAINS", 32)
    monkeypatch.setattr(search, "Budget", lambda record, accelerator: budget.Budget(record, accelerator=True))
    with jax.enable_x64(True):
        check_planted_optimum(problem)


@pytest.mark.parametrize("problem", ["makespan", "bin-packing"])
def test_under_a_time_limit_two_kinds_of_device_can_search_at_once(problem, monkeypatch):
    monkeypatch.setattr(devices, "may_choose_device", lambda: True)
    check_planted_optimum(problem, time_limit=30)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        ("unrelated-makespan", {"nodes": 9, "tasks": 100}),
        ("load-balance", {"nodes": 30, "tasks": 100}),
        pytest.param("vector-packing", {"tasks": 600}, marks=[pytest.mark.optimised, pytest.mark.slow]),  # in windows
    ],
)
def test_the_answer_depends_on_the_seed_and_not_on_the_cores_or_the_clock(problem, options, monkeypatch):
    instance = generate_instances(problem, 1, **options)[0]
    monkeypatch.setattr(budget, "STEPS", 3_000_000)

    def answer(cores, tick, seed):
        monkeypatch.setattr(devices, "cores", lambda: cores)
        monkeypatch.setattr(time, "perf_counter", itertools.count(0, tick).__next__)
        found = solve_instance(instance, seed=seed)
        return found.assignment.tolist(), found.work, found.lower_bound

    assert answer(1, 1e-9, 0) == answer(5, 100.0, 0) != answer(5, 100.0, 1)


def test_the_rules_that_best_starts_from_run_on_the_cpu_whatever_searches(monkeypatch):
    chosen = []

    def watched(*arguments, **options):
        chosen.append(jax.default_device.value)
        return run_pool(*arguments, **options)

    monkeypatch.setattr(search, "run_pool", watched)
    solve_instance(Instance.of("makespan", [3, 3, 2, 2, 2], 2), time_limit=1e-9)  # LPT misses the bound
    assert chosen == ["cpu"]


@pytest.mark.parametrize("problem", PROBLEMS)
def test_best_is_never_worse_than_a_rule_even_with_no_time(problem):
    tight = {"sizes": (200, 600)} if problem == "bin-packing" else {}
    batch = generate_instances(problem, 30, nodes=(2, 4), tasks=(5, 12), **tight)
    for instance in batch:
        rules = run_pool(instance, RULES).objective
        assert solve_instance(instance, time_limit=1e-9).objective <= np.nanmin(rules) * (1 + 1e-12)


@pytest.mark.slow
def test_far_more_unrelated_nodes_than_tasks():
    random = np.random.default_rng(0)
    sizes = random.integers(1, 300, (100, 1)) + random.integers(0, 3000, (100, 10_000))
    instance = Instance.of("unrelated-makespan", sizes)
    assert solve_instance(instance, time_limit=0.01).objective <= solve_instance(instance, "greedy").objective


def test_triplets_are_packed_exactly_though_they_span_many_windows():
    """Falkenauer's recipe: 100 bins of 1,000 filled exactly by three items each."""
    random = np.random.default_rng(0)
    first = random.integers(380, 491, 100)
    second = random.integers(250, (1000 - first) // 2 + 1)
    sizes = random.permutation(np.concatenate([first, second, 1000 - first - second]))
    answer = solve_instance(Instance.of("bin-packing", sizes, capacity=1000))
    assert np.bincount(answer.assignment, sizes).tolist() == [1000] * 100


def test_a_limit_on_the_bins_is_met_where_the_rules_overfill_them():
    instance = Instance.of("bin-packing", [5, 5, 4, 4, 3, 3, 3, 3], 3, 10)
    assert not solve_instance(instance, "bfd").feasible
    assert solve_instance(instance).loads.tolist() == [10, 10, 10]


@pytest.mark.parametrize("problem", ["unrelated-makespan", "vector-packing"])
def test_the_generator_for_jit_has_the_distribution_of_the_seeded_one(problem):
    ranges = {"nodes": [(2, 4), (8, 12)], "tasks": (None, 30), "triangular": True}
    drawn = jax.device_get(jax.jit(lambda key: draw_instances(problem, 4000, key, **ranges))(jax.random.key(0)))
    seeded = generate_instances(problem, 4000, **ranges)

    def traits(batch):
        sizes = batch.sizes.reshape(4000, -1)
        return np.stack([batch.tasks, batch.nodes, sizes.sum(1), (sizes > 0).sum(1), sizes.max(1)])

    errors = np.sqrt(2 / 4000) * traits(seeded).std(1)
    assert (abs(traits(drawn).mean(1) - traits(seeded).mean(1)) < 4 * errors).all()
    assert drawn.nodes.max() <= drawn.max_nodes


def test_a_seed_keeps_its_instances():
    batch = generate_instances("unrelated-balance", 3, 7, triangular=True)
    assert (batch.tasks.tolist(), batch.nodes.tolist(), batch.sizes.sum()) == ([54, 18, 38], [9, 12, 8], 55021)


def test_known_bounds():
    assert lower_bound(Instance.of("makespan", [5, 5, 5, 5, 5], 2)) == 15
    assert lower_bound(Instance.of("makespan", [0.3, 0.3, 0.4, 0.1], 2)) == pytest.approx(0.6)
    assert lower_bound(Instance.of("load-balance", [10, 1, 1, 1], 3)) == pytest.approx(np.std([10, 2, 1]))
    assert lower_bound(Instance.of("bin-packing", [34] * 9, capacity=100)) == 5
    assert lower_bound(Instance.of("bin-packing", [0.1, 0.2] * 50, capacity=0.3)) == 50


def test_the_climb_comes_close_to_the_lp_and_never_passes_it(monkeypatch):
    sizes = np.random.default_rng(0).random((60, 1)) * np.sort(np.random.default_rng(1).random((60, 5)))
    loads = np.hstack([np.diag(row) for row in sizes])
    once = np.pad(np.kron(np.eye(60), np.ones(5)), [(0, 0), (0, 1)])
    lp = linprog(np.eye(301)[-1], np.column_stack([loads, -np.ones(5)]), np.zeros(5), once, np.ones(60)).fun
    assert lower_bound(Instance.of("unrelated-makespan", sizes)) == pytest.approx(lp, rel=1e-7)
    monkeypatch.setattr(unrelated_makespan, "LP_CELLS", 0)
    assert 0.999 * lp < lower_bound(Instance.of("unrelated-makespan", sizes)) <= lp * (1 + 1e-9)


def test_ffd_packs_the_textbook_list_into_three_bins():
    answer = solve_instance(Instance.of("bin-packing", [44, 6, 24, 6, 24, 8, 22, 8, 17, 21], capacity=60), "ffd")
    assert (answer.objective, answer.feasible, answer.loads.tolist()) == (3, True, [60, 60, 60])


@pytest.mark.parametrize("name", ["ff", "ffd", "bfd", "greedy", "best"])
@pytest.mark.parametrize(
    ("sizes", "capacity"),
    [([0.1, 0.2], 0.3), ([36.6, 36.6, 26.8], 100), ([333333333, 333333333, 333333335], 1000000001), ([0.1] * 30, 3)],
)
@pytest.mark.short
def test_sizes_that_fill_a_bin_exactly_fit_in_it(name, sizes, capacity):
    answer = solve_instance(Instance.of("bin-packing", sizes, capacity=capacity), name)
    assert (answer.objective, answer.lower_bound, answer.feasible) == (1, 1, True)


@pytest.mark.parametrize("name", ["ffd", "best"])
def test_a_hair_too_much_does_not_fit(name):
    sizes = [0.5000000000000001, 0.5]
    assert sum(sizes) == 1 < sum(Fraction(str(size)) for size in sizes)
    answer = solve_instance(Instance.of("bin-packing", sizes, capacity=1), name, time_limit=0.05)
    assert (answer.objective, answer.feasible) == (2, True)


def test_an_oversized_item_is_infeasible_and_the_rest_are_packed():
    answer = solve_instance(Instance.of("bin-packing", [70, 30, 30, 20, 40], capacity=60))
    assert (answer.feasible, sorted(answer.loads)) == (False, [60, 60, 70])
    assert math.isnan(answer.gap)
    assert solve_instance(Instance.of("bin-packing", [70, 0, 70], capacity=60)).loads.tolist() == [70, 70]


@pytest.mark.parametrize("problem", ["unrelated-makespan", "bin-packing"])
def test_subsystems_keep_to_their_own_tasks_and_nodes(problem):
    instance = generate_instances(problem, 1, nodes=7, tasks=50, capacity=1000)[0]
    answer = solve_instance(instance, "greedy", subsystems=3)
    first, second, third = np.split(answer.assignment, [17, 34])
    assert first.max() < second.min() <= second.max() < third.min()
    assert answer.feasible
    if instance.unrelated:
        assert answer.objective == plain.objective(problem, plain.table(instance), answer.assignment.tolist())
        assert answer.work == 17 * 3 + 17 * 2 + 16 * 2
        with pytest.raises(InputError, match="1 to 7"):
            solve_instance(instance, "greedy", subsystems=8)


def reference(shared, name):
    with open(shared / "reference" / f"{name}.csv") as file:
        return {row.pop("instance"): {key: float(x) for key, x in row.items()} for row in csv.DictReader(file)}


def test_mct_min_min_and_the_lp_reproduce_the_published_values(shared):
    for name, row in reference(shared, "unrelated-makespan").items():
        instance = read_instances(shared / "data/unrelated-makespan" / name, "unrelated-makespan")[name]
        objectives = run_pool(instance, ["greedy", "min-min"]).objective[0]
        assert objectives == pytest.approx([row["mct"], row["min_min"]], abs=6e-4)
        assert lower_bound(instance) == pytest.approx(row["lp_bound"], abs=0.051)


@pytest.mark.parametrize(("problem", "count", "tight"), [("makespan", 98, 75), ("bin-packing", 80, 79)])
def test_bounds_on_the_public_sets_stay_under_the_optima(shared, problem, count, tight):
    optima = reference(shared, problem)
    files = (shared / "data" / problem).iterdir()
    found = {name: lower_bound(each) for path in files for name, each in read_instances(path, problem).items()}
    assert len(found) == count
    assert all(bound <= optima[name]["optimum"] for name, bound in found.items())
    assert sum(bound == optima[name]["optimum"] for name, bound in found.items()) >= tight
