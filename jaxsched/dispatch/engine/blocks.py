"""The host's side of a run: blocks of streams, advanced call by call, in buffers that grow when they are full.

A call ends after a bounded number of steps, so that progress is shown and Ctrl-C is heard. Neither that, the size of a
block nor the capacity of its tables changes a result.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.dispatch.analysis.totals import BINS, Counts, Totals
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.arrays import fleet_arrays
from jaxsched.dispatch.engine.choice import SPARE_ROWS, engine_for, grown, most_held
from jaxsched.dispatch.engine.conformance import fields_read
from jaxsched.dispatch.engine.fifo import Fifo
from jaxsched.dispatch.engine.precision import Precise
from jaxsched.dispatch.engine.program import Call, Own, Program, Report, Running, Shared, advance, started
from jaxsched.dispatch.engine.tally import Counting, Log
from jaxsched.dispatch.engine.tasks.choice import check_tasks, fields_scored, has_tasks, task_engine, with_tasks
from jaxsched.dispatch.engine.usage import SAMPLED
from jaxsched.dispatch.model.checks import MAX_UNFINISHED_JOBS, TooManyJobs
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy, first_memory
from jaxsched.dispatch.policies.queue import QueuePolicy
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import Job, Source, power_of_two
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.runtime import devices

FIRST_CAPACITY, LONE_CAPACITY = 2**10, 2**16  # each capacity is compiled anew, so a lone stream starts with a lot
LLM_CAPACITY = 2**13  # a replica runs hundreds of requests at once
TASK_CAPACITY = 2**13  # a task has so many columns that clearing more would take as long as a short run
MANY_STREAMS = 2**10  # from which clearing more rows than short streams can use would take most of the time
ROWS, LONE_ROWS = 2**12, 2**16  # of a table of jobs, and of a log
CPU_BLOCK_BYTES = 2**28
CALL_WORK = 2**26  # streams x steps x `step_work`, on a CPU
CALL_SECONDS = 0.5  # after a call that takes longer, the next has fewer steps
FEWEST_STEPS = 16
EARLY_LOOKS = (1 / 32, 1 / 8, 1 / 3)  # shares of the counted jobs, after which a watched run pauses too
WORTH_A_CALL = 2**12  # jobs in a block
NO_LIMIT = 2**31 - 1


class BlockTooLarge(Exception):
    """The buffers of so many streams at once would take too much memory."""


def _invalid_choice(policy: Policy, fleet: Fleet) -> InputError:
    if isinstance(policy, QueuePolicy):
        return InputError(f"{policy.name} gave a waiting task a score of NaN; look for 0 / 0 or the like in it")
    return InputError(f"{policy.name} chose a machine outside 0 to {fleet.machines - 1}, or compared NaN costs")


class Setup(NamedTuple):
    """One policy's run, before it is cut into blocks."""

    policy: Policy
    source: Source
    fleet: Fleet
    config: RunConfig
    reads: frozenset[str]  # the fields of the observation that the policy uses
    shared: Shared
    known_shapes: dict[Program, Running]

    @classmethod
    def of(cls, policy: Policy, source: Source, fleet: Fleet, config: RunConfig) -> "Setup":
        arrays = fleet_arrays(fleet, source, config.width)
        check_tasks(policy, source, fleet)
        reads = fields_scored(policy) if isinstance(policy, QueuePolicy) else fields_read(policy, source, fleet, arrays)
        arrays = arrays._replace(
            sample_every=np.float32(config.sample_every) if config.sample_every else None,
            panic_threshold=np.float32(policy.panic_threshold) if policy.panic_threshold else None,
            draws_full=np.True_ if policy.draws_full else None,
        )
        shared = Shared(
            with_tasks(arrays, policy, source, fleet, config.estimate_error) if has_tasks(policy, source) else arrays,
            policy.params,
            first_memory(policy, arrays.width),
            Counting.of(config, source.jobs),
            source.rates() if type(source) is Workload else None,
            np.float32(config.estimate_error) if config.estimate_error else None,
            np.uint32(config.seed),
        )
        return cls(policy, source, fleet, config, reads, shared, {})

    def program(self, size: int) -> Program:
        """For blocks of `size` streams."""
        policy, source, fleet, config = self[:4]
        running_jobs = self.shared.fleet.width * min(fleet.most_slots, 8)
        held = LONE_CAPACITY if size == 1 else max(FIRST_CAPACITY, 2 * running_jobs)
        if fleet.is_llm and size > 1:
            held = max(held, min(self.shared.fleet.width * fleet.most_slots, LLM_CAPACITY))
        elif fleet.is_llm and source.jobs <= LLM_CAPACITY:
            held = LLM_CAPACITY
        if config.streams >= MANY_STREAMS:
            held = min(held, most_held(fleet, source.jobs))
        shown: dict[str, Any] = {"tracks_jobs": policy.tracks_jobs, "reads": self.reads, "keeps_jobs": False}
        if has_tasks(policy, source):
            engine = task_engine(policy, source, fleet, config, self.reads, min(held, TASK_CAPACITY))
        else:
            engine = engine_for(source, fleet, held=held, estimates=config.estimate_error > 0, **shown)
        act = None if isinstance(policy, QueuePolicy) else policy.act
        histograms = ("response", *("wait",) * config.wait_histogram, *("ttft", "tpot") * fleet.is_llm)
        # A long lone stream gets its jobs sooner from a table, which is drawn in all the lanes.
        law = source.law if type(source) is Workload and (size > 1 or source.jobs <= LONE_ROWS) else None
        log_rows = LONE_ROWS if size == 1 else ROWS // 4 + SPARE_ROWS
        return Program(engine, act, law, config.random_ties, histograms, log_rows * bool(config.recorded))

    def shapes(self, program: Program) -> Running:
        """Of one stream's buffers."""
        if program not in self.known_shapes:
            self.known_shapes[program] = started.eval_shape(program, self.shared, np.int32(0))
        return self.known_shapes[program]

    def step_work(self, program: Program) -> int:
        """About how many numbers a step reads: those of each machine or of each slot, and the policy's parameters."""
        engine, machines = program.engine, self.shared.fleet.width
        slots = 0 if self.fleet.is_llm else self.fleet.most_slots  # no event of a replica looks at them all
        reads_all = self.config.estimate_error or (isinstance(engine, Fifo) and engine.capacity)
        return (
            32
            + machines
            + slots * (machines if reads_all else 1)
            + sum(map(np.size, jax.tree.leaves(self.policy.params)))
        )

    def most_streams(self, program: Program) -> int:
        """That a block has memory for."""
        needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.shapes(program)))
        return max(CPU_BLOCK_BYTES // needed, 1) if devices.on_cpu() else devices.most_that_fit(needed)


class Records:
    """The recorded streams' jobs, in the order of their arrival."""

    def __init__(self, log: Log, jobs: int, every: int, streams: int) -> None:
        outcome = log.records.outcome._replace(status=np.int8(0))
        empty = partial(np.zeros, (-(-jobs // every), streams))
        self.every, self.table = every, jax.tree.map(lambda field: empty(field.dtype), (outcome, log.records.details))

    def add(self, log: Log) -> None:
        length, (number, *fields) = jax.tree.map(np.asarray, log)
        for stream in range(self.table[0].wait.shape[1]):
            rows = number[stream, : length[stream]] // self.every
            for column, field in zip(jax.tree.leaves(self.table), jax.tree.leaves(fields), strict=True):
                column[rows, stream] = field[stream, : len(rows)]


def _sent_once(arrays: Any) -> Any:
    """Inputs of several calls. On a CPU, `device_put` takes longer than passing NumPy's arrays to each."""
    return arrays if devices.on_cpu() else jax.device_put(arrays)


def _padded(column: np.ndarray, rows: int) -> np.ndarray:
    return np.concatenate([column, np.zeros((rows - len(column), *column.shape[1:]), column.dtype)])


def _on_host(sums: dict[str, Any], streams: int) -> dict[str, np.ndarray]:
    return {
        name: (x.on_host() if isinstance(x, Precise) else np.asarray(x, float))[:streams] for name, x in sums.items()
    }


class Runner:
    """Runs blocks of `size` streams one after another, in the same buffers.

    Their histograms add up in place, so either there is one block, or `size` is a multiple of the run's sections.
    A run that `is_watched` may be given up, so its first calls are short.
    """

    def __init__(self, setup: Setup, size: int, is_watched: bool = False) -> None:
        self.setup, self.size, self.program = setup, size, setup.program(size)
        warm_up = setup.config.warm_up
        looks = [int(share * (setup.source.jobs - warm_up)) for share in EARLY_LOOKS if is_watched]
        self.pauses = [warm_up] * bool(warm_up) + [warm_up + jobs for jobs in looks if jobs * size >= WORTH_A_CALL]
        self.shared = _sent_once(setup.shared)
        like = setup.shapes(self.program)
        self.running = jax.tree.map(lambda leaf: np.zeros((size, *leaf.shape), leaf.dtype), like)
        sections = min(size, setup.config.histograms)
        self.counted = {name: np.zeros((sections, BINS), np.int32) for name in self.program.histograms}
        side_by_side = size if devices.on_cpu() else 16
        self.most_steps = max(CALL_WORK // (side_by_side * setup.step_work(self.program)), FEWEST_STEPS)

    def _table(self, streams: np.ndarray, first: int, rows: int) -> Job:
        source = self.setup.source
        read = min(rows, source.jobs - first + 1) if isinstance(source, Trace) else rows  # the rest is padding
        jobs = source.draw(self.setup.config.seed, streams, first, read)
        if self.size > 1 and jobs.gap.shape[1] > 1:
            return jax.device_put(jax.tree.map(lambda field: np.broadcast_to(field, jobs.gap.shape).T, jobs))  # type: ignore[no-any-return]
        return _sent_once(jax.tree.map(lambda field: _padded(np.asarray(field)[:, 0], rows), jobs))  # type: ignore[no-any-return]

    def _stages(self, streams: np.ndarray) -> Iterator[tuple[int, int, Job | None]]:
        """Stretches of the streams: where their table begins, the job before which they end, and that table."""
        source = self.setup.source
        rows = LONE_ROWS if source.jobs > 4 * ROWS and (self.size == 1 or isinstance(source, Trace)) else ROWS
        if self.program.law:  # the kernel draws the jobs, so no table runs out
            rows = source.jobs
        for first in range(0, source.jobs, rows):
            table = None if self.program.law else self._table(streams, first, rows)
            yield from ((first, job + 1, table) for job in self.pauses if first <= job < first + rows)
            yield first, first + rows if first + rows < source.jobs else NO_LIMIT, table

    def _grow(self, arrived: int) -> None:
        """To the capacity that a full stream would need if it kept filling at this pace, within reason."""
        setup, held = self.setup, self.program.engine.capacity - SPARE_ROWS
        if held >= MAX_UNFINISHED_JOBS:
            raise TooManyJobs(
                f"under {setup.policy.name} a stream holds {MAX_UNFINISHED_JOBS:,} unfinished jobs, the limit; "
                "add machines, set a queue_limit or a [client] timeout that cancels, or run fewer jobs"
            )
        wanted = min(
            held * np.clip(1.25 * setup.source.jobs / arrived, 4, 64), most_held(setup.fleet, setup.source.jobs)
        )
        capacity = min(power_of_two(max(wanted, 2 * held)), MAX_UNFINISHED_JOBS) + SPARE_ROWS
        self.program = self.program._replace(engine=replace(self.program.engine, capacity=capacity))  # type: ignore[type-var]
        if self.size > setup.most_streams(self.program):
            raise BlockTooLarge
        self.running = grown(self.running, setup.shapes(self.program))

    def run(self, rows: range) -> Iterator[int]:
        """Run these streams to their end. After each call it yields how many of their jobs have arrived."""
        config, jobs, self.rows = self.setup.config, self.setup.source.jobs, rows
        streams = np.arange(rows.start, rows.start + self.size, dtype=np.int32)
        own = Own(streams, np.where(streams < rows.stop, jobs, 0).astype(np.int32), streams < config.recorded)
        recorded, log = len(range(config.recorded)[rows.start : rows.stop]), self.running.tally.log
        self.records = Records(log, jobs, config.record_every, recorded) if recorded else None
        self.after_warm_up: dict[str, np.ndarray] = {}
        starts, is_full = True, np.zeros(self.size, bool)
        for first, until, table in self._stages(streams):
            while True:
                call = Call(np.bool_(starts), np.int32(first), np.int32(until), np.int32(self.most_steps))
                began, may_compile, starts = perf_counter(), starts or is_full.any(), False
                self.running, report, self.counted = advance(
                    self.program, self.shared, call, table, own, self.running, self.counted
                )
                arrived, paused, is_full, invalid = map(np.asarray, report[:4])
                if perf_counter() - began > CALL_SECONDS and not may_compile:
                    self.most_steps = max(self.most_steps // 4, FEWEST_STEPS)
                if invalid.any():
                    raise _invalid_choice(self.setup.policy, self.setup.fleet)
                if self.records:
                    self.records.add(self.running.tally.log)
                self.report: Report = report
                yield int(arrived.sum())
                if paused.all():
                    break
                if is_full.any():
                    self._grow(arrived[is_full].min())
            if config.warm_up and not self.after_warm_up and until == config.warm_up + 1:
                self.after_warm_up = _on_host(report.totals, len(rows))

    def counts(self) -> Counts:
        """Of the jobs that have ended so far in the present block."""
        sums = self.running.tally.sums
        counts, within = jax.tree.map(lambda each: np.asarray(each).sum(axis=0), (sums.counts, sums.within))
        lost = counts["rejected"] + counts["timed_out"] + counts["failed"]
        response, wait, ttft, tpot = (within.get(name) for name in ("response", "wait", "ttft", "tpot"))
        return Counts(counts["jobs"], lost, counts["successes"], response, wait, ttft, tpot, counts.get("tpot_jobs"))

    def totals(self) -> Totals:
        """Of the block that has just run, without the histograms."""
        fleet, streams, (counts, times, within) = self.setup.fleet, len(self.rows), self.running.tally.sums
        used = {name: x - self.after_warm_up.get(name, 0) for name, x in _on_host(self.report.totals, streams).items()}
        sums = {"retries": np.zeros(streams)} | _on_host(counts | times, streams) | used
        sums["cost"] = sums.pop("price_seconds") / 3600
        outcomes, details = self.records.table if self.records else (None, {})
        if outcomes and fleet.needs_events:
            details = {"attempts": np.ones(outcomes.wait.shape, np.int32)} | details
        timeline = None
        if self.report.sample is not None and self.rows.start == 0:
            usage = self.running.state.usage
            samples = np.asarray(usage.samples)[0, : np.asarray(usage.sampled)[0]]
            timeline = dict(
                zip(SAMPLED, np.vstack([samples, np.asarray(self.report.sample)[0]]).T.astype(float), strict=True)
            )
        schedule = getattr(self.running.state, "schedule", None) if self.rows.start == 0 else None
        first = {"timeline": timeline, "schedule": schedule and [np.array(field[0]) for field in schedule]}
        in_time = {f"{name}s_within": np.asarray(jobs)[:streams].T for name, jobs in within.items()}
        return Totals(sums, None, outcomes, **in_time, details=details or None, **first)  # type: ignore[arg-type]

    def histograms(self) -> dict[str, np.ndarray]:
        """[sections, BINS] Of all blocks so far, by the fields of `Totals`."""
        sections, found = self.setup.config.histograms, {}
        for name, each in self.counted.items():
            field = "histogram" if name == "response" else f"{name}_histogram"
            found[field] = np.zeros((sections, BINS), np.int64)
            found[field][(self.rows.start + np.arange(len(each))) % sections] = each
        return found
