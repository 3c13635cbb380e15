"""The dispatch rules of the AIRL paper, and three that it should have faced."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import ROUNDING, Observation, blind_rule, rule
from jaxsched.runtime import draws

SMOOTHING = 0.1
WINDOW, WINDOW_MEMORY = 5.0, 0.3


def zeros(params: None, machines: int) -> Any:
    return np.zeros(machines, np.float32)


def first_turn(params: None, machines: int) -> Any:
    return np.int32(-1)


def _choices(observation: Observation) -> Array:
    """How many machines may be chosen."""
    return jnp.sum(observation.usable, dtype=jnp.int32)


def _nth_choice(number: Array, observation: Observation) -> Array:
    """The usable machine that has `number` usable ones before it."""

    def counted() -> Array:
        return jnp.sum(jnp.cumsum(observation.usable, dtype=jnp.int32) <= number, dtype=jnp.int32)

    return lax.cond(_choices(observation) == observation.machines, lambda: number, counted)  # type: ignore[no-any-return]


def machine_numbers(observation: Observation) -> Array:
    return jnp.arange(observation.usable.shape[0], dtype=jnp.int32)


def draw_usable(bits: Array, observation: Observation) -> Array:
    """One of the usable machines, each with the same chance."""
    return _nth_choice(draws.below(bits, _choices(observation)), observation)


def exponential_clocks(bits: Array, observation: Observation) -> Array:
    """[machines] Divided by their chances, the lowest is a draw by those chances."""
    return draws.exponential(draws.spread_bits(bits, machine_numbers(observation)))


@blind_rule("random", sees="nothing", picks="Any machine, at random.")
def random(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    return None, draw_usable(draws.key_bits(key)[0], observation)


@blind_rule("round-robin", first_turn, sees="nothing", picks="Each machine in turn.")
def round_robin(params: None, last: Array, observation: Observation, key: Array) -> tuple[Array, Array]:
    def next_usable() -> Array:
        number = machine_numbers(observation)
        return observation.lowest(jnp.where(number > last, number, number + number.shape[0]))

    following = jnp.where(last + 1 < observation.machines, last + 1, 0)
    machine = lax.cond(observation.usable[following], lambda: following, next_usable)
    return machine, machine


@rule("earliest", sees="backlogs", picks="The machine that will be free first.")
def earliest(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    """The machine that is or became free first: among idle ones, the longest idle."""
    return None, observation.lowest(observation.backlog)


@rule("suitable", sees="backlogs, types", picks="The machine of the job's own type that will be free first.")
def suitable(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    """The earliest of the machines whose type suits the job or, if none of them is usable, of all."""
    match = observation.match | ~observation.match.any()
    return None, observation.lowest(jnp.where(match, observation.backlog, jnp.inf))


@rule("earliest-finish", sees="backlogs, lengths", picks="The machine where the job would finish first.")
def earliest_finish(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    return None, observation.lowest(observation.response)


@rule(
    "triage",
    sees="backlogs, lengths, deadlines",
    picks="Where the job would finish first, but a job that will be late anyway is kept out of the way.",
)
def triage(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    """Earliest-finish, except that a job which is late everywhere goes to an idle machine of another type.

    That job fails wherever it runs, so it leaves the machines that suit it to jobs that can still succeed.
    """
    response = observation.response
    late = response.min() > observation.deadline * ROUNDING
    spare = late & (observation.backlog <= 0) & ~observation.match
    return None, observation.lowest(jnp.where(spare | ~spare.any(), response, jnp.inf))


def lower_of_two(cost: Array, observation: Observation, key: Array) -> Array:
    """The cheaper of two distinct machines drawn at random, and the first one drawn on a tie."""
    one, other = draws.key_bits(key)
    first = draws.below(one, _choices(observation))
    second = draws.below(other, jnp.maximum(_choices(observation) - 1, 1))
    second = second + (second >= first).astype(jnp.int32)
    first, second = _nth_choice(first, observation), _nth_choice(second, observation)
    second = jnp.where(_choices(observation) > 1, second, first)
    return jnp.where(cost[second] < cost[first], second, first)


@rule("two-choices", sees="two backlogs", picks="Of two machines drawn at random, the one that will be free sooner.")
def two_choices(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    return None, lower_of_two(observation.wait, observation, key)


def _inverse_draw(cost: Array, allowed: Array, observation: Observation, key: Array) -> Array:
    """A machine with probability proportional to 1 / `cost`: the winner of a race of exponential clocks."""
    clocks = exponential_clocks(draws.key_bits(key)[0], observation)
    return observation.lowest(jnp.where(allowed, cost * clocks, jnp.inf))


@rule("sensible", zeros, sees="responses, at dispatch", picks="At random, favouring machines that answer fast.")
def sensible(params: None, average: Any, observation: Observation, key: Array) -> tuple[Array, Array]:
    """Wang and Gelenbe's rule. A machine that is still untried counts as answering in the job's own length."""
    known = jnp.where(average > 0, average, observation.length)
    machine = _inverse_draw(jnp.maximum(known, 1e-20), observation.usable, observation, key)
    return average.at[machine].set((known + SMOOTHING * (observation.response - known))[machine]), machine


class WindowSums(NamedTuple):
    age: Any  # of the current window
    booked: Array  # [machines] the sum of its responses
    average: Any  # [machines] of earlier windows' sums


def first_window(params: None, machines: int) -> WindowSums:
    return WindowSums(np.float32(0), zeros(params, machines), zeros(params, machines))


@rule(
    "sensible-windowed",
    first_window,
    sees="responses, at dispatch",
    picks="At random, favouring machines that answered fast in the last seconds.",
)
def sensible_windowed(
    params: None, memory: WindowSums, observation: Observation, key: Array
) -> tuple[WindowSums, Array]:
    """Sensible as the AIRL authors ran it: on sums of responses, revised every five seconds."""
    passed, age = jnp.divmod(memory.age + observation.gap, WINDOW)
    closed = passed > 0
    revised = WINDOW_MEMORY * memory.average + (1 - WINDOW_MEMORY) * memory.booked
    # Empty windows shrink every average alike. Past 20 of them the old ones no longer matter, and would underflow.
    revised = revised * WINDOW_MEMORY ** jnp.clip(passed - 1, 0, 20)
    average = jnp.where(closed, revised, memory.average)
    started = (average > 0).any()
    allowed = jnp.where(started, average > 0, observation.usable)
    machine = _inverse_draw(jnp.where(started, average, 1), allowed, observation, key)
    booked = jnp.where(closed, 0, memory.booked).at[machine].add(observation.response[machine])
    return WindowSums(age, booked, average), machine
