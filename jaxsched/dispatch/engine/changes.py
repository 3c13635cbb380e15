"""Events of the fleet as a whole: outages, the autoscaler, ejections, and samples of what it has used.

They are rare beside jobs, so one event takes all the changes that are due, and looks at every machine.
"""

from functools import reduce
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine import service
from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.discipline import Discipline
from jaxsched.dispatch.engine.precision import NOT_DUE, Precise
from jaxsched.dispatch.engine.state import Roster, State
from jaxsched.dispatch.engine.tables import NO, count, first_marked, put, select, when
from jaxsched.dispatch.engine.usage import Used


def _open(fleet: FleetArrays, state: State, started: Array, in_service: Array) -> Array:
    """[machines] The healthy ones or, if the balancer panics because those are too few, all that have started."""
    healthy = in_service & ~state.ejection.ejected if state.ejection else in_service
    if fleet.panic_threshold is not None:
        healthy = jnp.where(count(healthy) < fleet.panic_threshold * count(started), started, healthy)
    return healthy & fleet.llm.servers.prefills_only if fleet.is_split else healthy


def roster(fleet: FleetArrays, state: State, before: Roster | None = None) -> Roster:
    started = paid = jnp.asarray(fleet.slots) > 0
    moments, will_start = [], NO
    if state.autoscaler and fleet.autoscale:
        started, paid = state.autoscaler.started, state.autoscaler.wanted | (state.held > 0)
        moments, will_start = state.autoscaler.moments(fleet.autoscale), state.autoscaler.will_start(fleet.autoscale)
    if state.outages:
        moments += state.outages.moments()
    if state.ejection:
        moments.append(state.ejection.next_sweep)
    if fleet.sample_every is not None:
        moments.append(state.usage.next_sample(fleet, state.stream.number))
    next_change = reduce(lambda a, b: select(b.is_before(a), b, a), map(Precise.least, moments), NOT_DUE)
    in_service = started & ~state.outages.known_down if state.outages else started
    with_room = open = _open(fleet, state, started, in_service)
    passed_over = None
    if fleet.max_jobs is not None:
        with_room &= state.held < fleet.max_jobs
        if fleet.draws_full is not None:
            passed_over = before.passed_over & (open == before.open).all() if before else jnp.zeros_like(open)
    return Roster(next_change, paid, started, in_service, open, passed_over, count(open), count(with_room), will_start)


def settled(fleet: FleetArrays, state: State) -> tuple[State, Used]:
    """With the usage counted until now, and what that has added."""
    up = ~state.outages.down if state.outages else True
    usage, used = state.usage.settle(fleet, state.now, state.activity, state.roster.paid, state.roster.in_service, up)
    return state._replace(usage=usage), used


def _figures(state: State) -> Array:
    jobs = state.stream.arrived
    return state.usage.figures(jobs, jobs + state.retries.made if state.retries else jobs)


def sample(fleet: FleetArrays, state: State) -> Array:
    """[SAMPLED] What a sample would hold now."""
    return _figures(settled(fleet, state)[0])


def _crash_all(fleet: FleetArrays, discipline: Discipline, state: State, machines: Array) -> State:
    def crash_first(loop: tuple[State, Any]) -> tuple[State, Any]:
        state, machines = loop
        machine = first_marked(machines)
        return service.crash(fleet, discipline, state, machine), put(machines, machine, False)

    return lax.while_loop(lambda loop: loop[1].any(), crash_first, (state, machines))[0]


def change(fleet: FleetArrays, discipline: Discipline, state: State) -> State:
    state, used = settled(fleet, state)
    now, outages, autoscaler = state.now, state.outages, state.autoscaler
    known_down = crashed = jnp.zeros(fleet.width, bool)
    if outages and fleet.outages:
        was_down, outages = outages.down, outages.at(fleet.outages, now, state.held)
        crashed, known_down = outages.down & ~was_down, outages.known_down
    if autoscaler and fleet.autoscale:
        waiting = state.queues.at_balancer > 0 if state.queues else NO
        autoscaler = autoscaler.at(fleet.autoscale, now, used, jnp.asarray(fleet.slots) > 0, known_down, waiting)
        if autoscaler.drained_by and outages:
            autoscaler, stopped = autoscaler.stopped(now)
            outages, crashed = outages.with_failing(outages.failing | stopped, state.held), crashed | stopped
    state = state._replace(outages=outages, autoscaler=autoscaler)
    if outages:
        state = _crash_all(fleet, discipline, state, crashed)
    if (ejection := state.ejection) and fleet.ejection:
        swept = ejection.swept(fleet.ejection, now)
        state = state._replace(ejection=select(now.is_before(ejection.next_sweep), ejection, swept))
    if fleet.sample_every is not None:
        figures, due = _figures(state), ~now.is_before(state.usage.next_sample(fleet, state.stream.number))

        state = state._replace(usage=when(due, lambda usage: usage.with_sample(figures), state.usage))
    return state._replace(roster=roster(fleet, state, state.roster))
