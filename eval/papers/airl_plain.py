"""Dueling-DQN on the AIRL paper's model, written a second time with nothing from jaxsched, as a check on our learner.

It has its own queues, jobs, network and replay buffer. Both recipes have the inputs and the layers of the authors' code
and its smooth reward, and neither imitates.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

MACHINES, HIDDEN, BATCH = 10, 20, 32
DEADLINE, DISCOUNT, LEARNING_STARTS, TARGET_INTERVAL = 0.25, 0.99, 500, 1200


class Recipe(NamedTuple):
    learning_rate: float
    replay: int
    absolute_loss: bool
    random_share: tuple[float, ...]  # of the jobs, in each epoch of training
    fourth_best_share: tuple[float, ...]  # of the other jobs


RECIPES = {
    "printed-smooth": Recipe(0.005, 500, False, (0.2,) * 6, (0,) * 6),
    "authors": Recipe(0.001, 800, True, (0.1, 0, 0), (0.1, 0.1, 0)),
}


class Learner(NamedTuple):
    weights: Any
    target: Any
    optimizer: Any
    replay: tuple[Array, Array, Array, Array]  # states, machines, rewards and next states


def _first_weights(key: Array) -> list[Array]:
    """Two layers for the advantages and two for the value. The last row of each holds its biases."""
    shapes = (MACHINES + 1, HIDDEN), (HIDDEN, MACHINES), (MACHINES + 1, HIDDEN), (HIDDEN, 1)
    return [
        jax.random.uniform(layer_key, (inputs + 1, outputs), minval=-1) / np.sqrt(inputs)
        for layer_key, (inputs, outputs) in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def _q_values(weights: list[Array], states: Array) -> Array:
    def head(first: Array, second: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):
            return jax.nn.relu(states @ first[:-1] + first[-1]) @ second[:-1] + second[-1]

    advantages = head(*weights[:2])
    return head(*weights[2:]) + advantages - advantages.mean(axis=-1, keepdims=True)


def update(recipe: Recipe, learner: Learner, rows: Array) -> Learner:
    states, machines, rewards, next_states = (column[rows] for column in learner.replay)
    targets = rewards + DISCOUNT * _q_values(learner.target, next_states).max(axis=1)

    def loss(weights: list[Array]) -> Array:
        errors = (_q_values(weights, states) * jax.nn.one_hot(machines, MACHINES)).sum(axis=1) - targets
        return (jnp.abs(errors) if recipe.absolute_loss else errors**2 / 2).mean()

    steps, optimizer = optax.adam(recipe.learning_rate).update(jax.grad(loss)(learner.weights), learner.optimizer)
    return learner._replace(weights=optax.apply_updates(learner.weights, steps), optimizer=optimizer)


def _epoch(
    recipe: Recipe, learns: bool, learner: Learner, machine_types: Array, steps: dict[str, Array]
) -> tuple[Learner, Array]:
    """One stream of jobs from idle machines, and their responses."""

    def place(carry: tuple[Learner, Array], step: dict[str, Array]) -> tuple[tuple[Learner, Array], Array]:
        learner, waits = carry
        state = jnp.append(waits, step["type"])
        ranked = jnp.argsort(-_q_values(learner.weights, state))
        machine = jnp.where(step["random_machine"] >= 0, step["random_machine"], ranked[step["rank"]])
        response = waits[machine] + step["length"] * jnp.where(machine_types[machine] == step["type"], 1, 2)
        waits = jnp.maximum(waits.at[machine].set(response) - step["next_gap"], 0)
        if learns:
            number = step["number"]
            new = state, machine, step["length"] / response, jnp.append(waits, step["next_type"])
            replay = jax.tree.map(lambda column, x: column.at[number % recipe.replay].set(x), learner.replay, new)
            learner = learner._replace(replay=replay)
            learner = optax.tree.where(number >= LEARNING_STARTS, update(recipe, learner, step["rows"]), learner)
            copies = (number - LEARNING_STARTS + 1) % TARGET_INTERVAL == 0
            learner = learner._replace(target=optax.tree.where(copies, learner.weights, learner.target))
        return (learner, waits), response

    (learner, _), responses = jax.lax.scan(place, (learner, jnp.zeros(MACHINES)), steps)
    return learner, responses


@partial(jax.jit, static_argnums=(0, 1))
def _epoch_of_seeds(recipe: Recipe, learns: bool, learners: Learner, machine_types: Array, steps: Any) -> Any:
    return jax.vmap(partial(_epoch, recipe, learns), (0, None, 0))(learners, machine_types, steps)


def _draw_steps(recipe: Recipe, rate: float, io_jobs: float, jobs: int, epoch: int, seed: int) -> dict[str, Any]:
    """All that is random in an epoch. The epoch after the last has no exploration."""
    random, numbers = np.random.default_rng([seed, epoch]), epoch * jobs + np.arange(jobs)
    types = (random.random(jobs + 1) >= io_jobs).astype(np.float32)
    explores = (numbers < LEARNING_STARTS) | (random.random(jobs) < (*recipe.random_share, 0)[epoch])
    return {
        "number": numbers,
        "type": types[:-1],
        "next_type": types[1:],
        "length": random.normal(0.2, 0.02, jobs),
        "next_gap": random.exponential(1 / rate, jobs),
        "random_machine": np.where(explores, random.integers(MACHINES, size=jobs), -1),
        "rank": 3 * (random.random(jobs) < (*recipe.fourth_best_share, 0)[epoch]),
        "rows": random.integers(np.minimum(numbers + 1, recipe.replay)[:, None], size=(jobs, BATCH)),
    }


def frozen_responses(
    recipe: Recipe, rate: float, io_jobs: float, io_machines: int, jobs: int, seeds: int
) -> np.ndarray:
    """Train each seed, and give the seconds [seeds, jobs] that new jobs take under its greedy policy."""

    def untrained(key: Array) -> Learner:
        weights, states = _first_weights(key), jnp.zeros((recipe.replay, MACHINES + 1))
        replay = states, jnp.zeros(recipe.replay, jnp.int32), jnp.zeros(recipe.replay), states
        return Learner(weights, weights, optax.adam(recipe.learning_rate).init(weights), replay)

    learners = jax.jit(jax.vmap(untrained))(jax.random.split(jax.random.key(0), seeds))
    machine_types, epochs = np.arange(MACHINES) >= io_machines, len(recipe.random_share)
    for epoch in range(epochs + 1):
        drawn = [_draw_steps(recipe, rate, io_jobs, jobs, epoch, seed) for seed in range(seeds)]
        steps = {name: np.stack([each[name] for each in drawn]) for name in drawn[0]}
        learners, responses = _epoch_of_seeds(recipe, epoch < epochs, learners, machine_types, steps)
    return np.asarray(responses)
