"""Running policies over many long streams, in blocks on every core, accelerator and host."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import jax
import numpy as np

from jaxsched.dispatch.blocks import Block
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.conformance import check_fleet_events, check_policy
from jaxsched.dispatch.engines.choice import fifo_for
from jaxsched.dispatch.engines.engine import Outcome
from jaxsched.dispatch.event_blocks import EventBlock
from jaxsched.dispatch.layout import WIDE, layout_for
from jaxsched.dispatch.metrics import HISTOGRAMS, Counts, Totals
from jaxsched.dispatch.model.checks import MAX_RECORDS, MAX_TRACE_JOBS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.workloads.jobs import Source
from jaxsched.errors import InputError
from jaxsched.runtime import devices, hosts

STREAMS_PER_CORE = 64  # with up to this many for each core, the CPU is about as fast as an accelerator

Progress = Callable[[int, int], None]
Watch = Callable[[Counts], None]


def _run_blocks(
    policies: Sequence[Policy],
    source: Source,
    fleet: Fleet,
    config: RunConfig,
    streams: range,
    progress: Progress | None,
    stop: threading.Event | None,
    watch: Watch | None,
) -> Iterator[tuple[int, Totals]]:
    """A policy's index and its totals on some of the streams, with each policy's streams in order."""
    size, steps, teams = layout_for(policies, source, fleet, config, len(streams))
    blocks, starts = [range(first, first + size) for first in streams[::size]], range(0, source.jobs, steps)
    done, total, lock, ended = 0, len(policies) * len(blocks) * size * len(starts), threading.Lock(), threading.Event()
    counts: list[dict[int, Counts]] = [{} for _ in policies]  # by the block's first stream

    def stop_if_asked() -> None:
        if ended.is_set() or (stop and stop.is_set()):
            raise CancelledError

    def run(team: list[int], rows: range) -> list[tuple[int, Totals]]:
        nonlocal done
        stop_if_asked()
        kind = EventBlock if fleet.needs_events else Block
        block = kind([policies[i] for i in team], source, fleet, config, rows, streams.stop)
        for start in starts:
            for _ in block.place(start, steps):
                stop_if_asked()
            if progress:
                with lock:
                    done = min(done + len(team) * len(rows), total)
                    progress(done, total)
            if watch:
                for i, latest in zip(team, block.counts(start + steps), strict=True):
                    with lock:
                        counts[i][rows.start] = latest
                        watch(jax.tree.map(lambda *blocks: sum(blocks), *counts[i].values()))
        return list(zip(team, block.totals(), strict=True))

    def run_to_fit(task: tuple[list[int], range]) -> list[tuple[int, Totals]]:
        return [one for part in devices.in_halves(lambda rows: run(task[0], rows), task[1]) for one in part]

    # The last policies are the slowest to compile, so they start first.
    for parts in devices.map_blocks(run_to_fit, [(team, rows) for rows in blocks for team in teams[::-1]], ended):
        yield from parts


class _Joiner:
    """Puts a policy's totals together from those of consecutive streams."""

    def __init__(self) -> None:
        self.histograms: dict[str, Any] = {}  # summed
        self.columns: list[Totals] = []  # for each part, the totals that have streams as their last axis
        self.records: list[tuple[Outcome, Any]] = []  # and the recorded ones

    def add(self, part: Totals) -> None:
        more = jax.tree.map(lambda counts: counts.astype(np.int64), {name: getattr(part, name) for name in HISTOGRAMS})
        self.histograms = jax.tree.map(np.add, self.histograms, more) if self.histograms else more
        self.columns.append(part._replace(**dict.fromkeys((*HISTOGRAMS, "outcomes", "details"))))  # type: ignore[arg-type]
        self.records += [(part.outcomes, part.details)] if part.outcomes else []

    def totals(self) -> Totals:
        def joined(parts: list[Any]) -> Any:
            return parts[0] if len(parts) == 1 else jax.tree.map(lambda *some: np.concatenate(some, axis=-1), *parts)

        whole, (outcomes, details) = joined(self.columns), joined(self.records) if self.records else (None, None)
        sums = {name: x.astype(float) for name, x in whole.sums.items()}
        return whole._replace(sums=sums, outcomes=outcomes, details=details, **self.histograms)


def _from_all_hosts(own: _Joiner) -> Totals:
    if hosts.count() == 1:
        return own.totals()
    mine, whole = own.totals() if own.columns else None, _Joiner()
    message = mine and list(mine._replace(outcomes=mine.outcomes and list(mine.outcomes)))  # type: ignore[arg-type]
    for part in (Totals(*fields) for fields in hosts.exchange(message) if fields):
        whole.add(part._replace(outcomes=part.outcomes and Outcome(*part.outcomes)))
    return whole.totals()


def simulate(
    policies: Sequence[Policy],
    source: Source,
    fleet: Fleet,
    config: RunConfig,
    progress: Progress | None = None,
    stop: threading.Event | None = None,
    watch: Watch | None = None,
) -> list[Totals]:
    """Run every policy on the same jobs. Processes divide the streams or, when those are few, the policies.

    `progress(done, total)` is called after each chunk, and so is `watch` with each policy's counts in this process.
    An exception in either ends the run. Once `stop` is set, the run raises `CancelledError`.
    """
    for policy in policies:
        check_policy(policy, fleet, source)
    check_number("the number of jobs to record", config.recorded * source.jobs, 0, MAX_RECORDS, whole=True)
    if fleet.needs_events:
        check_fleet_events(source, fleet)
    elif any(fifo_for(source, fleet, policy=policy).has_queues for policy in policies):
        check_number("jobs, with a queue limit or a policy that counts,", source.jobs, 1, MAX_TRACE_JOBS, whole=True)
    if config.streams < WIDE * hosts.count() and len(policies) >= hosts.count():
        own, streams = hosts.share(len(policies)), range(config.streams)
    else:
        own, streams = range(len(policies)), hosts.share(config.streams)
    joiners = [_Joiner() for _ in policies]
    with devices.cpu_if_narrow(len(streams), STREAMS_PER_CORE):
        chosen = [policies[i] for i in own]
        for i, part in _run_blocks(chosen, source, fleet, config, streams, progress, stop, watch) if streams else ():
            if part.sums["invalid"].any():
                name, last = chosen[i].name, fleet.machines - 1
                raise InputError(f"{name} chose a machine outside 0 to {last}, or compared NaN costs")
            joiners[own[i]].add(part)
    return [_from_all_hosts(joiner) for joiner in joiners]
