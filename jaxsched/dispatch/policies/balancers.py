"""What real load balancers run. They know no job's length: only weights, counts and finished responses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.policies.haproxy_ring import share_table
from jaxsched.dispatch.policies.policy import ROUNDING, Observation, balancer, blind_rule
from jaxsched.dispatch.policies.rules import (
    draw_usable,
    exponential_clocks,
    first_turn,
    lower_of_two,
    machine_numbers,
    zeros,
)
from jaxsched.runtime import draws

DECAY_RESPONSES = 50
FIRST = np.int32(-(2**31))  # with this bit, a `tiebreak` comes before all without it


def _weight(observation: Observation) -> Array:
    """The weight that an operator would give each machine: speed x slots. It is 0 for one that cannot be used."""
    return observation.speed * observation.slots.astype(jnp.float32)


def _unfinished(observation: Observation) -> Array:
    assert observation.unfinished is not None
    return observation.unfinished.astype(jnp.float32)


def _least_for_weight(load: Array, weight: Array) -> Array:
    """Marks every machine that has the least `load` / `weight`. Ratios that differ only by rounding are equal."""
    ratio = jnp.where(weight > 0, load / weight, jnp.inf)
    return ratio <= ROUNDING * ratio.min()


def _unequal(weight: Array) -> Array:
    return jnp.where(weight > 0, weight, jnp.inf).min() * ROUNDING < weight.max()


def _occupancy(observation: Observation) -> Array:
    """Unfinished jobs for each slot. Idle machines come before all others, the fastest first."""
    unfinished = _unfinished(observation)
    return jnp.where(unfinished > 0, unfinished / observation.slots.astype(jnp.float32), -observation.speed)


@balancer(
    "least-request",
    first_turn,
    sees="counts",
    picks="The machine with the fewest unfinished jobs, and the fastest of idle ones.",
)
def least_request(params: None, last: Array, observation: Observation, key: Array) -> tuple[Array, Array]:
    """Machines that tie take turns, so that their place in the fleet does not matter."""
    after_last = jnp.where(machine_numbers(observation) > last, observation.tiebreak | FIRST, observation.tiebreak)
    machine = observation._replace(tiebreak=after_last).lowest(_occupancy(observation))
    return machine, machine


@balancer(
    "least-request-2", sees="two counts", picks="Of two machines drawn at random, the one with fewer unfinished jobs."
)
def least_request_of_two(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    return None, lower_of_two(_occupancy(observation), observation, key)


def _take_turn(credit: Array, weight: Array, observation: Observation) -> tuple[Array, Array]:
    """The smooth weighted round robin: each machine earns its weight, and the richest takes the job and pays for all.

    Machines of weight 0 sit the turn out.
    """
    credit = credit + weight
    machine = observation.lowest(jnp.where(weight > 0, -credit, jnp.inf))
    return credit.at[machine].add(-weight.sum()), machine


@blind_rule(
    "weighted-round-robin",
    zeros,
    sees="speeds, slots",
    picks="Each machine in turn, with more turns for larger machines.",
)
def weighted_round_robin(params: None, credit: Array, observation: Observation, key: Array) -> tuple[Array, Array]:
    """Turns in proportion to the weights, evenly interleaved."""
    weight = _weight(observation)
    return _take_turn(credit, weight / weight.max(), observation)


@balancer(
    "nginx-least-conn",
    zeros,
    sees="counts, weights",
    picks="The machine with the fewest unfinished jobs for its size, as nginx does it.",
)
def nginx_least_conn(params: None, credit: Array, observation: Observation, key: Array) -> tuple[Array, Array]:
    """nginx's `least_conn`: the least unfinished / weight. Machines that tie take weighted turns."""
    weight = _weight(observation)
    return _take_turn(credit, jnp.where(_least_for_weight(_unfinished(observation), weight), weight, 0), observation)


class History(NamedTuple):
    unfinished: Array  # [machines] just after the last job was placed
    age: Array  # [machines] grows for as long as that count stays the same


def no_history(params: None, machines: int) -> History:
    return History(zeros(params, machines), zeros(params, machines))


def _least_connected(observation: Observation) -> Array:
    unfinished = _unfinished(observation)
    return _least_for_weight(jnp.where(unfinished > 0, unfinished + 1, 0), _weight(observation))


