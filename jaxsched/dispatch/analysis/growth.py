"""Whether a run's queues had settled, or were still growing when it ended."""

import numpy as np

from jaxsched.dispatch.analysis.load import bounds_waits, is_overloaded, least_load, offered_load
from jaxsched.dispatch.analysis.totals import Totals
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.operations import CAUSES
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace

SETTLED = 0.02  # the most by which the mean response may differ between a run's halves, unless by chance
UNNOTICED = 0.05  # the rise that a run must rule out, to count as settled without a shorter one beside it
MEMORIES = 5  # a settled run lasts this many times as long as its queues remember
SAMPLES = 320  # of a log's unfinished jobs, at equal steps in the number of arrivals
SUSTAINED = 5  # a load is sustained if it lasts this many times as long as a job first stayed
DEVIATIONS = 2.0  # of a random walk: a backlog that rises by more is taken to grow


def _completed(totals: Totals) -> np.ndarray:
    return totals.sums["jobs"] - sum(totals.sums[cause] for cause in CAUSES)


def _sheds_load(totals: Totals, fleet: Fleet) -> bool:
    return bounds_waits(fleet) and bool((totals.sums["rejected"] + totals.sums["timed_out"]).any())


def mean_response(totals: Totals) -> float:
    return float((totals.sums["wait"] + totals.sums["work"]).sum() / max(_completed(totals).sum(), 1))


def _halves(totals: Totals) -> tuple[np.ndarray, np.ndarray]:
    """Each stream's mean response in the first half of its counted jobs, and in the second."""
    sums = totals.sums
    late_response = sums["wait"] + sums["work"] - sums["early_response"]
    late_completed = _completed(totals) - sums["early_completed"]
    early = sums["early_response"] / np.maximum(sums["early_completed"], 1)
    return early, late_response / np.maximum(late_completed, 1)


def _chance(rise: np.ndarray) -> float:
    """How far from 0 the mean of the streams' rises may be by chance."""
    return float(2.5 * rise.std(ddof=1) / np.sqrt(rise.size)) if rise.size > 1 else 0.0


def _has_risen(early: np.ndarray, late: np.ndarray, allowed: float) -> bool:
    """Whether a figure of each stream rose by more than is `allowed`, and by more than chance."""
    return bool((late - early).mean() > max(allowed, _chance(late - early)))


def may_hide_a_rise(totals: Totals) -> bool:
    """Whether the streams differ so much that responses may have risen between the run's halves unnoticed."""
    early, late = _halves(totals)
    return bool((late - early).mean() + _chance(late - early) > UNNOTICED * mean_response(totals))


def _relaxation(workload: Workload, totals: Totals, fleet: Fleet) -> float:
    """The seconds in which a queue forgets its start. In heavy traffic that is twice its mean delay over 1 - load."""
    sums = {name: totals.sums[name].sum() for name in ("wait", "work", "busy", "slot_seconds", "duration", "drain")}
    arriving = sums["duration"] / (sums["duration"] + sums["drain"])
    load = max(least_load(workload, fleet), 0 if fleet.is_llm else sums["busy"] / (sums["slot_seconds"] * arriving))
    delay = (sums["wait"] + max(sums["work"] - sums["busy"], 0)) / max(_completed(totals).sum(), 1)
    return float(2 * delay / max(1 - load, 1e-6))


def has_settled(workload: Workload, totals: Totals, fleet: Fleet) -> bool:
    """For a steady workload: whether responses and losses have stopped rising, and the run outlasts its queues' memory.

    A closed loop, or a fleet that sheds load, has limited queues, which forget sooner than the formula says.
    """
    sums, response = totals.sums, mean_response(totals)
    early, jobs = sums["early_completed"], sums["jobs"].mean()
    loses_more = _has_risen(_completed(totals) - early, early, max(SETTLED * jobs / 20, 1))
    if loses_more or _has_risen(*_halves(totals), SETTLED * response):
        return False
    is_limited = workload.concurrency or _sheds_load(totals, fleet)
    memory = response if is_limited else max(response, _relaxation(workload, totals, fleet))
    return bool(MEMORIES * memory <= sums["duration"].mean())


def _ends_in_a_backlog(totals: Totals) -> bool:
    """Whether responses rose as in an overloaded queue, which then took long to drain.

    On a shared machine nothing waits and early jobs linger with the late ones, so there the sign is the stretching.
    """
    sums, (early, late), response = totals.sums, _halves(totals), mean_response(totals)
    unhindered = sums["busy"].sum() / max(_completed(totals).sum(), 1)
    is_rising = late.mean() > 2 * early.mean() or sums["work"].sum() > 6 * sums["busy"].sum()
    is_long = sums["drain"].mean() > max(0.01 * sums["duration"].mean(), response / 2) and response > 6 * unhindered
    return bool(is_rising and is_long and sums["jobs"].mean() >= 100)


def _backlog_grows(trace: Trace, totals: Totals, fleet: Fleet) -> bool:
    """Whether the log ends in a sustained stretch over which its unfinished jobs grew, to more than ever before.

    The rise must be more than chance, and must not have levelled off, unless the whole log offers more work than the
    fleet can do. A batch of jobs is no sustained load, and a peak does not count if the log shows its backlog drain.
    """
    stays = np.nan_to_num(np.asarray(totals.outcomes.wait + totals.outcomes.execution)[:, 0], posinf=0)
    numbers = np.linspace(0, trace.jobs - 1, SAMPLES).astype(int)
    moments = trace.arrival[numbers]
    ending = np.bincount(np.searchsorted(moments, trace.arrival + stays), minlength=SAMPLES)
    unfinished = numbers + 1 - ending[:SAMPLES].cumsum()
    end = SAMPLES - 3  # a few stragglers after the load do not hide it
    last = np.median(unfinished[end - 2 :])
    places = 0.0 if fleet.is_llm else sum(group.count * group.slots for group in fleet.groups)
    places /= max(trace.work.sum() / max(trace.length.sum(), 1e-30), 1)  # a job with tasks takes several
    if last <= places or last < unfinished.max() / 2:
        return False
    is_too_much = offered_load(trace, fleet) >= 1 and not trace.sharing and trace.jobs >= 20
    variance = 1 + (trace.length.var() / trace.mean_length**2 if trace.mean_length else 1)  # that each job adds
    for start in range(0, SAMPLES - SAMPLES // 16, 4):
        first, jobs = numbers[start], numbers[end] - numbers[start]
        is_sustained = moments[end] - moments[start] >= SUSTAINED * np.median(stays[first : first + jobs // 50 + 1]) > 0
        level = max(unfinished[start], places)
        rise, late_rise = last - level, last - max(unfinished[(start + end) // 2], level)
        is_rising = late_rise >= rise / 4 > 0 and last > max(unfinished[:start].max(initial=0), 0.8 * unfinished.max())
        is_clear = jobs >= 100 and rise >= DEVIATIONS * np.sqrt(variance * jobs)
        is_certain = is_too_much and not start and not _sheds_load(totals, fleet)
        if is_sustained and (is_certain or (is_rising and is_clear)):
            return True
    return False


def queues_grow(source: Workload | Trace, totals: Totals, fleet: Fleet) -> bool:
    """Whether this one run shows that the fleet cannot keep up. A trace's first stream must be recorded."""
    if isinstance(source, Trace):
        return _backlog_grows(source, totals, fleet)
    loses_work = _sheds_load(totals, fleet) or np.any(totals.sums.get("too_large", 0))
    is_certain = is_overloaded(source, fleet) and not loses_work
    return is_certain or _ends_in_a_backlog(totals)
