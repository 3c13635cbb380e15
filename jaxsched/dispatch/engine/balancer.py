"""What happens at the balancer: a job arrives, an attempt waits for a usable machine, and the policy places it."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine import client, service
from jaxsched.dispatch.engine.arrays import UNLIMITED, FleetArrays
from jaxsched.dispatch.engine.backlogs import pace
from jaxsched.dispatch.engine.discipline import Discipline
from jaxsched.dispatch.engine.heap import Node
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, REJECTED
from jaxsched.dispatch.engine.state import Attempt, Loss, Notes, Sending, State
from jaxsched.dispatch.engine.tables import NO, NONE, YES, ZERO, count, first_marked, get, put, row_if, select, when
from jaxsched.dispatch.engine.view import Finished, View, observation
from jaxsched.dispatch.policies.policy import ROUNDING, Observation
from jaxsched.dispatch.precision import NEVER, NOT_DUE, Precise
from jaxsched.dispatch.workloads.jobs import Job


def first_attempt(fleet: FleetArrays, number: Array, job: Job, now: Precise) -> Attempt:
    retries, last_machine = (ZERO, NONE) if fleet.retries else (None, None)
    return Attempt(number, job._replace(gap=None), now, now if fleet.has_timers else None, retries, last_machine)  # type: ignore[arg-type]


def next_arrival(fleet: FleetArrays, state: State) -> Precise:
    """In a closed loop the next job is sent as soon as a client has none."""
    if fleet.clients is None:
        return state.stream.next_arrival
    return select(state.stream.has_job & (state.unanswered < fleet.clients), state.now, NOT_DUE)


def arrive(fleet: FleetArrays, state: State) -> State:
    stream, now, (rows, row) = state.stream, next_arrival(fleet, state), state.rows.take()
    attempt = first_attempt(fleet, stream.arrived, stream.job, now)
    state = service.store(state, row, attempt)
    return state._replace(
        stream=stream.after_arrival(now),
        unanswered=None if fleet.clients is None else state.unanswered + 1,
        rows=rows,
        sending=Sending(row, attempt),
        retries=state.retries and fleet.retries and client.with_new_job(fleet.retries, state.retries),
    )


def _hold(fleet: FleetArrays, state: State) -> State:
    queues, (row, attempt) = state.queues, state.sending
    assert queues
    heaps, first = queues.heaps.push(
        queues.first_at_balancer, Node(row, service.queue_key(fleet, attempt.job, queues.entries))
    )
    more = {"at_balancer": queues.at_balancer + 1, "entries": queues.entries + 1}
    return state._replace(queues=queues._replace(heaps=heaps, first_at_balancer=first.row, **more))


def receive(fleet: FleetArrays, state: State) -> State:
    """The attempt that is being sent fails if no machine is in service, and waits if none has room.

    Otherwise the policy is asked.
    """
    (row, attempt), roster = state.sending, state.roster
    retries = ZERO if attempt.retries is None else attempt.retries
    stream = state.stream._replace(asks=YES, asked_job=attempt.number, asked_retries=retries)
    state = service.progressed(state._replace(stream=stream), row, machine=NONE, waiting=True, orphan=False)
    if state.timers:
        state = client.set_timeout(fleet, state, row, attempt, YES, NO)
    if not (fleet.changes or fleet.is_split) and fleet.max_jobs is None:
        return state

    asks, status = roster.with_room > 0, jnp.where(roster.serving > 0, COMPLETED, FAILED)
    if fleet.max_jobs is not None and state.queues:
        if fleet.queue_limit is not None:
            full = ~asks & (roster.serving > 0) & (state.queues.at_balancer >= fleet.queue_limit)
            status = jnp.where(full, REJECTED, status)
        state = when(~asks & (status == COMPLETED), lambda state: _hold(fleet, state), state)
    return state._replace(
        stream=stream._replace(asks=asks),
        sending=Sending(row_if(asks, row), attempt),
        loss=Loss(row_if(status != COMPLETED, row), status, NONE),
    )


def _usable(fleet: FleetArrays, discipline: Discipline, state: State) -> Array | None:
    """[machines] Those that the policy may choose; None in a fleet where that is always all."""
    attempt = state.sending.attempt
    preferred = [] if (fits := discipline.fits(fleet, attempt.job)) is None else [fits]
    if attempt.last_machine is not None:
        preferred.append(jnp.arange(fleet.width) != attempt.last_machine)
    if not (preferred or fleet.outages or fleet.autoscale) and fleet.max_jobs is None:
        return None
    usable = state.roster.in_service
    if fleet.max_jobs is not None:
        usable &= state.held < fleet.max_jobs
    if fleet.is_split:
        usable &= fleet.llm.servers.prefills_only
    for marked in preferred:
        usable = jnp.where((usable & marked).any(), usable & marked, usable)
    return jnp.asarray(usable)


def observe(fleet: FleetArrays, discipline: Discipline, view: View, state: State) -> Observation:
    attempt, now, (asked, forecast, finished) = state.sending.attempt, state.now, state.notes
    idle_for = now.minus(state.activity.visited)
    backlog = jnp.where(jnp.asarray(fleet.slots) > 0, jnp.float32(0), NEVER)
    if forecast:
        backlog = forecast.backlog(now)
        backlog = jnp.where((state.held == 0) & (backlog < NEVER / 2), jnp.minimum(backlog, -idle_for), backlog)
    job = attempt.job._replace(gap=now.minus(asked), deadline=attempt.job.deadline - now.minus(attempt.arrival))
    seen = observation(fleet, view, job, backlog, state.held, finished)
    if (usable := _usable(fleet, discipline, state)) is not None:
        backlog, speed, slots = select(usable, (seen.backlog, seen.speed, seen.slots), (NEVER, 0, 0))
        seen = seen._replace(usable=usable, backlog=backlog, speed=speed, slots=slots, match=seen.match & usable)
    return discipline.observe(fleet, state.discipline, idle_for, attempt.job, seen)


def least_loaded(fleet: FleetArrays, held: Array, usable: Array) -> Array:
    """The usable machine with the fewest attempts for each slot."""
    load = jnp.where(usable, held.astype(jnp.float32) / jnp.maximum(fleet.slots, 1).astype(jnp.float32), jnp.inf)
    return first_marked(load == load.min())


def _forecast(fleet: FleetArrays, state: State, machine: Array) -> State:
    """Add the attempt to the backlogs that policies are shown, unless it would leave the machine's queue unserved."""
    forecast, attempt, now = state.notes.forecast, state.sending.attempt, state.now
    assert forecast
    slots = get(forecast, machine)
    slots = select(get(state.held, machine) == 0, slots.free_by(get(state.activity.visited, machine)), slots)
    after = slots.with_job(now, attempt.job, pace(fleet, attempt.job, machine))
    if fleet.timeout is not None and fleet.most_running is not None and attempt.sent:
        late = slots.first().free.minus(attempt.sent) > fleet.timeout * ROUNDING
        after = select(late & (get(fleet.most_running, machine) < UNLIMITED), slots, after)
    return state._replace(notes=state.notes._replace(forecast=put(forecast, machine, after)))


