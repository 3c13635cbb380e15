"""The highest success rate that any policy could reach on given streams, even one that knew the future.

Late jobs are taken to use no machine, which can only help the others. docs/policies.md has the method and its limits.
"""

import math
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from jaxsched.dispatch.analysis import on_time
from jaxsched.dispatch.analysis.on_time import Windows
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.machines import per_machine, slowdowns
from jaxsched.dispatch.policies.policy import ROUNDING
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import STEPS
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError

MAX_JOBS = 4_000_000  # in all streams together
MAX_KINDS = 16  # of machines; more are pooled into one
LONGEST_RUN = 8192  # jobs; the dynamic program cuts a longer busy period, and starts each part with idle machines
EXTRA_JOBS = 100_000  # how many jobs, beyond twice their number, are run to try the choices between kinds of machines
LARGEST_EXCESS = 0.01  # with more, the bound is called a relaxation
MARGIN = ROUNDING * (1 + 1e-6)  # time limits are this much longer here, to cover the simulator's float32


class SuccessBound(NamedTuple):
    shares: np.ndarray  # [streams]: no policy meets a larger share of the deadlines
    # The most by which their mean exceeds that of the best schedule that may turn late jobs away. None if not known.
    excess: float | None

    @property
    def exact(self) -> bool:
        return self.excess == 0

    @property
    def note(self) -> str:
        """A sentence for a report."""
        if self.excess is None:
            return "No policy can pass the bound, but here it is a relaxation: even the best schedule may be far below."
        near = f"at most {math.ceil(1e4 * self.excess) / 100:g} points above " if self.excess else ""
        return f"The bound is {near}the success rate of the best schedule that knows the future and drops late jobs."


class _Jobs(NamedTuple):
    """The jobs of all streams on one clock, and the kinds of machines that they may run on."""

    stream: np.ndarray
    arrival: np.ndarray
    latest_start: np.ndarray  # [kinds, jobs]; before the arrival where the job cannot be in time
    execution: np.ndarray  # [kinds, jobs]
    slots: np.ndarray  # [kinds]
    speed: np.ndarray  # [kinds]

    @property
    def fits(self) -> np.ndarray:
        return self.latest_start >= self.arrival

    @property
    def due(self) -> np.ndarray:
        return (self.latest_start + self.execution).max(axis=0, where=self.fits, initial=0)

    def take(self, rows: np.ndarray | slice) -> "_Jobs":
        return _Jobs._make([*(column[..., rows] for column in self[:4]), self.slots, self.speed])

    def on(self, kind: int) -> Windows:
        return Windows(self.arrival, self.latest_start[kind], self.execution[kind])


def _drawn(source: Workload | Trace, streams: int, seed: int) -> list[np.ndarray]:
    """Gap, length, type and deadline, as the simulator gets them: [streams, jobs] each."""
    steps = min(STEPS, source.jobs) if streams > STEPS else STEPS
    chunks = [source.draw(seed, np.arange(streams, dtype=np.int32), i, steps) for i in range(0, source.jobs, steps)]
    columns = (np.concatenate([chunk[field] for chunk in chunks])[: source.jobs] for field in range(4))
    return [np.broadcast_to(column, (source.jobs, streams)).T for column in columns]


