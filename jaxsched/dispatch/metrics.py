"""Running totals and a histogram of responses, so that no run has to keep its jobs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.dynamics import COMPLETED, REJECTED, TIMED_OUT, Outcome
from jaxsched.dispatch.jobs import Job
from jaxsched.dispatch.precision import add_exactly

# A response's bin is the top bits of its float32: 128 bins for each doubling, from 2**-40 s to 2**56 s.
SHIFT, FIRST_BIN, BINS = 16, (127 - 40) * 128, 96 * 128
SUMS = ("duration", "work", "wait", "early_wait", "successes", "rejected", "timed_out", "invalid")


class Tally(NamedTuple):
    sums: Array  # [SUMS, streams]
    residues: Array
    histogram: Array  # [sections x BINS], of completed jobs


def empty_tally(streams: int, sections: int) -> Tally:
    return Tally(*jnp.zeros((2, len(SUMS), streams)), jnp.zeros(sections * BINS, jnp.int32))


def add_jobs(tally: Tally, jobs: Job, outcome: Outcome, index: Array, total: Array, section: Array, machines: Array) -> Tally:
    """Add the jobs at the steps `index` of streams with `total` jobs. A padding stream's `section` is past the last."""
    real = jnp.broadcast_to((index < total)[:, None], outcome.wait.shape)
    status = jnp.full(real.shape, COMPLETED) if outcome.status is None else outcome.status
    completed = real & (status == COMPLETED)
    terms = {
        "duration": jnp.broadcast_to(jobs.gap, real.shape),
        "work": outcome.execution,
        "wait": jnp.where(completed, outcome.wait, 0),
        "early_wait": jnp.where(completed & (index < total // 2)[:, None], outcome.wait, 0),
        "successes": real & outcome.succeeded(jobs.deadline),
        "rejected": real & (status == REJECTED),
        "timed_out": real & (status == TIMED_OUT),
        "invalid": real & ((outcome.machine < 0) | (outcome.machine >= machines)),
    }
    added = jnp.stack([_column_sums(terms[name].astype(jnp.float32)) for name in SUMS])
    bins = jnp.clip((jax.lax.bitcast_convert_type(outcome.response, jnp.int32) >> SHIFT) - FIRST_BIN, 0, BINS - 1)
    cells = jnp.where(completed, section[None] * BINS + bins, len(tally.histogram))
    return Tally(*add_exactly(tally.sums, tally.residues, added), tally.histogram.at[cells.ravel()].add(1, mode="drop"))


def _column_sums(values: Array) -> Array:
    return values.sum(axis=0)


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
