"""Running policies over many long streams: in blocks of streams on every core, a chunk of jobs at a time."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch import metrics
from jaxsched.dispatch.checks import MAX_RECORDS, MAX_STREAMS, MAX_TRACE_JOBS, check_number
from jaxsched.dispatch.conformance import check_policy
from jaxsched.dispatch.dynamics import Outcome, State, drain_time, initial_state
from jaxsched.dispatch.fleet import Fleet, Machines
from jaxsched.dispatch.jobs import STEPS, Source, with_estimates
from jaxsched.dispatch.policy import Batched, Policy, start_memory
from jaxsched.dispatch.rollout import Place, rollout
from jaxsched.dispatch.trace import Resampled, Trace
from jaxsched.errors import InputError
from jaxsched.runtime.devices import map_blocks, on_cpu, workers
from jaxsched.runtime.native import COMPILER_OPTIONS

SECTIONS = 32
PLAIN_JOBS = 2**17  # up to here, the rounding of random gaps averages out without a residue
LEDGER_ROWS = 2**23  # for each block
POLICIES_AT_ONCE = 16

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Options:
    """How to run. Only `chunk` and `width` are sure to leave the results alone."""

    streams: int = 1
    seed: int = 0
    random_ties: bool = False
    estimate_error: float = 0.0
    chunk: int | None = None  # streams in a block
    width: int | None = None  # machines to pad the fleet to
    recorded: int = 0  # streams whose outcomes are kept job by job
    sections: int = SECTIONS  # groups of streams that get a histogram each

    def __post_init__(self) -> None:
        check_number("streams", self.streams, 1, MAX_STREAMS, whole=True)
        check_number("seed", self.seed, 0, 2**32 - 1, whole=True)
        check_number("estimate_error", self.estimate_error, 0, 3)
        if self.chunk is not None:
            check_number("chunk", self.chunk, 1, 2**16, whole=True)


@dataclass
class Totals:
    """One policy's run: `metrics.SUMS` and `drain` for each stream, and a histogram for each section."""

    sums: dict[str, np.ndarray]
    histogram: np.ndarray
    outcomes: list[Outcome] = field(default_factory=list)  # [jobs, recorded streams] for each block


_rollout = jax.jit(
    rollout,
    static_argnames=("act", "batched", "random", "random_ties"),
    donate_argnames="carry",
    compiler_options=COMPILER_OPTIONS,
)
_drain_time = jax.jit(drain_time)
_empty_tally = jax.jit(metrics.empty_tally, static_argnums=(0, 1))
_initial_state = jax.jit(initial_state, static_argnames=("streams", "slots", "exact", "noisy", "tracked_jobs"))
_add_jobs = jax.jit(metrics.add_jobs, donate_argnames="tally")


def power_of_two(least: float) -> int:
    return 1 << max(int(np.ceil(least)) - 1, 0).bit_length()


def needs_residue(source: Source) -> bool:
    return isinstance(source, Trace | Resampled) or source.jobs > PLAIN_JOBS


def _tracks(policy: Policy, fleet: Fleet) -> bool:
    return policy.tracks_jobs or fleet.queue_limit is not None


