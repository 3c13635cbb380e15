"""What is counted of one stream's jobs as they end, so that no run has to keep them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.analysis.totals import BINS, FIRST_BIN, SHIFT
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, REJECTED, TIMED_OUT, Ended, Outcome
from jaxsched.dispatch.engine.precision import NOUGHT
from jaxsched.dispatch.engine.tables import ZERO, count, put, row_if, table_of, when
from jaxsched.dispatch.policies.policy import ROUNDING

COUNTS = ("jobs", "successes", "rejected", "timed_out", "failed", "early_completed")
TIMES = ("wait", "work", "early_response")
RATIOS = ("bounded_slowdown", "stretch")  # summed like times, for jobs with tasks
SHORT_JOB = 10  # seconds; a bounded slowdown takes no job to be shorter (Feitelson et al., 1997)

Histograms = dict[str, Any]  # [BINS] for each kind of time. Many streams add to the same ones.


class Counting(NamedTuple):
    """Which jobs count, and against what."""

    warm_up: Any  # the first job that does
    halfway: Any  # the first that is not early
    window: Any  # [2] the seconds in which it must arrive
    record_every: Any
    targets: dict[str, Any]  # [targets] seconds, for each kind of time that has some

    @classmethod
    def of(cls, config: RunConfig, jobs: int) -> "Counting":
        seconds = {name: getattr(config, f"{name}_targets") for name in ("response", "wait", "ttft", "tpot")}
        targets = {name: np.array(some, np.float32) for name, some in seconds.items() if some}
        first, halfway = np.int32(config.warm_up), np.int32((config.warm_up + jobs) // 2)
        return cls(first, halfway, np.array(config.window, np.float32), np.int32(config.record_every), targets)


class Sums(NamedTuple):
    counts: dict[str, Any]
    times: dict[str, Any]  # of completed jobs
    within: dict[str, Any]  # [targets] completed jobs

    @classmethod
    def none(cls, counting: Counting, tokens: bool, tasks: bool) -> "Sums":
        return cls(
            dict.fromkeys(COUNTS + ("tpot_jobs",) * tokens, ZERO),
            dict.fromkeys(TIMES + ("ttft", "tpot", "output_tokens") * tokens + RATIOS * tasks, NOUGHT),
            {name: table_of(ZERO, len(seconds)) for name, seconds in counting.targets.items()},
        )


class Record(NamedTuple):
    number: Any
    outcome: Outcome
    details: dict[str, Any]


class Log(NamedTuple):
    """The recorded jobs that have ended in this call, for the host to collect."""

    length: Any
    records: Record  # [rows]

    @classmethod
    def empty(cls, rows: int, attempts: bool, tokens: bool, arrivals: bool) -> "Log":
        time = np.float32(0)
        details = dict.fromkeys(("attempts",) * attempts, ZERO) | dict.fromkeys(("ttft", "tpot") * tokens, time)
        details |= {"arrival": time} if arrivals else {}
        return cls(ZERO, table_of(Record(ZERO, Outcome(ZERO, time, time, ZERO), details), rows))

    @property
    def is_full(self) -> Array:
        return self.length >= len(self.records.number)

    def with_job(self, ended: Ended, times: dict[str, tuple[Array, Array]]) -> "Log":
        details = {name: jnp.where(has_one, seconds, jnp.nan) for name, (seconds, has_one) in times.items()}
        details |= {"attempts": ended.attempts, "arrival": ended.arrival}
        details = {name: details[name] for name in self.records.details}
        return Log(self.length + 1, put(self.records, self.length, Record(ended.number, ended.outcome, details)))


def _times(ended: Ended) -> dict[str, tuple[Array, Array]]:
    """For each kind of time: the job's seconds, and whether it has that time."""
    completed = ended.outcome.status == COMPLETED
    times = {"response": (ended.outcome.response, completed), "wait": (ended.outcome.wait, completed)}
    if ended.ttft is not None and ended.job.output_tokens is not None:
        times |= {"ttft": (ended.ttft, completed), "tpot": (ended.tpot, completed & (ended.job.output_tokens > 1))}
    return times


def bounded_slowdown(response: Array, alone: Array) -> Array:
    return jnp.maximum(response / jnp.maximum(alone, SHORT_JOB), 1)


def _with_time(histogram: Array, seconds: Array, counts: Array) -> Array:
    bin = jnp.clip((lax.bitcast_convert_type(seconds, jnp.int32) >> SHIFT) - FIRST_BIN, 0, BINS - 1)
    return histogram.at[row_if(counts, bin)].add(1, mode="drop", wrap_negative_indices=False)


class Tally(NamedTuple):
    sums: Sums
    histograms: Histograms
    log: Log | None

    def add(self, counting: Counting, recorded: Array, ended: Ended) -> "Tally":
        outcome, own, log = ended.outcome, _times(ended), self.log
        in_window = (ended.arrival >= counting.window[0]) & (ended.arrival < counting.window[1])
        counted = (ended.number >= counting.warm_up) & in_window
        completed = outcome.status == COMPLETED
        early = completed & (ended.number < counting.halfway)
        flags = {
            "jobs": True,
            "successes": outcome.succeeded(ended.job.deadline),
            "rejected": outcome.status == REJECTED,
            "timed_out": outcome.status == TIMED_OUT,
            "failed": outcome.status == FAILED,
            "early_completed": early,
            "tpot_jobs": own["tpot"][1] if "tpot" in own else False,
        }
        times = own | {"work": (outcome.execution, completed), "early_response": (outcome.response, early)}
        if ended.job.output_tokens is not None:
            times["output_tokens"] = ended.job.output_tokens.astype(jnp.float32), completed
        if (path := ended.critical_path) is not None:
            times["bounded_slowdown"] = bounded_slowdown(outcome.response, path), completed
            times["stretch"] = jnp.where(path > 0, outcome.response / path, 1), completed
        times = {name: (seconds, has_one & counted) for name, (seconds, has_one) in times.items()}

        def within(name: str) -> Array:
            seconds, counts = times[name]
            return (seconds <= counting.targets[name] * ROUNDING) & counts

        sums = Sums(
            {name: jobs + count(flags[name] & counted) for name, jobs in self.sums.counts.items()},
            {
                name: total.summed(jnp.where(times[name][1], times[name][0], 0))
                for name, total in self.sums.times.items()
            },
            {name: jobs + within(name) for name, jobs in self.sums.within.items()},
        )
        if log:

            def record(log: Log) -> Log:
                due = lax.rem(ended.number, counting.record_every) == 0
                return when(due, lambda log: log.with_job(ended, own), log)

            log = when(recorded, record, log)
        return Tally(sums, {name: _with_time(old, *times[name]) for name, old in self.histograms.items()}, log)
