"""Q-learning with imitation and an adversarial expert (AIRL, Algorithms 1 and 2), for any environment."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxsched.learn import replay
from jaxsched.learn.features import as_table
from jaxsched.learn.learner import Metrics
from jaxsched.learn.losses import TD_LOSSES, cloning_loss, imitation_loss, td_error
from jaxsched.learn.networks import Dense, first_weights, rate
from jaxsched.learn.replay import Transitions

ADAM = optax.flatten(optax.scale_by_adam())  # one flat vector takes fewer operations than a tree of small arrays


def _dueling(value: Array, advantages: Array) -> Array:
    """The advantages are centred, so that they can be told apart from the state's value."""
    return value + advantages - advantages.mean()


class QNetwork(nn.Module):
    """The AIRL paper's: one hidden layer, and an output for each machine, which is a Q-value or the expert's logit."""

    machines: int
    hidden: int
    dueling: bool = False

    @nn.compact
    def __call__(self, inputs: Float[Array, " features"]) -> Float[Array, " machines"]:
        hidden = nn.relu(Dense(self.hidden, name="hidden")(inputs))
        outputs = Dense(self.machines + self.dueling, name="output")(hidden)
        return _dueling(outputs[0], outputs[1:]) if self.dueling else outputs


class AuthorsQNetwork(QNetwork):
    """That of the authors' code: the state's value has a hidden layer of its own, and weights start as in PyTorch."""

    @nn.compact
    def __call__(self, inputs: Float[Array, " features"]) -> Float[Array, " machines"]:
        def layer(name: str, width: int, given: Array) -> Array:
            def uniform(key: Array, shape: Any, dtype: Any = jnp.float32) -> Array:
                return jax.random.uniform(key, shape, dtype, minval=-1) * len(given) ** -0.5

            return Dense(width, kernel_init=uniform, bias_init=uniform, name=name)(given)

        def head(name: str, width: int) -> Array:
            return layer(name, width, nn.relu(layer(f"{name}_hidden", self.hidden, inputs)))

        outputs = head("output", self.machines)
        return _dueling(head("value", 1)[0], outputs) if self.dueling else outputs


class TableQNetwork(nn.Module):
    """A network of the user's, which takes the inputs as a table with a row for each machine."""

    network: nn.Module
    encoding: str
    machines: int
    dueling: bool = False

    def __call__(self, inputs: Float[Array, " features"]) -> Float[Array, " machines"]:
        outputs = self.network(as_table(self.encoding, inputs, self.machines))
        scores, value = outputs if isinstance(outputs, tuple) else (outputs, None)
        return _dueling(jnp.asarray(value), scores) if self.dueling else scores


def values(network: nn.Module, weights: Any, inputs: Float[Array, "batch features"]) -> Float[Array, "batch machines"]:
    return jax.vmap(lambda one: rate(network, weights, one)[0])(inputs)


class Trainable(NamedTuple):
    weights: Any
    optimizer: optax.OptState


class State(NamedTuple):
    agent: Trainable
    target: Any  # the target network's weights
    expert: Trainable | None
    replay: Array


class Imitation(NamedTuple):
    weight: Array
    adversarial: Array  # whether the expert is updated too
    expert_rate: Array


def _fresh(network: nn.Module, features: int, key: Array) -> Trainable:
    weights = first_weights(network, key, features)
    return Trainable(weights, ADAM.init(weights))


def expert_network(network: nn.Module) -> nn.Module:
    return network.clone(dueling=False)


def init(network: nn.Module, features: int, transitions: int, imitates: bool, key: Array, masked: int = 0) -> State:
    agent_key, expert_key = jax.random.split(key)
    agent = _fresh(network, features, agent_key)
    expert = _fresh(expert_network(network), features, expert_key) if imitates else None
    return State(agent, agent.weights, expert, replay.empty(transitions, features, masked))


def _descend(model: Trainable, gradient: Any, step_size: Any) -> Trainable:
    direction, optimizer = ADAM.update(gradient, model.optimizer)
    return Trainable(optax.tree.add_scale(model.weights, -step_size, direction), optimizer)


def clone(network: nn.Module, expert: Trainable, inputs: Array, machines: Array, step_size: float) -> Trainable:
    """One step of pre-training: the expert moves toward the directing policy's choices."""

    def loss(weights: Any) -> Array:
        return jax.vmap(cloning_loss)(values(expert_network(network), weights, inputs), machines).mean()

    return _descend(expert, jax.grad(loss)(expert.weights), step_size)


def learn(
    network: nn.Module,
    state: State,
    batch: Transitions,
    step_size: Array,
    discount: Array,
    imitation: Imitation,
    td_loss: str = "squared",
) -> tuple[State, Metrics]:
    """One update. The agent descends TD loss + weight x JS, and an adversarial expert ascends the second term."""
    next_q = values(network, state.target, batch.next_inputs)
    if batch.next_usable is not None:  # a machine that cannot be chosen must not raise the target
        next_q = jnp.where(batch.next_usable, next_q, next_q.min(axis=1, keepdims=True))

    def loss(weights: Any, logits: Array | None) -> tuple[Array, Metrics]:
        q = values(network, weights, batch.inputs)
        errors = jax.vmap(td_error, (0, 0, 0, None, 0))(q, batch.machine, batch.reward, discount, next_q)
        td = TD_LOSSES[td_loss](errors).mean()
        if logits is None:
            return td, {"loss": td}
        divergence = jax.vmap(imitation_loss)(q, logits).mean()
        total = td + imitation.weight * divergence
        return total, {"loss": total, "td_loss": td, "imitation_loss": divergence}

    expert, logits = state.expert, None
    if expert is not None:
        logits, to_weights = jax.vjp(lambda w: values(expert_network(network), w, batch.inputs), expert.weights)
    (gradient, at_logits), losses = jax.grad(loss, (0, 1), has_aux=True)(state.agent.weights, logits)
    if expert is not None:

        def oppose(expert: Trainable) -> Trainable:
            return _descend(expert, to_weights(at_logits)[0], -imitation.expert_rate)

        expert = jax.lax.cond(imitation.adversarial, oppose, lambda expert: expert, expert)
    return state._replace(agent=_descend(state.agent, gradient, step_size), expert=expert), losses