def _block_size(policies: Sequence[Policy], source: Source, fleet: Fleet, options: Options) -> int:
    """Streams in a block: what stays in a core's cache, or fills an accelerator."""
    if options.chunk:
        size = min(options.chunk, options.streams)
    else:
        cells = (options.width or fleet.machines) * fleet.most_slots
        fits = min(max(power_of_two(1024 / cells), 64), 256) if on_cpu() else min(power_of_two(2**22 / cells), 2**15)
        size = min(fits, power_of_two(options.streams))
    if any(_tracks(policy, fleet) for policy in policies):
        check_number("jobs, with a queue limit or a policy that counts,", source.jobs, 1, MAX_TRACE_JOBS, whole=True)
        size = min(size, max(LEDGER_ROWS * (1 if on_cpu() else 32) // power_of_two(source.jobs), 1))
    return min(size, 2**31 // power_of_two(source.jobs + 1))  # a block's histogram counts in int32


def _start(
    policy: Policy, source: Source, fleet: Fleet, machines: Machines, options: Options, size: int
) -> tuple[State, Any]:
    state = _initial_state(
        machines,
        size,
        fleet.most_slots,
        exact=needs_residue(source),
        noisy=options.estimate_error > 0,
        tracked_jobs=power_of_two(max(source.jobs, STEPS)) if _tracks(policy, fleet) else 0,
    )
    return state, start_memory(policy, options.width or fleet.machines, size)


def simulate(
    policies: Sequence[Policy], source: Source, fleet: Fleet, options: Options, progress: Progress | None = None
) -> list[Totals]:
    """Run every policy on the same jobs."""
    for policy in policies:
        check_policy(policy, fleet)
    check_number("the number of jobs to record", options.recorded * source.jobs, 0, MAX_RECORDS, whole=True)
    size, sections = _block_size(policies, source, fleet, options), min(options.sections, options.streams)
    arrays = fleet.arrays(source.types, options.width)
    firsts = range(0, options.streams, size)
    # Policies share a block's draws, unless that would leave cores idle or hold many ledgers at once.
    together = POLICIES_AT_ONCE if len(firsts) >= 2 * workers() else 1
    plain = [i for i, policy in enumerate(policies) if not _tracks(policy, fleet)]
    teams = [plain[i : i + together] for i in range(0, len(plain), together)]
    teams += [[i] for i in range(len(policies)) if i not in plain]
    done, lock, stop = 0, threading.Lock(), threading.Event()

    def run(task: tuple[int, list[int]]) -> list[tuple[metrics.Tally, Array, list[Outcome]]]:
        nonlocal done
        first, team = task
        streams = np.arange(first, first + size, dtype=np.int32)
        section = np.where(streams < options.streams, streams % sections, sections).astype(np.int32)
        machines, kept = jax.device_put(arrays), min(options.recorded - first, size)
        carries = [_start(policies[i], source, fleet, machines, options, size) for i in team]
        tallies = [_empty_tally(size, sections) for _ in team]
        records: list[list[Outcome]] = [[] for _ in team]
        for start in range(0, source.jobs, STEPS):
            if stop.is_set():
                break
            place = Place(np.uint32(options.seed), streams, np.int32(start))
            jobs = source.draw(options.seed, streams, start, STEPS)
            if options.estimate_error:
                jobs = with_estimates(jobs, np.float32(options.estimate_error), *place)
            for k, policy in enumerate(policies[i] for i in team):
                carries[k], outcome = _rollout(
                    policy.act,
                    policy.params,
                    machines,
                    carries[k],
                    jobs,
                    place,
                    batched=isinstance(policy, Batched),
                    random=not isinstance(policy, Batched) or policy.random,
                    random_ties=options.random_ties,
                )
                counts = np.int32(source.jobs), section, np.int32(fleet.machines)
                tallies[k] = jax.block_until_ready(_add_jobs(tallies[k], jobs, outcome, place.start, *counts))
                if kept > 0:
                    rows = np.s_[: source.jobs - start, :kept]
                    records[k].append(jax.tree.map(lambda x, rows=rows: np.asarray(x)[rows].copy(), outcome))
            if progress:
                with lock:
                    done += len(team)
                    progress(done, len(policies) * len(firsts) * -(-source.jobs // STEPS))
        return [(tallies[k], _drain_time(carries[k][0]), records[k]) for k in range(len(team))]

    totals = [
        Totals(
            {name: np.zeros(options.streams) for name in (*metrics.SUMS, "drain")},
            np.zeros((sections, metrics.BINS), np.int64),
        )
        for _ in policies
    ]
    tasks = [(first, team) for first in firsts for team in teams]
    for (first, team), results in zip(tasks, map_blocks(run, tasks, stop), strict=True):
        for i, result in zip(team, results, strict=True):
            _collect(totals[i], first, *result)
            if totals[i].sums["invalid"][first : first + size].any():
                raise InputError(
                    f"{policies[i].name} chose a machine outside 0 to {fleet.machines - 1}, or compared NaN costs"
                )
    return totals


def _collect(totals: Totals, first: int, tally: metrics.Tally, drain: Array, records: list[Outcome]) -> None:
    sums = {name: np.asarray(value, np.float64) + np.asarray(residue) for name, (value, residue) in tally.sums.items()}
    for name, values in (sums | {"drain": np.asarray(drain)}).items():
        part = totals.sums[name][first : first + len(values)]
        part[:] = values[: len(part)]
    totals.histogram += np.asarray(tally.histogram)[:-1].reshape(totals.histogram.shape)
    if records:
        totals.outcomes.append(jax.tree.map(lambda *chunks: np.concatenate(chunks), *records))
