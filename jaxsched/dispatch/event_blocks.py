"""One block of the event engine's streams on one device, with as much room as its jobs need at the time.

A run starts with little room, a stream that fills it stands still until there is more, and the room is cut again when
the jobs have drained. None of that changes a result.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.blocks import draw_chunk, rollout_options
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engines.choice import engine_for, most_held
from jaxsched.dispatch.engines.engine import COMPLETED, Outcome
from jaxsched.dispatch.engines.events.engine import Events
from jaxsched.dispatch.engines.events.state import Ended
from jaxsched.dispatch.event_tally import EventTally
from jaxsched.dispatch.layout import MANY_STREAMS
from jaxsched.dispatch.machines import Machines, fleet_arrays
from jaxsched.dispatch.metrics import BINS, Counts, Totals, with_usage
from jaxsched.dispatch.model.checks import MAX_HELD_JOBS, TooManyJobs
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Batched, Policy, start_memory
from jaxsched.dispatch.rollout import Arrivals, Carry, take_turns
from jaxsched.dispatch.tally import Counting
from jaxsched.dispatch.workloads.jobs import Source, power_of_two
from jaxsched.runtime.native import COMPILER_OPTIONS, WIDE_VECTORS, in_cpu_form

# Each room is compiled anew. A CPU looks only at the cells in use, so more room costs it nothing but memory.
CPU_ROOMS, ACCELERATOR_ROOMS = (4096, 16384, MAX_HELD_JOBS), (64, 256, 1024, 4096, 16384, MAX_HELD_JOBS)
ACCELERATOR_TURNS = 256  # in a call


@cache
def _compiled_turns(batched: bool, wide: bool) -> Callable[..., tuple[Carry, Ended]]:
    function, static = partial(take_turns, batched=batched), ("engine", "act", "turns", "random_ties")
    options = COMPILER_OPTIONS | rollout_options(batched, wide)
    return jax.jit(function, static_argnames=static, donate_argnames="carry", compiler_options=options)


_count = jax.jit(EventTally.add, donate_argnums=0, compiler_options=COMPILER_OPTIONS | WIDE_VECTORS)
_resized = jax.jit(Events.resized, static_argnums=0)


@partial(jax.jit, static_argnames=("engine", "histograms", "waits"))
def _start(
    engine: Events, fleet: Machines, counting: Counting, seed: Array, streams: Array, histograms: int, waits: bool
) -> tuple[Any, EventTally]:
    tally = EventTally.empty(counting, histograms, waits, tokens=fleet.rules.llm is not None)
    return engine.init(fleet, len(streams), seed, streams), tally


class Records:
    """The recorded streams' jobs, in the order of their arrival."""

    def __init__(self, jobs: int, streams: int) -> None:
        self.shape = jobs, streams
        self.table: Any = None

    def add(self, ended: Ended) -> None:
        ended = jax.tree.map(lambda field: np.asarray(field)[:, : self.shape[1]], ended)
        rows = np.nonzero(ended.number >= 0)
        cells, ended = (ended.number[rows], rows[1]), ended._replace(number=None, job=ended.job._replace(deadline=None))  # type: ignore[arg-type]
        if self.table is None:
            self.table = jax.tree.map(lambda field: np.zeros(self.shape, field.dtype), ended)
        for column, field in zip(jax.tree.leaves(self.table), jax.tree.leaves(ended), strict=True):
            column[cells] = field[rows]

    def outcomes(self) -> tuple[Outcome, dict[str, np.ndarray]]:
        """`Totals.outcomes` and `Totals.details`."""
        _, job, outcome, attempts, ttft, tpot, found = self.table
        details = {"attempts": np.ones(self.shape, np.int32) if attempts is None else attempts}
        if ttft is not None:
            completed = outcome.status == COMPLETED
            details["ttft"] = np.where(completed, ttft, np.nan)
            details["tpot"] = np.where(completed & (job.output_tokens > 1), tpot, np.nan)
        if found:
            details |= {"paid_seconds": found.paid, "service_seconds": found.in_service, "busy_seconds": found.busy}
        return outcome, details


