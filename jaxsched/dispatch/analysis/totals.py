"""What a run reports of its jobs: sums, counts and histograms, and the quantiles of those."""

from typing import Any, NamedTuple

import numpy as np

# A time's bin is the top bits of its float32: 128 bins for each doubling, from 2**-40 s to 2**56 s.
# Histograms are padded by 16 bins to avoid cache conflicts.
SHIFT, FIRST_BIN, BINS = 16, (127 - 40) * 128, 96 * 128 + 16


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
    schedule: Any = None  # [recorded tasks] outcomes in stream 0, with waits from their jobs' arrivals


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
