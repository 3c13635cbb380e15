"""The simplest rival of the selectors: a table that reads no size. `eval/reproduce.py` runs it beside them."""

from collections.abc import Callable
from typing import Any

import numpy as np

WEIGHT_BINS, TASK_BINS = 10, 4


class Lookup:
    """The algorithm with the least mean regret for each problem, ratio of the two weights, and number of tasks."""

    def fit(self, examples: Any) -> Callable[[Any], np.ndarray]:
        log_tasks = examples.feature_names.index("log_tasks")

        def keys(rows: Any) -> tuple[np.ndarray, np.ndarray]:
            return np.arctan2(*rows.weights.T), rows.features[:, log_tasks]

        edges = [
            np.quantile(key, np.arange(1, bins) / bins)
            for key, bins in zip(keys(examples), (WEIGHT_BINS, TASK_BINS), strict=True)
        ]

        def cells(rows: Any) -> tuple[np.ndarray, ...]:
            return rows.problems, *map(np.searchsorted, edges, keys(rows))

        regret = np.zeros((len(examples.problem_names), WEIGHT_BINS, TASK_BINS, len(examples.algorithms)))
        np.add.at(regret, cells(examples), np.nan_to_num(examples.costs - np.nanmin(examples.costs, 1, keepdims=True)))
        return lambda asked: np.where(asked.applicable, regret[cells(asked)], np.inf).argmin(axis=1)


lookup = Lookup()
