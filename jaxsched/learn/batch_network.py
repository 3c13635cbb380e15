"""Training the DRL algorithm's network by policy gradient."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxsched.batch.algorithms.neural import new_parameters, observe, outlook_of, scores
from jaxsched.batch.instance import Instance
from jaxsched.learn import driver
from jaxsched.learn.learner import Cohort, Learner, Metrics, static, take
from jaxsched.runtime import devices
from jaxsched.runtime.runs import save_tree

ROLLOUTS = 8
CPU_INSTANCES = 4  # whose gradients a CPU computes at once; more would not fit its cache


def _episode(parameters: Any, instance: Instance, noise: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    """Sample one schedule with Gumbel `noise`. Return its cost, and each step's features, allowed nodes and choice."""
    outlook = outlook_of(instance)

    def step(loads: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array, Array]]:
        position, luck = inputs
        features, allowed, sizes = observe(instance, outlook, loads, position)
        node = jnp.argmax(jnp.where(allowed, scores(parameters, features) + luck, -jnp.inf))
        taken = (jnp.arange(instance.max_nodes) == node) & (position < instance.tasks)
        return loads + taken * sizes, (features, allowed, taken)

    loads, steps = jax.lax.scan(step, jnp.zeros(instance.max_nodes), (jnp.arange(instance.max_tasks), noise))
    return instance.kind.training_cost(instance, loads), steps


def _gradient(parameters: Any, instance: Instance, key: Array) -> tuple[Any, Array]:
    """REINFORCE's gradient on one instance, and the mean cost of its rollouts, which is the baseline."""
    noise = jax.random.gumbel(key, (ROLLOUTS, instance.max_tasks, instance.max_nodes))
    costs, (features, allowed, taken) = jax.vmap(_episode, (None, None, 0))(parameters, instance, noise)
    regret = (costs - costs.mean()) / (costs.std() + 1e-5 * jnp.abs(costs).mean() + 1e-12)

    def loss(parameters: Any) -> Array:
        chances = jax.nn.log_softmax(jnp.where(allowed, scores(parameters, features), -1e9))
        return jnp.mean(regret * jnp.sum(chances, (1, 2), where=taken))

    return jax.grad(loss)(parameters), costs.mean()


class ReinforceState(NamedTuple):
    parameters: Any
    optimizer: optax.OptState
    key: Array


class Reinforce(Learner):
    """Adam on the policy gradient of a batch of instances, with a learning rate that falls along a cosine."""

    learning_rate: float = static()
    steps: int = static()

    @property
    def optimizer(self) -> optax.GradientTransformation:
        schedule = optax.cosine_decay_schedule(self.learning_rate, self.steps, alpha=0.03)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule))

    def init(self, start: Array) -> ReinforceState:
        first, key = jax.random.split(start)
        parameters = new_parameters(first)
        return ReinforceState(parameters, self.optimizer.init(parameters), key)

    def update(self, state: ReinforceState, step: Array, batch: Instance | None) -> tuple[ReinforceState, Metrics]:
        if batch is None:  # the batches have run out
            return state, {"cost": jnp.array(jnp.nan)}

        def gradient(each: tuple[Instance, Array]) -> tuple[Any, Array]:
            return _gradient(state.parameters, *each)

        inputs = batch, jax.random.split(jax.random.fold_in(state.key, step), len(batch))
        results = jax.lax.map(gradient, inputs, batch_size=CPU_INSTANCES if devices.on_cpu() else len(batch))
        gradients, cost = jax.tree.map(lambda leaf: leaf.mean(0), results)
        changes, optimizer = self.optimizer.update(gradients, state.optimizer)
        return ReinforceState(optax.apply_updates(state.parameters, changes), optimizer, state.key), {"cost": cost}

    def weights(self, state: ReinforceState) -> Any:
        return state.parameters


def train_drl(
    batches: Iterable[Instance],
    steps: int,
    path: str | Path,
    *,
    seed: int = 0,
    learning_rate: float = 0.02,
    progress: Callable[[int], None] | None = None,
    device: str = "auto",
) -> None:
    """Train DRL's network from scratch, and save it as safetensors.

    Args:
        batches: Batches of one problem, one for each step. Each new padded shape compiles again.
        steps: How many of them to take.
        path: The file to write.
        seed: Fixes the first weights and the rollouts.
        learning_rate: Adam's at the first step.
        progress: Is told how many steps are done.
        device: "cpu", "gpu", or "auto" for a GPU if there is one.
    """
    waiting = iter(batches)
    cohort = Cohort(
        Reinforce(learning_rate, steps),
        members=1,
        updates=steps,
        chunk=1,  # since shapes may change from one batch to the next
        starts=lambda rows: jax.random.PRNGKey(seed)[None],
        batches=lambda rows, steps: jax.tree.map(lambda leaf: np.asarray(leaf)[None, None], next(waiting, None)),
    )
    with devices.use(device):
        learned = driver.train([cohort], progress=progress and (lambda done, total: progress(done)))
    save_tree(path, take(learned.weights, 0))
