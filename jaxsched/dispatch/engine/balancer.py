"""What happens at the balancer: a job arrives, an attempt waits for a usable machine, and the policy places it."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine import client, service
from jaxsched.dispatch.engine.arrays import UNLIMITED, FleetArrays
from jaxsched.dispatch.engine.backlogs import pace
from jaxsched.dispatch.engine.discipline import Discipline
from jaxsched.dispatch.engine.heap import Node
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, REJECTED
from jaxsched.dispatch.engine.precision import NEVER, NOT_DUE, Precise
from jaxsched.dispatch.engine.state import Attempt, Loss, Notes, Queues, Sending, State
from jaxsched.dispatch.engine.tables import NO, NONE, YES, ZERO, count, first_marked, get, put, row_if, select, when
from jaxsched.dispatch.engine.view import Finished, View, observation
from jaxsched.dispatch.policies.policy import ROUNDING, Observation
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
        sending=Sending(row, attempt, NO),
        retries=state.retries and fleet.retries and client.with_new_job(fleet.retries, state.retries),
    )


def has_room(fleet: FleetArrays, state: State) -> Array:
    """[machines] Whether the balancer can send an attempt there now."""
    return state.roster.open if fleet.max_jobs is None else state.roster.open & (state.held < fleet.max_jobs)


def can_release(fleet: FleetArrays, state: State) -> Array:
    """Whether the first attempt in the balancer's queue leaves it: for a machine, or to fail."""
    roster = state.roster
    assert state.queues
    taken = roster.with_room > 0 if roster.passed_over is None else (has_room(fleet, state) & ~roster.passed_over).any()
    return (state.queues.at_balancer > 0) & (taken | ((roster.serving == 0) & ~roster.will_start))


def _hold(fleet: FleetArrays, state: State) -> State:
    """The attempt that is being sent waits in the balancer's queue, or is rejected if that is full."""
    queues, roster, (row, attempt, _) = state.queues, state.roster, state.sending
    assert queues
    full, overflows = (
        NO if most is None else queues.at_balancer >= most for most in (fleet.queue_limit, fleet.max_pending)
    )
    if roster.passed_over is not None:
        roster = roster._replace(
            passed_over=jnp.where(queues.at_balancer > 0, roster.passed_over, has_room(fleet, state))
        )
    if fleet.autoscale and fleet.autoscale.target:  # it starts a machine at once
        roster = roster._replace(next_change=select(roster.will_start, state.now, roster.next_change))

    def push(queues: Queues) -> Queues:
        new = Node(row, service.queue_key(fleet, attempt.job, queues.entries))
        heaps, first = queues.heaps.push(queues.first_at_balancer, new)
        return Queues(heaps, queues.first, first.row, queues.at_balancer + 1, queues.entries + 1)

    loss = Loss(row_if(full | overflows, row), REJECTED, NONE, overflows)
    return state._replace(queues=when(~(full | overflows), push, queues), roster=roster, loss=loss)


def receive(fleet: FleetArrays, state: State) -> State:
    """The attempt that is being sent fails if no machine is open, and waits if none has room.

    Otherwise the policy is asked, unless the circuit breaker turns the attempt away.
    """
    (row, attempt, _), roster = state.sending, state.roster
    retries = ZERO if attempt.retries is None else attempt.retries
    stream = state.stream._replace(asks=YES, asked_job=attempt.number, asked_retries=retries)
    state = service.progressed(state._replace(stream=stream), row, machine=NONE, waiting=True, orphan=False)
    if state.timers:
        state = client.set_timeout(fleet, state, row, attempt, YES, NO)
    if not (fleet.changes or fleet.is_split or fleet.holds or fleet.breaker):
        return state

    fails = (roster.serving == 0) & ~roster.will_start
    goes_on = roster.with_room > 0 if roster.passed_over is None else roster.serving > 0
    overflows = goes_on & (state.breaker.requests >= fleet.breaker.requests) if state.breaker and fleet.breaker else NO
    loss = Loss(row_if(fails | overflows, row), jnp.where(fails, FAILED, REJECTED), NONE, overflows)
    state = when(fleet.holds and ~goes_on & ~fails, lambda state: _hold(fleet, state), state._replace(loss=loss))
    asks = goes_on & ~overflows
    return state._replace(stream=stream._replace(asks=asks), sending=state.sending._replace(row=row_if(asks, row)))


def _usable(fleet: FleetArrays, discipline: Discipline, state: State) -> Array | None:
    """[machines] Those that the policy may choose; None in a fleet where that is always all."""
    (_, attempt, released), roster = state.sending, state.roster
    preferred = [] if (fits := discipline.fits(fleet, attempt.job)) is None else [fits]
    if attempt.last_machine is not None:
        preferred.append(jnp.arange(fleet.width) != attempt.last_machine)
    if not (preferred or fleet.outages or fleet.autoscale or fleet.ejection or fleet.holds):
        return None
    usable = has_room(fleet, state)
    if roster.passed_over is not None:
        usable = jnp.where(released, usable & ~roster.passed_over, roster.open)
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
    row, attempt, _ = state.sending
    invalid = (machine < 0) | (machine >= fleet.size)
    if (usable := _usable(fleet, discipline, state)) is not None:
        machine = when(~get(usable, machine), lambda _: least_loaded(fleet, state.held, usable), machine)
    machine, rejected, too_large = row_if(~invalid, machine), invalid, NO
    if (fits := discipline.fits(fleet, attempt.job)) is not None:
        rejected |= (too_large := ~invalid & ~get(fits, machine))
    if fleet.queue_limit is not None:
        rejected |= get(state.held, machine) - get(fleet.slots, machine) >= fleet.queue_limit
    status, waits = jnp.where(rejected, REJECTED, COMPLETED), False
    if state.outages and fleet.outages:
        refuses = get(state.outages.down, machine) & (~fleet.outages.silent | get(state.outages.known_down, machine))
        status = jnp.where(~invalid & refuses, FAILED, status)
    if state.roster.passed_over is not None:
        waits = ~invalid & ~get(has_room(fleet, state), machine)

    def join(state: State) -> State:
        state = _forecast(fleet, state, machine) if state.notes.forecast else state
        state = state._replace(breaker=state.breaker and state.breaker._replace(requests=state.breaker.requests + 1))
        return service.join(fleet, discipline, state, machine)

    state = state._replace(loss=Loss(row_if(status != COMPLETED, row), status, machine, NO))
    state = when(waits, lambda state: _hold(fleet, state), state)
    state = when((status == COMPLETED) & jnp.logical_not(waits), join, state)
    return state._replace(
        stream=state.stream._replace(asks=NO, invalid=state.stream.invalid + count(invalid)),
        sending=state.sending._replace(row=NONE),
        notes=Notes(state.now, state.notes.forecast, state.notes.finished and Finished.none(fleet)),
        too_large=state.too_large + count(too_large),
    )
