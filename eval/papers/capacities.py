"""Instances on which all the capacities of HCCMS's Table 7 bind, and a price for breaking one.

The paper says neither what becomes of a draw that cannot meet them, nor what a broken capacity costs but infinity.
Here a draw is replaced unless some algorithm of the pool meets them. An algorithm that does not is charged the worst
objective and the most work that any has on that instance.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import jaxsched
from jaxsched.selection.labelling import Labels

CAPACITIES = {  # a day in minutes, megabytes of disk, and MIPS
    "makespan": 1440,
    "unrelated-makespan": 1440,
    "load-balance": 100_000,
    "bin-packing": 1000,
    "unrelated-balance": 1000,
}
SEED = 107
CHUNK = 500  # draws


class Capped(NamedTuple):
    labels: Labels  # the problems take turns
    broken: np.ndarray  # [instances, algorithms]: whether the result is over a capacity
    replaced: dict[str, float]  # each problem's share of the draws that no algorithm could fit


def draw(problem: str, count: int, chunk: int) -> jaxsched.Instance:
    seed, capacity = (SEED, list(CAPACITIES).index(problem), chunk), CAPACITIES[problem]
    if problem != "bin-packing":
        return jaxsched.generate_instances(problem, count, seed, capacity=capacity)
    # Its own generator offers as many bins as it takes, and Equation 10 only the subsystem's nodes.
    return replace(
        jaxsched.generate_instances("makespan", count, seed, sizes=(10, 100), capacity=capacity), problem=problem
    )


def might_fit(batch: jaxsched.Instance) -> np.ndarray:
    """Whether the nodes together hold the tasks at their smallest. If not, there is no need to run the pool."""
    sizes = batch.sizes
    if batch.unrelated:
        exists = np.arange(sizes.shape[2]) < batch.nodes[:, None, None]
        sizes = sizes.min(axis=2, where=exists, initial=np.inf)
    return sizes.sum(axis=1) <= batch.nodes * batch.capacity


def fill(instance: jaxsched.Instance) -> dict[str, float]:
    """A further feature, since the built-in ones see a capacity only in bin packing: the mean load over it."""
    return {"fill": instance.sizes.mean() * instance.tasks / (instance.nodes * instance.capacity)}


def _label_problem(problem: str, count: int, pool: Sequence[jaxsched.Algorithm]) -> Capped:
    batches: list[jaxsched.Instance] = []
    objectives, works, broken = [], [], []
    size, kept = min(CHUNK, 2 * count), 0
    while kept < count:
        batch = draw(problem, size, len(batches))
        batch = batch[might_fit(batch)]
        outcomes = jaxsched.run_pool(batch, pool, seed=len(batches))
        met = outcomes.feasible.any(axis=1)
        batches.append(batch[met])
        objectives.append(outcomes.objective[met])
        works.append(outcomes.work[met])
        broken.append((outcomes.applicable & ~outcomes.feasible)[met])
        kept += int(met.sum())
    over = np.concatenate(broken)
    objective, work = (
        np.where(over, np.nanmax(table, axis=1, keepdims=True), table)
        for table in (np.concatenate(objectives), np.concatenate(works))
    )
    labels = Labels.of([each.name for each in pool], [batch for batch in batches if len(batch)], objective, work, fill)
    return Capped(labels[:count], over[:count], {problem: 1 - kept / (size * len(batches))})


def label(count: int, pool: Sequence[jaxsched.Algorithm]) -> Capped:
    """`count` instances, a fifth from each problem."""
    parts = [_label_problem(problem, count // len(CAPACITIES), pool) for problem in CAPACITIES]
    return Capped(
        Labels.join([part.labels for part in parts]),
        np.stack([part.broken for part in parts], axis=1).reshape(-1, len(pool)),
        {problem: share for part in parts for problem, share in part.replaced.items()},
    )
