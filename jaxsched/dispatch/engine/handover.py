"""In a split fleet, a request that has been prefilled goes on to a replica that decodes."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine import balancer, service
from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.discipline import Discipline
from jaxsched.dispatch.engine.outcome import COMPLETED, FAILED, REJECTED
from jaxsched.dispatch.engine.state import Loss, Sending, State
from jaxsched.dispatch.engine.tables import NO, NONE, count, get, row_if, when


def hand_over(fleet: FleetArrays, discipline: Discipline, state: State, row: Array) -> State:
    """Send the attempt to the least loaded decode replica that can hold it. The policy chose only the first replica."""
    attempt = get(state.attempts, row)
    serving, fits = state.roster.in_service & fleet.llm.servers.decodes_only, discipline.fits(fleet, attempt.job)
    machine = balancer.least_loaded(fleet, state.held, jnp.where((serving & fits).any(), serving & fits, serving))
    rejected = too_large = ~get(jnp.asarray(fits), machine)
    if fleet.queue_limit is not None:
        rejected |= get(state.held, machine) - get(fleet.slots, machine) >= fleet.queue_limit
    fails = ~serving.any()
    if state.outages and fleet.outages:
        fails |= get(state.outages.down, machine) & ~fleet.outages.silent
    status = jnp.where(fails, FAILED, jnp.where(rejected, REJECTED, COMPLETED))
    state = service.progressed(state._replace(sending=Sending(row, attempt, NO)), row, machine=NONE)
    state = when(status == COMPLETED, lambda state: service.join(fleet, discipline, state, machine), state)
    return state._replace(
        sending=Sending(NONE, attempt, NO),
        loss=Loss(row_if(status != COMPLETED, row), status, row_if(serving.any(), machine), NO),
        breaker=state.breaker and state.breaker._replace(requests=state.breaker.requests - count(status != COMPLETED)),
        too_large=state.too_large + count(too_large & ~fails),
    )
