"""A learning algorithm of the user's, as an agent."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation, Policy
from jaxsched.errors import InputError
from jaxsched.learn.agent import Agent, Member
from jaxsched.learn.environments.dispatch import PureDispatchEnv
from jaxsched.learn.episodes import Setting, only_setting
from jaxsched.learn.features import encode, encoded_size
from jaxsched.learn.fingerprint import fingerprint
from jaxsched.learn.learner import Cohort, Metrics, static
from jaxsched.learn.networks import Chooser, vector_policy
from jaxsched.learn.trainer import Trainer


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class DispatchLearner:
    """Subclass this to give `train_dispatch` an algorithm of your own, written in JAX for one seed.

    The subclass is a frozen dataclass. Its fields are its hyperparameters, which `hyperparameters` and `grid` can set.
    Its state is any pytree of arrays. `env` is a `PureDispatchEnv` of the run's jobs, fleet and reward.
    """

    epochs: int = 4
    updates: int = 100  # in an epoch
    inputs: str = "bounded"  # the environment's observation
    reward: str = "both"

    def __init_subclass__(cls) -> None:
        # A plain `epochs = 10` must set the default too: a dataclass would ignore it, for want of an annotation.
        plain = {field.name: field.type for field in fields(cls) if field.name in vars(cls)}
        cls.__annotations__ = plain | cls.__annotations__
        dataclass(frozen=True)(cls)

    def init(self, env: PureDispatchEnv, key: Array) -> Any:
        """The first state."""
        raise NotImplementedError(f"{type(self).__name__} has no method init")

    def update(self, env: PureDispatchEnv, state: Any, step: Array, key: Array) -> tuple[Any, Metrics]:
        """The state after update number `step`, from 0, and a dict of numbers to log."""
        raise NotImplementedError(f"{type(self).__name__} has no method update")

    def weights(self, state: Any) -> Any:
        """The part of the state that is the result of training."""
        raise NotImplementedError(f"{type(self).__name__} has no method weights")

    def scores(self, weights: Any, observation: Array) -> Array:
        """A score for each machine, from the environment's observation. The policy takes the best usable machine."""
        raise NotImplementedError(f"{type(self).__name__} has no method scores")


class CustomTrainer(Trainer):
    learner: DispatchLearner = static()
    env: PureDispatchEnv = static()

    @property
    def epoch_steps(self) -> int:
        return self.learner.updates

    def init(self, start: Array) -> Any:
        return self.learner.init(self.env, jax.random.fold_in(jax.random.PRNGKey(start), 0))

    def step(self, state: Any, episodes: None, number: Array, batch: Array) -> tuple[Any, None, None, Metrics]:
        key = jax.random.fold_in(jax.random.PRNGKey(batch), number + 1)
        state, metrics = self.learner.update(self.env, state, number, key)
        return state, None, None, {name: jnp.mean(value, dtype=jnp.float32) for name, value in metrics.items()}

    def weights(self, state: Any) -> Any:
        return {"network": self.learner.weights(state), "unit": self.env.time_unit}


def _check(trainer: CustomTrainer) -> None:
    """Refuse a learner that JAX cannot run, before anything is written."""
    learner, seed, machines = trainer.learner, np.uint32(0), trainer.env.num_actions
    name, observation = type(learner).__name__, np.zeros(encoded_size(learner.inputs, machines), np.float32)
    for field in ("epochs", "updates"):
        check_number(field, getattr(learner, field), 1, 40_000, whole=True)
    try:
        json.dumps(asdict(learner)), hash(learner)
    except TypeError as error:
        raise InputError(f"{name}'s fields must be numbers, names or tuples of those ({error})") from error
    try:
        before = jax.eval_shape(trainer.init, seed)
        after, *_, metrics = jax.eval_shape(trainer.step, before, None, np.int32(0), seed)
        scores = jax.eval_shape(lambda state: learner.scores(learner.weights(state), jnp.asarray(observation)), before)
    except Exception as error:
        raise InputError(f"{name} cannot be compiled: {type(error).__name__}: {error}") from error
    if any(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in jax.tree.leaves(before)):
        raise InputError(f"{name}'s state holds a typed key, which cannot be stored; use the key that `update` gets")
    shapes = [jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", state) for state in (before, after)]
    if shapes[0] != shapes[1]:
        raise InputError(f"{name} must keep its state's shapes and types: init gives {shapes[0]}, update {shapes[1]}")
    if taken := {"policy", "seed", "epoch", "step"} & set(metrics):
        raise InputError(f"{name} logs {min(taken)!r}, which is already a column of the log; give yours another name")
    if scores.shape != (machines,):
        raise InputError(f"{name}.scores must have shape ({machines},), a number for each machine, not {scores.shape}")


def _cohorts(members: Sequence[Member], settings: Sequence[Setting], director: Policy) -> list[Cohort]:
    learner, (source, fleet, estimate_error, reward) = members[0].config, only_setting(settings)
    options = {"reward": reward or learner.reward, "estimate_error": estimate_error, "inputs": learner.inputs}
    trainer = CustomTrainer(learner, PureDispatchEnv(source, fleet, **options))
    _check(trainer)
    seeds = np.array([member.seed for member in members], np.uint32)
    return [Cohort(trainer, len(seeds), learner.epochs, 1, lambda rows: seeds[rows], lambda rows, epochs: seeds[rows])]


def _weight_shapes(learner: DispatchLearner, machines: int) -> Any:
    env = PureDispatchEnv(fleet=Fleet.of(machines), inputs=learner.inputs)
    trainer = CustomTrainer(learner, env)
    return jax.eval_shape(lambda: trainer.weights(trainer.init(jnp.uint32(0))))


def learner_fingerprint(learner: DispatchLearner, machines: int) -> list[float]:
    weights = _weight_shapes(learner, machines)["network"]
    return fingerprint(learner.scores, weights, (encoded_size(learner.inputs, machines),))


def _decide(learner: DispatchLearner, params: Any, memory: None, seen: Observation) -> tuple[None, Array, Array]:
    cost = -learner.scores(params["network"], encode(learner.inputs, seen, params["unit"])).astype(jnp.float32)
    return None, seen.lowest(cost), cost


def _policy(learner: DispatchLearner, machines: int, weights: Any) -> Policy:
    return vector_policy(Chooser(_decide, (learner,)), weights, learner.inputs, machines)


def agent(learner: DispatchLearner) -> Agent:
    return Agent({"default": learner}, (), _cohorts, _weight_shapes, _policy)
