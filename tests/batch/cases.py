"""The instances that the pool's tests share, and the outcomes on them, which are computed once."""

from functools import cache

import numpy as np

from jaxsched import ALGORITHMS, Instance, generate_instances, run_pool
from jaxsched.batch.registry import MIN_MIN

PROBLEMS = ALGORITHMS["greedy"].problems
EVERY = [*ALGORITHMS.values(), MIN_MIN]
TINY, PAPER, AWKWARD, ROUNDED = range(24), range(24, 54), range(54, 61), range(61, 63)  # rows of `instances`


@cache
def instances(problem):
    """Tiny ones with ties, zeros and binding capacities; the paper's; awkward ones; and some whose sums round."""
    random, packing = np.random.default_rng(1), problem == "bin-packing"

    def one(tasks, nodes, capacity, sizes=lambda shape: random.integers(0, 12, shape)):
        shape = (tasks, nodes) if problem.startswith("unrelated") else (tasks,)
        return Instance.of(problem, sizes(shape), nodes, capacity or (20 if packing else None))

    tiny = [one(random.integers(1, 7), random.integers(1, 5), [None, 12, 16][i % 3]) for i in TINY]
    paper = generate_instances(problem, len(PAPER), tasks=(None, 60), nodes=(2, 10), capacity=250 if packing else None)
    awkward = [
        one(5, 3, None, np.zeros),
        one(128, 32, 1000, lambda shape: np.full(shape, 7)),
        *(one(60, 32, 150, lambda shape: random.integers(20, 100, shape)) for _ in range(4)),
        one(6, 4, 5, lambda shape: random.integers(1, 9, shape) + 5 * (np.indices(shape)[0] == 2)),
    ]
    rounded = [one(40, 30, 1.7, random.random), one(30, 6, 4e17, lambda shape: 10 ** random.uniform(-9, 17, shape))]
    return [*tiny, *paper, *awkward, *rounded]


@cache
def outcomes(problem, name):
    return run_pool(instances(problem), name, assignments=True, device="cpu")
