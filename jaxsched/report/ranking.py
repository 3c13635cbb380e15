"""Intervals for each policy's figures, its differences from the leader, and whether the data can tell them apart."""

from collections.abc import Mapping, Sequence

import numpy as np

from jaxsched.dispatch.workloads.trace import BLOCKS
from jaxsched.report.intervals import Variance, combined_half_width, of_mean, of_resamples, skew_factor
from jaxsched.report.results import Row
from jaxsched.report.summary import METRICS, RESOURCES, TASK_METRICS, TOKEN_METRICS, Metrics, best_first, ranking_metric


def _by_seed(row: Row, name: str) -> dict[int, float]:
    return {one["seed"]: one[name] for one in row.get("per_seed", ())}


def _between_seeds(name: str, row: Row, other: Row) -> list[Variance]:
    """What training seeds add to a difference. Runs of the same seeds are paired, and others are independent."""
    own, others = _by_seed(row, name), _by_seed(other, name)
    if own.keys() == others.keys():
        return of_mean([own[seed] - others[seed] for seed in own])
    return of_mean(list(own.values())) + of_mean(list(others.values()))


def rank(rows: Sequence[Row], spread: Mapping[str, Metrics], resampled: bool) -> None:
    """Add to each row its intervals, its differences from the leading row, and the keys `best` and `tied`.

    `spread` has each policy's figures, averaged over its seeds, on each stream or (if `resampled`) on each copy of a
    trace. Every seed meets every stream, so the variance between the seeds adds to that between the streams.
    """

    def between_jobs(samples: np.ndarray) -> list[Variance]:
        return of_resamples(samples, BLOCKS) if resampled else of_mean(samples)

    def widening(name: str, row: Row) -> float:
        if not resampled:
            return 1.0
        estimate = min(row[name], 1 - row[name]) if name == "success_rate" else row[name]
        return skew_factor(combined_half_width(between_jobs(spread[row["policy"]].samples[name])), estimate, name)

    def interval(name: str, row: Row) -> float:
        sources = between_jobs(spread[row["policy"]].samples[name]) + _between_seeds(name, row, {})
        return widening(name, row) * combined_half_width(sources)

    def difference(name: str, row: Row) -> tuple[float, float]:
        paired = spread[row["policy"]].samples[name] - spread[leader["policy"]].samples[name]
        half = combined_half_width(between_jobs(paired) + _between_seeds(name, row, leader))
        return row[name] - leader[name], max(widening(name, row), widening(name, leader)) * half

    def ties(row: Row) -> bool:
        if len(row.get("per_seed", ())) == len(leader.get("per_seed", ())) == 1:
            return True  # with one seed each, nothing tells the better method from the luckier seed
        if not (row["completed"] or leader["completed"]):
            return True
        if row["mean_response"] == leader["mean_response"] == np.inf:
            return True  # neither keeps up
        (gap, half), (slower, by_chance) = difference(ranking_metric(row), row), difference("mean_response", row)
        if gap == 0 and not half > 0:
            gap, half = slower, by_chance
        if ranking_metric(row) == "completed" and slower > by_chance:
            return False  # it completes no more jobs, and is clearly slower
        return gap == 0 or abs(gap) <= half

    leader = best_first(rows)[0]
    tied = [row["policy"] for row in rows if row is not leader and ties(row)]
    for row in rows:
        row |= {
            f"{name}_ci": interval(name, row)
            for name in (*METRICS, *RESOURCES, *TOKEN_METRICS, *TASK_METRICS)
            if name in row
        }
        row |= {"best": row is leader, "tied": bool(tied) if row is leader else row["policy"] in tied}
        for name in ("success_rate", "mean_response"):
            row[f"{name}_diff"], row[f"{name}_diff_ci"] = difference(name, row)


def ranked_without_deadline(rows: Sequence[Row], samples: Mapping[str, Metrics]) -> list[Row]:
    """Copies of the ranked rows of a generated workload, as they would be if its jobs had no deadline."""
    copies = [row | {"success_rate": np.nan} for row in rows]
    rank(copies, samples, resampled=False)
    return copies
