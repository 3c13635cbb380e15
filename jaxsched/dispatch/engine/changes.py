"""Events of the fleet as a whole: outages, the autoscaler, and samples of what it has used.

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
from jaxsched.dispatch.engine.state import Roster, State
from jaxsched.dispatch.engine.tables import count, first_marked, put, select, when
from jaxsched.dispatch.engine.usage import Used
from jaxsched.dispatch.precision import NOT_DUE, Precise


def roster(fleet: FleetArrays, state: State) -> Roster:
    in_service = paid = jnp.asarray(fleet.slots) > 0
    moments = []
    if state.autoscaler and fleet.autoscale:
        in_service, paid = state.autoscaler.started, state.autoscaler.wanted | (state.held > 0)
        moments += state.autoscaler.moments(fleet.autoscale)
    if state.outages:
        in_service &= ~state.outages.known_down
        moments += state.outages.moments()
    if fleet.sample_every is not None:
        moments.append(state.usage.next_sample(fleet, state.stream.number))
    next_change = reduce(lambda a, b: select(b.is_before(a), b, a), map(Precise.least, moments), NOT_DUE)
    serving = in_service & fleet.llm.servers.prefills_only if fleet.is_split else in_service
    with_room = serving if fleet.max_jobs is None else serving & (state.held < fleet.max_jobs)
    return Roster(next_change, in_service, paid, count(serving), count(with_room))


def settled(fleet: FleetArrays, state: State) -> tuple[State, Used]:
    """With the usage counted until now, and what that has added."""
    up = ~state.outages.down if state.outages else True
    paid, in_service = state.roster.paid, state.roster.in_service
    usage, activity, used = state.usage.settle(fleet, state.now, state.activity, paid, in_service, up)
    return state._replace(usage=usage, activity=activity), used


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
    now, known_down = state.now, jnp.zeros(fleet.width, bool)
    if state.outages and fleet.outages:
        outages = state.outages.at(fleet.outages, now, state.held)
        crashed, known_down = outages.down & ~state.outages.down, outages.known_down
        state = _crash_all(fleet, discipline, state._replace(outages=outages), crashed)
    if state.autoscaler and fleet.autoscale:
        exists = jnp.asarray(fleet.slots) > 0
        state = state._replace(autoscaler=state.autoscaler.at(fleet.autoscale, now, used, exists, known_down))
    if fleet.sample_every is not None:
        figures, due = _figures(state), ~now.is_before(state.usage.next_sample(fleet, state.stream.number))

        state = state._replace(usage=when(due, lambda usage: usage.with_sample(figures), state.usage))
    return state._replace(roster=roster(fleet, state))
