"""The end of an attempt: it completes, is lost as it is sent, fails on a dead machine or times out.

Its job then ends too, unless the client retries it or has already given up on this attempt.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine import client, service
from jaxsched.dispatch.engine.arrays import Breaker, EjectionArrays, FleetArrays
from jaxsched.dispatch.engine.discipline import Discipline, Served
from jaxsched.dispatch.engine.loop import Carry, OnEnd
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, TIMED_OUT, Ended, Outcome
from jaxsched.dispatch.engine.state import (
    CLIENT_TIMEOUT,
    FAILURE,
    LOSS,
    QUEUE_TIMEOUT,
    RELEASE,
    RETRY,
    SERVICE,
    Attempt,
    Progress,
    Sending,
    State,
)
from jaxsched.dispatch.engine.tables import NO, NONE, count, get, row_if, select, when


def _ended(state: State, attempt: Attempt, progress: Progress, machine: Array, status: Array, served: Served) -> Ended:
    completed, ttft, tpot = status == COMPLETED, None, None
    start = select(completed, progress.started or attempt.arrival, state.now)
    outcome = Outcome(machine, start.minus(attempt.arrival), state.now.minus(start), status)
    if served.prefill is not None and attempt.job.output_tokens is not None:
        later_tokens = jnp.maximum(attempt.job.output_tokens - 1, 1).astype(jnp.float32)
        ttft, tpot = select(completed, (outcome.wait + served.prefill, served.decode / later_tokens), (0, 0))
    attempts = jnp.int32(1) if attempt.retries is None else attempt.retries + 1
    job = attempt.job._replace(deadline=state.stream.job.deadline) if attempt.job.deadline is None else attempt.job
    return Ended(attempt.number, attempt.arrival.value, job, outcome, attempts, ttft, tpot)


def _judged(rules: EjectionArrays, state: State, machine: Array, failed: Array) -> State:
    """Count an answer or a failure of `machine`, if any. The roster follows an ejection in the next event."""
    assert state.ejection
    ejection, is_outlier = state.ejection.counted(rules, machine, failed)
    ejection = when(is_outlier, lambda own: own.with_outlier(rules, machine, state.now, state.roster.started), ejection)
    roster = state.roster._replace(next_change=select(is_outlier, state.now, state.roster.next_change))
    return state._replace(ejection=ejection, roster=roster)


def move(
    fleet: FleetArrays,
    discipline: Discipline,
    state: State,
    kind: Array,
    row: Array,
    finished_on: Array,
    served: Served,
    carry: Carry,
    on_end: OnEnd[Carry],
) -> tuple[State, Carry]:
    """Handle an event of this `kind` for the attempt in `row`. A retry or a release does not end it, but sends it."""
    attempt, progress = get((state.attempts, state.progress), row)
    sends, times_out = (kind == RETRY) | (kind == RELEASE), (kind == QUEUE_TIMEOUT) | (kind == CLIENT_TIMEOUT)
    was_orphan = NO if progress.orphan is None else progress.orphan
    stays: Any = False
    if state.timers:
        state = state._replace(timers=state.timers.stopped(row))
    if fleet.timeout is not None or fleet.client_timeout is not None:
        in_time = (kind == QUEUE_TIMEOUT) & ~progress.waiting  # it has started since its timer was set
        abandoned = (kind == CLIENT_TIMEOUT) & (progress.machine >= 0) & ~fleet.cancels
        stays, was_orphan, orphan = in_time | abandoned, was_orphan | in_time, was_orphan | abandoned

        def stay(state: State) -> State:
            state = service.progressed(state, row, orphan=orphan)
            return client.set_timeout(fleet, state, row, attempt, progress.waiting, orphan)

        state = when(stays, stay, state)
    leaves = jnp.logical_not(stays)
    if progress.machine is not None:
        taken = leaves & (times_out | (kind == FAILURE) | (kind == RELEASE))
        state = when(taken, lambda state: service.take_out(fleet, discipline, state, row, progress), state)
        state = service.progressed(state, row_if(leaves & (state.outages is not None), row), machine=NONE)
    if fleet.retries or fleet.holds:
        retries = state.retries and state.retries._replace(made=state.retries.made + count(kind == RETRY))
        state = state._replace(sending=Sending(row_if(sends, row), attempt, kind == RELEASE), retries=retries)
    state = state._replace(rows=when(leaves & ~sends, lambda rows: rows.give_back(row), state.rows))

    status = jnp.where(kind == SERVICE, COMPLETED, jnp.where(times_out, TIMED_OUT, FAILED))
    machine = finished_on if progress.machine is None else progress.machine
    status, machine = select(kind == LOSS, (state.loss.status, state.loss.machine), (status, machine))
    state, ends = state._replace(loss=state.loss._replace(row=NONE)), ~sends & ~was_orphan
    if state.breaker:
        freed = (
            count(ends & (progress.machine >= 0)),
            count(ends & (attempt.retries is not None and attempt.retries > 0)),
        )
        state = state._replace(breaker=Breaker(state.breaker.requests - freed[0], state.breaker.retries - freed[1]))
    if fleet.ejection:
        state = _judged(fleet.ejection, state, row_if(ends, machine), status != COMPLETED)
    if (rules := fleet.retries) and state.retries:
        machine = jnp.where(machine >= 0, machine, attempt.last_machine)
        retried = ends & ~((kind == LOSS) & state.loss.final) & client.is_retried(fleet, state, attempt, status)
        state, ends = (
            when(retried, lambda state: client.back_off(rules, state, attempt, machine), state),
            ends & ~retried,
        )
    if fleet.clients is not None:
        state = state._replace(unanswered=state.unanswered - count(ends))
    ended = _ended(state, attempt, progress, machine, status, served)
    return state, when(ends, lambda carry: on_end(carry, ended), carry)
