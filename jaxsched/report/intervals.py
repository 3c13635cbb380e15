"""Confidence intervals."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


def half_width(samples: ArrayLike) -> float:
    """Half the width of Student's 95% interval for the mean of independent samples; NaN for fewer than two."""
    values = np.asarray(samples, dtype=np.float64).ravel()
    if values.size < 2:
        return float("nan")
    return float(stdtrit(values.size - 1, 0.975) * values.std(ddof=1) / np.sqrt(values.size))
