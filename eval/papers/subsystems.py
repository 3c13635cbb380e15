"""HCCMS's EX0: one large instance, solved whole and in subsystems."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import pandas as pd

import jaxsched
from eval.papers.methods import Method
from eval.papers.run import Experiment, Run, margin
from jaxsched.batch.subsystems import split

PROBLEM = "unrelated-makespan"
POPULATION = 100
BOUND = Method("lower-bound", None)


def measure(run: Run, nodes: int, subsystems: int, index: int, method: Method) -> pd.DataFrame:
    """No schedule of a subsystem ends before its nodes' mean load would, with every task on its quickest node."""
    instance = jaxsched.generate_instances(PROBLEM, 1, (index, nodes), nodes=nodes, tasks=run.size.ex0_tasks)[0]
    parts = split(instance, subsystems)
    if method is BOUND:
        metrics = {"makespan": max(part.sizes.min(axis=1).sum() / part.nodes for part in parts)}
    else:
        found = jaxsched.run_pool(parts, method.value, seed=index)
        metrics = {"makespan": found.objective.max(), "work": found.work.sum(), "capped": float(found.capped.any())}
    return margin(method.name, "workload", [index], metrics)


def samples(run: Run) -> Iterator[pd.DataFrame]:
    size = run.size
    genetic = jaxsched.ALGORITHMS["ga-random"].with_budget(population=POPULATION, generations=size.ex0_generations)
    methods = [Method("random", "random"), Method("ga-random", genetic), Method("mlpts", "mlpts"), BOUND]
    methods += [method for method in run.algorithms if PROBLEM in method.value.problems]
    for nodes, subsystems, method, index in product(
        size.ex0_nodes, size.ex0_subsystems, methods, range(size.ex0_instances)
    ):
        name = f"nodes-{nodes}-subsystems-{subsystems}/instance-{index}"
        part = run.part(name, method, partial(measure, run, nodes, subsystems, index, method))
        yield part.assign(nodes=nodes, subsystems=subsystems)


EXPERIMENTS: dict[str, Experiment] = {"hccms-ex0": samples}
