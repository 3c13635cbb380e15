"""The most jobs that identical machines can finish in time, when the others may be turned away.

`optimum` finds that number, and gives up where it would be slow. `by_overlap` and `by_work` are upper bounds that
are always quick. Times are positive float64 seconds, and jobs are in order of arrival.
"""

from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

# A search gives up once it has compared more pairs of states than this, plus so many for each job that it has placed.
PAIRS, PAIRS_PER_JOB = 50_000_000, 1000
PAIRS_PER_STATE = 30  # what making and sorting a state costs
PAIRS_AT_ONCE = 2**16
MOST_STATES = 256
MOST_MACHINES = 16


class Windows(NamedTuple):
    """Jobs that are each in time if they start on arrival."""

    arrival: np.ndarray
    latest_start: np.ndarray
    execution: np.ndarray

    def take(self, rows: np.ndarray) -> "Windows":
        return Windows(*(column[rows] for column in self))


class _States(NamedTuple):
    """Partial schedules of many runs of jobs at once."""

    job: np.ndarray  # the next one to place, which also tells the runs apart
    on_time: np.ndarray  # jobs placed so far
    free: np.ndarray  # [states, machines]: when each machine falls free, in rising order

    def take(self, rows: np.ndarray) -> "_States":
        return _States(*(column.take(rows, axis=0) for column in self))


def _place(states: _States, jobs: Windows, reach: np.ndarray) -> _States:
    """Every way to go on: the next job is turned away, or joins a machine on which it is in time."""
    job, on_time, free = states
    options = free <= jobs.latest_start[job, None]
    options[:, 1:] &= free[:, 1:] > free[:, :-1]  # machines that fall free together are alike
    parent, machine = np.nonzero(options)
    placed, finish = states.take(parent), free[parent, machine] + jobs.execution[job[parent]]
    # A machine is of no use before the first job that it could serve arrives. Saying so makes many schedules equal.
    useful = np.minimum(np.searchsorted(reach, finish), len(reach) - 1)
    placed.free[np.arange(len(parent)), machine] = np.maximum(finish, jobs.arrival[useful])
    placed.free.sort(axis=1)
    return _States(np.r_[placed.job, job] + 1, np.r_[placed.on_time + 1, on_time], np.concatenate([placed.free, free]))


def _ranks(job: np.ndarray) -> np.ndarray:
    """Each state's place among those of its run, which lie together."""
    places = np.arange(len(job))
    return places - np.maximum.accumulate(places * (np.diff(job, prepend=-1) != 0))


