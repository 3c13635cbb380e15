"""95% confidence intervals, from one source of chance or several."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

# Fitted to queues of 1 to 16 machines with four laws of lengths. eval/quality/intervals.py checks them on other logs.
TAIL_WIDENING = {"success": 0.3, "mean": 0.4, "p50": 0.1, "p95": 0.6, "p99": 1.2}
NARROW = 0.05  # of the estimate


class Variance(NamedTuple):
    """What one source of chance adds to an estimate's variance, and the degrees of freedom with which that is known."""

    value: float
    freedom: float


def of_mean(samples: ArrayLike) -> list[Variance]:
    """The variance of the mean of independent samples. The list is empty for fewer than two."""
    values = np.asarray(samples, dtype=np.float64).ravel()
    return [Variance(values.var(ddof=1) / values.size, values.size - 1)] if values.size > 1 else []


def of_resamples(estimates: ArrayLike, blocks: int) -> list[Variance]:
    """The variance of an estimate, from its values on bootstrap copies that are each made of `blocks` blocks.

    However many copies there are, the data hold only `blocks` independent pieces, which limits the freedom.
    """
    values = np.asarray(estimates, dtype=np.float64)
    return [Variance(values.var(ddof=1) * blocks / (blocks - 1), 1 / (1 / (blocks - 1) + 1 / (values.size - 1)))]


def combined_half_width(sources: Iterable[Variance]) -> float:
    """Half the width of the interval for independent sources together, by Welch and Satterthwaite; NaN for none."""
    variances, freedoms = np.array(list(sources), dtype=np.float64).reshape(-1, 2).T
    if not variances.size:
        return float("nan")
    if not (total := variances.sum()):
        return 0.0
    return float(stdtrit(1 / ((variances / total) ** 2 / freedoms).sum(), 0.975) * np.sqrt(total))


def half_width(samples: ArrayLike) -> float:
    """Half the width of Student's interval for the mean of independent samples; NaN for fewer than two."""
    return combined_half_width(of_mean(samples))


def skew_factor(half: float, estimate: float, figure: str) -> float:
    """How much to widen a resampled interval of a positive `estimate`, so that it holds the truth 95% of the time.

    A log that happens to lack a long queue gives a low estimate and a low variance together, so a plain interval
    falls short too often. A queue's standard error grows as the square of its mean, so the interval is first made to
    reach as far up as one for the reciprocal, by a factor of at most 2. The tail rests on the few longest queues,
    and no copy has longer ones than the log. So the interval is widened further, the more as the figure depends on the
    tail, and by less once it is narrow.
    """
    if not (half > 0 and estimate > 0):
        return 1.0
    tail = TAIL_WIDENING.get(figure.partition("_")[0], 0) * min(half / estimate / NARROW, 1)
    return (1 + tail) / (1 - min(half / estimate, 0.5))
