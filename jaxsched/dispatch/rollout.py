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


class Place(NamedTuple):
    """Where in which streams a run of jobs stands; every draw derives from it."""

    seed: Any
    streams: Any
    start: Any


def spread(job: Job, streams: int) -> Job:
    return jax.tree.map(lambda field: jnp.broadcast_to(field, (streams,)), job)


def shuffle_ties(observation: Observation, seed: Array, streams: Array, index: Array) -> Observation:
    first, second = draws.threefry(draws.purpose_key(seed, "ties"), streams, index)
    bits = draws.threefry((first[None], second[None]), observation.tiebreak, 0)[0]
    rank = (bits >> (INDEX_BITS + 1)).astype(jnp.int32) << INDEX_BITS
    return observation._replace(tiebreak=rank | observation.tiebreak)


def rollout(
    act: Act,
    params: Any,
    fleet: Machines,
    carry: tuple[State, Any],
    jobs: Job,
    place: Place,
    *,
    batched: bool = True,
    random_ties: bool = False,
) -> tuple[tuple[State, Any], Outcome]:
    """Place `jobs` [steps, streams], from the fleet's state and the policy's memory in `carry`."""
    choose = act_on_streams(act, batched)

    def one_job(carry: tuple[State, Any], inputs: tuple[Job, Array]) -> tuple[tuple[State, Any], Outcome]:
        (state, memory), (job, index) = carry, inputs
        job = spread(job, len(place.streams))
        state, observation = arrive(fleet, state, job)
        if random_ties:
            observation = shuffle_ties(observation, place.seed, place.streams, index)
        key = draws.to_key(draws.threefry(draws.purpose_key(place.seed, "policy"), place.streams, index))
        memory, machine = choose(params, memory, observation, key)
        state, outcome = step(fleet, state, job, machine.astype(jnp.int32))
        return (state, memory), outcome

    return jax.lax.scan(one_job, carry, (jobs, place.start + jnp.arange(len(jobs.gap))))
