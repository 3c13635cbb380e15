"""Runs on llm fleets."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import jax

from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.event_blocks import EventBlock
from jaxsched.dispatch.layout import layout_for
from jaxsched.dispatch.metrics import Counts, Totals
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.workloads.jobs import Source
from jaxsched.runtime import devices


def run_llm_blocks(
    policies: Sequence[Policy],
    source: Source,
    fleet: Fleet,
    config: RunConfig,
    streams: range,
    progress: Any,
    stop: threading.Event | None,
    watch: Any,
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
        block = EventBlock([policies[i] for i in team], source, fleet, config, rows, streams.stop)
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
