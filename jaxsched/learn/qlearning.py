"""Q-learning with replay, imitation and an adversarial expert (AIRL, Algorithms 1 and 2), for any environment."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from jaxsched.learn.losses import cloning_loss, imitation_loss, td_loss
from jaxsched.learn.networks import Network

ADAM = optax.flatten(optax.scale_by_adam())  # one vector: a CPU pays for each operation, however small


class Trained(NamedTuple):
    weights: Any
    optimizer: optax.OptState


class Learner(NamedTuple):
    """All that a resume needs."""

    agent: Trained
    target: Any
    expert: Trained | None
    replay: Array  # [transitions, 2 x features + 2]: inputs, next inputs, machine and reward


class Transition(NamedTuple):
    inputs: Array
    next_inputs: Array
    machine: Array
    reward: Array


class Imitation(NamedTuple):
    weight: Array
    adversarial: Array  # whether the expert is updated too
    expert_rate: Array


def _fresh(network: Network, features: int, key: Array) -> Trained:
    weights = network.init(key, jnp.zeros((1, features)))["params"]
    return Trained(weights, ADAM.init(weights))


def expert_network(network: Network) -> Network:
    return Network(network.machines, network.hidden)


def init(network: Network, features: int, replay: int, imitates: bool, key: Array) -> Learner:
    agent_key, expert_key = jax.random.split(key)
    agent = _fresh(network, features, agent_key)
    expert = _fresh(expert_network(network), features, expert_key) if imitates else None
    return Learner(agent, agent.weights, expert, jnp.zeros((replay, 2 * features + 2)))


def _descend(trained: Trained, gradient: Any, rate: Array) -> Trained:
    direction, optimizer = ADAM.update(gradient, trained.optimizer)
    return Trained(jax.tree.map(lambda w, d: w - rate * d, trained.weights, direction), optimizer)


def remember(learner: Learner, row: Array, new: Transition) -> Learner:
    """Store a transition of each stream, from `row` on."""
    rows = jnp.column_stack([new.inputs, new.next_inputs, new.machine.astype(jnp.float32), new.reward])
    return learner._replace(replay=jax.lax.dynamic_update_slice_in_dim(learner.replay, rows, row, axis=0))


def recall(learner: Learner, rows: Array) -> Transition:
    batch = learner.replay.at[rows].get(mode="promise_in_bounds")
    inputs, next_inputs = jnp.split(batch[:, :-2], 2, axis=1)
    return Transition(inputs, next_inputs, batch[:, -2].astype(jnp.int32), batch[:, -1])


def clone(network: Network, expert: Trained, inputs: Array, machines: Array, rate: Array) -> Trained:
    """One step of pre-training: the expert moves toward the directing policy's choices."""

    def loss(weights: Any) -> Array:
        return jax.vmap(cloning_loss)(expert_network(network).values(weights, inputs), machines).mean()

    return _descend(expert, jax.grad(loss)(expert.weights), rate)


def learn(
    network: Network, learner: Learner, batch: Transition, rate: Array, discount: Array, imitation: Imitation
) -> tuple[Learner, Array]:
    """One update. The agent descends TD loss + weight x JS, and an adversarial expert ascends the second term."""
    next_q = network.values(learner.target, batch.next_inputs)

    def loss(weights: Any, logits: Array | None) -> Array:
        q = network.values(weights, batch.inputs)
        total = jax.vmap(td_loss, (0, 0, 0, None, 0))(q, batch.machine, batch.reward, discount, next_q).mean()
        return total if logits is None else total + imitation.weight * jax.vmap(imitation_loss)(q, logits).mean()

    expert, logits = learner.expert, None
    if expert is not None:
        logits, to_weights = jax.vjp(lambda w: expert_network(network).values(w, batch.inputs), expert.weights)
    value, (gradient, at_logits) = jax.value_and_grad(loss, (0, 1))(learner.agent.weights, logits)
    if expert is not None:

        def oppose(expert: Trained) -> Trained:
            return _descend(expert, to_weights(at_logits)[0], -imitation.expert_rate)

        expert = jax.lax.cond(imitation.adversarial, oppose, lambda expert: expert, expert)
    return learner._replace(agent=_descend(learner.agent, gradient, rate), expert=expert), value


def copy_target(learner: Learner, now: Array) -> Learner:
    return learner._replace(
        target=jax.tree.map(lambda w, t: jnp.where(now, w, t), learner.agent.weights, learner.target)
    )
