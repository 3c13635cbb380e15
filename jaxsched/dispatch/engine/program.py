"""What one call runs in the kernel: a policy on some streams, with their jobs drawn and counted there."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.fifo import Fifo
from jaxsched.dispatch.engine.loop import Engine, Stream, run
from jaxsched.dispatch.engine.outcome import Ended
from jaxsched.dispatch.engine.tables import ZERO, get, when
from jaxsched.dispatch.engine.tally import Counting, Histograms, Log, Sums, Tally
from jaxsched.dispatch.policies.policy import Act, Observation
from jaxsched.dispatch.workloads.generated import Law, Rates, draw_job
from jaxsched.dispatch.workloads.jobs import Job, with_estimate
from jaxsched.runtime.kernels.call import kernel
from jaxsched.runtime.kernels.cpu import vector_width

FEW_SLOTS = 16


class Program(NamedTuple):
    """All that changes the compiled code, besides the shapes of the arrays."""

    engine: Engine
    act: Act | None  # None if the engine has its policy, and never asks
    law: Law | None  # by which the kernel draws the jobs; None if it reads them from a table
    random_ties: bool
    histograms: tuple[str, ...]  # the kinds of time that get one
    log_rows: int  # 0 if no job is recorded


class Shared(NamedTuple):
    """What is the same for all the streams of a call."""

    fleet: FleetArrays
    params: Any
    first_memory: Any
    counting: Counting
    rates: Rates | None
    estimate_error: Any  # None for none
    seed: Any


class Call(NamedTuple):
    starts: Any  # whether the streams begin, in buffers that others may have used
    first_job: Any  # the number of the table's first
    until_job: Any  # a stream pauses when it needs this one
    most_steps: Any


class Own(NamedTuple):
    stream: Any  # its number
    jobs: Any  # how many it has; 0 for padding
    recorded: Any


class Running(NamedTuple):
    """One stream between two calls."""

    state: Any  # the engine's
    memory: Any  # the policy's
    tally: Tally  # without the histograms


class Report(NamedTuple):
    """What the host reads of a stream after each call."""

    arrived: Any
    paused: Any  # whether it has come to `until_job`, or to its end
    is_full: Any
    invalid: Any
    totals: dict[str, Any]  # the engine's
    sample: Any  # what the fleet has used until now, if it takes samples


@partial(jax.jit, static_argnums=0)
def started(program: Program, shared: Shared, stream: Array) -> Running:
    fleet, tokens = shared.fleet, "ttft" in program.histograms
    log = (
        Log.empty(program.log_rows, fleet.retries is not None, tokens, fleet.clients is not None)
        if program.log_rows
        else None
    )
    tally = Tally(Sums.none(shared.counting, tokens, bool(fleet.tasks and fleet.tasks.graphs)), {}, log)
    return Running(program.engine.init(fleet, shared.seed, stream), shared.first_memory, tally)


def _advance(
    program: Program, shared: Shared, call: Call, table: Job | None, own: Own, running: Running, histograms: Histograms
) -> tuple[Running, Report, Histograms]:
    engine, fleet = program.engine, shared.fleet

    def restart(old: Running) -> Running:
        new = started(program, shared, own.stream)
        return new._replace(tally=old.tally._replace(sums=new.tally.sums))

    def job_at(number: Array) -> Job:
        if program.law is None or shared.rates is None:
            job: Any = get(table, number - call.first_job)
        else:
            job = draw_job(shared.rates, program.law, shared.seed, own.stream, number)
        if shared.estimate_error is not None:
            job = with_estimate(job, shared.estimate_error, shared.seed, own.stream, number)
        return job._replace(gap=jnp.where(number < own.jobs, jnp.where(number > 0, job.gap, 0), jnp.inf))  # type: ignore[no-any-return]

    def decide(carry: tuple[Any, Tally], stream: Stream, seen: Observation) -> tuple[tuple[Any, Tally], Array]:
        assert program.act
        seen = stream.with_random_ties(seen) if program.random_ties else seen
        memory, machine = program.act(shared.params, carry[0], seen, stream.policy_key())
        return (memory, carry[1]), machine

    def on_end(carry: tuple[Any, Tally], ended: Ended) -> tuple[Any, Tally]:
        return carry[0], carry[1].add(shared.counting, own.recorded, ended)

    def is_at_limit(stream: Stream) -> Array:
        return stream.needs_job & (stream.arrived >= call.until_job)

    def pauses(carry: tuple[Any, Tally], stream: Stream) -> Array:
        log = carry[1].log
        return is_at_limit(stream) | log.is_full if log else is_at_limit(stream)

    state, memory, tally = when(call.starts, restart, running)
    tally = tally._replace(histograms=histograms, log=tally.log and tally.log._replace(length=ZERO))
    hooks: dict[str, Any] = {"job_at": job_at, "on_end": on_end, "decide": program.act and decide, "pauses": pauses}
    state, (memory, tally) = run(engine, fleet, state, (memory, tally), **hooks, most_steps=call.most_steps)
    paused, stream = engine.is_over(state) | is_at_limit(state.stream), state.stream
    sample = None if fleet.sample_every is None else engine.sample(fleet, state)  # type: ignore[attr-defined]
    report = Report(stream.arrived, paused, engine.is_full(state), stream.invalid, engine.totals(fleet, state), sample)
    return Running(state, memory, tally._replace(histograms={})), report, tally.histograms


def _lanes(program: Program, shared: Shared) -> int | None:
    """The shortcut on a small fleet is one long chain of operations, so a CPU overlaps several vectors of streams.

    Tasks take loops of such unlike lengths that one stream at a time is quickest.
    """
    engine = program.engine
    if shared.fleet.tasks:
        return 1
    is_chain = isinstance(engine, Fifo) and not engine.capacity and shared.fleet.width * engine.most_slots <= FEW_SLOTS
    return 4 * vector_width() if is_chain else None


@partial(jax.jit, static_argnums=0, donate_argnames=("running", "histograms"))
def advance(
    program: Program, shared: Shared, call: Call, table: Job | None, own: Own, running: Running, histograms: Histograms
) -> tuple[Running, Report, Histograms]:
    """`own`, `running` and the report are [streams, ...]. A table is [jobs] for all streams, or [streams, jobs].

    The histograms are [sections, BINS], and the streams add to the sections in turn.
    """
    axes = None, None, 0 if table and table.gap.ndim > 1 else None, 0, 0, 0
    over_streams = kernel(partial(_advance, program), axes, lanes=_lanes(program, shared), counts=True)
    return over_streams(shared, call, table, own, running, histograms)  # type: ignore[no-any-return]
