"""The engine for a central queue, in which a task waits until the policy starts it. docs/workflows.md has its rules."""

from dataclasses import dataclass
from functools import reduce
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine import client
from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.loop import Carry, OnEnd, Stream
from jaxsched.dispatch.engine.outages import Outages
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, REJECTED, Ended, Outcome
from jaxsched.dispatch.engine.precision import NOT_DUE, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NO, NONE, YES, ZERO, FreeRows, count, get, put, select, table_of, when
from jaxsched.dispatch.engine.tasks.arrays import Needs, as_task
from jaxsched.dispatch.engine.tasks.pools import Pools
from jaxsched.dispatch.engine.tasks.scheduler import Scheduler
from jaxsched.dispatch.engine.tasks.state import RETRIED, Entry, Heap, Queue, Run, State
from jaxsched.dispatch.engine.usage import SAMPLED, Usage
from jaxsched.dispatch.workloads.jobs import JobFields


def _with_next_change(fleet: FleetArrays, state: State) -> State:
    moments = state.outages.moments() if state.outages else []
    if fleet.sample_every is not None:
        moments.append(state.usage.next_sample(fleet, state.stream.number))
    first = reduce(lambda a, b: select(b.is_before(a), b, a), map(Precise.least, moments), NOT_DUE)
    return state._replace(next_change=first)


def _sample(fleet: FleetArrays, state: State) -> Array:
    used, jobs = state.pools.usage(fleet, state.now), state.stream.arrived
    figures = used | {"moment": state.now.value, "paid": used["machine_seconds"], "busy": used["utilized"]}
    figures |= {"jobs": jobs, "attempts": jobs + state.retries}
    return jnp.stack([figures[name].astype(jnp.float32) for name in SAMPLED])


def _change(fleet: FleetArrays, state: State) -> State:
    """Machines go down or come back. A task fails if any of its slots is on one that is down."""

    def fail_if_hit(share: Array, state: State) -> State:
        row, pool = get((state.pools.shares.task, state.pools.shares.pool), share)
        run = get(state.runs, row)

        def fail(state: State) -> State:
            return state._replace(ends=state.ends.remove(row)).with_fate(row, run._replace(fate=FAILED), state.now)

        return when((row >= 0) & (run.fate == COMPLETED) & ~get(state.pools.pools.up, pool), fail, state)

    if state.outages and fleet.outages:
        outages = state.outages.at(fleet.outages, state.now, jnp.zeros(fleet.width, jnp.int32))
        state = state._replace(outages=outages, pools=state.pools.with_outages(fleet, state.now, outages))
        state = lax.fori_loop(ZERO, state.pools.rows.untouched, fail_if_hit, state)
    if fleet.sample_every is not None:
        figures, due = _sample(fleet, state), ~state.now.is_before(state.usage.next_sample(fleet, state.stream.number))
        state = state._replace(usage=when(due, lambda usage: usage.with_sample(figures), state.usage))
    return _with_next_change(fleet, state)


def _release(state: State, row: Array, run: Run) -> State:
    needs = get(state.entries.needs, row)
    state = state._replace(expected=state.expected and state.expected.remove(row))
    return state._replace(pools=state.pools.give_back(state.now, run.share)).with_more_held(needs.owner, -needs.width)


def _end(fleet: FleetArrays, state: State, carry: Carry, on_end: OnEnd[Carry]) -> tuple[State, Carry, Array]:
    """A task meets its fate. The last result is its row if it goes back into the queue, and otherwise NONE."""
    row, now = state.ends.first.row, state.now
    entry, run, retried = get((state.entries, state.runs, state.retried), row)
    machine = jnp.where(run.share >= 0, get(fleet.tasks.first_machine, get(state.pools.shares.pool, run.share)), NONE)
    state = when(run.share >= 0, lambda state: _release(state, row, run), state._replace(ends=state.ends.pop()))
    returns, ends = run.fate == RETRIED, run.fate != RETRIED
    if rules := fleet.retries:

        def back_off(state: State) -> State:
            seconds = client.backoff(rules, state.stream.key("jitter"), entry.number, retried)
            state = state._replace(retried=put(state.retried, row, retried + 1), retries=state.retries + 1)
            return state.with_fate(row, Run(RETRIED, now, NONE), now.plus(seconds))

        is_retried = (run.fate == FAILED) & ((rules.causes >> FAILED) & 1 == 1) & (retried < rules.most)
        state, ends = when(is_retried, back_off, state), ends & ~is_retried
    start = select(run.fate == COMPLETED, run.started, now)
    outcome = Outcome(machine, start.minus(entry.arrival), now.minus(start), run.fate)
    alone = entry.job.length * get(fleet.tasks.least_pace, entry.job.type) if fleet.tasks.graphs else None
    ended = Ended(entry.number, entry.arrival.value, entry.job, outcome, retried + 1, critical_path=alone)
    state = state._replace(rows=when(ends, lambda rows: rows.give_back(row), state.rows))
    return state, when(ends, lambda carry: on_end(carry, ended), carry), jnp.where(returns, row, NONE)


