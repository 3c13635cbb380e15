"""The work in logged response times, which also hold the time that a request waited or shared a core.

Every function takes the times at which the requests of one server reached it and ended.
"""

from typing import NamedTuple

import numpy as np


class Service(NamedTuple):
    """How a server treats its requests. With neither limit, a response time is all work."""

    workers: int | None = None  # requests that run at once; the others wait in order of arrival
    cores: int | None = None  # requests that run at full speed; more than this many share the cores equally

    def __str__(self) -> str:
        limits = zip(self, ("FIFO worker", "shared core"), strict=True)
        return " on ".join(f"{count} {noun}{'s' * (count > 1)}" for count, noun in limits if count) or "no limit"


class Recovered(NamedTuple):
    work: np.ndarray
    last_speed: np.ndarray  # the share of a core that each request had when it ended
    misfit: np.ndarray  # the seconds by which its times contradict a queue in order of arrival


def in_flight(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """How many earlier requests are unfinished when each one starts."""
    earlier = np.empty(len(start), np.int64)
    earlier[np.argsort(start, kind="stable")] = np.arange(len(start))
    return np.maximum(earlier - np.searchsorted(np.sort(end), start, "right"), 0)


def _leave_queue(start: np.ndarray, end: np.ndarray, workers: int, tick: float) -> tuple[np.ndarray, np.ndarray]:
    """When each request got a worker, and its misfit.

    The n-th request to get one does so at the n-th arrival or at end number n - workers, whichever is later. A log's
    rounding can swap two close arrivals, so a request that ended before its turn takes the last turn before its end.
    """
    order = np.lexsort((end, start))
    arrivals, ends = start[order], end[order]
    turns = np.maximum(arrivals, np.concatenate([np.full(workers, -np.inf), np.sort(end)])[: len(end)])
    others_ended = np.searchsorted(np.sort(end), ends + tick, "right") - 1
    place = np.minimum(np.arange(len(end)), others_ended + workers - 0.5)
    place[place % 1 > 0] -= 1  # ahead of the request whose turn that was
    served = order[np.argsort(place, kind="stable")]
    began, misfit = np.empty(len(end)), np.empty(len(end))
    began[served], misfit[served] = turns, np.maximum(start[served] - arrivals, turns - end[served])
    return np.clip(began, start, end), misfit


def _core_time(start: np.ndarray, end: np.ndarray, cores: int) -> tuple[np.ndarray, np.ndarray]:
    """Each request's speed, min(1, cores / requests running), integrated over its stay; and its value at the end."""
    times = np.concatenate([end, start])  # an end comes before the start of the request that takes its worker
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.where(order < len(end), -1, 1))[:-1]
    speed_until, progress = np.ones(len(times)), np.zeros(len(times))
    speed_until[order[1:]] = speeds = cores / np.maximum(running, cores)
    progress[order[1:]] = np.cumsum(speeds * np.diff(times[order]))
    return progress[: len(end)] - progress[len(end) :], speed_until[: len(end)]


def recover(start: np.ndarray, end: np.ndarray, service: Service, tick: float = 0) -> Recovered:
    """The seconds that each request would have taken alone on its server. `tick` is the times' resolution."""
    began, misfit = start, np.zeros(len(end))
    if service.workers:
        began, misfit = _leave_queue(start, end, service.workers, tick + 1e-9)
    work, last_speed = _core_time(began, end, service.cores) if service.cores else (end - began, np.ones(len(end)))
    return Recovered(work, last_speed, misfit)


def with_remainders(work: np.ndarray, cut_short: np.ndarray) -> np.ndarray:
    """The work, where each request that was `cut_short` gets the mean of the whole ones that are longer, if any are."""
    whole = np.sort(work[~cut_short])
    first_longer = np.searchsorted(whole, work, "right")
    sums, counts = np.append(whole[::-1].cumsum()[::-1], 0)[first_longer], len(whole) - first_longer
    return np.where(cut_short & (counts > 0), sums / np.maximum(counts, 1), work)
