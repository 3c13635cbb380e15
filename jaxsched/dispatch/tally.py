"""All that is counted of one policy's jobs in a block of the FIFO engine's streams, as it grows on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch import metrics
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engines.engine import COMPLETED, Outcome
from jaxsched.dispatch.machines import per_machine
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.jobs import STEPS, Job


class Counting(NamedTuple):
    """What a block's jobs are counted against."""

    jobs: Any  # in a whole stream
    machines: Any
    section: Any  # [streams] which histogram takes the stream's jobs; for padding, one past the last
    response_targets: Any  # [targets] seconds, or None
    wait_targets: Any
    ttft_targets: Any
    tpot_targets: Any
    slot_watts: Any  # [machines] the power that a busy slot adds, or None

    @classmethod
    def of(cls, config: RunConfig, jobs: int, fleet: Fleet, streams: np.ndarray, end: int) -> "Counting":
        """For these `streams`, of which those from `end` on are padding."""
        section = np.where(streams < end, streams % config.histograms, config.histograms).astype(np.int32)
        seconds = config.response_targets, config.wait_targets, config.ttft_targets, config.tpot_targets
        response, wait, ttft, tpot = (np.array(some, np.float32) if some else None for some in seconds)
        watts = None
        if fleet.has_watts:
            idle, busy, slots = (per_machine(fleet, name) for name in ("idle_watts", "busy_watts", "slots"))
            watts = np.resize((busy - idle) / slots, config.width or fleet.machines).astype(np.float32)
        return cls(np.int32(jobs), np.int32(fleet.machines), section, response, wait, ttft, tpot, watts)


class Tally(NamedTuple):
    """The fields are those of `metrics.Totals`."""

    sums: metrics.Sums
    histogram: Array
    wait_histogram: Array | None
    responses_within: Array | None
    waits_within: Array | None

    @classmethod
    def empty(cls, counting: Counting, histograms: int, waits: bool) -> "Tally":
        streams, histogram = len(counting.section), metrics.no_histogram(histograms)
        targets = counting.response_targets, counting.wait_targets
        within = jax.tree.map(lambda seconds: jnp.zeros((len(seconds), streams), jnp.int32), targets)
        sums = metrics.no_sums(streams, energy=counting.slot_watts is not None)
        return cls(sums, histogram, histogram if waits else None, *within)

    def add(self, counting: Counting, jobs: Job, outcomes: Outcome, start: Array) -> "Tally":
        """Count a chunk of `jobs` [steps, streams] that begins with job `start` of its streams."""
        counts = (start + jnp.arange(len(jobs.gap), dtype=jnp.int32) < counting.jobs)[:, None]
        if outcomes.status is not None:
            counts = counts & (outcomes.status == COMPLETED)

        def histogram(so_far: Any, times: Array) -> Any:
            return None if so_far is None else metrics.add_times(so_far, times, counts, counting.section)

        def within(so_far: Any, targets: Any, times: Array) -> Any:
            return None if so_far is None else so_far + metrics.count_within(targets, times, counts)

        return Tally(
            _add_to_sums(self.sums, counting, jobs, outcomes, start),
            histogram(self.histogram, outcomes.response),
            histogram(self.wait_histogram, outcomes.wait),
            within(self.responses_within, counting.response_targets, outcomes.response),
            within(self.waits_within, counting.wait_targets, outcomes.wait),
        )


def _add_to_sums(sums: metrics.Sums, counting: Counting, jobs: Job, outcomes: Outcome, start: Array) -> metrics.Sums:
    """The sums are tidied after every STEPS jobs, so that they round alike however long the chunks are."""
    steps = min(len(jobs.gap), STEPS)

    def add_part(sums: metrics.Sums, part: Any) -> tuple[metrics.Sums, None]:
        first, jobs, outcomes = part
        sums = metrics.add_jobs(sums, jobs, outcomes, first, counting.jobs, counting.machines, counting.slot_watts)
        due = (first + steps) % STEPS == 0
        return jax.tree.map(lambda tidy, untidy: jnp.where(due, tidy, untidy), sums.tidied(), sums), None

    if len(jobs.gap) == steps:
        return add_part(sums, (start, jobs, outcomes))[0]
    parts = jax.tree.map(lambda field: field.reshape(-1, steps, field.shape[1]), (jobs, outcomes))
    return jax.lax.scan(add_part, sums, (start + jnp.arange(0, len(jobs.gap), steps, dtype=jnp.int32), *parts))[0]