@dataclass(frozen=True)
class Central:
    """An `Engine` that never asks: its policy is in the `scheduler`, which runs after the last event of each moment."""

    capacity: int  # tasks that a stream can hold at once
    fields: JobFields
    scheduler: Scheduler
    shares: int  # rows for the slots that tasks hold
    owners: int | None  # users; None if the policy never asks what they hold
    in_graphs: bool  # whether it is inside `Workflows`, whose carry tells of each task's job

    def init(self, fleet: FleetArrays, seed: Any = 0, stream: Any = 0) -> State:
        own, rows, rules = Stream.new(seed, stream, self.fields.blank()), self.capacity, self.scheduler
        job = own.job._replace(gap=None, estimate=np.float32(0))  # type: ignore[arg-type]
        key = None if fleet.priority is None else ZERO, np.float32(0), ZERO
        outages = fleet.outages and Outages.at_start(fleet.outages, fleet.width, own.key("outage"))
        pools = Pools.idle(fleet, self.shares)
        state = State(
            stream=own,
            rows=FreeRows.of(rows),
            entries=table_of(Entry(ZERO, NOUGHT, job, Needs(ZERO, np.float32(0), NONE)), rows),
            runs=table_of(Run(COMPLETED, NOUGHT, NONE), rows),
            retried=table_of(ZERO, rows),
            set_aside=table_of(NONE, rows) if rules.backfills else None,
            passed_up=table_of(NONE, rows) if rules.waits_for_faster else None,
            booked=jnp.zeros(self.shares, jnp.float32) if rules.waits_for_faster else None,
            queue=Queue.empty(rows, None if rules.rescores else key),
            ends=Heap.empty(rows, (NOUGHT, ZERO), fleet.outages is not None),
            expected=Heap.empty(rows, (NOUGHT, ZERO)) if rules.backfills or rules.waits_for_faster else None,
            pools=pools.with_outages(fleet, NOUGHT, outages) if outages else pools,
            held=None if self.owners is None else table_of(ZERO, max(self.owners, rows)),
            may_start=NO,
            outages=outages,
            next_change=NOT_DUE,
            usage=Usage.none(fleet),
            retries=ZERO,
            too_large=ZERO,
        )
        return _with_next_change(fleet, jax.tree.map(jnp.asarray, state))

    def _arrive(self, fleet: FleetArrays, state: State, carry: Any) -> tuple[State, Array]:
        """It returns the task's row, or NONE if the task is too wide for the fleet."""
        stream, (rows, row) = state.stream, state.rows.take()
        job, needs = (
            (stream.job, carry.needs(fleet, stream.job)) if self.in_graphs else as_task(fleet.tasks, stream.job)
        )
        job = job._replace(gap=None, estimate=jnp.maximum(job.estimate, job.length))  # type: ignore[arg-type]
        entries, retried = put((state.entries, state.retried), row, (Entry(stream.arrived, stream.now, job, needs), 0))
        is_too_wide = needs.width > state.pools.widest
        state = state._replace(stream=stream.after_arrival(stream.now), rows=rows, entries=entries, retried=retried)
        state = when(is_too_wide, lambda state: state.with_fate(row, Run(REJECTED, state.now, NONE), state.now), state)
        return state._replace(too_large=state.too_large + count(is_too_wide)), jnp.where(is_too_wide, NONE, row)

    def step(self, fleet: FleetArrays, state: State, carry: Any, on_end: OnEnd[Carry]) -> tuple[State, Carry]:
        """A round of scheduling if one is due, and then an event. At one moment ends come first and arrivals last."""
        remaining_work = carry.remaining_work if self.in_graphs else None

        def next_moment(state: State) -> Precise:
            moments = state.ends.due, *[state.next_change] * fleet.changes, state.stream.next_arrival
            return reduce(lambda a, b: select(b.is_before(a), b, a), moments)

        def enqueue(state: State) -> State:
            key = state.queue.by_score and self.scheduler.key(fleet, state, row, remaining_work)
            return state._replace(queue=state.queue.add(row, key))

        is_due = state.may_start & state.now.is_before(next_moment(state))
        state = when(is_due, lambda state: self.scheduler.run(fleet, state, remaining_work), state)
        goes_on = ~self.is_over(state)
        now = select(goes_on, next_moment(state), state.now)
        state, row = state._replace(stream=state.stream._replace(now=now), may_start=YES), jnp.asarray(NONE)
        ends = goes_on & ~now.is_before(state.ends.due)
        changes = fleet.changes and goes_on & ~ends & ~now.is_before(state.next_change)
        arrives = goes_on & ~ends & jnp.logical_not(changes)
        state, carry, row = when(ends, lambda all: _end(fleet, all[0], all[1], on_end), (state, carry, row))
        state = when(changes, lambda state: _change(fleet, state), state)
        state, row = when(arrives, lambda both: self._arrive(fleet, both[0], carry), (state, row))
        return when(row >= 0, enqueue, state), carry

    def observe(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("a central queue never asks for a machine")

    place = observe

    def is_over(self, state: State) -> Array:
        return state.stream.exhausted & (state.rows.used == 0)

    def is_full(self, state: State) -> Array:
        return state.rows.left < 2

    def sample(self, fleet: FleetArrays, state: State) -> Array:
        return _sample(fleet, state)

    def totals(self, fleet: FleetArrays, state: State) -> dict[str, Any]:
        last_arrival = state.stream.last_arrival
        totals = {"duration": last_arrival, "drain": state.now.minus(last_arrival), "too_large": state.too_large}
        return state.pools.usage(fleet, state.now) | totals | {"retries": state.retries}
