"""DN1 to DN3 trained on labelled examples (HCCMS, section 4.3)."""

from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Scalar
from numpy.random import default_rng

from jaxsched.learn.learner import Cohort, Learner, Metrics, stack, static
from jaxsched.selection import networks
from jaxsched.selection.examples import Examples, regrets
from jaxsched.selection.networks import Mask, Params, Row, Trainable
from jaxsched.selection.scaling import Scaler

EPOCHS = 12
WEIGHT_DECAY = 0.3
WARM_UP = 0.05  # the share of the steps in which the learning rate rises
MIN_STEPS = 400  # a small table gets more passes than `epochs` to reach this
SMALL_TABLE = 10_000  # rows


class Hyperparameters(NamedTuple):
    batch: int
    chunk: int  # steps in one compiled loop
    learning_rate: float
    noise: float  # added to the inputs, so that a network cannot learn a small table by heart


SMALL, LARGE = Hyperparameters(64, 50, 0.002, 0.2), Hyperparameters(256, 200, 0.004, 0.0)


def regret_loss(logits: Row, regret: Row, applicable: Mask) -> Scalar:
    """The expected regret, which the selector is judged by, plus small classification and ranking terms.

    The expected regret has flat regions that trap a policy; the other two terms keep a gradient on every algorithm.
    """
    mean_regret = jnp.mean(regret, where=applicable)
    return (
        networks.policy_gradient_loss(logits, regret, applicable)
        + 0.1 * mean_regret * networks.label_loss(logits, regret, applicable, applicable, softness=0.1)
        + 0.1 * networks.ranking_loss(logits, regret, applicable)
    )


def classification_loss(logits: Row, regret: Row, applicable: Mask) -> Scalar:
    """The paper's loss: cross-entropy with the cheapest algorithm as the label, which algorithms that tie share."""
    return -jnp.mean(networks.log_policy(logits, applicable), where=applicable & (regret == 0))


LOSSES = {"regret": regret_loss, "classification": classification_loss}


class Supervised(Learner):
    """An update is one step of AdamW. Its batch is some rows of the table, and noise for their inputs or None."""

    widths: tuple[int, ...] = static()
    loss: str = static()
    peak_rate: float = static()
    updates: Any
    inputs: Any  # [rows, inputs]
    regret: Any  # [rows, algorithms]; NaN where an algorithm does not apply

    def _optimizer(self, step: Any) -> optax.GradientTransformation:
        done = (jnp.float32(step) + 0.5) / self.updates
        rising = optax.linear_schedule(0, self.peak_rate / WARM_UP, 1)(done)
        falling = optax.cosine_decay_schedule(self.peak_rate, 1)(done)
        return optax.adamw(jnp.minimum(rising, falling), weight_decay=WEIGHT_DECAY)

    def init(self, start: Array) -> Trainable:
        params = networks.initial_params(start, self.widths, self.inputs.shape[1], self.regret.shape[1])
        return Trainable(params, self._optimizer(0).init(params))

    def update(self, state: Trainable, step: Array, batch: tuple[Array, Array | None]) -> tuple[Trainable, Metrics]:
        rows, noise = batch
        inputs, regret = self.inputs[rows] + (0 if noise is None else noise), self.regret[rows]

        def loss(params: Params) -> Scalar:
            logits = networks.scores(params, inputs)
            return jax.vmap(LOSSES[self.loss])(logits, jnp.nan_to_num(regret), ~jnp.isnan(regret)).mean()

        value, gradient = jax.value_and_grad(loss)(state.params)
        updates, optimizer = self._optimizer(step).update(gradient, state.optimizer, state.params)
        return Trainable(optax.apply_updates(state.params, updates), optimizer), {"loss": value}

    def weights(self, state: Trainable) -> Params:
        return state.params


def _padded(table: np.ndarray) -> np.ndarray:
    """The table padded by up to a quarter, so that tables of about one size, such as folds, share compiled code."""
    multiple = 2 ** max(len(table).bit_length() - 3, 11)
    return np.pad(table.astype(np.float32), ((0, -len(table) % multiple), (0, 0)))


def supervised_cohort(
    examples: Examples, scaler: Scaler, model: str, seed: int, seeds: int, epochs: int, loss: str = "regret"
) -> Cohort:
    inputs, regret = scaler(examples.features), regrets(examples.costs)
    # A row on which all algorithms tie, as on an instance that none solves, teaches nothing.
    if (informative := np.nanmax(regret, axis=1) > 0).any():
        inputs, regret = inputs[informative], regret[informative] / np.nanmean(regret[informative])
    count = len(regret)
    batch, chunk, rate, noise = SMALL if count < SMALL_TABLE else LARGE
    updates = chunk * -(-max(epochs * count, MIN_STEPS * batch) // (batch * chunk))

    @lru_cache(maxsize=2 * seeds)
    def order(index: int, epoch: int) -> np.ndarray:
        return default_rng((seed, index, 1 + epoch)).permutation(count).astype(np.int32)

    def batches(index: int, steps: range) -> tuple[np.ndarray, np.ndarray | None]:
        first, skipped = divmod(steps.start * batch, count)
        passes = [order(index, epoch) for epoch in range(first, -(-steps.stop * batch // count))]
        rows = np.concatenate(passes)[skipped:][: chunk * batch].reshape(chunk, batch)
        random = default_rng((seed, index, 0, steps.stop // chunk))
        return rows, noise * random.standard_normal((chunk, batch, scaler.outputs), np.float32) if noise else None

    return Cohort(
        Supervised(networks.WIDTHS[model], loss, rate, np.float32(updates), _padded(inputs), _padded(regret)),
        seeds,
        updates,
        chunk,
        starts=lambda rows: stack([networks.draw_key(default_rng((seed, index))) for index in rows]),
        batches=lambda rows, steps: stack([batches(index, steps) for index in rows]),
        evaluate=lambda weights, steps: {"epoch": steps.stop * batch / count},
    )
