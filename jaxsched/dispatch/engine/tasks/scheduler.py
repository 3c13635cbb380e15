"""One round of scheduling: start the tasks that the policy scores highest, for as long as any may start."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.heap import Node, is_before
from jaxsched.dispatch.engine.outcome import COMPLETED, REJECTED
from jaxsched.dispatch.engine.precision import NOT_DUE, Precise
from jaxsched.dispatch.engine.tables import NO, NONE, YES, ZERO, count, get, put, repeat, row_if, select, when
from jaxsched.dispatch.engine.tasks.arrays import pace_in
from jaxsched.dispatch.engine.tasks.state import Heap, Run, State
from jaxsched.dispatch.policies.policy import ROUNDING
from jaxsched.dispatch.policies.queue import Task
from jaxsched.dispatch.workloads.jobs import Job

RemainingWork = Callable[[Job], Array] | None  # of the job that a task is part of; None if each task is a job


class Reservation(NamedTuple):
    """For the first task, if it does not fit."""

    is_made: Any = NO
    start: Precise = NOT_DUE  # by which enough slots will be free
    spare: Any = ZERO  # of the slots that are free then, those that it leaves


class Round(NamedTuple):
    state: State
    reservation: Reservation
    passed_up: Any  # the last of the tasks that wait for faster slots, which the state links
    goes_on: Any


def _reservation(state: State, width: Array) -> tuple[State, Reservation]:
    """Take the running tasks in order of their expected ends until `width` slots are free, and then put them back."""

    def needs_more(loop: tuple[Heap, Any, Array, Array, Precise]) -> Array:
        expected, _, _, free, end = loop
        return (expected.first.row >= 0) & ((free < width) | ~end.is_before(expected.due))

    def end_next(loop: tuple[Heap, Any, Array, Array, Precise]) -> tuple[Heap, Any, Array, Array, Precise]:
        expected, links, last, free, _ = loop
        row = expected.first.row
        return expected.pop(), put(links, row, last), row, free + get(state.entries.needs.width, row), expected.due

    def put_back(loop: tuple[Heap, Array]) -> tuple[Heap, Array]:
        expected, row = loop
        return expected.push(row, get(expected.links.key, row)), get(links, row)

    start: Any = state.expected, state.set_aside, NONE, state.pools.free, state.now
    expected, links, last, free, end = repeat(needs_more, end_next, start)
    expected = repeat(lambda loop: loop[1] >= 0, put_back, (expected, last))[0]
    reservation = Reservation(YES, select(free >= width, end, NOT_DUE), jnp.maximum(free - width, 0))
    return state._replace(expected=expected, set_aside=links), reservation


@dataclass(frozen=True)
class Scheduler:
    """A `QueuePolicy`, without the parts that this fleet and workload have no use for."""

    score: Callable[..., Any]
    rescores: bool  # whether a task's score changes as it waits
    backfills: bool
    waits_for_faster: bool
    pools_differ: bool  # in their paces

    def key(self, fleet: FleetArrays, state: State, row: Array, remaining_work: RemainingWork) -> Any:
        """The task with the least key goes first."""
        number, arrival, job, (width, rank, owner) = get(state.entries, row)
        wait, work = state.now.minus(arrival), remaining_work(job) if remaining_work else job.estimate * width
        held = ZERO if state.held is None else jnp.where(owner >= 0, get(state.held, owner), 0)
        slots = jnp.sum(fleet.slots), held, state.pools.free, state.queue.length, width
        total, held, free, waiting, width = (jnp.asarray(some, jnp.float32) for some in slots)
        task = Task(job.estimate, width, job.type, rank, total, wait, job.deadline - wait, work, held, free, waiting)
        score = self.score(task) if fleet.tasks.params is None else self.score(fleet.tasks.params, task)
        priority = None if fleet.priority is None else -get(fleet.priority, job.type)
        return priority, -jnp.asarray(score, jnp.float32), number

    def _end_if_started(self, fleet: FleetArrays, state: State, row: Array) -> Precise:
        """By its estimate, for a task that fits."""
        job, width = get((state.entries.job, state.entries.needs.width), row)
        pace = state.pools.pace_for(fleet, job.type, width) if self.pools_differ else pace_in(fleet, job.type, ZERO)
        return state.now.plus(job.estimate * pace)

    def _best(self, fleet: FleetArrays, state: State, reservation: Reservation, remaining_work: RemainingWork) -> Node:
        """Of all waiting tasks or, after a reservation, of those that can start without delaying it."""
        queue, widths = state.queue, state.entries.needs.width

        def may_backfill(row: Array) -> Array:
            width = get(widths, row)
            fits = width <= state.pools.free

            def ends_in_time(_: Array) -> Array:
                return ~reservation.start.is_before(self._end_if_started(fleet, state, row))

            return when(fits & (width > reservation.spare), ends_in_time, fits)

        def consider(place: Array, best: Node) -> Node:
            row = get(queue.rows, place)

            def compare(best: Node) -> Node:
                by_score = queue.by_score
                key = get(by_score.links.key, row) if by_score else self.key(fleet, state, row, remaining_work)
                is_better = (best.row < 0) | is_before(key, best.key) | jnp.isnan(key[1])
                return select(is_better, Node(row, key), best)

            is_allowed = not self.backfills or when(reservation.is_made, lambda _: may_backfill(row), jnp.asarray(YES))
            return when(is_allowed, compare, best)

        def search(_: Any) -> Node:
            none = Node(NONE, (None if fleet.priority is None else ZERO, np.float32(0), ZERO))
            return lax.fori_loop(ZERO, queue.length, consider, none)  # type: ignore[no-any-return]

        return (
            when(self.backfills and reservation.is_made, search, queue.by_score.first) if queue.by_score else search(0)
        )

    def _faster_share(self, fleet: FleetArrays, state: State, row: Array) -> tuple[Array, Array]:
        """The busy share in which a task that fits would finish first, and in how many seconds; or NONE."""
        job, width = get((state.entries.job, state.entries.needs.width), row)

        def consider(index: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            assert state.expected
            share = get(state.pools.shares, index)
            free_in = jnp.maximum(
                get(state.expected.links.key[0], share.task).minus(state.now), get(state.booked, index)
            )
            seconds = free_in + job.estimate * pace_in(fleet, job.type, share.pool)
            is_sooner = (share.task >= 0) & (share.slots >= width) & (seconds * ROUNDING < best[1])
            return select(is_sooner, (index, seconds), best)

        here = jnp.asarray(NONE), self._end_if_started(fleet, state, row).minus(state.now)
        return lax.fori_loop(ZERO, state.pools.rows.untouched, consider, here)  # type: ignore[no-any-return]

    def _start(self, fleet: FleetArrays, row: Array, round: Round) -> Round:
        state, reservation = round.state, round.reservation
        number, _, job, needs = get(state.entries, row)
        pools, share = state.pools.take(fleet, state.now, row, job.type, needs.width)
        pace = pace_in(fleet, job.type, get(pools.shares.pool, share))
        expected_end = state.now.plus(job.estimate * pace)
        expected = state.expected and state.expected.push(row, (expected_end, number))
        state = state._replace(pools=pools, expected=expected).with_more_held(needs.owner, needs.width)
        state = state.with_fate(row, Run(COMPLETED, state.now, share), state.now.plus(job.length * pace))
        spare = reservation.spare - jnp.where(reservation.start.is_before(expected_end), needs.width, 0)
        return round._replace(state=state, reservation=reservation._replace(spare=spare))

    def _choose(self, fleet: FleetArrays, remaining_work: RemainingWork, round: Round) -> Round:
        """Deal with one task: start it, reserve slots for it, let it wait for faster ones, or reject it."""
        state = round.state
        row, key = self._best(fleet, state, round.reservation, remaining_work)
        width, found = get(state.entries.needs.width, row), row >= 0
        starts, is_hopeless = found & (width <= state.pools.free), found & (width > state.pools.widest)
        leaves = starts | is_hopeless
        state = state._replace(stream=state.stream._replace(invalid=state.stream.invalid + count(jnp.isnan(key[1]))))

        def reject(state: State) -> State:
            state = state._replace(too_large=state.too_large + 1)
            return state.with_fate(row, Run(REJECTED, state.now, NONE), state.now)

        def reserve(round: Round) -> Round:
            return Round(*_reservation(round.state, width), round.passed_up, jnp.asarray(YES))

        state = when(is_hopeless, reject, state._replace(queue=when(leaves, lambda q: q.remove(row), state.queue)))
        round, starts = round._replace(state=state, goes_on=leaves), starts & ~is_hopeless
        if self.waits_for_faster:
            round, starts = when(
                starts & ~round.reservation.is_made, lambda x: self._wait(fleet, row, x[0]), (round, starts)
            )
        round = when(self.backfills and found & ~leaves & (state.queue.length > 1), reserve, round)
        return when(starts, lambda round: self._start(fleet, row, round), round)

    def _wait(self, fleet: FleetArrays, row: Array, round: Round) -> tuple[Round, Array]:
        """Book a task on the busy slots where it would finish first. If there are none, it is to start now."""
        state = round.state
        share, seconds = self._faster_share(fleet, state, row)
        links = put(state.passed_up, row_if(share >= 0, row), round.passed_up)
        state = state._replace(booked=put(state.booked, share, seconds), passed_up=links)
        return round._replace(state=state, passed_up=jnp.where(share >= 0, row, round.passed_up)), share < 0

    def run(self, fleet: FleetArrays, state: State, remaining_work: RemainingWork) -> State:
        def goes_on(round: Round) -> Array:
            pools = round.state.pools
            return round.goes_on & (round.state.queue.length > 0) & ((pools.free > 0) | (pools.widest <= 0))

        def requeue(loop: tuple[State, Array]) -> tuple[State, Array]:
            state, row = loop
            key = state.queue.by_score and get(state.queue.by_score.links.key, row)
            return state._replace(queue=state.queue.add(row, key)), get(state.passed_up, row)

        def unbook(share: Array, booked: Array) -> Array:
            return put(booked, share, np.float32(0))

        start = Round(state._replace(may_start=NO), Reservation(), NONE, YES)
        state, _, passed_up, _ = repeat(goes_on, lambda round: self._choose(fleet, remaining_work, round), start)
        if not self.waits_for_faster:
            return state
        booked = lax.fori_loop(ZERO, jnp.where(passed_up >= 0, state.pools.rows.untouched, 0), unbook, state.booked)
        return repeat(lambda loop: loop[1] >= 0, requeue, (state._replace(booked=booked), passed_up))[0]
