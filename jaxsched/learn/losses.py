"""The AIRL paper's losses, each on one transition."""

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Scalar

# What a TD error costs. The first is AIRL's Eq. 13, and the second is in its authors' code.
TD_LOSSES = {"squared": lambda error: 0.5 * error**2, "absolute": jnp.abs}


def td_error(
    q: Float[Array, " machines"], machine: Scalar, reward: Scalar, discount: Scalar, next_q: Float[Array, " machines"]
) -> Scalar:
    """The error of Q-learning, against the target network's `next_q`."""
    chex.assert_rank([q, machine, reward, discount, next_q], [1, 0, 0, 0, 1])
    target = jax.lax.stop_gradient(reward + discount * next_q.max())
    return target - jnp.where(jnp.arange(len(q)) == machine, q, 0).sum()


def imitation_loss(q: Float[Array, " machines"], expert_logits: Float[Array, " machines"]) -> Scalar:
    """Jensen-Shannon divergence between the agent's softmax and the expert's (AIRL, Eq. 12)."""
    chex.assert_rank([q, expert_logits], 1)
    log_agent, log_expert = jax.nn.log_softmax(q), jax.nn.log_softmax(expert_logits)
    agent, expert = jnp.exp(log_agent), jnp.exp(log_expert)
    log_mean = jnp.log((agent + expert) / 2 + 1e-30)
    return 0.5 * (agent * (log_agent - log_mean) + expert * (log_expert - log_mean)).sum()


def cloning_loss(expert_logits: Float[Array, " machines"], machine: Scalar) -> Scalar:
    """KL divergence from the directing policy's choice to the expert's distribution (AIRL, Algorithm 1)."""
    chex.assert_rank([expert_logits, machine], [1, 0])
    return -jnp.where(jnp.arange(len(expert_logits)) == machine, jax.nn.log_softmax(expert_logits), 0).sum()
