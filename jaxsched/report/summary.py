"""From a run's totals to the figures of a table."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsched.dispatch.analysis.totals import Totals, quantile
from jaxsched.dispatch.engine.outcome import COMPLETED
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.operations import CAUSES
from jaxsched.dispatch.workloads.jobs import Source

QUANTILES = {"p50_response": 0.5, "p95_response": 0.95, "p99_response": 0.99}
METRICS = ("success_rate", "mean_response", *QUANTILES, "utilization")
RESOURCES = ("machine_hours", "cost", "energy_kwh")  # the last only where the fleet has watts
TOKEN_METRICS = ("mean_ttft", "p99_ttft", "mean_tpot", "p99_tpot")  # only on an llm fleet
TOKEN_RATES = ("output_tokens_per_second", "cost_per_million_tokens")  # only on an llm fleet; both count output tokens
CACHE_FIGURES = ("cache_hit_rate", "preemptions", "too_large")  # only on an llm fleet
TASK_METRICS = ("bounded_slowdown", "stretch")  # only for jobs with tasks; the second, of graphs
QUEUED_TIMES = ("mean_response", *QUANTILES, *TASK_METRICS, "mean_ttft", "p99_ttft")  # those that grow with a queue
COUNTS = ("completed", *CAUSES, "retries")
HOUR, KILOWATT_HOUR = 3600.0, 3.6e6  # in seconds and joules


class Metrics(NamedTuple):
    """One policy's METRICS and COUNTS, and the other figures that its fleet has, by name."""

    values: dict[str, float]  # over all streams
    samples: dict[str, np.ndarray]  # for each stream or, for quantiles, each section of the streams


def _histogram(totals: Totals, measure: str) -> np.ndarray:
    return np.asarray(totals.histogram if measure == "response" else getattr(totals, f"{measure}_histogram"))


def time_quantile(totals: Totals, share: float, measure: str = "response") -> float:
    """A quantile of the `response`, `wait`, `ttft` or `tpot` of completed jobs; exact if all are recorded."""
    if not totals.outcomes or totals.sums["jobs"].tolist() != [len(totals.outcomes.wait)]:
        return float(quantile(_histogram(totals, measure).sum(axis=0), share))
    if totals.details and measure in totals.details:
        times = totals.details[measure][np.isfinite(totals.details[measure])]
    else:
        times, status = getattr(totals.outcomes, measure), totals.outcomes.status
        times = times if status is None else times[status == COMPLETED]
    return float(np.quantile(times, share, method="inverted_cdf")) if times.size else np.nan


def _mean(total: np.ndarray, jobs: np.ndarray) -> np.ndarray:
    return total / np.where(jobs > 0, jobs, np.nan)


def _mean_of_defined(sample: np.ndarray) -> float:
    """A stream that loses every job has no mean time, and is left out."""
    defined = sample[~np.isnan(sample)]
    return float(defined.mean()) if defined.size else np.nan


def task_metrics(source: Source) -> list[str]:
    """The figures that a run gains when its jobs have tasks."""
    return [*TASK_METRICS[: 1 + source.graphs.has_several_tasks], "too_large"] if source.graphs else []


def metrics_of(totals: Totals, source: Source, fleet: Fleet) -> Metrics:
    sums, quantiles = totals.sums, {name: (share, "response") for name, share in QUANTILES.items()}
    completed = sums["jobs"] - np.sum([sums[cause] for cause in CAUSES], axis=0)
    samples = {
        "success_rate": sums["successes"] / sums["jobs"] if source.has_deadline else np.full(len(completed), np.nan),
        "mean_response": _mean(sums["wait"] + sums["work"], completed),
        "utilization": sums["busy"] / np.where(sums["slot_seconds"] > 0, sums["slot_seconds"], np.inf),
        "completed": completed,
        **{name: sums[name] for name in (*CAUSES, "retries")},
        "machine_hours": sums["machine_seconds"] / HOUR,
        "cost": sums["cost"],
    }
    samples |= {
        name: _mean(sums[name], completed) if name in TASK_METRICS else sums[name] for name in task_metrics(source)
    }
    if fleet.has_watts:
        samples["energy_kwh"] = sums["energy"] / KILOWATT_HOUR
    if fleet.is_llm:
        samples |= {"mean_ttft": _mean(sums["ttft"], completed), "mean_tpot": _mean(sums["tpot"], sums["tpot_jobs"])}
        samples |= {"too_large": sums["too_large"], "preemptions": sums["preemptions"]}
        samples["output_tokens_per_second"] = _mean(sums["output_tokens"], sums["duration"] + sums["drain"])
        samples["cost_per_million_tokens"] = 1e6 * _mean(sums["cost"], sums["output_tokens"])
        samples["cache_hit_rate"] = _mean(sums["cached_tokens"], sums["prompt_tokens"])
        quantiles |= {"p99_ttft": (0.99, "ttft"), "p99_tpot": (0.99, "tpot")}
    values = {name: _mean_of_defined(sample) for name, sample in samples.items()}
    for name, (share, measure) in quantiles.items():
        values[name], samples[name] = (
            time_quantile(totals, share, measure),
            quantile(_histogram(totals, measure), share),
        )
    return Metrics(values, samples)


def mean_metrics(seeds: Sequence[Metrics]) -> Metrics:
    return Metrics(
        {name: float(np.mean([seed.values[name] for seed in seeds])) for name in seeds[0].values},
        {name: np.mean([seed.samples[name] for seed in seeds], axis=0) for name in seeds[0].samples},
    )


def ranking_metric(row: dict[str, Any]) -> str:
    """The figure that ranks policies first: the success rate or, with no deadline, the jobs completed."""
    return "completed" if np.isnan(row["success_rate"]) else "success_rate"


def best_first(rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rows by `ranking_metric`, and then by mean response."""
    return sorted(rows, key=lambda row: (-row[ranking_metric(row)], row["mean_response"]))