def place(fleet: FleetArrays, discipline: Discipline, state: State, machine: Array) -> State:
    """Send the attempt to the policy's choice or, if that is not usable, to the least loaded machine that is."""
    row, attempt = state.sending
    invalid = (machine < 0) | (machine >= fleet.size)
    if (usable := _usable(fleet, discipline, state)) is not None:
        machine = when(~get(usable, machine), lambda _: least_loaded(fleet, state.held, usable), machine)
    machine, rejected, too_large = row_if(~invalid, machine), invalid, NO
    if (fits := discipline.fits(fleet, attempt.job)) is not None:
        rejected |= (too_large := ~invalid & ~get(fits, machine))
    if fleet.queue_limit is not None:
        rejected |= get(state.held, machine) - get(fleet.slots, machine) >= fleet.queue_limit
    status = jnp.where(rejected, REJECTED, COMPLETED)
    if state.outages and fleet.outages:
        status = jnp.where(~invalid & get(state.outages.down, machine) & ~fleet.outages.silent, FAILED, status)

    def join(state: State) -> State:
        return service.join(
            fleet, discipline, _forecast(fleet, state, machine) if state.notes.forecast else state, machine
        )

    state = when(status == COMPLETED, join, state)
    return state._replace(
        stream=state.stream._replace(asks=NO, invalid=state.stream.invalid + count(invalid)),
        sending=Sending(NONE, attempt),
        loss=Loss(row_if(status != COMPLETED, row), status, machine),
        notes=Notes(state.now, state.notes.forecast, state.notes.finished and Finished.none(fleet)),
        too_large=state.too_large + count(too_large),
    )
