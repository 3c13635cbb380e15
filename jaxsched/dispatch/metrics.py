"""Running totals and a histogram of responses, so that no run has to keep its jobs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.dynamics import COMPLETED, REJECTED, TIMED_OUT, Outcome
from jaxsched.dispatch.jobs import Job
from jaxsched.dispatch.precision import add_exactly
from jaxsched.runtime.devices import on_cpu
from jaxsched.runtime.native import call_native

# A response's bin is the top bits of its float32: 128 bins for each doubling, from 2**-40 s to 2**56 s.
SHIFT, FIRST_BIN, BINS = 16, (127 - 40) * 128, 96 * 128 + 16
SUMS = ("duration", "work", "wait", "early_wait", "successes", "invalid", "rejected", "timed_out")


class Tally(NamedTuple):
    sums: dict[str, tuple[Array, Array]]  # each stream's value and residue, for each of SUMS
    histogram: Array  # [sections x BINS + 1] of completed jobs; the last cell takes all others


def empty_tally(streams: int, sections: int) -> Tally:
    sums = {name: (jnp.zeros(streams), jnp.zeros(streams)) for name in SUMS}
    return Tally(sums, jnp.zeros(sections * BINS + 1, jnp.int32))


def _add_sums(sums: dict[str, Any], jobs: Job, outcome: Outcome, start: Array, total: Array, machines: Array) -> Any:
    """Step by step with residues, so that the sums are as good as float64 and the same for any block of streams."""

    def add(offset: Array, sums: dict[str, Any]) -> dict[str, Any]:
        job, one = jax.tree.map(lambda field: field[offset], (jobs, outcome))
        wait = one.wait if one.status is None else jnp.where(one.status == COMPLETED, one.wait, 0)
        terms = {
            "duration": job.gap,
            "work": one.execution,
            "wait": wait,
            "early_wait": jnp.where(start + offset < total // 2, wait, 0),
            "successes": one.succeeded(job.deadline),
            "invalid": (one.machine < 0) | (one.machine >= machines),
        }
        if one.status is not None:
            terms |= {"rejected": one.status == REJECTED, "timed_out": one.status == TIMED_OUT}
        return sums | {name: add_exactly(*sums[name], term.astype(jnp.float32)) for name, term in terms.items()}

    return jax.lax.fori_loop(0, jnp.minimum(total - start, len(jobs.gap)), add, sums)


def _count(histogram: Array, cells: Array) -> Array:
    if not on_cpu():
        return histogram.at[cells].add(1, mode="promise_in_bounds")

    # A native loop is three times as fast as the CPU's scatter.
    def count(job: Array, histogram: Array) -> Array:
        cell = jax.lax.dynamic_index_in_dim(cells, job, keepdims=False, allow_negative_indices=False)
        seen = jax.lax.dynamic_slice(histogram, (cell,), (1,), allow_negative_indices=False)
        return jax.lax.dynamic_update_slice(histogram, seen + 1, (cell,), allow_negative_indices=False)

    return jax.lax.fori_loop(0, len(cells), count, histogram)


def add_jobs(
    tally: Tally, jobs: Job, outcome: Outcome, start: Array, total: Array, section: Array, machines: Array
) -> Tally:
    """Add the jobs from step `start` of streams with `total` jobs. A padding stream's `section` is past the last."""
    counted = (start + jnp.arange(len(jobs.gap)) < total)[:, None]
    if outcome.status is not None:
        counted = counted & (outcome.status == COMPLETED)
    bins = jnp.clip((jax.lax.bitcast_convert_type(outcome.response, jnp.int32) >> SHIFT) - FIRST_BIN, 0, BINS - 1)
    spare = len(tally.histogram) - 1
    cells = jnp.where(counted, jnp.minimum(section[None] * BINS + bins, spare), spare)
    return Tally(
        call_native(_add_sums, tally.sums, jobs, outcome, start, total, machines),
        call_native(_count, tally.histogram, cells.ravel(), carried=1),
    )


def bin_edges(bins: np.ndarray) -> np.ndarray:
    """The least response of each bin."""
    return np.where(bins > 0, ((bins + FIRST_BIN) << SHIFT).astype(np.int32).view(np.float32), 0).astype(np.float64)


def quantile(histogram: np.ndarray, share: float) -> np.ndarray:
    """The quantile of each histogram [..., BINS], to within a bin: 0.8%. NaN for an empty one."""
    below = histogram.cumsum(axis=-1)
    rank = share * below[..., -1:]
    bins = np.argmax(below >= np.ceil(rank - 1e-6), axis=-1, keepdims=True)
    inside, upto = np.take_along_axis(histogram, bins, -1), np.take_along_axis(below, bins, -1)
    low, high = bin_edges(bins), np.where(bins > 0, bin_edges(bins + 1), 0)
    value = high - (high - low) * (upto - rank) / np.maximum(inside, 1)
    return np.where(below[..., -1:] > 0, value, np.nan)[..., 0]
