"""Whether a device computes what a CPU does, and what a float64 loop in NumPy does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

import jaxsched
from eval.kernels import catalogue
from eval.measuring import Rows

SLOWDOWN = np.repeat([[1.0, 2.0], [2.0, 1.0]], 5, axis=1)
FIGURES = ("success_rate", "mean_response", "p99_response", "utilization")
STREAMS = 256
# Rounding can flip a near tie, after which two runs of a stream are two samples, whose means differ by less than this.
SAMPLING = 0.01


def with_numpy(gap: np.ndarray, length: np.ndarray, kind: np.ndarray) -> float:
    """The mean response of earliest-finish on the paper's fleet. Arrays are [jobs, streams]."""
    now, streams = np.zeros(gap.shape[1]), np.arange(gap.shape[1])
    free_at, total = np.zeros((len(streams), SLOWDOWN.shape[1])), 0.0
    for wait, own, row in zip(gap, length, kind, strict=True):
        now += wait
        finish = np.maximum(free_at, now[:, None]) + own[:, None] * SLOWDOWN[row]
        best = finish.argmin(axis=1)
        free_at[streams, best] = finish[streams, best]
        total += (finish[streams, best] - now).sum()
    return total / gap.size


def paper_jobs(streams: int) -> list[np.ndarray]:
    """The gaps, lengths and types that `compare` draws."""
    traces = [jaxsched.Workload().trace(stream=stream) for stream in range(streams)]
    columns = [(np.diff(trace.arrival, prepend=0), trace.length, trace.type) for trace in traces]
    return [np.stack(column, axis=1) for column in zip(*columns, strict=True)]


def _figures(*setting: Any, **options: Any) -> np.ndarray:
    rows = jaxsched.compare(*setting, breakdown=False, **options).rows
    return np.array([[row[name] for name in FIGURES] for row in rows])


def _rules() -> np.ndarray:
    return _figures(["random", "sensible", "earliest-finish", "scorer"], jaxsched.Workload(rate=20), streams=STREAMS)


def _queues() -> np.ndarray:
    fleet = jaxsched.Fleet([jaxsched.Group(3, "io", slots=2), jaxsched.Group(2, "compute")], queue_limit=2, timeout=1)
    return _figures("peak-ewma", None, fleet, streams=STREAMS, random_ties=True, estimate_error=0.3)


def _events() -> np.ndarray:
    return _figures("least-request", replace(catalogue.REQUESTS, jobs=2000), catalogue.TROUBLED, streams=STREAMS)


def _replicas() -> np.ndarray:
    return _figures("prefix-affinity", replace(catalogue.PROMPTS, jobs=1000), catalogue.REPLICAS, streams=STREAMS)


def _trace() -> np.ndarray:
    return _figures("earliest", jaxsched.Workload(rate=15, lengths="lognormal").trace(), jaxsched.Fleet.of(5))


def _training() -> np.ndarray:
    """Few steps, since training amplifies rounding without bound."""
    short = {"epochs": 2, "epoch_steps": 40, "learning_starts": 20, "adversarial_epoch": 1, "pretraining_steps": 20}
    curves = jaxsched.train_dispatch("airl", seeds=4, hyperparameters=short).curves
    return np.array([row["loss"] for row in curves]).reshape(4, 2).mean(axis=0)


def _selector() -> np.ndarray:
    selector = jaxsched.load_selector()
    features = np.random.default_rng(0).random((64, len(selector.feature_names)))
    return np.linalg.norm(selector.scores(features), axis=-1)


def _pool() -> np.ndarray:
    """A rule, a search and a metaheuristic, whose sums are exact and whose random numbers are the same everywhere."""
    batches = [jaxsched.generate_instances(problem, 64) for problem in ("unrelated-makespan", "bin-packing")]
    outcomes = jaxsched.run_pool(batches, ["greedy", "bestbfds", "ga-random"])
    return np.stack([outcomes.objective, outcomes.work]).mean(axis=1)


def _best() -> np.ndarray:
    instance = jaxsched.generate_instances("unrelated-makespan", 1, nodes=10, tasks=100)[0]
    return np.array(jaxsched.solve_instance(instance).objective)


CHECKS: dict[str, tuple[Callable[[], np.ndarray], float]] = {
    "rules and the scorer": (_rules, SAMPLING),
    "slots, limits, timeouts and estimates": (_queues, SAMPLING),
    "shared cores, outages and retries": (_events, SAMPLING),
    "LLM replicas": (_replicas, SAMPLING),
    "a trace": (_trace, 1e-4),
    "AIRL's first losses": (_training, 0.05),
    "a selector's scores": (_selector, 0.01),
    "the pool's objectives and work": (_pool, 1e-9),
    "best's makespan": (_best, 0.02),
}


def _row(check: str, device: Any, reference: str, ours: Any, theirs: Any, tolerance: float) -> dict[str, Any]:
    difference = float(np.max(np.abs(np.divide(ours, theirs) - 1)))
    row = {"check": check, "device": device.device_kind, "against": reference, "relative_difference": difference}
    return row | {"tolerance": tolerance, "agrees": difference <= tolerance}


def agreement(cpu: Any, accelerator: Any | None) -> Rows:
    rows, expected = [], with_numpy(*paper_jobs(16))
    for device in filter(None, (cpu, accelerator)):
        with jax.default_device(device):
            response = _figures("earliest-finish", streams=16)[0, FIGURES.index("mean_response")]
        rows.append(_row("earliest-finish", device, "NumPy, float64", response, expected, 1e-4))
    for check, (compute, tolerance) in CHECKS.items() if accelerator else ():
        with jax.default_device(accelerator):
            ours = compute()
        with jax.default_device(cpu):
            rows.append(_row(check, accelerator, "cpu", ours, compute(), tolerance))
    return rows
