"""A round of scheduling starts the tasks that the policy scores highest, one by one, for as long as any may start."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.heap import Node, is_before
from jaxsched.dispatch.engine.outcome import COMPLETED, REJECTED
from jaxsched.dispatch.engine.tables import NO, NONE, YES, ZERO, count, get, put, select, when
from jaxsched.dispatch.engine.tasks.arrays import pace_in
from jaxsched.dispatch.engine.tasks.queue import ANY_WIDTH, Waiting
from jaxsched.dispatch.engine.tasks.state import DEFERRED, Round, Run, State
from jaxsched.dispatch.policies.policy import ROUNDING
from jaxsched.dispatch.policies.queue import Task


def task_in(fleet: FleetArrays, state: State, tables: Any, row: Array) -> Task:
    """What a policy sees of a waiting task. `tables` are those of `Workflows`, or None if each task is a job."""
    _, arrival, job, (width, rank, owner) = get(state.entries, row)
    wait, work = state.now.minus(arrival), tables.remaining_work(job) if tables else job.estimate * width
    held = ZERO if state.held is None else jnp.where(owner >= 0, get(state.held, owner), 0)
    counts = jnp.sum(fleet.slots), held, state.pools.free, state.queue.length, width
    slots, held, free, waiting, width = (jnp.asarray(some, jnp.float32) for some in counts)
    return Task(job.estimate, width, job.type, rank, slots, wait, job.deadline - wait, work, held, free, waiting)


def _seconds_if_started(fleet: FleetArrays, state: State, row: Array) -> Array:
    """By its estimate, for a task that fits. It is rounded as the expected ends of running tasks are."""
    job, width = get((state.entries.job, state.entries.needs.width), row)
    return state.now.plus(job.estimate * state.pools.pace_for(fleet, job.type, width)).minus(state.now)


def may_go_next(fleet: FleetArrays, state: State, row: Array) -> Array:
    """Any waiting task may or, once slots are reserved, one that can start without delaying that."""
    round, width = state.round, get(state.entries.needs.width, row)
    fits = width <= state.pools.free

    def ends_in_time(_: Array) -> Array:
        return _seconds_if_started(fleet, state, row) <= round.reserved_in  # type: ignore[no-any-return]

    return when(fits & (width > round.spare), ends_in_time, fits | ~round.has_reserved)


def _start(fleet: FleetArrays, state: State, row: Array) -> State:
    (_, _, job, needs), now, round = get(state.entries, row), state.now, state.round
    pace = state.pools.pace_for(fleet, job.type, needs.width)
    expected_end = now.plus(job.estimate * pace)
    pools, share = state.pools.take(fleet, now, row, job.type, needs.width, expected_end)
    spare = round.spare - jnp.where(expected_end.minus(now) > round.reserved_in, needs.width, 0)
    state = state._replace(pools=pools, round=round._replace(spare=spare)).with_more_held(needs.owner, needs.width)
    return state.with_fate(row, Run(COMPLETED, now, share), now.plus(job.length * pace))


def _defer(fleet: FleetArrays, state: State, row: Array) -> tuple[State, Array]:
    """Book a task on the busy slots where it would finish first. If there are none, it is to start now."""
    (job, width), pools = get((state.entries.job, state.entries.needs.width), row), state.pools

    def consider(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        share, booked = get((pools.shares, pools.booked), index)
        free_in = jnp.maximum(share.expected_end.minus(state.now), booked)
        seconds = free_in + job.estimate * pace_in(fleet, job.type, share.pool)
        return select((share.slots >= width) & (seconds * ROUNDING < best[1]), (index, seconds), best)

    here = jnp.asarray(NONE), _seconds_if_started(fleet, state, row)
    share, seconds = lax.fori_loop(ZERO, pools.rows.untouched, consider, here)
    state = state._replace(pools=pools._replace(booked=put(pools.booked, share, seconds)))
    return when(
        share >= 0, lambda state: state.with_fate(row, Run(DEFERRED, state.now, share), state.now), state
    ), share < 0


def reject(state: State, row: Array) -> State:
    return state._replace(too_large=state.too_large + 1).with_fate(row, Run(REJECTED, state.now), state.now)


@dataclass(frozen=True)
class Scheduler:
    """A `QueuePolicy`, without the parts that this fleet and workload have no use for."""

    score: Callable[..., Any]
    rescores: bool  # whether a task's score changes as it waits
    backfills: bool
    waits_for_faster: bool

    def key(self, fleet: FleetArrays, state: State, tables: Any, row: Array) -> Any:
        """The task with the least key goes first."""
        task = task_in(fleet, state, tables, row)
        score = self.score(task) if fleet.tasks.params is None else self.score(fleet.tasks.params, task)
        priority = None if fleet.priority is None else -get(fleet.priority, task.type)
        return priority, -jnp.asarray(score, jnp.float32), get(state.entries.number, row)

    def _going_on(self, state: State, goes_on: Any) -> State:
        goes_on &= (state.queue.length > 0) & ((state.pools.free > 0) | (state.pools.widest <= 0))
        return state._replace(round=state.round._replace(goes_on=goes_on))

    def begin_round(self, fleet: FleetArrays, state: State) -> State:
        """A policy that would search the queue is spared that if no task fits, unless some may never fit again."""
        least_width = state.queue.least_width() if self.rescores or self.backfills else 1
        has_a_choice = (least_width <= state.pools.free) | (state.pools.widest < fleet.tasks.widest)
        return self._going_on(state._replace(has_changed=NO, round=Round()), has_a_choice)

    def best(self, fleet: FleetArrays, state: State, tables: Any) -> Node:
        """Of the tasks that may go next; its row is NONE if there are none."""
        round, by_key = state.round, state.queue.by_key
        widest = jnp.where(round.has_reserved, state.pools.free, ANY_WIDTH)

        def suits(task: Waiting, best: Node) -> Array:
            """A quick test, which the best task passes."""
            is_harmless = (task.width <= round.spare) | (task.seconds <= round.reserved_in * ROUNDING)
            return (task.width <= widest) & is_harmless & (not by_key or is_better(task.key, best))  # type: ignore[no-any-return]

        def is_better(key: Any, best: Node) -> Array:
            return (best.row < 0) | is_before(key, best.key) | jnp.isnan(key[1])  # type: ignore[no-any-return]

        def compare(task: Waiting, best: Node) -> Node:
            key = task.key or self.key(fleet, state, tables, task.row)
            return select(is_better(key, best) & may_go_next(fleet, state, task.row), Node(task.row, key), best)

        def search(_: Any) -> Node:
            none = Node(NONE, (None if fleet.priority is None else ZERO, np.float32(0), ZERO))
            return state.queue.search(suits, compare, none)

        return when(self.backfills and round.has_reserved, search, by_key.first) if by_key else search(None)

    def take_up(self, fleet: FleetArrays, state: State, row: Array) -> State:
        """Deal with the policy's choice: start it, reserve slots for it, let it wait for faster ones, or reject it."""
        width, found = get(state.entries.needs.width, row), row >= 0
        is_hopeless = fleet.outages is not None and found & (width > state.pools.widest)
        starts = found & (width <= state.pools.free) & jnp.logical_not(is_hopeless)
        leaves = starts | is_hopeless
        reserves = self.backfills and found & ~leaves & (state.queue.length > 1)

        def reserve(state: State) -> State:
            return state._replace(round=Round(YES, *state.pools.reservation(state.now, width)))

        state = state._replace(queue=when(leaves, lambda queue: queue.remove(row), state.queue))
        state = when(is_hopeless, lambda state: reject(state, row), when(reserves, reserve, state))
        may_wait = self.waits_for_faster and starts & ~state.round.has_reserved
        state, starts = when(may_wait, lambda both: _defer(fleet, both[0], row), (state, starts))
        return self._going_on(when(starts, lambda state: _start(fleet, state, row), state), leaves | reserves)

    def choose(self, fleet: FleetArrays, state: State, tables: Any) -> State:
        row, key = self.best(fleet, state, tables)
        invalid = state.stream.invalid + count(jnp.isnan(key[1]))
        return self.take_up(fleet, state._replace(stream=state.stream._replace(invalid=invalid)), row)
