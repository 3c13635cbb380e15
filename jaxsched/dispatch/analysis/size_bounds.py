"""Fleet sizes that cannot meet an SLO under any policy, found from the jobs alone."""

from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.dispatch.analysis.llm_load import time_alone
from jaxsched.dispatch.analysis.load import can_lose_jobs, capacity
from jaxsched.dispatch.analysis.run_length import at_mean_rate
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.machines import per_machine, slowdowns
from jaxsched.dispatch.model.slo import SLACK, Slo
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import STEPS
from jaxsched.dispatch.workloads.trace import Trace

STREAMS_AT_ONCE = 1024
CAPS = (1.25, 4.0, 32.0)  # in mean lengths; any cap gives a valid bound
SAMPLING = 0.97  # of the work in a sample: no long run has less
MARGIN = 1 + 1e-4  # far more than the simulator's rounding


class Bound(NamedTuple):
    fewest_machines: int  # every smaller fleet fails
    short_share: float  # of the jobs: those that would be in time if alone on their fastest machine
    hopeless: bool  # whether too few jobs are that short or fit, so that every fleet fails
    fitting_share: float = 1.0  # of the jobs: those that fit some replica's KV cache


class _Jobs(NamedTuple):
    length: np.ndarray
    type: np.ndarray
    deadline: np.ndarray
    span: float  # the seconds that their arrivals take, summed over streams
    inputs: Any  # tokens; this and the rest are for requests to a language model
    outputs: Any
    shared: Any  # the input tokens that a prefix cache could hold


def _chunks(source: Workload | Trace, config: RunConfig) -> Iterator[_Jobs]:
    """All jobs of a run, or of one stream of a trace, whose streams are alike."""
    if isinstance(source, Trace):
        deadline = np.array(np.inf) if source.deadline is None else source.deadline
        tokens = source.input_tokens, source.output_tokens, source.prefixes.tokens() if source.prefixes else 0
        yield _Jobs(source.length, source.type, deadline, source.arrival[-1], *tokens)
        return
    for first in range(0, config.streams, STREAMS_AT_ONCE):
        streams = np.arange(first, min(first + STREAMS_AT_ONCE, config.streams), dtype=np.int32)
        for start in range(0, source.jobs, STEPS):
            real = itemgetter(slice(source.jobs - start))
            job = jax.tree.map(real, jax.device_get(source.draw(config.seed, streams, start, STEPS)))
            tokens = job.input_tokens, job.output_tokens, source.prefix_tokens
            yield _Jobs(job.length, job.type, job.deadline, job.gap.sum(dtype=np.float64), *tokens)


def _llm_bound(source: Workload | Trace, like: Fleet, slo: Slo, config: RunConfig) -> Bound:
    """Batching leaves no simple limit on capacity, so this asks only what requests would take if each were alone."""
    jobs, fitting, measured, short = 0, 0, 0, 0
    for chunk in _chunks(source, config):
        alone = time_alone(slo.measure, like, chunk.inputs, chunk.outputs, chunk.shared)
        has_time = np.isfinite(alone) & ((chunk.outputs > 1) | (slo.measure != "tpot"))
        limit = chunk.deadline if slo.measure == "success" else slo.limit
        jobs, fitting, measured = jobs + alone.size, fitting + np.isfinite(alone).sum(), measured + has_time.sum()
        short += int(np.count_nonzero(has_time & (alone <= limit * MARGIN)))
    # Losing the longest requests, as far as the SLO allows, leaves the fewest that must be in time.
    lost = max(fitting - (slo.share - SLACK) * jobs, 0) if can_lose_jobs(like) else 0
    hopeless = not slo.is_met(short, measured - lost, fitting, jobs)
    return Bound(1, short / max(jobs if slo.measure == "success" else measured, 1), hopeless, fitting / jobs)


def size_bound(
    source: Workload | Trace, like: Fleet, slo: Slo, config: RunConfig, most: int, is_long: bool = False
) -> Bound:
    """What holds for `slo` on every fleet in the proportions of `like`, of up to `most` machines.

    The jobs that are in time must all run between the first arrival and the last one's time limit, which takes
    capacity. Which jobs those are is open. But if each job's work is counted only up to a cap, every job that is
    allowed to miss saves at most that cap. Sharing, outages, retries and autoscaling add no capacity.

    If the run `is_long`, these jobs are only a sample of it. The end of the arrivals then adds no time, and the same
    must hold for every stretch around the peak of a cycle.
    """
    cyclic = source if isinstance(source, Workload) and source.cycle_amplitude and is_long else None
    source = at_mean_rate(cyclic) if cyclic else source
    if like.is_llm:
        return _llm_bound(source, like, slo, config)
    if slo.measure == "wait" and any(group.discipline == "shared" for group in like.groups):
        return Bound(1, 1.0, False)  # a shared machine starts any number of jobs at once
    slowdown = slowdowns(like, source.types)
    least_slowdown, least_pace = slowdown.min(axis=1), (slowdown / per_machine(like, "speed")).min(axis=1)
    if source.graphs and source.graphs.type is not None:  # a job's tasks may have other types than the job
        least_slowdown, least_pace = (np.full_like(least, least.min()) for least in (least_slowdown, least_pace))
    caps = np.array(CAPS) * source.mean_length * least_slowdown.max()
    streams = 1 if isinstance(source, Trace) else config.streams
    short, work, span, longest_limit = 0, np.zeros(len(caps)), 0.0, 0.0
    for chunk in _chunks(source, config):
        limit = chunk.deadline if slo.measure == "success" else slo.limit
        short += int(np.count_nonzero(chunk.length * least_pace[chunk.type] <= limit * MARGIN))
        needs = chunk.length * least_slowdown[chunk.type]
        work += [np.minimum(needs, cap).sum() for cap in caps]
        span, longest_limit = span + chunk.span, max(longest_limit, float(np.max(limit)))

    # A quantile is of the completed jobs, so where jobs can be lost it may hold for a share of that share.
    loses = slo.measure != "success" and can_lose_jobs(like)
    jobs, share = streams * source.jobs, (slo.share - SLACK) ** (2 if loses else 1)
    span = jobs / source.rate if is_long and isinstance(source, Workload) else span
    needed = work - caps * (1 - share) * jobs

    peak_needs = 0.0
    if cyclic:
        parts = np.linspace(0.02, 1, 50)[:, None]  # of the cycle, with its peak in the middle
        arriving = parts + cyclic.cycle_amplitude * np.sin(np.pi * parts) / np.pi  # as a share of its jobs
        seconds = parts + longest_limit / cyclic.cycle_seconds
        peak_needs = SAMPLING * np.max((arriving * work - caps * (1 - share) * jobs) / seconds) / span

    def has_capacity(machines: int) -> bool:
        fleet = like.resized(machines)
        if is_long:
            return capacity(fleet) >= max(SAMPLING * needed.max() / span, peak_needs * (slo.measure != "wait"))
        available = capacity(fleet) * (span + streams * longest_limit)
        # A job that only has to start in time may end after the limit: at most one on each slot.
        overhang = streams * per_machine(fleet, "slots").sum() * caps if slo.measure == "wait" else 0
        return bool((needed <= MARGIN * (available + overhang)).all())

    fewest = 1 if source.concurrency else 1 + bisect_left(range(1, most + 1), True, key=has_capacity)
    return Bound(fewest, short / jobs, slo.measure != "wait" and short < share * jobs)
