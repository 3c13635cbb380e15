"""Running totals and histograms of a run's jobs, so that no run has to keep them."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.engines.engine import COMPLETED, REJECTED, ROUNDING, TIMED_OUT, Outcome
from jaxsched.dispatch.machines import per_machine
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.precision import add_exactly, add_small
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.runtime import loops
from jaxsched.runtime.native import call_native
from jaxsched.runtime.tables import count_into

# A time's bin is the top bits of its float32: 128 bins for each doubling, from 2**-40 s to 2**56 s.
# Histograms are padded by 16 bins to avoid cache conflicts.
SHIFT, FIRST_BIN, BINS = 16, (127 - 40) * 128, 96 * 128 + 16
UNCOUNTED = 2**30


class Totals(NamedTuple):
    """One policy's run on some streams, on the host. Histograms and counts within targets are of completed jobs.

    `sums` has the `jobs` that count and, of those, the `successes` and the `rejected`, `timed_out` and `failed`; the
    `wait` and the `work` of the completed ones; `early_completed` and `early_response`, of the first half of the jobs;
    and the `retries`. `duration` runs to the last arrival, and `drain` from there until the fleet is idle. In that time
    `busy` and `slot_seconds` are the slot-seconds used and paid for, beside `machine_seconds`, `cost` in hours x price
    and `energy` in joules. On llm machines there are also `ttft`, `tpot`, the `tpot_jobs` that have one, and the
    attempts that were `too_large`. None of them includes the warm-up.
    """

    sums: dict[str, np.ndarray]  # [streams]
    histogram: np.ndarray  # [sections, BINS] of responses
    outcomes: Any  # [jobs, recorded streams]
    wait_histogram: np.ndarray | None = None  # [sections, BINS]
    responses_within: np.ndarray | None = None  # [targets, streams]
    waits_within: np.ndarray | None = None  # [targets, streams]
    ttft_histogram: np.ndarray | None = None  # this and the next three on llm machines
    tpot_histogram: np.ndarray | None = None
    ttfts_within: np.ndarray | None = None
    tpots_within: np.ndarray | None = None
    details: dict[str, np.ndarray] | None = None  # [jobs, recorded streams] what else the event engine knows of a job
    timeline: dict[str, np.ndarray] | None = None  # [samples] sums from the start of stream 0, by the names in SAMPLED


HISTOGRAMS = ("histogram", "wait_histogram", "ttft_histogram", "tpot_histogram")  # the fields that streams share


class Counts(NamedTuple):
    """One policy's jobs so far, summed over streams, while a run goes on."""

    ended: int  # whose fate is known, lost ones included
    lost: int
    successes: int
    responses_within: np.ndarray | None  # [targets]
    waits_within: np.ndarray | None  # [targets]
    ttfts_within: np.ndarray | None = None
    tpots_within: np.ndarray | None = None
    tpot_jobs: int | None = None  # completed with more than one output token


class Sums(NamedTuple):
    """For each stream. Times are a value and its residue, which makes them as good as float64."""

    duration: tuple[Array, Array]
    work: tuple[Array, Array]  # the executions of completed jobs
    wait: tuple[Array, Array]  # of completed jobs
    early_wait: Array  # `wait` of the first half of the jobs
    successes: Array
    rejected: Array
    timed_out: Array
    invalid: Array  # choices of a machine that does not exist
    busy_energy: tuple[Array, Array] | None  # joules beyond what idle machines draw

    def tidied(self) -> "Sums":
        """With the residues that `add_jobs` lets grow moved into the values."""
        times = {name: pair for name, pair in self._asdict().items() if isinstance(pair, tuple)}
        tidy: dict[str, Any] = {name: add_exactly(x, jnp.zeros_like(x), rest) for name, (x, rest) in times.items()}
        return self._replace(**tidy)

    def on_host(self) -> dict[str, np.ndarray]:
        parts = {name: [np.asarray(leaf) for leaf in jax.tree.leaves(x)] for name, x in self._asdict().items()}
        return {name: np.array(leaves, np.float64).sum(axis=0) for name, leaves in parts.items() if leaves}


def with_usage(sums: dict[str, np.ndarray], fleet: Fleet) -> dict[str, np.ndarray]:
    """Add what an engine has not counted because it follows from the run's length, when all machines are always paid.

    `busy` and `slot_seconds` are the slot-seconds used and paid for, `cost` is hours x price, and `energy` is joules.
    """
    sums, seconds = dict(sums), sums["duration"] + sums["drain"]
    if "busy_energy" in sums:
        sums["energy"] = sums.pop("busy_energy") + seconds * per_machine(fleet, "idle_watts").sum()
    cost = sums.pop("price_seconds", seconds * fleet.price) / 3600
    fixed = {"slot_seconds": seconds * per_machine(fleet, "slots").sum(), "machine_seconds": seconds * fleet.machines}
    return {"busy": sums["work"], "failed": 0 * seconds, "retries": 0 * seconds, "cost": cost, **fixed, **sums}


