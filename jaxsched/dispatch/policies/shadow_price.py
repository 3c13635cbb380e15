"""A rule that charges each job for the machine time that it takes from later ones.

A machine's cost is 1 if the job would be late there, plus a little for its response, plus the price of the seconds
that it would run. Seconds are dear when few are left among machines of that type, or when their jobs keep them busy.
So long jobs are given up to save short ones, and late jobs queue behind each other on the type that is least in demand.
In a large and crowded fleet, a job that can wait for a busy machine also leaves the last idle one to a job that cannot.

All times are in units of the recent jobs' mean execution, so one set of constants serves any fleet and time scale.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import ROUNDING, Observation, rule

TINY = 1e-12
REMEMBERED_JOBS = 100  # for each machine, in the moving averages
LONGEST = 1e6  # mean executions; longer times count as this, so that their squares stay finite
MOST_SLACK = 100  # mean executions; also that of a job with no deadline


class Horizon(NamedTuple):
    """How to price the machine time between now and a moment ahead. The price is a logistic curve of its scarcity."""

    slacks: Any  # the horizon is so many mean slacks,
    executions: Any  # and so many mean executions
    top_price: Any  # in successes, for one mean execution
    odds: Any  # price / (top price - price) at full load, with the usual share of the horizon free
    load_weight: Any
    crowding_weight: Any
    crowding_power: Any  # of the number of slots
    usual_backlog: Any  # the usual free share is horizon / (horizon + this)


class Constants(NamedTuple):
    response_price: Any
    squared_response_price: Any  # it bounds the queues of late jobs
    horizons: tuple[Horizon, ...]  # the last also prices all the time beyond it


# Fitted by train/shadow_price.py.
FITTED = Constants(
    0.003,
    0.000109,
    (
        Horizon(1.29, 0.0887, 0.0889, 1.5, 0.104, 26.1, 0.421, 6.61),
        Horizon(1.65, 0.864, 0.276, 0.226, 0.697, 4.14, 0.356, 3.17),
        Horizon(0.106, 1.79, 0.336, 0.318, 0.806, 0.572, 0.539, 1.06),
    ),
)


class Averages(NamedTuple):
    """Moving averages over the last arrivals, in seconds."""

    jobs: Any  # how many they cover
    gap: Any
    execution: Any  # on a matching machine of the highest speed
    slack: Any  # how long a job could wait for that machine and be in time
    demand: Any  # [machines] work for each slot, were each job spread over all the slots that match it


def no_arrivals(params: Any, machines: int) -> Averages:
    zero = np.float32(0)
    return Averages(zero, zero, zero, zero, np.zeros(machines, np.float32))


def _with_arrival(before: Averages, seen: Observation, speed: Array) -> Averages:
    jobs = jnp.minimum(before.jobs + 1, REMEMBERED_JOBS * seen.machines.astype(jnp.float32))
    execution = jnp.where(seen.usable, seen.execution * speed, jnp.inf).min()
    execution = jnp.where(execution < jnp.inf, execution, before.execution)
    slack = jnp.clip(seen.deadline - execution, 0, MOST_SLACK * jnp.maximum(before.execution, execution))
    matching_slots = jnp.where(seen.match, seen.slots.astype(jnp.float32) * speed, 0).sum()
    demand = jnp.where(seen.match, execution / (matching_slots + TINY), 0)
    news, weight = (seen.gap, execution, slack, demand), 1 / jobs
    return Averages(jobs, *(old + weight * (new - old) for old, new in zip(before[1:], news, strict=True)))


def _of_peers(function: Callable[..., Array], seen: Observation, *values: Array) -> Array:
    """[machines] `function` of the sums of `values` over the machines that, like each, do or do not match the job."""

    def among(peers: Array) -> Array:
        return function(*(jnp.where(peers, value, 0).sum() for value in values))

    return jnp.where(seen.match, among(seen.match), among(~seen.match))


def _price(horizon: Horizon, ahead: Array, wait: Array, load: Array, speed: Array, seen: Observation) -> Array:
    """[machines] Of the time up to `ahead`. `load` runs from -1, for no demand, through 0, for full load, to 1."""
    slots = seen.slots.astype(jnp.float32)
    # Only a machine's first free slot is seen. Its others are taken to fall free within about one execution of that.
    first_slot = jnp.maximum(ahead - wait, 0)
    free = first_slot * (1 + (slots - 1) * first_slot / (first_slot + 1.5))

    def crowding(capacity: Array, free: Array) -> Array:
        shortfall = ahead / (ahead + horizon.usual_backlog) - free / (capacity * ahead + TINY)
        return shortfall * (capacity + TINY) ** horizon.crowding_power  # type: ignore[no-any-return]

    # The more jobs fit before the horizon, the less chance can move them, so the sharper the curve.
    scarcity = horizon.load_weight * load * _of_peers(jnp.sqrt, seen, slots * speed)
    scarcity += horizon.crowding_weight * _of_peers(crowding, seen, slots * speed, free * speed)
    return horizon.top_price * jax.nn.sigmoid(jnp.log(horizon.odds) + jnp.sqrt(ahead) * scarcity)  # type: ignore[no-any-return]


@rule(
    "shadow-price",
    no_arrivals,
    params=jax.tree.map(np.float32, FITTED),
    sees="backlogs, lengths, deadlines",
    picks="Where the job is in time and takes the least from later ones. In a crowd it gives up long jobs.",
)
def shadow_price(constants: Constants, averages: Averages, seen: Observation, key: Array) -> tuple[Averages, Array]:
    speed = jnp.where(seen.usable, seen.speed, 0)
    speed /= speed.max() + TINY
    averages = _with_arrival(averages, seen, speed)
    per_second = 1 / (averages.execution + TINY)
    wait, execution = (jnp.minimum(seconds * per_second, LONGEST) for seconds in (seen.wait, seen.execution))
    load = (averages.demand - averages.gap) / (averages.demand + averages.gap + TINY)

    cost = (seen.response > seen.deadline * ROUNDING).astype(jnp.float32)
    cost += (wait + execution) * (constants.response_price + constants.squared_response_price * (wait + execution))
    for number, horizon in enumerate(constants.horizons, 1):
        ahead = horizon.slacks * averages.slack * per_second + horizon.executions
        taken = execution if number == len(constants.horizons) else jnp.clip(ahead - wait, 0, execution)
        cost += _price(horizon, ahead, wait, load, speed, seen) * taken * speed
    # There is nothing to trade response time for without a deadline, or while a typical job would be in time even
    # if it waited for this one on any machine.
    at_risk = (seen.deadline < jnp.inf) & (jnp.where(seen.usable, seen.response, 0).max() >= averages.slack)
    return averages, seen.lowest(jnp.where(at_risk, cost, seen.response))
