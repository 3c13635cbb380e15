"""Generators, costs, and the running of many instances."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsched import ALGORITHMS, Algorithm, InputError, Instance, generate_instances, log_cost, run_pool, train_drl
from jaxsched.batch.algorithms import neural
from jaxsched.batch.blocks import blocks_of
from jaxsched.batch.pool import run_pools
from jaxsched.runtime import devices
from jaxsched.runtime.runs import load_tree
from tests.batch import plain
from tests.batch.cases import PROBLEMS


@pytest.mark.parametrize(
    ("problem", "low", "high"), list(zip(PROBLEMS, [30, 30, 1000, 10, 10], [120, 120, 50_000, 100, 100], strict=True))
)
def test_generators_follow_table_7(problem, low, high):
    batch = generate_instances(problem, 4000)
    sizes = batch.sizes[batch.sizes > 0]
    assert (sizes.min(), sizes.max(), batch.tasks.max()) == (low, high, 100)
    assert len(sizes) == np.sum(batch.tasks * (batch.nodes if batch.unrelated else 1))
    assert set(batch.capacity) == {1000 if problem == "bin-packing" else np.inf}
    if problem != "bin-packing":
        assert set(batch.nodes) == set(range(2, 21))
        assert (batch.tasks - batch.nodes).min() == 0


@pytest.mark.parametrize("high", [9, 10])
def test_triangular_counts_follow_equation_18(high):
    nodes = generate_instances("makespan", 50_000, nodes=(2, high), tasks=(None, 12), triangular=True).nodes
    values = np.arange(2, high + 1)
    expected = 4 * np.minimum(values - 2, high - values) / ((high - 2) ** 2 - (high - 2) % 2)
    assert np.bincount(nodes, minlength=high + 1)[2:] / 50_000 == pytest.approx(expected, abs=0.007)


def test_mixed_ranges_are_equally_likely_and_seeds_differ():
    batch = generate_instances("makespan", 4000, nodes=[(2, 3), (50, 90)], sizes=lambda r, shape: r.random(shape))
    assert np.mean(batch.nodes <= 3) == pytest.approx(0.5, abs=0.03)
    assert batch.sizes.max() < 1
    one, same, other = (generate_instances("makespan", 9, seed).tasks.tolist() for seed in (1, 1, (1, 2)))
    assert one == same != other


def test_log_cost():
    weights = np.array([[0.5, 0.25], [0, 0]])
    costs = log_cost(np.array([[10.0, 20], [1, 2]]), np.array([[4000.0, 8000], [1, 2]]), weights, work_unit=0.001)
    assert costs == pytest.approx(np.log([[7, 13], [1, 1]]))
    assert log_cost(3, 5, (1, 1)) == pytest.approx(np.log(9))


def test_many_instances_at_once_give_what_a_few_give():
    """Many are sorted by size into several blocks, and LPT then runs in vector lanes."""
    batch = generate_instances("makespan", 700, nodes=(1, 32), tasks=(1, 128), sizes=(0, 5))
    together = run_pool(batch, ["lpt", "random"], assignments=True)
    apart = run_pool(batch[:20], together.algorithms, assignments=True)
    np.testing.assert_array_equal(together.assignment[:20], apart.assignment)
    np.testing.assert_array_equal(together.work[:20], apart.work)


@pytest.mark.parametrize("count", [1, 700, 5_000])
def test_an_accelerators_blocks_hold_each_instance_once_and_fit_its_memory(count, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "most_that_fit", lambda item_bytes: 1_000)
    blocks = blocks_of([generate_instances("makespan", count)], 20)
    assert sorted(np.concatenate([block.rows for block in blocks])) == list(range(count))
    assert all(len(block.rows) <= block.shape.length <= 1_000 for block in blocks)


def test_mixed_problems_and_sizes_keep_their_order():
    small, large = (generate_instances("makespan", 3, tasks=tasks) for tasks in (30, 200))
    given = [small[0], generate_instances("bin-packing", 2), Instance.stack([large[0], small[1], large[2]])]
    outcomes = run_pool(given, ["lpt", "ffd"], assignments=True)
    assert outcomes.applicable[:, 0].tolist() == [True, False, False, True, True, True]
    for row, instance in {0: small[0], 3: large[0], 4: small[1], 5: large[2]}.items():
        sizes = plain.table(instance)
        expected = plain.place(sizes, plain.longest_first(sizes), plain.earliest_finish)
        assert outcomes.assignment[row, 0].tolist() == expected + [-1] * (200 - len(expected))


def test_other_counts_in_one_class_of_size_are_not_traced_again():
    shapes, done = [], []

    def spy(instance, key):
        shapes.append(instance.sizes.shape)
        return snake(instance, key)

    algorithm = Algorithm("spy", "makespan", spy)
    run_pool(generate_instances("makespan", 3, tasks=30), algorithm, device="cpu")
    outcomes = run_pool(
        generate_instances("makespan", 40, tasks=(20, 100)), algorithm, progress=done.append, device="cpu"
    )
    assert (len(shapes), sum(done)) == (1, 40)
    assert outcomes.device.startswith("the CPU")
    assert repr(outcomes).startswith("Outcomes(40 instances x 1 algorithms")


def test_groups_that_share_blocks_give_what_each_gives_alone():
    groups = [[generate_instances("makespan", count, count)] for count in (5, 3)]
    for group, seed, together in zip(groups, (7, 8), run_pools(groups, "random", (7, 8)), strict=True):
        np.testing.assert_array_equal(together.objective, run_pool(group, "random", seed=seed).objective)


def test_seeds_and_rows_decide_the_draws():
    twins = [generate_instances("makespan", 1, tasks=60, nodes=9)[0]] * 2
    first, again, other = (run_pool(twins, "random", seed=seed, assignments=True).assignment for seed in (5, 5, 6))
    assert (first == again).all()
    assert (first != other).any()
    assert (first[0] != first[1]).any()


def snake(instance, key):
    rank = jnp.argsort(jnp.argsort(-instance.sizes))
    turn = rank % (2 * instance.nodes)
    return jnp.minimum(turn, 2 * instance.nodes - 1 - turn), instance.tasks


def test_a_users_algorithm_joins_the_pool_and_can_start_a_search():
    mine = Algorithm("snake", ("makespan",), snake)
    improved = Algorithm("snake-ns", ("makespan",), ALGORITHMS["ns"].method, mine)
    outcomes = run_pool(Instance.of("makespan", [9, 5, 4, 3, 1], 2), [mine, improved, "lpt"])
    assert outcomes.algorithms == ("snake", "snake-ns", "lpt")
    assert (outcomes.objective[0].tolist(), outcomes.work[0, 0]) == ([13, 12, 12], 5)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda instance, key: (jnp.full(instance.max_tasks, instance.nodes), 1), "does not exist"),
        (lambda instance, key: (jnp.full(instance.max_tasks, -1), 1), "does not exist"),
        (lambda instance, key: (jnp.zeros(instance.max_tasks), 1), "integer node"),
    ],
)
def test_a_faulty_algorithm_is_refused(method, message):
    with pytest.raises(InputError, match=message):
        run_pool(Instance.of("makespan", [1, 2], 2), Algorithm("faulty", ("makespan",), method))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Instance.of("span", [1], 1), "choose from makespan"),
        (lambda: Instance.of("makespan", [1, -2], 2), r"sizes\[1\] is -2"),
        (lambda: Instance.of("makespan", [1, np.nan], 2), r"sizes\[1\] is nan"),
        (lambda: Instance.of("makespan", [1, 2]), "number of nodes"),
        (lambda: Instance.of("makespan", np.ones(100_001), 2), "100,000 tasks"),
        (lambda: Instance.of("unrelated-makespan", [[1, 2], [3]]), "equal length"),
        (lambda: Instance.of("bin-packing", [1]), "capacity"),
        (lambda: generate_instances("makespan", 5, nodes=(150, 200)), "tasks cannot range"),
        (lambda: run_pool(Instance.of("makespan", np.ones(30_000), 2), "aco"), "at most 20,000 tasks"),
        (lambda: run_pool(Instance.of("makespan", [1], 2), "nothing"), "choose from random"),
        (lambda: run_pool(Instance.of("makespan", [1], 2), device="tpu"), "auto, cpu or gpu"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.optimised
@pytest.mark.slow
def test_training_takes_the_network_from_worse_than_greedy_to_better(tmp_path):
    problem = "unrelated-makespan"

    def batch(seed, count=8):
        return generate_instances(problem, count, seed, nodes=4, tasks=16)

    def after(steps):
        train_drl(map(batch, range(steps)), 80, tmp_path / "weights.safetensors")
        parameters = load_tree(tmp_path / "weights.safetensors", neural.shipped_parameters(problem))
        return Algorithm(
            "net", problem, lambda instance, key: neural.follow(instance, partial(neural.scores, parameters))
        )

    untrained, trained, greedy = run_pool(batch(99, 400), [after(0), after(80), "greedy"]).objective.T
    gain = greedy - trained
    assert untrained.mean() > greedy.mean()
    assert gain.mean() > 3 * gain.std() / np.sqrt(len(gain))
