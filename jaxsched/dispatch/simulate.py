"""Running policies over many long streams: in blocks of streams on every core, a chunk of jobs at a time."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch import metrics
from jaxsched.dispatch.checks import MAX_RECORDS, MAX_STREAMS, MAX_TRACE_JOBS, check_number
from jaxsched.dispatch.conformance import check_policy
from jaxsched.dispatch.dynamics import Outcome, State, drain_time, initial_state
from jaxsched.dispatch.fleet import Fleet, Machines
from jaxsched.dispatch.jobs import STEPS, Job, Source, with_estimates
from jaxsched.dispatch.policy import Act, Batched, Policy, start_memory
from jaxsched.dispatch.rollout import Carry, Place, rollout
from jaxsched.dispatch.trace import Resampled, Trace
from jaxsched.errors import InputError
from jaxsched.runtime.devices import map_blocks, on_cpu, workers
from jaxsched.runtime.native import COMPILER_OPTIONS

SECTIONS = 16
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
    """One policy's run: `metrics.Sums` and `drain` for each stream, and a histogram for each section."""

    sums: dict[str, np.ndarray]
    histogram: np.ndarray
    outcomes: list[Outcome] = field(default_factory=list)  # [jobs, recorded streams] for each block


def _chunk(
    act: Act, params: Any, machines: Machines, section: Array, tally: Any, jobs: Job, place: Place, **how: Any
) -> Any:
    carry, (bins, outcome) = rollout(act, params, machines, tally[0], jobs, place, **how)
    return (carry._replace(sums=carry.sums.tidied()), metrics.add_bins(tally[1], bins, section)), outcome


_compile = partial(
    jax.jit, _chunk, static_argnames=("act", "batched", "random", "random_ties", "kept"), donate_argnums=4
)
# Our own costs are never NaN, so their minimum needs no check for it; a user's policy gets XLA's defaults.
_own_chunk = _compile(compiler_options=COMPILER_OPTIONS | {"xla_cpu_enable_fast_min_max": True})
_users_chunk = _compile()
_drain_time = jax.jit(drain_time)


@partial(jax.jit, static_argnames=("streams", "sections", "slots", "exact", "noisy", "tracked_jobs", "responses"))
def _empty(machines: Machines, streams: int, sections: int, **model: Any) -> tuple[State, metrics.Sums, Array]:
    return initial_state(machines, streams, **model), metrics.no_sums(streams), metrics.no_histogram(sections)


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
        fits = min(max(power_of_two(2048 / cells), 64), 256) if on_cpu() else min(power_of_two(2**22 / cells), 2**15)
        size = min(fits, power_of_two(options.streams))
    if any(_tracks(policy, fleet) for policy in policies):
        check_number("jobs, with a queue limit or a policy that counts,", source.jobs, 1, MAX_TRACE_JOBS, whole=True)
        size = min(size, max(LEDGER_ROWS * (1 if on_cpu() else 32) // power_of_two(source.jobs), 1))
    return min(size, 2**31 // power_of_two(source.jobs + 1))  # a block's histogram counts in int32


class _Run:
    """One policy on one block of streams."""

    def __init__(
        self, policy: Policy, source: Source, fleet: Fleet, options: Options, machines: Machines, streams: np.ndarray
    ) -> None:
        sections, size = min(options.sections, options.streams), len(streams)
        state, sums, self.histogram = _empty(
            machines,
            size,
            sections,
            slots=fleet.most_slots,
            exact=needs_residue(source),
            noisy=options.estimate_error > 0,
            tracked_jobs=power_of_two(max(source.jobs, STEPS)) if _tracks(policy, fleet) else 0,
            responses=policy.tracks_jobs and not (isinstance(policy, Batched) and policy.counts_only),
        )
        self.carry = Carry(state, start_memory(policy, options.width or fleet.machines, size), sums)
        self.rollout = partial(
            _own_chunk if isinstance(policy, Batched) else _users_chunk,
            policy.act,
            jax.device_put(policy.params),
            machines,
            jax.device_put(np.where(streams < options.streams, streams % sections, sections).astype(np.int32)),
            batched=isinstance(policy, Batched),
            random=not isinstance(policy, Batched) or policy.random,
            random_ties=options.random_ties,
            kept=min(options.recorded, size),
        )
        self.first, self.kept = int(streams[0]), options.recorded - int(streams[0])
        self.records: list[Outcome] = []

    def place(self, jobs: Job, place: Place) -> None:
        tally, outcome = self.rollout((self.carry, self.histogram), jobs, place)
        self.carry, self.histogram = jax.block_until_ready(tally)
        if self.kept > 0:
            rows = np.s_[: place.jobs - place.start, : self.kept]
            self.records.append(jax.tree.map(lambda field: np.asarray(field)[rows].copy(), outcome))

    def add_to(self, totals: Totals) -> None:
        found = self.carry.sums.on_host() | {"drain": np.asarray(_drain_time(self.carry.state))}
        for name, values in found.items():
            part = totals.sums[name][self.first : self.first + len(values)]
            part[:] = values[: len(part)]
        totals.histogram += np.asarray(self.histogram)[:-1].reshape(totals.histogram.shape)
        if self.records:
            totals.outcomes.append(jax.tree.map(lambda *chunks: np.concatenate(chunks), *self.records))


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

    def run(task: tuple[int, list[int]]) -> list[_Run]:
        nonlocal done
        first, team = task
        streams, machines = np.arange(first, first + size, dtype=np.int32), jax.device_put(arrays)
        runs = [_Run(policies[i], source, fleet, options, machines, streams) for i in team]
        for start in range(0, source.jobs, STEPS):
            if stop.is_set():
                break
            place = Place(np.uint32(options.seed), streams, np.int32(start), np.int32(source.jobs))
            jobs = source.draw(options.seed, streams, start, STEPS)
            if options.estimate_error:
                jobs = with_estimates(jobs, np.float32(options.estimate_error), *place[:3])
            for one in runs:
                one.place(jobs, place)
            if progress:
                with lock:
                    done += len(team)
                    progress(done, len(policies) * len(firsts) * -(-source.jobs // STEPS))
        for one in runs:  # a finished block may wait its turn, and must not hold a ledger meanwhile
            one.carry = one.carry._replace(state=one.carry.state._replace(ledger=None))
        return runs

    names = (*metrics.Sums._fields, "drain")
    totals = [
        Totals({name: np.zeros(options.streams) for name in names}, np.zeros((sections, metrics.BINS), np.int64))
        for _ in policies
    ]
    tasks = [(first, team) for first in firsts for team in teams]
    for (first, team), runs in zip(tasks, map_blocks(run, tasks, stop), strict=True):
        for i, one in zip(team, runs, strict=True):
            one.add_to(totals[i])
            if totals[i].sums["invalid"][first : first + size].any():
                last = fleet.machines - 1
                raise InputError(f"{policies[i].name} chose a machine outside 0 to {last}, or compared NaN costs")
    return totals
