"""The trained balancer: one small network rates each machine from what a real load balancer knows of it.

That is its weight, its count of unfinished jobs, and the responses and losses that came back from it. On an LLM fleet
it is also the prompt's tokens and the replica's own metrics. A machine's cost is the logarithm of a simple rule's,
less the network's score, so zero weights are that rule.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import Observation, Policy
from jaxsched.learn.features import (
    BALANCER_FEATURES,
    TINY,
    as_float,
    balancer_features,
    expected_delay,
    mean_of_usable,
    occupancy,
    share,
    table,
)
from jaxsched.learn.networks import ZEROS, Chooser, Table, fleet_layer, rate

SEES = "counts, weights, past responses, any LLM metrics"
HIDDEN, HISTORY_FEATURES, FLEET_FEATURES = 8, 3, 3
# Only usable machines are chosen, so the feature that marks them is left out.
MACHINE_FEATURES = HISTORY_FEATURES + BALANCER_FEATURES - 1
FEATURES = MACHINE_FEATURES + FLEET_FEATURES
FLEET_MEMORY, MACHINE_MEMORY = 200, 10  # responses in the fleet's moving averages, and in a machine's
LOSS_MEMORY = 10  # typical responses, in which the weight of a loss falls by a factor e


class History(NamedTuple):
    """What has come back from the machines. Fields have shape [] or [machines]."""

    answers: Array  # how many responses went into `response`
    response: Array  # a moving average of the fleet's responses
    asked: Array  # how many prompts went into `prompt`
    prompt: Array  # a moving average of their tokens
    own_response: Array  # [machines] a moving average; 0 before the first
    unfinished: Array  # [machines] just after the last job was placed
    losses: Array  # [machines] jobs that left without a response, the older ones weighing less
    silence: Array  # [machines] seconds that its unfinished jobs have spent there since its last response


def no_history(params: Any, machines: int) -> History:
    return History(*[jnp.zeros((), jnp.float32)] * 4, *[jnp.zeros(machines, jnp.float32)] * 4)


def _with_news(history: History, seen: Observation) -> History:
    """The history with what has happened since the last job was placed."""
    finished, unfinished, mean = as_float(seen.finished), as_float(seen.unfinished), as_float(seen.mean_response)
    count = finished.sum()
    answers = jnp.minimum(history.answers + count, jnp.maximum(count, FLEET_MEMORY))
    response = history.response + ((finished * mean).sum() - count * history.response) / jnp.maximum(answers, 1)
    asked = jnp.minimum(history.asked + 1, FLEET_MEMORY)
    tokens = history.prompt if seen.input_tokens is None else as_float(seen.input_tokens)
    news = jnp.where(history.own_response > 0, finished / (finished + MACHINE_MEMORY), jnp.minimum(finished, 1))
    kept = jnp.exp(-seen.gap / (LOSS_MEMORY * response + TINY))
    return History(
        answers,
        response,
        asked,
        history.prompt + (tokens - history.prompt) / asked,
        history.own_response + news * (mean - history.own_response),
        unfinished,
        kept * history.losses + jnp.maximum(history.unfinished - finished - unfinished, 0),
        jnp.where((finished > 0) | (unfinished == 0), 0, history.silence + unfinished * seen.gap),
    )


def _features(history: History, seen: Observation) -> Table:
    """MACHINE_FEATURES columns about each machine, and then FLEET_FEATURES that are the same in every row."""
    typical = history.response
    of_machines = [
        share(history.losses, 1),
        jnp.where(typical > 0, share(history.silence, 4 * typical), -1),
        jnp.where(history.own_response > 0, share(history.own_response, typical), 0),
        *balancer_features(seen)[1:],
    ]
    of_fleet = [
        share(mean_of_usable(history.unfinished, seen), mean_of_usable(as_float(seen.slots), seen)),
        2 * as_float(seen.usable).sum() / as_float(seen.machines) - 1,
        jnp.zeros_like(typical) if seen.input_tokens is None else share(as_float(seen.input_tokens), history.prompt),
    ]
    return table(of_machines + of_fleet)


def _rule_cost(seen: Observation) -> Array:
    """The logarithm of the expected delay, with ties going to the least occupied machine.

    On an LLM fleet it is that of the seconds of prefill up to this prompt's end, times the requests that they hold up.
    """
    if seen.input_tokens is None:
        return jnp.log(expected_delay(seen)) + 0.01 * share(occupancy(seen), 1)
    return jnp.log((seen.response + TINY) * (as_float(seen.unfinished) + 1))


class BalancerNetwork(nn.Module):
    """One hidden layer, and a linear term in each machine's own features."""

    @nn.compact
    def __call__(self, features: Table) -> Array:
        of_machines, of_fleet = features[:, :MACHINE_FEATURES], features[0, MACHINE_FEATURES:]
        hidden = fleet_layer(self, of_machines, of_fleet, HIDDEN)
        output, direct = self.param("output", ZEROS, (HIDDEN,)), self.param("direct", ZEROS, (MACHINE_FEATURES,))
        return -((hidden * output[None]).sum(axis=1) + (of_machines * direct[None]).sum(axis=1))


def _decide(network: nn.Module, weights: Any, history: History, seen: Observation) -> tuple[History, Array, Array]:
    history = _with_news(history, seen)
    score = rate(network, weights, _features(history, seen))[0]
    cost = jnp.where(seen.usable, _rule_cost(seen) - score, jnp.inf)
    machine = seen.lowest(cost)
    placed = jnp.arange(cost.shape[0]) == machine
    return history._replace(unfinished=history.unfinished + placed), machine, cost


def balancer(network: nn.Module, weights: Any) -> Policy:
    policy = Policy(Chooser(_decide, (network,)), no_history, weights, name="balancer", sees=SEES, tracks_jobs=True)
    return replace(policy, real_balancer=True, ignores_padding=isinstance(network, BalancerNetwork))
