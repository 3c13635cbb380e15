"""Running policies over many long streams, in blocks on every core, accelerator and host."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import chain, zip_longest
from typing import Any

import jax
import numpy as np

from jaxsched.dispatch.analysis.totals import HISTOGRAMS, Counts, Totals
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.blocks import BlockTooLarge, Runner, Setup
from jaxsched.dispatch.engine.conformance import check_fleet_events
from jaxsched.dispatch.engine.outcome import Outcome
from jaxsched.dispatch.model.checks import MAX_CHUNK, MAX_RECORDS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.workloads.jobs import Source, power_of_two
from jaxsched.runtime import devices, hosts

STREAMS_PER_CORE = 64  # with up to this many for each core, the CPU is about as fast as an accelerator
HOST_STREAMS = 256  # with fewer for each host, hosts divide the policies instead
FEW_STREAMS = 6  # run one at a time on a CPU, and more side by side in its vector lanes
CPU_BLOCKS, WIDEST = ((32, 16), (512, 32)), 128  # up to so many streams, this many in a block; and in that of more
PADDED_BLOCKS = ((512, 32),)  # for the shortcut on a fleet that is padded to share code, as between the runs of `size`
MOST_BLOCKS = 64  # that run one after another in the same buffers
OF_FIRST_STREAM = ("timeline", "schedule")  # fields of `Totals`

Progress = Callable[[int, int], None]
Watch = Callable[[Counts], None]


def _block_size(setup: Setup, streams: int) -> int:
    """Streams in a block. On a CPU there are only a few sizes, because each is compiled anew."""
    if devices.on_cpu():
        blocks = PADDED_BLOCKS if setup.config.width and not setup.fleet.needs_events else CPU_BLOCKS
        size = 1 if streams < FEW_STREAMS else next((size for most, size in blocks if streams <= most), WIDEST)
    else:
        size = -(-streams // devices.workers())
    size = min(setup.config.chunk, streams) if setup.config.chunk else size
    most = min(setup.most_streams(setup.program(size)), MAX_CHUNK, _most_countable(setup))
    return size if size <= most else power_of_two(most + 1) // 2


def _most_countable(setup: Setup) -> int:
    """Streams that can share their histograms, which count in int32."""
    return setup.config.histograms * (2**31 // power_of_two(setup.source.jobs + 1))


def _run_blocks(
    setups: Sequence[Setup],
    streams: range,
    progress: Progress | None,
    stop: threading.Event | None,
    watch: Watch | None,
) -> Iterator[tuple[int, Totals]]:
    """A setup's index and its totals on some of the streams, with each setup's streams in order."""
    lock = threading.Lock()
    done, total = 0, sum(setup.source.jobs for setup in setups) * len(streams)
    counts: list[dict[int, Counts]] = [{} for _ in setups]  # by the block's first stream

    def report(index: int, runner: Runner, more: int) -> None:
        nonlocal done
        with lock:
            done = min(done + more, total)
            if progress:
                progress(done, total)
            if watch:
                counts[index][runner.rows.start] = runner.counts()
                watch(jax.tree.map(lambda *blocks: sum(blocks), *counts[index].values()))

    def stop_if_asked() -> None:
        devices.raise_if_cancelled()
        if stop and stop.is_set():
            raise CancelledError

    def run_in_turn(index: int, rows: range, size: int) -> list[Totals]:
        stop_if_asked()
        runner, parts = Runner(setups[index], size, is_watched=bool(watch)), []
        for block in devices.cut(rows, size):
            before = 0
            for arrived in runner.run(block):
                stop_if_asked()
                report(index, runner, arrived - before)
                before = arrived
            parts.append(runner.totals())
        return [*parts[:-1], parts[-1]._replace(**runner.histograms())]  # type: ignore[arg-type]

    def run(task: tuple[int, range, int]) -> tuple[int, list[Totals]]:
        """In smaller blocks, if the memory runs out."""
        index, rows, size = task
        try:
            return index, run_in_turn(*task)
        except (BlockTooLarge, jax.errors.JaxRuntimeError, ValueError) as error:
            if size == 1 or not (isinstance(error, BlockTooLarge) or "RESOURCE_EXHAUSTED" in str(error)):
                raise
        with lock:
            counts[index] = {first: some for first, some in counts[index].items() if first not in rows}
        size = 1 if devices.on_cpu() else size // 2
        return index, [part for block in devices.cut(rows, size) for part in run((index, block, size))[1]]

    def tasks(index: int) -> list[tuple[int, range, int]]:
        """Many blocks share their histograms, which are then cleared and summed only once."""
        setup, size = setups[index], _block_size(setups[index], len(streams))
        blocks = min(len(streams) // (size * 2 * devices.workers()), _most_countable(setup) // size, MOST_BLOCKS)
        together = size * max(blocks, 1) if size % setup.config.histograms == 0 else size
        return [(index, rows, size) for rows in devices.cut(streams, together)]

    # Policies take turns, so that the cores compile different ones. The last are the slowest, so they start first.
    turns = zip_longest(*map(tasks, reversed(range(len(setups)))))
    for index, parts in devices.map_blocks(run, filter(None, chain.from_iterable(turns))):
        yield from ((index, part) for part in parts)


class _Joiner:
    """Puts a policy's totals together from those of consecutive streams."""

    def __init__(self) -> None:
        self.histograms: dict[str, Any] = {}  # summed
        self.of_first: dict[str, Any] = {}  # what only the first stream has
        self.columns: list[Totals] = []  # for each part, the totals that have streams as their last axis
        self.records: list[tuple[Outcome, Any]] = []  # and the recorded ones

    def add(self, part: Totals) -> None:
        for name in HISTOGRAMS:
            if (more := getattr(part, name)) is not None:
                self.histograms[name] = self.histograms.get(name, np.int64(0)) + more
        self.of_first = self.of_first or {name: getattr(part, name) for name in OF_FIRST_STREAM}
        self.columns.append(part._replace(**dict.fromkeys((*HISTOGRAMS, "outcomes", "details", *OF_FIRST_STREAM))))  # type: ignore[arg-type]
        self.records += [(part.outcomes, part.details)] if part.outcomes else []

    def totals(self) -> Totals:
        def joined(parts: list[Any]) -> Any:
            return parts[0] if len(parts) == 1 else jax.tree.map(lambda *some: np.concatenate(some, axis=-1), *parts)

        whole, (outcomes, details) = joined(self.columns), joined(self.records) if self.records else (None, None)
        sums = {name: x.astype(float) for name, x in whole.sums.items()}
        return whole._replace(sums=sums, outcomes=outcomes, details=details, **self.of_first, **self.histograms)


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

    After each call of the kernel it calls `progress(done, total)`, and `watch` with the policy's counts in this
    process. An exception in either ends the run. Once `stop` is set, the run raises `CancelledError`.
    """
    rows = config.recorded * -(-source.jobs // config.record_every)
    check_number("the number of jobs to record", rows, 0, MAX_RECORDS, whole=True)
    check_fleet_events(source, fleet)
    setups = [Setup.of(policy, source, fleet, config) for policy in policies]
    if config.streams < HOST_STREAMS * hosts.count() and len(policies) >= hosts.count():
        own, streams = hosts.share(len(policies)), range(config.streams)
    else:
        own, streams = range(len(policies)), hosts.share(config.streams)
    joiners = [_Joiner() for _ in policies]
    with devices.cpu_if_narrow(len(streams), STREAMS_PER_CORE):
        parts = _run_blocks([setups[i] for i in own], streams, progress, stop, watch)
        for i, part in parts if streams else ():
            joiners[own[i]].add(part)
    return [_from_all_hosts(joiner) for joiner in joiners]
