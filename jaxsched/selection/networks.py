"""DN1 to DN3, and the losses that train them."""

from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Scalar

from jaxsched.learn.networks import Dense

Params = dict[str, Any]
Row = Float[Array, " algorithms"]
Mask = Bool[Array, " algorithms"]

WIDTHS = {"dn1": (64, 128), "dn2": (64, 128, 256), "dn3": (64, 128, 256, 512)}  # HCCMS, Table 4
EXCLUDED = -1e9  # a finite logit, since 0 x infinity is NaN


class Trainable(NamedTuple):
    params: Params
    optimizer: optax.OptState


class Network(nn.Module):
    """Dense layers that end in a score for each algorithm, all equal before training."""

    widths: tuple[int, ...]
    algorithms: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "... inputs"]) -> Float[Array, "... algorithms"]:
        for width in self.widths:
            inputs = nn.relu(Dense(width, kernel_init=nn.initializers.he_uniform())(inputs))
        return Dense(self.algorithms, kernel_init=nn.initializers.zeros)(inputs)


def draw_key(random: np.random.Generator) -> np.ndarray:
    """The two words of a key for `initial_params`."""
    return random.integers(2**32, size=2, dtype=np.uint32)


def initial_params(words: Array, widths: tuple[int, ...], inputs: int, algorithms: int) -> Params:
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return dict(Network(widths, algorithms).init(key, jnp.zeros(inputs, jnp.float32))["params"])


@jax.jit
def scores(params: Params, inputs: Float[Array, "... inputs"]) -> Float[Array, "... algorithms"]:
    """Apply the network that `params` has the shapes of."""
    *widths, algorithms = (params[f"Dense_{i}"]["bias"].shape[0] for i in range(len(params)))
    return jnp.asarray(Network(tuple(widths), algorithms).apply({"params": params}, inputs))


def best_allowed(values: Any, allowed: Any) -> Any:
    """The index, on the last axis, of the highest value that `allowed` marks. It takes NumPy or JAX arrays."""
    return allowed.__array_namespace__().where(allowed, values, -np.inf).argmax(axis=-1)


def log_policy(logits: Row, allowed: Mask) -> Row:
    chex.assert_rank([logits, allowed], 1)
    return jax.nn.log_softmax(jnp.where(allowed, logits, EXCLUDED))


def policy_gradient_loss(logits: Row, regret: Row, known: Mask) -> Scalar:
    """The policy's expected regret over the algorithms whose cost is known.

    Its gradient is that of HCCMS, Eq. 16, with minus the cost as the reward, summed over those algorithms instead of
    sampled. So it has no sampling noise, and it stays right for replayed experience and for a peer's choice.
    """
    return jnp.sum(jnp.exp(log_policy(logits, known)) * regret)


def label_loss(logits: Row, regret: Row, known: Mask, allowed: Mask, softness: float) -> Scalar:
    """Cross-entropy with the best known algorithm as the label; ties and near ties share it."""
    label = jnp.exp(log_policy(-regret / softness, known))
    return -jnp.sum(label * log_policy(logits, allowed))


def ranking_loss(logits: Row, regret: Row, known: Mask) -> Scalar:
    """Squared error of the scores against minus the log regrets, up to a constant: the whole ranking as a label."""
    chex.assert_rank([logits, regret, known], 1)
    error = logits + jnp.log1p(100 * regret)
    return jnp.var(error, where=known)
