"""The sender of a job: its timeouts, and its retries of lost attempts."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays, RetryArrays
from jaxsched.dispatch.engine.heap import Node
from jaxsched.dispatch.engine.precision import NEVER, NOT_DUE, Precise
from jaxsched.dispatch.engine.service import progressed, store
from jaxsched.dispatch.engine.state import CLIENT_TIMEOUT, QUEUE_TIMEOUT, RETRY, Attempt, Event, Retries, State
from jaxsched.dispatch.engine.tables import NONE, count, select
from jaxsched.dispatch.policies.policy import ROUNDING
from jaxsched.runtime import draws

WHOLE_RETRY = 1 - 1e-6  # so that ten budgets of 0.1 make one, however they round


def _set_timer(state: State, row: Array, moment: Precise, number: Array, kind: Any, orphan: Any) -> State:
    """Timers of one moment go by their jobs, with a job's orphans first. The kind rides in the key's lowest bits."""
    assert state.timers
    order = number << 3 | count(jnp.logical_not(orphan)) << 2 | kind - QUEUE_TIMEOUT
    return state._replace(timers=state.timers.started(Node(row, (moment, order))))


def set_timeout(fleet: FleetArrays, state: State, row: Array, attempt: Attempt, waiting: Any, orphan: Any) -> State:
    """Start the attempt's timer, for the timeout that will run out first."""
    assert attempt.sent
    kind, patience = CLIENT_TIMEOUT, jnp.float32(NEVER)
    if fleet.client_timeout is not None:
        patience = jnp.where(orphan, patience, fleet.client_timeout)
    if fleet.timeout is not None:
        kind, patience = select(waiting & (fleet.timeout <= patience), (QUEUE_TIMEOUT, fleet.timeout), (kind, patience))
    return _set_timer(state, row, attempt.sent.plus(patience), attempt.number, kind, orphan)


def next_timer(fleet: FleetArrays, state: State) -> Event:
    """The first timeout or retry. A timeout yields to a machine's event that only rounding has put after it."""
    assert state.timers
    row, (moment, order) = state.timers.first
    kind, patience = QUEUE_TIMEOUT + (order & 3), jnp.float32(0)
    for own, seconds in (QUEUE_TIMEOUT, fleet.timeout), (CLIENT_TIMEOUT, fleet.client_timeout):
        patience = patience if seconds is None else jnp.where((kind == own) & (row >= 0), seconds, patience)
    moment = select(moment.is_before(state.now), state.now, moment)
    due = (moment.value < NEVER / 2) & (state.soonest.key.minus(moment) > patience * (ROUNDING - 1))
    return Event(kind, select(due, moment, NOT_DUE), row)


def with_new_job(rules: RetryArrays, retries: Retries) -> Retries:
    """Each new job adds to the budget."""
    if rules.budget is None:
        return retries
    saved = retries.saved.plus(rules.budget)
    return retries._replace(saved=select(saved.value < rules.budget_burst, saved, Precise(rules.budget_burst, 0)))


def is_retried(fleet: FleetArrays, state: State, lost: Attempt, status: Array) -> Array:
    rules = fleet.retries
    assert rules and state.retries
    retried = ((rules.causes >> status) & 1 == 1) & (lost.retries < rules.most)
    if state.breaker and fleet.breaker:
        retried &= state.breaker.retries < fleet.breaker.retries
    return retried if rules.budget is None else retried & (state.retries.saved.value >= WHOLE_RETRY)


def backoff(rules: RetryArrays, key: draws.Words, number: Array, retries: Array) -> Array:
    """The seconds until the next attempt at a job that has had so many `retries`."""
    seconds = jnp.minimum(rules.backoff * (1 << retries).astype(jnp.float32), rules.max_backoff)
    return seconds * (1 - rules.jitter * draws.uniform(draws.threefry(key, number, retries + 1)[0]))


def back_off(rules: RetryArrays, state: State, lost: Attempt, machine: Array) -> State:
    """Make the attempt after the `lost` one, whose job was last sent to `machine`."""
    assert state.retries
    seconds = backoff(rules, state.retries.key, lost.number, lost.retries)
    sent, (rows, row) = state.now.plus(seconds), state.rows.take()
    retries = state.retries if rules.budget is None else state.retries._replace(saved=state.retries.saved.plus(-1.0))
    breaker = state.breaker and state.breaker._replace(retries=state.breaker.retries + 1)
    state = progressed(state._replace(rows=rows, retries=retries, breaker=breaker), row, machine=NONE)
    state = store(state, row, lost._replace(sent=sent, retries=lost.retries + 1, last_machine=machine))
    return _set_timer(state, row, sent, lost.number, RETRY, False)