def _all_pairs(ranks: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Every state with each one before it in its run, a cache's worth at a time."""
    before = np.r_[0, ranks.cumsum()]
    edges = np.searchsorted(before, np.arange(0, before[-1], PAIRS_AT_ONCE))
    for first, end in pairwise([*edges, len(ranks)]):
        rows, counts = np.arange(first, end), ranks[first:end]
        yield np.repeat(rows - before[rows + 1], counts) + np.arange(before[first], before[end]), rows.repeat(counts)


def _unbeaten(states: _States, pairs: Iterable[tuple[np.ndarray, np.ndarray]], horizon: np.ndarray) -> _States:
    """Drop the second state of a pair if it can end with no more jobs in time than the first, which is not behind.

    That is so if none of the first one's machines falls free later. For each job that it leads by, it may also count
    one machine as idle, provided that it falls free by `horizon`, the soonest finish of any job still to come: it
    turns away the first job that the other state puts there, and is ready for the second.
    """
    count, machines = states.free.shape
    free, keep = np.ascontiguousarray(states.free.T), np.ones(count, bool)
    soon = free <= horizon[states.job]
    credited = np.empty((machines, machines + 1, count))  # by the number of machines that count as idle
    credited[:, 0] = free
    credited[0, 1:] = np.where(soon[0], 0, free[0])
    for machine in range(1, machines):
        credited[machine, 1:] = np.where(soon[machine], credited[machine - 1, :-1], free[machine])
    for first, second in pairs:
        first = first + count * np.minimum(states.on_time.take(first) - states.on_time.take(second), machines)
        for own, other in zip(credited, free, strict=True):
            holds = np.flatnonzero(own.take(first) <= other.take(second))
            first, second = first.take(holds), second.take(holds)
        keep[second] = False
    return states.take(np.flatnonzero(keep))


def _thinned(states: _States, jobs: Windows, horizon: np.ndarray) -> _States:
    """Sorted best first, without those that the best of their run or the one before beats, which are most."""
    np.maximum(states.free, jobs.arrival[states.job, None], out=states.free)
    states = states.take(np.lexsort((states.free.sum(axis=1), -states.on_time, states.job)))
    ranks = _ranks(states.job)
    others = np.flatnonzero(ranks)
    return _unbeaten(states, [(others - ranks[others], others), (others - 1, others)], horizon)


def _search(
    jobs: Windows, machines: int, starts: np.ndarray, chosen: np.ndarray, rounding: np.ufunc
) -> tuple[np.ndarray, np.ndarray] | None:
    """The most jobs in time in the `chosen` runs, and whether each was rounded; or None if that would be slow.

    A run with more than `MOST_STATES` has its free times rounded until enough of them are equal. Rounded down they
    give an upper bound, and rounded up a schedule that can be carried out.
    """
    run_of = np.searchsorted(starts, np.arange(len(jobs.arrival)), side="right") - 1
    ends, most, rounded = np.r_[starts[1:], len(run_of)], np.zeros(len(starts), int), np.zeros(len(starts), bool)
    reach = np.maximum.accumulate(jobs.latest_start)
    horizon = np.minimum.accumulate((jobs.arrival + jobs.execution)[::-1])[::-1]
    finest, allowance = max(float(np.mean(jobs.latest_start - jobs.arrival)) / 128, 1e-12), PAIRS
    idle = np.repeat(jobs.arrival[starts[chosen], None], machines, axis=1)
    states = _States(starts[chosen], np.zeros(len(chosen), int), idle)
    while len(states.job):
        states = _place(states, jobs, reach)
        run = run_of[states.job - 1]
        ended = states.job == ends[run]
        np.maximum.at(most, run[ended], states.on_time[ended])
        states, grid = _thinned(states.take(np.flatnonzero(~ended)), jobs, horizon), finest
        while len(crowded := states.job[(ranks := _ranks(states.job)) == MOST_STATES]):
            rows, rounded[run_of[crowded]] = np.isin(states.job, crowded), True
            states.free[rows] = grid * rounding(states.free[rows] / grid)
            allowance -= PAIRS_PER_STATE * int(rows.sum())
            states, grid = _thinned(states, jobs, horizon), 2 * grid
        allowance += int(np.where(ranks, -ranks - PAIRS_PER_STATE, PAIRS_PER_JOB).sum())
        if allowance < 0:
            return None
        states = _unbeaten(states, _all_pairs(ranks), horizon)
    return most[chosen], rounded[chosen]


def optimum(jobs: Windows, machines: int, starts: np.ndarray) -> np.ndarray | None:
    """[2, runs] The jobs in time that some schedule reaches, and that none passes; or None if that is slow to find.

    Each machine serves its jobs in order of arrival. A run begins at one of the rising indices `starts`, with idle
    machines. This is a dynamic program over the machines' sorted free times, which keeps only the partial schedules
    that no other beats. The two numbers differ only if a run had to be rounded.
    """
    above = _search(jobs, machines, starts, np.arange(len(starts)), np.floor) if machines <= MOST_MACHINES else None
    if above is None:
        return None
    most, rounded = above
    below, reached = _search(jobs, machines, starts, np.flatnonzero(rounded), np.ceil), most.copy()
    reached[rounded] = below[0] if below else 0
    return np.array([reached, most])


def by_overlap(jobs: Windows, machines: int) -> int:
    """A job that is in time surely runs from its latest start to its earliest finish, and needs a machine then.

    Whenever more of those spans overlap than there are machines, it is best to give up the one that ends last.
    """
    finish = jobs.arrival + jobs.execution
    pinned = np.flatnonzero(jobs.latest_start < finish)
    pinned = pinned[np.argsort(jobs.latest_start[pinned])]
    lost = 0
    running: list[float] = []
    for begin, end in zip(jobs.latest_start[pinned].tolist(), finish[pinned].tolist(), strict=True):
        del running[: bisect_right(running, begin)]
        insort(running, end)
        if len(running) > machines:
            running.pop()
            lost += 1
    return len(finish) - lost


def by_work(arrival: np.ndarray, due: np.ndarray, work: np.ndarray, capacity: float) -> int:
    """Of consecutive jobs, no more are in time than the smallest that fit between the first arrival and the last `due`.

    `capacity` is the work done in a second. Blocks double in size, and each is also bounded by the sum of its halves.
    """
    padding = (0, 2 ** (len(work) - 1).bit_length() - len(work))
    first, last = np.pad(arrival, padding, constant_values=np.inf), np.pad(due, padding, constant_values=-np.inf)
    sizes = np.pad(work, padding, constant_values=np.inf)[:, None]
    most = np.isfinite(sizes).sum(axis=1)
    while len(most) > 1:
        first, last = first[::2], np.maximum(last[::2], last[1::2])
        sizes = np.sort(sizes.reshape(len(first), -1), axis=1)
        fitting = (sizes.cumsum(axis=1) <= capacity * (last - first)[:, None]).sum(axis=1)
        most = np.minimum(most[::2] + most[1::2], fitting)
    return int(most[0])