class EventBlock:
    """Like `Block`, for a single policy. The `streams` from `end` on are padding, and get no jobs."""

    def __init__(
        self, policies: Sequence[Policy], source: Source, fleet: Fleet, config: RunConfig, streams: range, end: int
    ) -> None:
        (self.policy,), self.source, self.fleet, self.config = policies, source, fleet, config
        self.streams, self.real = np.asarray(streams, np.int32), len(range(streams.start, min(streams.stop, end)))
        self.total = np.where(self.streams < end, source.jobs, 0).astype(np.int32)
        recorded = min(max(config.recorded - streams.start, 0), self.real)
        self.records = Records(source.jobs, recorded) if recorded else None
        self.machines, self.counting, self.params = jax.device_put(
            (
                fleet_arrays(fleet, source.types, config.width),
                Counting.of(config, source.jobs, fleet, self.streams, end),
                self.policy.params,
            )
        )
        self.rooms: Sequence[int] = CPU_ROOMS if in_cpu_form() else ACCELERATOR_ROOMS
        if config.streams >= MANY_STREAMS:  # clearing more room than short streams can use would take most of the time
            self.rooms = (min(self.rooms[0], power_of_two(most_held(fleet, source.jobs) + 1)), *self.rooms[1:])
        engine = engine_for(source, fleet, estimate_error=config.estimate_error, policy=self.policy, room=self.rooms[0])
        assert isinstance(engine, Events)
        self.engine, seed = replace(engine, only_tallied=True), np.uint32(config.seed)
        state, self.tally = _start(
            self.engine, self.machines, self.counting, seed, self.streams, config.histograms, config.wait_histogram
        )
        self.carry = Carry(state, start_memory(self.policy, config.width or fleet.machines, len(streams)))

    def _resize(self, room: int) -> None:
        self.engine = replace(self.engine, room=room)
        self.carry = self.carry._replace(state=_resized(self.engine, self.machines, self.carry.state))

    def _fit_room(self, most_used: int) -> None:
        room, top = self.engine.room, np.array(self.carry.state.pool.top).max()
        if most_used >= MAX_HELD_JOBS:
            raise TooManyJobs(
                f"under {self.policy.name} a stream holds {MAX_HELD_JOBS:,} unfinished jobs, which is the limit; "
                "add machines, set a queue_limit or a [client] timeout that cancels, or run fewer jobs"
            )
        if most_used == room:
            self._resize(self.rooms[self.rooms.index(room) + 1])
        elif room > self.rooms[0] and top <= (smaller := self.rooms[self.rooms.index(room) - 1]) // 2:
            self._resize(smaller)

    def place(self, start: int, steps: int) -> Iterator[None]:
        """Run until the chunk of `steps` jobs from `start` on has arrived, or after the last until all have ended.

        It yields where a run may be stopped.
        """
        jobs = draw_chunk(self.source, self.config, self.streams, start, steps)
        arrivals = Arrivals(jax.device_put(jobs), np.int32(start), self.total)
        run = _compiled_turns(isinstance(self.policy, Batched), wide=len(self.streams) >= 16)
        turns = 2 * steps + steps // 4 if in_cpu_form() else ACCELERATOR_TURNS  # most jobs take two
        while True:
            self.carry, ended = run(
                *(self.engine, self.policy.act, self.params, self.machines, self.carry, arrivals),
                turns=turns,
                random_ties=self.config.random_ties,
            )
            self.tally = _count(self.tally, self.counting, ended)
            if self.records:
                self.records.add(ended)
            arrived, used = np.array(self.carry.state.arrived), np.array(self.carry.state.used)
            yield
            if not (busy := arrivals.keep_busy(arrived, used).any()) and start + steps >= self.source.jobs:
                return
            self._fit_room(used.max())
            if not busy:
                return

    def _without_padding(self, tree: Any) -> Any:
        return jax.tree.map(lambda array: np.asarray(array)[..., : self.real], tree)

    def counts(self, placed: int) -> Iterator[Counts]:
        """The counts of the jobs that have ended so far."""
        sums = self.tally.sums
        counts, within = jax.tree.map(partial(np.sum, axis=-1), self._without_padding((sums.counts, sums.within)))
        lost = counts["rejected"] + counts["timed_out"] + counts["failed"]
        response, wait, ttft, tpot = (within.get(name) for name in ("response", "wait", "ttft", "tpot"))
        yield Counts(counts["ended"], lost, counts["successes"], response, wait, ttft, tpot, counts.get("tpot_jobs"))

    def _sums(self) -> dict[str, np.ndarray]:
        state, (counts, times, _) = self.carry.state, self.tally.sums
        usage = state.usage
        totals = times | {"duration": state.last_arrival, "busy": usage.busy, "energy": usage.energy}
        if state.autoscaler:
            totals |= {"machine_seconds": usage.timeline.paid, "slot_seconds": usage.slot_seconds}
            totals |= {"price_seconds": usage.price_seconds}
        sums = {name: total.on_host() for name, total in totals.items() if total}
        sums |= {name: np.asarray(count) for name, count in counts.items() if name != "ended"}
        sums |= {"drain": state.now.on_host() - sums["duration"], "invalid": np.asarray(state.invalid)}
        sums |= {"early_response": sums.pop("early_wait") + sums["work"] / 2, "jobs": self.total}
        sums["early_completed"] = (self.total - sums["rejected"] - sums["timed_out"] - sums["failed"]) / 2
        if state.retries:
            sums["retries"] = np.asarray(state.retries.made)
        if self.fleet.is_llm:
            sums["too_large"] = np.asarray(state.too_large)
        return with_usage(sums, self.fleet) | self.engine.discipline.totals(state.serving)

    def totals(self) -> Iterator[Totals]:
        """The totals on the streams that are not padding."""
        sums, within = self._without_padding((self._sums(), self.tally.sums.within))
        histograms = {name: np.asarray(cells)[:-1].reshape(-1, BINS) for name, cells in self.tally.histograms.items()}
        outcomes, details = self.records.outcomes() if self.records else (None, None)
        yield Totals(
            sums,
            histograms.pop("response"),
            outcomes,
            **{f"{name}_histogram": histogram for name, histogram in histograms.items()},  # type: ignore[arg-type]
            **{f"{name}s_within": counts for name, counts in within.items()},
            details=details,
        )
