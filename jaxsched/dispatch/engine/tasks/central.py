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
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, Ended, Outcome
from jaxsched.dispatch.engine.precision import NOT_DUE, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NO, NONE, ZERO, FreeRows, get, put, row_if, select, table_of, when
from jaxsched.dispatch.engine.tasks.arrays import Needs, as_task
from jaxsched.dispatch.engine.tasks.pools import Pools
from jaxsched.dispatch.engine.tasks.queue import Heap, Queue, Waiting
from jaxsched.dispatch.engine.tasks.scheduler import Scheduler, reject
from jaxsched.dispatch.engine.tasks.state import DEFERRED, RETRIED, Entry, Round, Run, State
from jaxsched.dispatch.engine.usage import SAMPLED, Usage
from jaxsched.dispatch.workloads.jobs import JobFields


def _at(state: State, now: Precise) -> State:
    return state._replace(stream=state.stream._replace(now=now))


def _with_next_change(fleet: FleetArrays, state: State) -> State:
    moments = state.outages.moments() if state.outages else []
    if state.usage:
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
        row, pool, slots, *_ = get(state.pools.shares, share)
        run = get(state.runs, row)

        def fail(state: State) -> State:
            return state._replace(ends=state.ends.remove(row)).with_fate(row, run._replace(fate=FAILED), state.now)

        return when((slots > 0) & (run.fate == COMPLETED) & ~get(state.pools.up, pool), fail, state)

    if state.outages and fleet.outages:
        outages = state.outages.at(fleet.outages, state.now, jnp.zeros(fleet.width, jnp.int32))
        state = state._replace(outages=outages, pools=state.pools.with_outages(fleet, state.now, outages))
        state = lax.fori_loop(ZERO, state.pools.rows.untouched, fail_if_hit, state)
    if state.usage:
        figures, due = _sample(fleet, state), ~state.now.is_before(state.usage.next_sample(fleet, state.stream.number))
        state = state._replace(usage=when(due, lambda usage: usage.with_sample(figures), state.usage))
    return _with_next_change(fleet, state)


def _end(fleet: FleetArrays, state: State, carry: Carry, on_end: OnEnd[Carry]) -> tuple[State, Carry, Array]:
    """A task meets its fate. The last result is its row if it goes back into the queue, and otherwise NONE."""
    row, now = state.ends.first.row, state.now
    entry, run, retried = get((state.entries, state.runs, state.retried), row)
    ends, is_deferred = run.fate >= 0, run.fate == DEFERRED
    holds = ends & (run.share >= 0)
    machine = row_if(holds, get(fleet.tasks.first_machine, get(state.pools.shares.pool, run.share)))
    pools = state.pools.give_back(now, row_if(holds, run.share))
    pools = pools._replace(booked=put(pools.booked, row_if(is_deferred, run.share), np.float32(0)))
    state = state._replace(ends=state.ends.pop(), pools=pools)
    state = state.with_more_held(row_if(holds, entry.needs.owner), -entry.needs.width)
    if rules := fleet.retries:

        def back_off(state: State) -> State:
            seconds = client.backoff(rules, state.stream.key("jitter"), entry.number, retried)
            state = state._replace(retried=put(state.retried, row, retried + 1), retries=state.retries + 1)
            return state.with_fate(row, Run(RETRIED, now), now.plus(seconds))

        is_retried = (run.fate == FAILED) & ((rules.causes >> FAILED) & 1 == 1) & (retried < rules.most)
        state, ends = when(is_retried, back_off, state), ends & ~is_retried
    start = select(run.fate == COMPLETED, run.started, now)
    outcome = Outcome(machine, start.minus(entry.arrival), now.minus(start), run.fate)
    alone = entry.job.length * get(fleet.tasks.least_pace, entry.job.type) if fleet.tasks.graphs else None
    ended = Ended(entry.number, entry.arrival.value, entry.job, outcome, retried + 1, critical_path=alone)
    state = state._replace(rows=when(ends, lambda rows: rows.give_back(row), state.rows))
    return state, when(ends, lambda carry: on_end(carry, ended), carry), row_if(run.fate < 0, row)


@dataclass(frozen=True)
class Central:
    """An `Engine` whose policy is in its `scheduler`, which has a round after the last event of each moment."""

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
            queue=Queue.empty(rows, None if rules.rescores else key, rules.backfills),
            ends=Heap.empty(rows, (NOUGHT, ZERO), fleet.outages is not None),
            pools=pools.with_outages(fleet, NOUGHT, outages) if outages else pools,
            held=None if self.owners is None else table_of(ZERO, max(self.owners, rows)),
            has_changed=NO,
            round=Round(),
            outages=outages,
            next_change=NOT_DUE,
            usage=None if fleet.sample_every is None else Usage.none(fleet),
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
        return when(is_too_wide, lambda state: reject(state, row), state), row_if(~is_too_wide, row)

    def _event(self, fleet: FleetArrays, state: State, carry: Any, on_end: OnEnd[Carry]) -> tuple[State, Carry]:
        """At one moment ends come first, and arrivals last."""

        def enqueue(state: State) -> State:
            job, width = get((state.entries.job, state.entries.needs.width), row)
            seconds = job.estimate * get(fleet.tasks.least_pace, job.type)
            key = state.queue.by_key and self.scheduler.key(fleet, state, self._tables(carry), row)
            return state._replace(queue=state.queue.add(Waiting(row, width, seconds, key)))

        due, arrival, change, row = state.ends.due, state.stream.next_arrival, state.next_change, jnp.asarray(NONE)
        changes = fleet.changes and change.is_before(due) & ~arrival.is_before(change)
        arrives = arrival.is_before(due) & jnp.logical_not(changes)
        ends = ~(arrives | changes)
        is_deferred = self.scheduler.waits_for_faster and get(state.runs.fate, state.ends.first.row) == DEFERRED
        state = state._replace(has_changed=state.has_changed | ~(ends & is_deferred))
        state, carry, row = when(ends, lambda all: _end(fleet, _at(all[0], due), all[1], on_end), (state, carry, row))
        state = when(changes, lambda state: _change(fleet, _at(state, change)), state)
        state, row = when(arrives, lambda both: self._arrive(fleet, _at(both[0], arrival), carry), (state, row))
        return when(row >= 0, enqueue, state), carry

    def _tables(self, carry: Any) -> Any:
        return carry if self.in_graphs else None

    def step(self, fleet: FleetArrays, state: State, carry: Any, on_end: OnEnd[Carry]) -> tuple[State, Carry]:
        """A choice, if a round is under way, and then an event, if it is over."""
        coming = state.ends.due, state.stream.next_arrival, *[state.next_change] * fleet.changes
        is_due = reduce(jnp.logical_and, map(state.now.is_before, coming), state.has_changed)
        state = when(is_due, lambda state: self.scheduler.begin_round(fleet, state), state)
        state = when(state.round.goes_on, lambda state: self.scheduler.choose(fleet, state, self._tables(carry)), state)
        goes_on = ~state.round.goes_on & ~self.is_over(state)
        return when(goes_on, lambda both: self._event(fleet, *both, on_end), (state, carry))

    def observe(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("a central queue never asks for a machine")

    def place(self, fleet: FleetArrays, state: State, row: Array, carry: Carry, on_end: Any) -> tuple[State, Carry]:
        """Take up the waiting task in this `row`, for a scheduler that asks."""
        return self.scheduler.take_up(fleet, state._replace(stream=state.stream._replace(asks=NO)), row), carry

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
