"""The shortcut for machines that serve their jobs in order of arrival: a job's fate is known once it is placed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.backlogs import NO_JOB, Slots, pace
from jaxsched.dispatch.engine.fifo_queues import Queues
from jaxsched.dispatch.engine.loop import Carry, OnEnd, Stream
from jaxsched.dispatch.engine.outcome import COMPLETED, REJECTED, TIMED_OUT, Ended, Outcome
from jaxsched.dispatch.engine.precision import NEVER, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NO, count, get, put, row_if, select, when
from jaxsched.dispatch.engine.view import Finished, View, observation
from jaxsched.dispatch.policies.policy import ROUNDING, Observation
from jaxsched.dispatch.workloads.jobs import JobFields


class FifoState(NamedTuple):
    stream: Stream
    slots: Slots
    queues: Queues | None
    finished: Finished | None
    busy: Precise  # slot-seconds that the jobs so far take
    busy_energy: Precise  # and the joules that they add to those of idle machines


def _with_finished_slots(state: FifoState) -> FifoState:
    """Report the last job of each slot that has fallen free."""
    slots = state.slots
    assert state.finished
    ended = ~state.stream.now.is_before(slots.free) & (slots.response >= 0)
    response = jnp.where(ended, slots.response, 0)
    finished = state.finished.joined(Finished(ended.sum(1, jnp.int32), response.sum(1), response.max(1)))
    return state._replace(slots=slots._replace(response=jnp.where(ended, NO_JOB, slots.response)), finished=finished)


def _slot_watts(fleet: FleetArrays) -> Array:
    """[machines] The power that a busy slot adds."""
    return (fleet.busy_watts - fleet.idle_watts) / jnp.maximum(fleet.slots, 1).astype(jnp.float32)


def _outcome(fleet: FleetArrays, state: FifoState, machine: Array, wait: Array, execution: Array) -> Outcome:
    """Of a job that would take `execution` after `wait`, given the fleet's timeout and queue limit."""
    status = jnp.asarray(COMPLETED)
    if fleet.timeout is not None:
        status = jnp.where(wait > fleet.timeout * ROUNDING, TIMED_OUT, status)
    if fleet.queue_limit is not None and state.queues:
        status = jnp.where((wait > 0) & (get(state.queues.waiting, machine) >= fleet.queue_limit), REJECTED, status)
    status = jnp.where(machine < 0, REJECTED, status)
    if fleet.timeout is not None:
        wait = jnp.where(status == TIMED_OUT, fleet.timeout, wait)
    return Outcome(
        machine, jnp.where(status == REJECTED, 0, wait), jnp.where(status == COMPLETED, execution, 0), status
    )


@dataclass(frozen=True)
class Fifo:
    """An `Engine` whose only events are arrivals. A job ends in `place`."""

    capacity: int  # for waiting jobs; 0 if nothing needs their number
    most_slots: int
    fields: JobFields
    view: View

    def init(self, fleet: FleetArrays, seed: Any = 0, stream: Any = 0) -> FifoState:
        responses = self.view.responses
        return FifoState(
            Stream.new(seed, stream, self.fields.blank()),
            Slots.idle(fleet, self.most_slots, self.fields.estimates, responses),
            Queues.empty(fleet.width, self.capacity, responses) if self.capacity else None,
            Finished.none(fleet) if responses else None,
            NOUGHT,
            NOUGHT,
        )

    def step(self, fleet: FleetArrays, state: FifoState, carry: Carry, on_end: OnEnd[Carry]) -> tuple[FifoState, Carry]:
        stream = state.stream
        arrived = stream.after_arrival(stream.next_arrival)._replace(asks=True, asked_job=stream.arrived)
        state = state._replace(stream=select(stream.has_job, arrived, stream))
        if state.queues:
            queues, finished = state.queues.at(state.stream.now, state.finished)
            state = state._replace(queues=queues, finished=finished)
        return when(self.view.responses, _with_finished_slots, state), carry

    def observe(self, fleet: FleetArrays, state: FifoState) -> Observation:
        now, slots = state.stream.now, state.slots
        unfinished = state.queues.waiting + slots.running(now) if state.queues else None
        return observation(fleet, self.view, state.stream.job, slots.backlog(now), unfinished, state.finished)

    def place(
        self, fleet: FleetArrays, state: FifoState, machine: Array, carry: Carry, on_end: OnEnd[Carry]
    ) -> tuple[FifoState, Carry]:
        stream, job, now = state.stream, state.stream.job, state.stream.now
        machine = row_if((machine >= 0) & (machine < fleet.size), machine)
        slots, own_pace = get(state.slots, machine), pace(fleet, job, machine)
        first = slots.first()
        outcome = _outcome(fleet, state, machine, jnp.maximum(first.free.minus(now), 0), job.length * own_pace)
        runs, queues = outcome.status == COMPLETED, state.queues
        if queues:
            leaves = select(runs, first.free, now.plus(outcome.wait))
            ends = None if first.response is None else jnp.where(runs, first.response, NO_JOB)
            queues = when(outcome.wait > 0, lambda queues: queues.entered(machine, leaves, ends), queues)
        state = FifoState(
            stream._replace(asks=NO, invalid=stream.invalid + count(machine < 0)),
            put(state.slots, row_if(runs, machine), slots.with_job(now, job, own_pace, outcome.response)),
            queues,
            state.finished and Finished.none(fleet),
            state.busy.summed(outcome.execution),
            NOUGHT
            if fleet.has_watts is None
            else state.busy_energy.summed(outcome.execution * get(_slot_watts(fleet), machine)),
        )
        return state, on_end(carry, Ended(stream.asked_job, now.value, job, outcome, np.int32(1)))

    def is_over(self, state: FifoState) -> Array:
        return state.stream.exhausted

    def is_full(self, state: FifoState) -> Any:
        return state.queues.rows.left < 1 if state.queues else NO

    def totals(self, fleet: FleetArrays, state: FifoState) -> dict[str, Any]:
        now, free, is_over = state.stream.now, state.slots.free, self.is_over(state)
        backlogs = jnp.where(free.value < NEVER / 2, jnp.maximum(free.minus(now), 0), 0)
        drain, to_do = jnp.where(is_over, backlogs.max(), 0), jnp.where(is_over, 0, backlogs.sum(axis=1))
        seconds = now.value + drain
        return {
            "duration": now,
            "drain": drain,
            "busy": state.busy.plus(-to_do.sum()),
            "machine_seconds": seconds * fleet.size.astype(jnp.float32),
            "slot_seconds": seconds * jnp.sum(fleet.slots, dtype=jnp.float32),
            "price_seconds": seconds * jnp.sum(fleet.price),
            "energy": state.busy_energy.plus(seconds * jnp.sum(fleet.idle_watts) - (to_do * _slot_watts(fleet)).sum()),
        }
