"""The cost model that trades an algorithm's objective against its work (HCCMS, Eq. 12)."""

from typing import Any

import numpy as np


def weighted_cost(objective: Any, work: Any, weights: Any, work_unit: float = 1.0) -> Any:
    """weights[..., 0] x objective + weights[..., 1] x work_unit x work, for NumPy or JAX arrays.

    The leading axes of `weights` match those of `objective`, so one pair for each instance serves all algorithms.
    """
    weights = weights if hasattr(weights, "shape") else np.asarray(weights)
    shape = weights.shape[:-1] + (1,) * (np.ndim(objective) - weights.ndim + 1)
    return weights[..., 0].reshape(shape) * objective + weights[..., 1].reshape(shape) * work_unit * work


def log_cost(objective: Any, work: Any, weights: Any, work_unit: float = 1.0) -> Any:
    """ln(1 + cost), since both weights can be zero. The cost is weights . (objective, work_unit x work)."""
    cost = weighted_cost(objective, work, weights, work_unit)
    return cost.__array_namespace__().log1p(cost)


def draw_weights(random: np.random.Generator, shape: int | tuple[int, ...]) -> np.ndarray:
    """Pairs of weights as the paper draws them: hundredths from 0 to 1."""
    return random.integers(0, 100, (*np.atleast_1d(shape), 2), endpoint=True) / 100
