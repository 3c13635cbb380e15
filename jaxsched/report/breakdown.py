"""One stream, job by job: its records, and its results by job type and over time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxsched.dispatch.analysis.load import fleet_seconds
from jaxsched.dispatch.analysis.totals import Totals
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.outcome import COMPLETED, STATUS, Outcome
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.trace import Trace

PERIODS, FLEET_PERIODS = 60, 480  # the fleet gets shorter ones, so that an outage of minutes shows in a day
MACHINE_SECONDS = {"paid_for": "paid", "in_service": "in_service", "busy": "busy"}
RATES = {"job_rate": "jobs", "attempt_rate": "attempts"}


def break_down(kind: str, streams: Sequence[Trace], totals: Totals, fleet: Fleet, config: RunConfig) -> pd.DataFrame:
    """The table `by_type`, `over_time` or `fleet_over_time` of a run's first recorded stream, or `jobs` of them all.

    `streams` has the recorded jobs. The tables over time show the warm-up, and the others leave it out.
    """
    first = 0 if kind.endswith("over_time") else -(-config.warm_up // config.record_every)

    def recorded(stream: int) -> RecordedStream:
        outcome, details = jax.tree.map(lambda field: field[first:, stream], (totals.outcomes, totals.details or {}))
        jobs = streams[stream].part(first, streams[stream].jobs)
        if "arrival" in details:  # in a closed loop, only the run can tell
            jobs = replace(jobs, arrival=(details["arrival"] - details["arrival"][0]).astype(float))
        return RecordedStream(jobs, outcome, details, config.record_every)

    if kind == "by_type":
        return recorded(0).by_type()
    if kind == "over_time":
        return recorded(0).over_time(fleet)
    if kind == "fleet_over_time":
        return recorded(0).fleet_over_time(totals.timeline or {})
    records = {stream: recorded(stream).records() for stream in range(len(streams))}
    return pd.concat(records, names=["stream", None]).reset_index("stream")


class RecordedStream(NamedTuple):
    """One stream's jobs, and what became of each."""

    jobs: Trace
    outcome: Outcome
    details: dict[str, np.ndarray]  # the event engine's further records, by name
    weight: int = 1  # how many jobs each stands for, where only a sample is recorded

    @property
    def completed(self) -> np.ndarray:
        return np.asarray(self.outcome.status == COMPLETED)

    @property
    def succeeded(self) -> np.ndarray:
        deadline: Any = np.inf if self.jobs.deadline is None else self.jobs.deadline
        return np.asarray(self.outcome.succeeded(deadline))

    def records(self) -> pd.DataFrame:
        jobs, outcome, details, _ = self
        further = {"input_tokens": jobs.input_tokens, "output_tokens": jobs.output_tokens}
        further |= {name: details.get(name) for name in ("attempts", "ttft", "tpot")}
        return pd.DataFrame(
            {
                "job": np.arange(jobs.jobs),
                "arrival": jobs.arrival,
                "type": pd.Categorical.from_codes(jobs.type, list(jobs.types)),
                "length": jobs.length,
                "deadline": np.nan if jobs.deadline is None else jobs.deadline,
                "machine": outcome.machine,
                "status": pd.Categorical.from_codes(outcome.status, STATUS),
                "wait": outcome.wait,
                "execution": outcome.execution,
                "response": np.where(self.completed, outcome.response, np.nan),
                "success": self.succeeded if jobs.has_deadline else np.nan,
            }
        ).assign(**{name: column for name, column in further.items() if column is not None})

    def _grouped(self, group: np.ndarray, count: int) -> pd.DataFrame:
        jobs, completed = np.bincount(group, minlength=count), self.completed
        done = np.bincount(group[completed], minlength=count)
        order = np.argsort(group[completed].astype(np.uint16), kind="stable")
        successes = np.bincount(group[self.succeeded], minlength=count) if self.jobs.has_deadline else np.nan
        table: dict[str, Any] = {
            "jobs": self.weight * jobs,
            "lost": self.weight * (jobs - done),
            "success_rate": successes / np.where(jobs > 0, jobs, np.nan),
        }
        for name, times in ("response", self.outcome.response), ("ttft", self.details.get("ttft")):
            if times is not None:
                parts = np.split(np.asarray(times)[completed][order], done.cumsum()[:-1])
                table[f"mean_{name}"] = [part.mean(dtype=np.float64) if part.size else np.nan for part in parts]
                table[f"p99_{name}"] = [
                    np.quantile(p, 0.99, method="inverted_cdf") if p.size else np.nan for p in parts
                ]
        return pd.DataFrame(table)

    def by_type(self) -> pd.DataFrame:
        table = self._grouped(self.jobs.type, len(self.jobs.types))
        table.insert(0, "type", list(self.jobs.types))
        return table[table["jobs"] > 0]

    def _edges(self, most: int) -> np.ndarray:
        """The edges of up to `most` equal periods, which hold ten jobs or more on average."""
        return np.linspace(0, self.jobs.arrival[-1] or 1.0, min(most, max(self.jobs.jobs // 10, 1)) + 1)

    def over_time(self, fleet: Fleet) -> pd.DataFrame:
        """Jobs count in the period of their arrival.

        `backlog` is the mean number of jobs waiting in a period, and `unfinished` that of those waiting or running.
        """
        arrival, edges = self.jobs.arrival, self._edges(PERIODS)
        count = len(edges) - 1
        period = np.clip(np.searchsorted(edges, arrival, side="right") - 1, 0, count - 1).astype(np.int32)
        table = self._grouped(period, count)
        table.insert(0, "start", edges[:-1])
        table["load"] = self.weight * np.bincount(period, fleet_seconds(self.jobs, fleet), count) / edges[1]

        def mean_jobs(stay: Any) -> np.ndarray:
            job_seconds = np.diff(_time_since(arrival, edges) - _time_since(arrival + stay, edges))
            return self.weight * np.maximum(job_seconds, 0) / edges[1]

        return table.assign(
            backlog=mean_jobs(self.outcome.wait), end=edges[1:], unfinished=mean_jobs(self.outcome.response)
        )

    def fleet_over_time(self, timeline: dict[str, np.ndarray]) -> pd.DataFrame:
        """The mean number of machines paid for, in service and busy, and the jobs and attempts in a second."""
        edges = self._edges(FLEET_PERIODS)
        table = {"start": edges[:-1], "end": edges[1:]}
        for name, so_far in (MACHINE_SECONDS | RATES).items():
            table[name] = np.diff(np.interp(edges, timeline["moment"], timeline[so_far])) / edges[1]
        return pd.DataFrame(table)


def _time_since(events: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """At each moment, the summed time since all earlier events."""
    after = np.searchsorted(moments, events)
    number, total = (np.bincount(after, weights, len(moments) + 1)[:-1].cumsum() for weights in (None, events))
    return number * moments - total
