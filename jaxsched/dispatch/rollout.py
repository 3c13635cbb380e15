"""A policy placing a run of jobs on many streams, as one scan."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.dynamics import Outcome, State, arrive, step
from jaxsched.dispatch.fleet import Machines
from jaxsched.dispatch.jobs import Job
from jaxsched.dispatch.policy import INDEX_BITS, Act, Observation, act_on_streams
from jaxsched.runtime import draws
from jaxsched.runtime.native import call_native

Carry = tuple[State, Any]


class Place(NamedTuple):
    """Where in which streams a run of jobs stands; every draw derives from it."""

    seed: Any
    streams: Any
    start: Any


def spread(job: Job, streams: int) -> Job:
    return jax.tree.map(lambda field: jnp.broadcast_to(field, (streams,)), job)


def shuffle_ties(observation: Observation, bits: Array) -> Observation:
    rank = (draws.spread_bits(bits, observation.tiebreak) >> (INDEX_BITS + 1)).astype(jnp.int32) << INDEX_BITS
    return observation._replace(tiebreak=rank | observation.tiebreak)


def rollout(
    act: Act,
    params: Any,
    fleet: Machines,
    carry: Carry,
    jobs: Job,
    place: Place,
    *,
    batched: bool = True,
    random: bool = False,
    random_ties: bool = False,
) -> tuple[Carry, Outcome]:
    """Place `jobs` [steps, streams], from the fleet's state and the policy's memory in `carry`."""
    choose = act_on_streams(act, batched)

    steps = place.start + jnp.arange(len(jobs.gap))

    def words(purpose: str) -> draws.Words:
        return draws.threefry(draws.purpose_key(place.seed, purpose), place.streams[None], steps[:, None])

    # Drawn outside the scan: inside, XLA would compute each word again for every machine.
    inputs = jobs, words("policy") if random else None, words("ties")[0] if random_ties else None

    def scan(carry: Carry, params: Any, fleet: Machines, inputs: Any) -> tuple[Carry, Outcome]:
        def one_job(carry: Carry, inputs: tuple[Job, Any, Array | None]) -> tuple[Carry, Outcome]:
            (state, memory), (job, key, ties) = carry, inputs
            job = spread(job, state.backlog.shape[-1])
            state, observation = arrive(fleet, state, job)
            if ties is not None:
                observation = shuffle_ties(observation, ties)
            memory, machine = choose(params, memory, observation, key and draws.to_key(key))
            state, outcome = step(fleet, state, job, machine.astype(jnp.int32))
            return (state, memory), outcome

        return jax.lax.scan(one_job, carry, inputs)

    return call_native(scan, carry, params, fleet, inputs, carried=1) if batched else scan(carry, params, fleet, inputs)
