"""Time partitions that run the chosen algorithms on demand, instead of reading recorded outcomes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxsched.batch.cost import log_cost
from jaxsched.batch.instance import Instance
from jaxsched.batch.pool import run_pool
from jaxsched.batch.registry import Algorithm
from jaxsched.selection.framework import Feedback, Partition, Requests
from jaxsched.selection.labelling import (
    as_batches,
    check_feasible,
    check_weights,
    check_work_unit,
    problem_numbers,
    usable,
)

Schedules = dict[tuple[int, int], np.ndarray]  # by subsystem and algorithm


def live_partition(
    instances: Instance | Iterable[Instance],
    weights: Any,
    pool: Sequence[Algorithm],
    describe: Callable[[Sequence[Instance], np.ndarray], np.ndarray],
    work_unit: float,
    seed: int,
) -> tuple[Partition, Schedules]:
    """A partition with a subsystem for each instance, and a dict that its runs fill with their assignments.

    `describe(batches, prices)` gives the features.
    """
    batches = as_batches(instances)
    weights = check_weights(weights, sum(map(len, batches)))
    check_work_unit(work_unit)
    starts = np.cumsum([len(batch) for batch in batches])[:-1]
    schedules: Schedules = {}

    def run(wanted: np.ndarray) -> Feedback:
        objective, work = np.full((2, *wanted.shape), np.nan)
        for column, algorithm in enumerate(pool):
            if (rows := np.flatnonzero(wanted[:, column])).size:
                masks = np.split(wanted[:, column], starts)
                parts = [batch[mask] for batch, mask in zip(batches, masks, strict=True) if mask.any()]
                outcomes = run_pool(parts, algorithm, seed=seed, assignments=True)
                check_feasible(outcomes)
                assert outcomes.assignment is not None
                objective[rows, column], work[rows, column] = outcomes.objective[:, 0], outcomes.work[:, 0]
                for row, nodes in zip(rows.tolist(), outcomes.assignment[:, 0], strict=True):
                    schedules[row, column] = nodes[nodes >= 0]
        return Feedback(log_cost(objective, work, weights, work_unit), objective, work)

    features = describe(batches, weights * np.array([1, work_unit]))
    applicable = np.concatenate([usable(batch, pool) for batch in batches])
    return Partition(Requests(features, applicable, problem_numbers(batches), weights), run), schedules
