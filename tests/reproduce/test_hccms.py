"""The parts of HCCMS's experiments that are more than a call of the package."""

from itertools import product

import numpy as np
import pytest

import jaxsched
from eval.papers import capacities, selectors, subsystems
from eval.papers.methods import Method
from eval.papers.run import Run
from eval.papers.sizes import TINY

POOL = [jaxsched.ALGORITHMS[name] for name in TINY.pool]


def can_fit(instance):
    tasks, nodes = int(instance.tasks), int(instance.nodes)
    for assignment in product(range(nodes), repeat=tasks):
        sizes = instance.sizes[range(tasks), assignment] if instance.unrelated else instance.sizes[:tasks]
        if np.bincount(assignment, sizes).max() <= instance.capacity:
            return True
    return False


@pytest.mark.parametrize("problem", ["makespan", "unrelated-makespan"])
def test_no_draw_that_brute_force_can_fit_is_replaced_untried(problem):
    batch = jaxsched.generate_instances(problem, 60, nodes=(2, 3), tasks=(3, 5), capacity=120)
    possible, tried = np.array([can_fit(each) for each in batch]), capacities.might_fit(batch)
    assert possible.any() and not tried.all() and tried[possible].all()


def test_bin_packing_gets_only_the_subsystems_nodes():
    batch = capacities.draw("bin-packing", 500, 0)
    assert (batch.nodes.min(), batch.nodes.max(), batch.sizes.max(), *set(batch.capacity)) == (2, 20, 100, 1000)


@pytest.mark.slow
def test_an_algorithm_that_breaks_a_capacity_is_marked_and_is_never_cheaper():
    labels, broken, replaced = capacities.label(2500, POOL)
    examples = labels.examples(draws=1)
    assert examples.problems.tolist() == [0, 1, 2, 3, 4] * 500
    peaks = examples.problems < 2  # where the objective is the largest load
    assert broken[peaks].any() and (broken[peaks] == (labels.objective[peaks] > 1440)).all()
    assert (examples.applicable & ~broken).any(axis=1).all()
    assert (examples.costs == np.nanmax(examples.costs, axis=1, keepdims=True))[broken].all()
    assert replaced["load-balance"] > 0.5 > 0.15 > replaced["makespan"] > 0


@pytest.mark.slow
def test_a_plain_selector_sees_nothing_of_the_sizes():
    def inputs(seed):
        batches = [
            jaxsched.generate_instances(problem, 2, seed, nodes=3, tasks=60) for problem in ("makespan", "bin-packing")
        ]
        examples = jaxsched.label_pool(4, generate=lambda _: batches, algorithms=POOL).examples(draws=1)
        plain = selectors.seen_by("dn3-plain", examples).features
        assert (plain[:, -2:] == examples.weights).all() and selectors.seen_by("dn3", examples) is examples
        return plain[:, :-2]

    assert (inputs(0) == inputs(1)).all()


@pytest.mark.slow
def test_a_divided_system_is_scored_as_solve_scores_it(tmp_path):
    run = Run(tmp_path, TINY)
    found, bound = (
        subsystems.measure(run, 10, 5, 0, method).set_index("metric")["value"]
        for method in (Method("mlpts", "mlpts"), subsystems.BOUND)
    )
    instance = jaxsched.generate_instances("unrelated-makespan", 1, (0, 10), nodes=10, tasks=TINY.ex0_tasks)[0]
    answer = jaxsched.solve_instance(instance, "mlpts", subsystems=5)
    assert (found["makespan"], found["work"]) == (answer.objective, answer.work)
    assert answer.lower_bound < bound["makespan"] <= answer.objective