def _kinds(fleet: Fleet, source: Workload | Trace) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pace [kinds, job types], slots and speed. Machines are of one kind if they run every job equally fast."""
    speed, slots = per_machine(fleet, "speed"), per_machine(fleet, "slots")
    pace, first, kind = np.unique(
        (slowdowns(fleet, source.types) / speed).T, axis=0, return_index=True, return_inverse=True
    )
    if len(pace) > MAX_KINDS:
        return pace.min(axis=0, keepdims=True), slots.sum(keepdims=True), np.ones(1)
    return pace, np.bincount(kind.ravel(), slots).astype(int), speed[first]


def _quiet_starts(arrival: np.ndarray, due: np.ndarray) -> np.ndarray:
    """The jobs before whose arrival every earlier one has finished, if it was in time."""
    return np.flatnonzero(np.r_[True, arrival[1:] >= np.maximum.accumulate(due)[:-1]])


def _variants(jobs: _Jobs, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """A copy of each busy period for each way to deal its jobs out to kinds of machines, or None if there are many.

    Returns the job, the kind of machine and the number of the copy, for every job of every copy.
    """
    fits, ends = jobs.fits, np.r_[starts[1:], len(jobs.arrival)]
    ways = 2 ** np.minimum(np.add.reduceat(np.log2(fits.sum(axis=0)), starts), 60)
    if ways @ (ends - starts) > 2 * len(jobs.arrival) + EXTRA_JOBS:
        return None
    period = np.repeat(np.arange(len(starts)), ends - starts)
    rows, kinds, sizes = [np.arange(len(period))], [fits.argmax(axis=0)], (ends - starts).tolist()
    for first, end in zip(starts[ways > 1], ends[ways > 1], strict=True):
        free = first + np.flatnonzero(fits[:, first:end].sum(axis=0) > 1)
        _, *others = product(*(np.flatnonzero(fits[:, job]) for job in free))
        dealt = np.tile(kinds[0][first:end], (len(others), 1))
        dealt[:, free - first] = others
        rows.append(np.tile(np.arange(first, end), len(others)))
        kinds.append(dealt.ravel())
        sizes += [end - first] * len(others)
    return np.concatenate(rows), np.concatenate(kinds), np.repeat(np.arange(len(sizes)), sizes)


def _optimum(jobs: _Jobs, streams: int) -> np.ndarray | None:
    """[2, streams] The jobs in time that some schedule reaches, and that none passes; None if that is slow to find."""
    starts = _quiet_starts(jobs.arrival, jobs.due)
    if (variants := _variants(jobs, starts)) is None:
        return None
    rows, kinds, copy = variants
    copies, firsts = jobs.take(rows), np.flatnonzero(np.diff(copy, prepend=-1))
    spans = np.maximum.reduceat(copies.due, firsts) - copies.arrival[firsts]
    shift = (1 + spans.cumsum() - spans - copies.arrival[firsts])[copy]  # one copy after another
    most = np.zeros((len(firsts), 2))
    for kind in np.unique(kinds):
        own = np.flatnonzero(kinds == kind)
        arrival, latest_start, execution = copies.on(kind).take(own)
        arrival, latest_start = arrival + shift[own], latest_start + shift[own]
        runs = np.union1d(_quiet_starts(arrival, latest_start + execution), np.flatnonzero(np.diff(copy[own])) + 1)
        lengths = np.diff(runs, append=len(own))
        cut = np.flatnonzero((np.arange(len(own)) - np.repeat(runs, lengths)) % LONGEST_RUN == 0)
        found = on_time.optimum(Windows(arrival, latest_start, execution), int(jobs.slots[kind]), cut)
        if found is None:
            return None
        found[0, :-1] *= np.isin(cut[1:], runs)  # the schedule before a cut may be in the way of the one after it
        np.add.at(most, copy[own[cut]], found.T)
    best = np.zeros((len(starts), 2))
    np.maximum.at(best, np.searchsorted(starts, rows[firsts]), most)
    return np.array([np.bincount(jobs.stream[starts], column, streams) for column in best.T])


def _relaxed(jobs: _Jobs) -> int:
    """An upper bound for one stream: the lower of those for all machines together and for each kind apart."""

    def most(windows: Windows, due: np.ndarray, work: np.ndarray, slots: int, capacity: float) -> int:
        if len(work) <= slots:
            return len(work)
        return min(on_time.by_overlap(windows, slots), on_time.by_work(windows.arrival, due, work, capacity))

    fits, due = jobs.fits, jobs.due
    work = (jobs.execution * jobs.speed[:, None]).min(axis=0)
    fastest = Windows(jobs.arrival, jobs.latest_start.max(axis=0), jobs.execution.min(axis=0))
    together = most(fastest, due, work, int(jobs.slots.sum()), float(jobs.slots @ jobs.speed))
    tied = fits & (fits.sum(axis=0) == 1)  # the jobs that only this kind can serve in time
    apart = len(due) - int(tied.sum())
    for kind, own in enumerate(tied):
        windows, slots = jobs.on(kind).take(own), int(jobs.slots[kind])
        apart += most(windows, due[own], windows.execution, slots, slots)
    return min(together, apart)


def success_bound(
    source: Workload | Trace, fleet: Fleet, streams: int = 64, seed: int = 0, warm_up: int = 0
) -> SuccessBound:
    """A ceiling on the success rate of every policy, for each of the streams that `compare` runs with this seed.

    The streams of a trace are all alike, so a trace gives one share. Raises `InputError` if the jobs have no deadline,
    or are more than `MAX_JOBS`, or the fleet needs the event engine.
    """
    if fleet.needs_events:
        raise InputError(
            "--bound is worked out for FIFO machines that are always up, so it does not apply to a fleet with another "
            "discipline, max_jobs, priorities, outages, a client or autoscaling"
        )
    streams = 1 if isinstance(source, Trace) else streams
    if not source.has_deadline:
        raise InputError("--bound limits the success rate, which needs a deadline; give one with --deadline")
    if streams * source.jobs > MAX_JOBS:
        fewer = "take a part of the log with --window" if isinstance(source, Trace) else "lower --streams or --jobs"
        raise InputError(f"--bound takes at most {MAX_JOBS:,} jobs in all, not {streams * source.jobs:,}; {fewer}")
    gap, length, job_type, deadline = (column[:, warm_up:] for column in _drawn(source, streams, seed))
    counted = source.jobs - warm_up  # without the jobs of a warm-up, the others can only fare better
    limited = np.isfinite(deadline)
    limit = np.where(limited, deadline, 0).astype(float) * MARGIN
    gap = np.minimum(gap, limit.max())  # a longer pause changes nothing, and would cost digits
    gap[:, 0] = 2 * limit.max()
    arrival = gap.cumsum()

    pace, slots, speed = _kinds(fleet, source)
    execution = length.ravel() * pace[:, job_type.ravel()]
    patience = 0 if fleet.queue_limit == 0 else np.inf if fleet.timeout is None else fleet.timeout
    slack = np.minimum(limit.ravel() - execution, patience + (MARGIN - 1) * limit.ravel())
    stream = np.repeat(np.arange(streams), counted)
    jobs = _Jobs(stream, arrival, np.where(slack >= 0, arrival + slack, -np.inf), execution, slots, speed)

    # A job without a deadline, or with no length and no time, is counted as a success and takes no machine.
    given = ~limited | ((limit == 0) & (length == 0))
    jobs = jobs.take(np.flatnonzero(jobs.fits.any(axis=0) & ~given.ravel()))
    found = _optimum(jobs, streams) if len(jobs.stream) else np.zeros((2, streams))
    if found is None:
        edges = np.searchsorted(jobs.stream, np.arange(streams + 1))
        most = np.array([_relaxed(jobs.take(slice(*ends))) for ends in pairwise(edges)])
        return SuccessBound((most + given.sum(axis=1)) / counted, None)
    reached, shares = found[0] / counted, (found[1] + given.sum(axis=1)) / counted
    excess = float(np.mean(shares - reached))
    # A policy cannot choose a job's slot, and the schedules here know no queue limit but 0.
    modelled = fleet.most_slots == 1 and not fleet.queue_limit and len(fleet.groups) <= MAX_KINDS
    return SuccessBound(shares, excess if modelled and excess < LARGEST_EXCESS else None)
