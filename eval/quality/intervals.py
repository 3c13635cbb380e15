"""How often the intervals of `compare --resamples` hold the true figure, on traces of queues with Poisson arrivals.

The true figures are those of ten million jobs, from Kiefer and Wolfowitz's recursion in plain Python.
"""

import heapq
import warnings
from typing import NamedTuple

import numpy as np

import jaxsched
from eval.measuring import Rows, run_parts

TRACES, RESAMPLES, TRUE_JOBS = 400, 32, 10_000_000
LAWS = {
    "exponential": lambda rng, jobs: rng.exponential(1, jobs),
    "lognormal": lambda rng, jobs: rng.lognormal(-0.5, 1, jobs),
    "gamma": lambda rng, jobs: rng.gamma(4, 0.25, jobs),
}


class Case(NamedTuple):
    lengths: str
    machines: int
    load: float
    jobs: int  # in a trace


CASES = (
    Case("exponential", 1, 0.5, 2000),
    Case("exponential", 1, 0.9, 5000),
    Case("exponential", 4, 0.8, 10_000),
    Case("lognormal", 4, 0.7, 10_000),
    Case("gamma", 8, 0.9, 10_000),
)


def responses(arrival: np.ndarray, length: np.ndarray, machines: int) -> np.ndarray:
    free, ends = [0.0] * machines, []
    for moment, seconds in zip(arrival.tolist(), length.tolist(), strict=True):
        ends.append(max(free[0], moment) + seconds)
        heapq.heapreplace(free, ends[-1])
    return np.array(ends) - arrival


def coverage(case: Case) -> dict[str, float]:
    rng, fleet = np.random.default_rng([case.machines, case.jobs]), jaxsched.Fleet.of(case.machines)

    def drawn(jobs: int) -> tuple[np.ndarray, np.ndarray]:
        return rng.exponential(1 / case.load / case.machines, jobs).cumsum(), LAWS[case.lengths](rng, jobs)

    long_run, covered = responses(*drawn(TRUE_JOBS), case.machines), []
    truths = {"success_rate": 0.9, "mean_response": long_run.mean()}
    truths |= {f"p{percent}_response": np.percentile(long_run, percent) for percent in (50, 95, 99)}
    deadline = np.percentile(long_run, 90)
    for _ in range(TRACES):
        trace = jaxsched.Trace.of(*drawn(case.jobs), deadline=deadline)
        (row,) = jaxsched.compare("earliest", trace, fleet, resamples=RESAMPLES, breakdown=False).rows
        covered.append([abs(row[name] - truth) <= row[f"{name}_ci"] for name, truth in truths.items()])
    return dict(zip(truths, np.mean(covered, axis=0), strict=True))


def resamples() -> Rows:
    with warnings.catch_warnings(action="ignore", category=jaxsched.InputWarning):
        return [{**case._asdict(), "traces": TRACES, **coverage(case)} for case in CASES]


if __name__ == "__main__":
    run_parts("coverage", {"resamples": resamples}, __doc__)
