"""The engine for fleets in which a job's fate can change after it is placed. docs/fleets.md states its rules."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine import balancer, changes, client, endings, service
from jaxsched.dispatch.engine.arrays import Breaker, FleetArrays
from jaxsched.dispatch.engine.autoscaler import Autoscaler
from jaxsched.dispatch.engine.backlogs import Slots
from jaxsched.dispatch.engine.discipline import Discipline, Served
from jaxsched.dispatch.engine.ejection import Ejection
from jaxsched.dispatch.engine.handover import hand_over
from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.loop import Carry, OnEnd, Stream
from jaxsched.dispatch.engine.outages import Outages
from jaxsched.dispatch.engine.outcome import COMPLETED
from jaxsched.dispatch.engine.precision import NOT_DUE, NOUGHT, Precise
from jaxsched.dispatch.engine.state import (
    ARRIVAL,
    CHANGE,
    FAILURE,
    LOSS,
    RELEASE,
    SERVICE,
    Event,
    Loss,
    Notes,
    Progress,
    Queues,
    Retries,
    Sending,
    State,
)
from jaxsched.dispatch.engine.tables import NO, NONE, ZERO, FreeRows, branch, get, row_if, select, table_of, when
from jaxsched.dispatch.engine.timers import Timers
from jaxsched.dispatch.engine.usage import Activity, Usage, Used
from jaxsched.dispatch.engine.view import Finished, View
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.jobs import JobFields


def next_event(fleet: FleetArrays, state: State) -> Event:
    """The earliest event, and of several at one moment the first in this list."""

    def at_once(kind: Any, flag: Array, row: Array) -> Event:
        return Event(kind, select(flag, state.now, NOT_DUE), row)

    events = [at_once(LOSS, state.loss.row >= 0, state.loss.row), Event(SERVICE, state.soonest.key)]
    queues, roster = state.queues, state.roster
    if fleet.changes:
        events.append(Event(CHANGE, roster.next_change))
    if queues and state.outages:
        machine = state.outages.first_failing
        events.append(at_once(FAILURE, machine >= 0, get(queues.first, machine)))
    if queues and fleet.holds:
        events.append(at_once(RELEASE, balancer.can_release(fleet, state), queues.first_at_balancer))
    if state.timers:
        events.append(client.next_timer(fleet, state))
    events.append(Event(ARRIVAL, balancer.next_arrival(fleet, state)))
    return reduce(lambda first, other: select(other.at.is_before(first.at), other, first), events)


@dataclass(frozen=True)
class Events:
    """An `Engine` that takes the events of a stream in order of time."""

    capacity: int  # attempts that a stream can hold at once
    most_slots: int
    fields: JobFields
    view: View
    discipline: Discipline
    keeps_jobs: bool  # whether a job that ends must have all its fields
    one_deadline: bool  # whether all jobs have the same

    def _progress(self, fleet: FleetArrays) -> Progress:
        """A row with the fields that this fleet needs."""
        moves = fleet.has_timers or fleet.holds or fleet.outages or fleet.breaker
        return Progress(
            machine=NONE if moves else None,
            placed=NOUGHT if self.view.responses or fleet.llm is not None else None,
            waiting=NO if moves else None,
            started=NOUGHT if fleet.has_queues or fleet.retries else None,
            orphan=None if fleet.client_timeout is None else NO,
        )

    def init(self, fleet: FleetArrays, seed: Any = 0, stream: Any = 0) -> State:
        own, machines, rows = Stream.new(seed, stream, self.fields.blank()), fleet.width, self.capacity
        attempt, progress = balancer.first_attempt(fleet, own.arrived, own.job, NOUGHT), self._progress(fleet)
        kept = attempt
        if not (self.keeps_jobs or fleet.has_queues or fleet.retries):
            unread: Any = dict.fromkeys(("length", "type", "estimate", *("deadline",) * self.one_deadline))
            kept = attempt._replace(job=attempt.job._replace(**unread))
        queue_key = None if fleet.priority is None else ZERO, ZERO
        queues = Heaps.empty(rows, queue_key, progress.machine is not None), table_of(NONE, machines), NONE, ZERO, ZERO
        forecast = Slots.idle(fleet, self.most_slots, self.fields.estimates, False) if self.view.backlogs else None
        state = State(
            stream=own,
            rows=FreeRows.of(rows),
            attempts=table_of(kept, rows),
            progress=table_of(progress, rows),
            sending=Sending(NONE, attempt, NO),
            loss=Loss(NONE, COMPLETED, NONE, NO),
            held=table_of(ZERO, machines),
            activity=table_of(Activity.idle(fleet), machines),
            soonest=Node(ZERO, NOT_DUE),
            discipline=self.discipline.init(fleet, rows),
            queues=Queues(*queues) if fleet.has_queues else None,
            timers=Timers.none(rows) if fleet.has_timers else None,
            retries=fleet.retries and Retries(own.key("jitter"), NOUGHT.plus(fleet.retries.budget_burst), ZERO),
            breaker=fleet.breaker and Breaker(ZERO, ZERO),
            ejection=fleet.ejection and Ejection.none(fleet.ejection, machines),
            roster=None,  # type: ignore[arg-type]
            outages=fleet.outages and Outages.at_start(fleet.outages, machines, own.key("outage")),
            autoscaler=fleet.autoscale and Autoscaler.at_start(fleet.autoscale, machines),
            usage=Usage.none(fleet),
            notes=Notes(NOUGHT, forecast, Finished.none(fleet) if self.view.responses else None),
            unanswered=None if fleet.clients is None else ZERO,
            too_large=ZERO,
        )
        state = jax.tree.map(jnp.asarray, state)
        return state._replace(roster=changes.roster(fleet, state))

    def _handle(self, fleet: FleetArrays, state: State, event: Event, carry: Carry, on_end: OnEnd[Carry]) -> Any:
        """Any event but an arrival."""
        state, machine = state._replace(stream=state.stream._replace(now=event.at)), state.soonest.row
        state = when(fleet.changes and event.kind == CHANGE, lambda s: changes.change(fleet, self.discipline, s), state)
        no_time = None if fleet.llm is None else np.float32(0)

        def serve(state: State) -> tuple[State, Served]:
            state, served = service.serve(fleet, self.discipline, state)
            return state, Served(None, None, None, served.finished, served.prefill, served.decode)

        def other(state: State) -> tuple[State, Served]:
            return state, Served(None, None, None, event.row, no_time, no_time)

        def move(both: tuple[State, Carry]) -> tuple[State, Carry]:
            state, carry = both
            return endings.move(
                fleet, self.discipline, state, event.kind, served.finished, machine, served, carry, on_end
            )

        state, served = branch(event.kind == SERVICE, serve, other, state)
        if fleet.is_split:
            row = served.finished
            goes_on = (event.kind == SERVICE) & (row >= 0) & get(fleet.llm.servers.prefills_only, machine)
            state = when(goes_on, lambda state: hand_over(fleet, self.discipline, state, row), state)
            served = served._replace(finished=row_if(~goes_on, row))
        return when(served.finished >= 0, move, (state, carry))

    def step(self, fleet: FleetArrays, state: State, carry: Carry, on_end: OnEnd[Carry]) -> tuple[State, Carry]:
        """An event and then, if that comes next, an arrival. Streams in lanes pay for both in every step anyway."""
        if state.timers:
            timers = state.timers.known_until(balancer.next_arrival(fleet, state), state.rows.untouched)
            state = state._replace(timers=timers)
        event = next_event(fleet, state)
        handles = (event.kind != ARRIVAL) & ~self.is_over(state)
        state, carry = when(handles, lambda both: self._handle(fleet, both[0], event, both[1], on_end), (state, carry))
        arrives = (next_event(fleet, state).kind == ARRIVAL) & state.stream.has_job & (state.sending.row < 0)
        state = when(arrives, lambda state: balancer.arrive(fleet, state), state)
        return when(state.sending.row >= 0, lambda state: balancer.receive(fleet, state), state), carry

    def observe(self, fleet: FleetArrays, state: State) -> Observation:
        return balancer.observe(fleet, self.discipline, self.view, state)

    def place(
        self, fleet: FleetArrays, state: State, machine: Array, carry: Carry, on_end: OnEnd[Carry]
    ) -> tuple[State, Carry]:
        return balancer.place(fleet, self.discipline, state, machine), carry

    def is_over(self, state: State) -> Array:
        return state.stream.exhausted & (state.rows.used == 0)

    def is_full(self, state: State) -> Array:
        return state.rows.left < 2

    def sample(self, fleet: FleetArrays, state: State) -> Array:
        """[SAMPLED] What the fleet has used until now."""
        return changes.sample(fleet, state)

    def totals(self, fleet: FleetArrays, state: State) -> dict[str, Any]:
        usage, last_arrival = changes.settled(fleet, state)[0].usage, state.stream.last_arrival
        totals: dict[str, Any] = dict(zip(Used._fields, map(Precise, *usage.totals), strict=True))
        totals |= {"duration": last_arrival, "drain": state.now.minus(last_arrival), "too_large": state.too_large}
        return (
            totals
            | {"retries": state.retries.made if state.retries else ZERO}
            | self.discipline.totals(state.discipline)
        )
