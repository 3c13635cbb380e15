"""The trained queue policy: one small network scores each waiting task, as in RLScheduler and Decima.

It is trained by evolution strategies. Zero weights are the rule `least-work`. No input depends on the unit of time, so
weights carry over to other jobs and fleets.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.policies.queue import QueuePolicy, Task
from jaxsched.errors import InputError
from jaxsched.learn.agent import Agent
from jaxsched.learn.episodes import Setting
from jaxsched.learn.evolution import Evolution, Evolver, evolved_agent, evolving
from jaxsched.learn.learner import Cohort
from jaxsched.learn.queue_simulator import QueueSimulator

HIDDEN, FEATURES = 6, 8
TINY = 1e-6  # seconds; it keeps the logarithm of a length of 0 finite


@dataclass(frozen=True)
class QueueEvolution(Evolution):
    """It minimizes the mean response of jobs, or their mean bounded slowdown."""

    objective: Literal["response", "slowdown"] = "response"


def first_weights(seed: int) -> dict[str, np.ndarray]:
    hidden = np.random.default_rng(seed).normal(0, 0.3, (HIDDEN, FEATURES)).astype(np.float32)
    sizes = {"bias": HIDDEN, "output": HIDDEN, "direct": FEATURES, "scale": ()}
    return {"hidden": hidden} | {name: np.zeros(size, np.float32) for name, size in sizes.items()}  # type: ignore[call-overload]


def features_of(task: Task) -> Array:
    """[FEATURES] Ratios, which do not depend on the unit of time or, much, on the size of the fleet."""
    estimate, path, work = (x + TINY for x in (task.estimate, task.critical_path, task.remaining_work))
    ratios = [task.width / task.slots, path / estimate, work / path, 1 + task.wait / estimate, task.waiting + 1]
    shares = [task.held / task.slots, task.free / task.slots, jnp.where(task.width <= task.free, 1.0, 0.0)]
    return jnp.stack([*(jnp.log(ratio) / 2 for ratio in ratios[:4]), *shares, jnp.log(ratios[4]) / 2])


def score(weights: dict[str, Array], task: Task) -> Array:
    features, path, work = features_of(task), jnp.log(task.critical_path + TINY), jnp.log(task.remaining_work + TINY)
    hidden = jax.nn.relu((weights["hidden"] * features[None]).sum(axis=1) + weights["bias"])
    return (hidden * weights["output"]).sum() + (features * weights["direct"]).sum() + weights["scale"] * path - work


def _policy(config: Any, machines: int, weights: Any) -> QueuePolicy:
    picks = "The task that a trained network scores best. Others may start if they do not delay it."
    sees = "widths, estimates, graphs, users"
    return QueuePolicy(
        score, params=weights, name="queue", sees=sees, picks=picks, backfill=True, waits_for_faster=True
    )


def _cohort(config: QueueEvolution, seeds: Sequence[int], settings: Sequence[Setting]) -> Cohort:
    policy = _policy(config, 0, None)
    simulators = tuple(QueueSimulator.of(one, policy, config.objective, config.episode_jobs) for one in settings)
    return evolving(Evolver(config, policy.act, policy.init, simulators), settings, seeds, first_weights)


def agent(network: Any) -> Agent:
    if network is not None:
        raise InputError("the agent `queue` has its own network; for another, write a QueuePolicy with `params`")

    default = QueueEvolution(epochs=5, generations=8, episodes=2, episode_jobs=512, learning_rate=0.1)
    return evolved_agent(default, _cohort, lambda config, machines, seed: first_weights(seed), _policy)