def no_sums(streams: int, energy: bool) -> Sums:
    real, whole = jnp.zeros(streams, jnp.float32), jnp.zeros(streams, jnp.int32)
    time = real, real
    return Sums(time, time, time, real, whole, whole, whole, whole, time if energy else None)


def add_jobs(
    sums: Sums, jobs: Job, outcomes: Outcome, start: ArrayLike, total: ArrayLike, machines: ArrayLike, slot_watts: Any
) -> Sums:
    """Add `jobs` [steps, streams], from job `start` of streams of `total` jobs. Steps past the end are padding.

    `slot_watts` [machines] is the power that a busy slot adds, or None.
    """

    def add_job(given: Any, sums: Sums, row: tuple[Array, Array, Array, Outcome, Any]) -> tuple[Sums, None]:
        (total, halfway, machines), (index, gap, deadline, outcome, joules) = given, row
        real = index < total
        completed = real if outcome.status is None else real & (outcome.status == COMPLETED)

        def counted(count: Array, flag: Array) -> Array:
            return count + (real & flag).astype(jnp.int32)

        sums = sums._replace(
            duration=add_small(*sums.duration, jnp.where(real, gap, 0)),  # the mask keeps all sums in one kernel
            work=add_small(*sums.work, outcome.execution),
            wait=add_small(*sums.wait, jnp.where(completed, outcome.wait, 0)),
            early_wait=jnp.where(index == halfway, sums.wait[0], sums.early_wait),
            busy_energy=sums.busy_energy and add_small(*sums.busy_energy, joules),
            successes=counted(sums.successes, outcome.succeeded(deadline)),
            invalid=counted(sums.invalid, (outcome.machine < 0) | (outcome.machine >= machines)),
        )
        if outcome.status is not None:
            sums = sums._replace(
                rejected=counted(sums.rejected, outcome.status == REJECTED),
                timed_out=counted(sums.timed_out, outcome.status == TIMED_OUT),
            )
        return sums, None

    joules = None if slot_watts is None else outcomes.execution * slot_watts[outcomes.machine]
    rows = start + jnp.arange(len(jobs.gap), dtype=jnp.int32), jobs.gap, jobs.deadline, outcomes, joules
    given = jnp.asarray(total), jnp.asarray(total) // 2, jnp.asarray(machines)
    fused = partial(loops.scan_fused, add_job, fused=32, in_a_turn=64)
    return loops.scan(add_job, sums, given, rows, accelerator=fused)[0]  # type: ignore[no-any-return]


def no_histogram(sections: int) -> Array:
    """[sections x BINS + 1]: the last cell takes the jobs that do not count."""
    return jnp.zeros(sections * BINS + 1, jnp.int32)


def add_times(histogram: Array, times: Array, counts: Array, section: Array) -> Array:
    """Add `times` [steps, streams] where `counts`, each stream in its `section`; padding's is past the last."""
    bins = jnp.clip((jax.lax.bitcast_convert_type(times, jnp.int32) >> SHIFT) - FIRST_BIN, 0, BINS - 1)
    return call_native(count_into, histogram, jnp.where(counts, section[None] * BINS + bins, UNCOUNTED), carried=1)


def count_within(targets: Array, times: Array, counts: Array) -> Array:
    """[targets, streams] How many of `times` [steps, streams], where `counts`, are within each of the `targets`."""
    return ((times[None] <= targets[:, None, None] * ROUNDING) & counts[None]).sum(axis=1, dtype=jnp.int32)


def bin_edges(bins: np.ndarray) -> np.ndarray:
    """The least time of each bin."""
    return np.where(bins > 0, ((bins + FIRST_BIN) << SHIFT).astype(np.int32).view(np.float32), 0).astype(np.float64)


def quantile(histogram: np.ndarray, share: float) -> np.ndarray:
    """The quantile of each histogram [..., BINS], to within a bin: 0.8%. NaN for an empty one."""
    used = np.flatnonzero(histogram.reshape(-1, BINS).max(axis=0))
    first, last = (used[0], used[-1]) if used.size else (0, 0)
    histogram = histogram[..., first : last + 1]
    below = histogram.cumsum(axis=-1)
    rank = share * below[..., -1:]
    bins = np.argmax(below >= np.ceil(rank - 1e-6), axis=-1, keepdims=True)
    inside, upto = np.take_along_axis(histogram, bins, -1), np.take_along_axis(below, bins, -1)
    low, high = bin_edges(first + bins), np.where(first + bins > 0, bin_edges(first + bins + 1), 0)
    value = high - (high - low) * (upto - rank) / np.maximum(inside, 1)
    return np.where(below[..., -1:] > 0, value, np.nan)[..., 0]