@balancer(
    "haproxy-leastconn",
    no_history,
    sees="counts, weights",
    picks="An idle machine, or else the least busy one for its size, as HAProxy does it.",
)
def haproxy_leastconn(params: None, memory: History, observation: Observation, key: Array) -> tuple[History, Array]:
    """HAProxy's `leastconn` up to version 3.1: an idle machine, or else the least (unfinished + 1) / weight.

    Of machines that tie, it takes the one whose count has gone unchanged for longest.
    """
    unfinished = _unfinished(observation)
    age = jnp.where(unfinished == memory.unfinished, memory.age + 1, 0)
    machine = observation.lowest(jnp.where(_least_connected(observation), -age, jnp.inf))
    # Placing this job comes after the last gap's completions and before the next gap's: half a step between them.
    return History(unfinished.at[machine].add(1), age.at[machine].set(-0.5)), machine


@balancer(
    "haproxy-3.2-leastconn",
    sees="counts, weights",
    picks="An idle machine, or else the least busy one for its size, with ties by chance, as HAProxy 3.2 does.",
)
def haproxy_leastconn_at_random(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    """HAProxy's `leastconn` from version 3.2 on, in which chance decides between machines that tie."""
    return None, draw_usable(draws.key_bits(key)[0], observation._replace(usable=_least_connected(observation)))


def no_schedule(params: None, machines: int) -> Any:
    return np.full(machines, -1, np.float32)


@balancer(
    "envoy-least-request",
    no_schedule,
    panic_threshold=0.5,
    sees="counts, weights",
    picks="The less busy of two random machines, or turns by size and load, as Envoy does it.",
)
def envoy_least_request(params: None, due: Array, observation: Observation, key: Array) -> tuple[Array, Array]:
    """Envoy's `LEAST_REQUEST`, which is one rule for equal weights and another for unequal ones.

    Equal: the fewer unfinished jobs of two machines drawn with replacement, and the first on a tie. Unequal: the
    machine whose turn is `due` soonest, and its next turn is then (unfinished + 1) / weight away.
    """
    unfinished, weight = _unfinished(observation), _weight(observation)

    def of_two() -> tuple[Array, Array]:
        first, second = (draw_usable(bits, observation) for bits in draws.key_bits(key))
        return due, jnp.where(unfinished[second] < unfinished[first], second, first)

    def by_schedule() -> tuple[Array, Array]:
        turn = jnp.where(weight > 0, jnp.where(due < 0, 1 / weight, due), jnp.inf)
        machine = observation.lowest(turn)
        later = (unfinished[machine] + 1) * (1 / weight[machine])  # as XLA may rewrite a division
        turn = (turn - turn.min()).at[machine].set(later)
        return jnp.where(weight > 0, jnp.maximum(turn, 0), due), machine  # one that is out of use keeps its place

    return lax.cond(_unequal(weight), by_schedule, of_two)  # type: ignore[no-any-return]


def _draw(chance: Array, bits: Array, observation: Observation) -> Array:
    """A machine with probability in proportion to `chance`: the winner of a race of exponential clocks."""
    return observation.lowest(jnp.where(chance > 0, exponential_clocks(bits, observation) / chance, jnp.inf))


def _less_loaded(first: Array, second: Array, observation: Observation) -> Array:
    """Of two machines, the one with the lower unfinished / weight, and the second on a tie."""
    weight = _weight(observation)
    load = jnp.where(weight > 0, _unfinished(observation) / weight, jnp.inf)
    return jnp.where(ROUNDING * load[first] < load[second], first, second)


@balancer(
    "nginx-random-two",
    sees="two counts, weights",
    picks="The less busy of two machines drawn by their size, as nginx does it.",
)
def nginx_random_two(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    """nginx's `random two`: the less loaded of two distinct machines, drawn in proportion to their weights."""
    weight, (one, other) = _weight(observation), draws.key_bits(key)
    first = _draw(weight, one, observation)
    second = _draw(weight.at[first].set(0), other, observation)
    return None, _less_loaded(first, second, observation)


def _two_from_ring(observation: Observation, key: Array) -> tuple[Array, Array]:
    """Equal machines are drawn as HAProxy's ring draws servers of the default weight, and others by their weights."""
    weight = _weight(observation)
    ring = jnp.asarray(share_table(len(weight))).at[observation.machines - 1].get(mode="clip")
    chance, (one, other) = jnp.where(_unequal(weight), weight, weight * ring), draws.key_bits(key)
    return _draw(chance, one, observation), _draw(chance, other, observation)


@balancer(
    "haproxy-random",
    draws_full=True,
    sees="two counts, weights",
    picks="The less busy of two machines drawn by their size, which may be one twice, as HAProxy does it.",
)
def haproxy_random(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
    """HAProxy's `random` up to version 3.3: the less loaded of two machines drawn, which may be the same one."""
    return None, _less_loaded(*_two_from_ring(observation, key), observation)


class RequestRates(NamedTuple):
    phase: Any  # how much of the present second has passed
    this_second: Array  # [machines] jobs sent
    last_second: Array


def no_requests(params: None, machines: int) -> RequestRates:
    return RequestRates(np.float32(0), zeros(params, machines), zeros(params, machines))


@balancer(
    "haproxy-3.4-random",
    no_requests,
    draws_full=True,
    sees="two counts, weights",
    picks="The less busy of two machines drawn by their size, or else the less used lately, as HAProxy 3.4 does.",
)
def haproxy_random_by_rate(
    params: None, memory: RequestRates, observation: Observation, key: Array
) -> tuple[RequestRates, Array]:
    """HAProxy's `random` from version 3.4 on: of two equal loads, it takes the lower rate over the last second."""
    passed = jnp.floor(memory.phase + observation.gap)
    phase, this_second = memory.phase + observation.gap - passed, jnp.where(passed == 0, memory.this_second, 0)
    last_second = jnp.where(passed == 0, memory.last_second, jnp.where(passed == 1, memory.this_second, 0))
    rate, (one, other) = this_second + jnp.floor(last_second * (1 - phase)), _two_from_ring(observation, key)
    swaps = rate[one] < rate[other]
    machine = _less_loaded(jnp.where(swaps, other, one), jnp.where(swaps, one, other), observation)
    return RequestRates(phase, this_second.at[machine].add(1), last_second), machine


class Latencies(NamedTuple):
    cost: Array  # [machines] the peak-sensitive average; 0 before a first response
    typical: Any  # a moving average of the fleet's responses
    answers: Any  # how many went into it


def no_latencies(params: None, machines: int) -> Latencies:
    return Latencies(zeros(params, machines), np.float32(0), np.float32(0))


@balancer(
    "peak-ewma",
    no_latencies,
    sees="two counts, past responses",
    picks="Of two machines drawn at random, the one that is less busy and has lately answered faster.",
)
def peak_ewma(params: None, memory: Latencies, observation: Observation, key: Array) -> tuple[Latencies, Array]:
    """The lower of two machines' latency x (unfinished + 1), where latency jumps to any peak and then decays.

    The decay time is 50 typical responses, not a number of seconds, so that it serves any time scale.
    """
    finished, mean, peak = observation.finished, observation.mean_response, observation.peak_response
    assert finished is not None and mean is not None and peak is not None and observation.unfinished is not None
    count = finished.sum(dtype=jnp.int32).astype(jnp.float32)
    answers = jnp.minimum(memory.answers + count, jnp.maximum(count, 100))
    total = (finished.astype(jnp.float32) * mean).sum()
    typical = memory.typical + (total - count * memory.typical) / jnp.maximum(answers, 1)
    kept = jnp.exp(-observation.gap / jnp.maximum(DECAY_RESPONSES * typical, 1e-20))
    cost = jnp.maximum(kept * memory.cost + (1 - kept) * mean, peak)
    # A machine that has not answered counts as typical once it has work, so that it is tried but not flooded.
    latency = jnp.where((cost == 0) & (observation.unfinished > 0), jnp.maximum(typical, 1e-20), cost)
    load = latency * (observation.unfinished + 1).astype(jnp.float32) / observation.slots.astype(jnp.float32)
    machine = lower_of_two(jnp.where(observation.slots > 0, load, jnp.inf), observation, key)
    return Latencies(cost, typical, answers), machine
