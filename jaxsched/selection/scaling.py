"""Features of any scale, with gaps, as bounded inputs for a network."""

from typing import NamedTuple, Self

import numpy as np

KNOTS = 65


class Scaler(NamedTuple):
    """Encodes each feature as a rank and as a standard score, and appends the share of features that are missing.

    The rank among the training values resolves the bulk of a heavy-tailed feature. The standard score, compressed by
    arcsinh, keeps distances, also beyond the training range. A missing value becomes 0 in both: the training median
    and the training mean.
    """

    knots: np.ndarray  # [features, KNOTS] quantiles
    ranks: np.ndarray  # [features, KNOTS], with mean 0 and variance 1; tied values share their middle rank
    mean: np.ndarray  # [features]
    spread: np.ndarray  # [features]; infinite for a feature that never varied, so that its input is 0

    @classmethod
    def fit(cls, features: np.ndarray) -> Self:
        count = features.shape[1]
        knots, ranks = np.zeros((2, count, KNOTS))
        mean, spread = np.zeros(count), np.full(count, np.inf)
        for i, column in enumerate(features.T):
            known = np.sort(column[~np.isnan(column)]).astype(np.float64)
            if known.size and known[0] < known[-1]:
                knots[i] = known[np.linspace(0, known.size - 1, KNOTS).round().astype(int)]
                middle = (np.searchsorted(known, knots[i], "left") + np.searchsorted(known, knots[i], "right")) / 2
                ranks[i] = (middle / known.size - 0.5) * np.sqrt(12)
                largest = np.abs(known).max()  # dividing by it keeps the squares of huge values finite
                mean[i], spread[i] = (known / largest).mean() * largest, (known / largest).std() * largest
        return cls(knots, ranks, mean, spread)

    @property
    def outputs(self) -> int:
        return 2 * len(self.mean) + 1

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """[rows, features] to float32 [rows, outputs]."""
        columns = np.ascontiguousarray(features.T, np.float64)
        missing = np.isnan(columns)
        ranked = np.array([np.interp(*each) for each in zip(columns, self.knots, self.ranks, strict=True)])
        scores = np.arcsinh(np.clip((columns - self.mean[:, None]) / self.spread[:, None], -1e3, 1e3), dtype=np.float32)
        ranked[missing], scores[missing] = 0, 0
        return np.concatenate([ranked.T, scores.T, 3 * missing.mean(axis=0)[:, None]], axis=1, dtype=np.float32)
