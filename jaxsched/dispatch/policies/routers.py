"""Routers for replicas of a language model. They know prompts and what servers publish, and no output's length."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import Observation, balancer
from jaxsched.errors import InputError

REQUEST_TOKENS = 256  # what prefix affinity counts for sharing the steps with one more request


def _real(tokens: Array | None) -> Array:
    if tokens is None:
        raise InputError('least-kv, least-prefill and prefix-affinity need a fleet with discipline = "llm"')
    return tokens.astype(jnp.float32)


def _uncached(seen: Observation) -> Array:
    """[machines] The tokens of this prompt that each would have to compute."""
    cached = jnp.zeros_like(_real(seen.kv_used)) if seen.cached_tokens is None else _real(seen.cached_tokens)
    return _real(seen.input_tokens) - cached


def _lowest(cost: Array, seen: Observation) -> Array:
    """Ties go to the fewest unfinished requests for each slot, then to the fastest replica, then to the largest."""
    cost = jnp.where(seen.usable, cost, jnp.inf)
    # XLA may compute a cost twice and round it in two ways, so that none equals the minimum.
    tied = seen.usable & ((cost == cost.min()) | (jnp.arange(len(cost)) == cost.argmin()))
    for order in _real(seen.unfinished) / _real(seen.slots), -seen.speed, -_real(seen.kv_tokens):
        order = jnp.where(tied, order, jnp.inf)
        tied &= order == order.min()
    return seen.lowest(jnp.where(tied, 0, 1))


@balancer("least-kv", sees="KV in use, counts", picks="The machine whose cache of tokens is least full.")
def least_kv(params: None, memory: None, seen: Observation, key: Array) -> tuple[None, Array]:
    """The least share of the KV cache in use. Like vLLM's own gauge, that leaves out the requests that wait."""
    return None, _lowest(_real(seen.kv_used) / _real(seen.kv_tokens), seen)


@balancer(
    "least-prefill",
    sees="tokens to prefill, cached prefixes, counts",
    picks="The machine with the fewest prompt tokens to read before it can answer this request.",
)
def least_prefill(params: None, memory: None, seen: Observation, key: Array) -> tuple[None, Array]:
    """The fewest tokens to prefill until this request answers: those before it, and its own that are not cached."""
    return None, _lowest(_real(seen.prefill_tokens) + _uncached(seen), seen)


@balancer(
    "prefix-affinity",
    sees="tokens to prefill, cached prefixes, counts",
    picks="The machine that has most of this prompt cached, unless its load costs more than that saves.",
)
def prefix_affinity(params: None, memory: None, seen: Observation, key: Array) -> tuple[None, Array]:
    """Weighs the prefill that a cached prefix saves against the work that is already there, all in tokens.

    A token to prefill delays this request and every other one on the replica. One in the queue delays only this one.
    """
    unfinished = _real(seen.unfinished)
    cost = _real(seen.prefill_tokens) + _uncached(seen) * (1 + unfinished) + REQUEST_TOKENS * unfinished
    return None, _lowest(cost / seen.speed, seen)
