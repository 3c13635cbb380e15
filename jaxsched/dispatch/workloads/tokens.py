"""Generated requests to a language model: log-normal token counts, and prompts that begin with a shared prefix."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.model.checks import MAX_TOKENS
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.dispatch.workloads.prefixes import Prefix
from jaxsched.runtime import draws


def lognormal(bits: Array, cv: Array) -> Array:
    """Mean 1, and this coefficient of variation."""
    variance = jnp.log1p(cv * cv)
    return jnp.exp(jnp.sqrt(variance) * draws.normal(bits) - variance / 2)


class TokenRates(NamedTuple):
    """A workload's numbers about tokens, which are traced."""

    mean_input: ArrayLike  # of a prompt's own tokens, after its prefix
    mean_output: ArrayLike
    cv: ArrayLike
    prefixes: ArrayLike | None
    prefix_tokens: ArrayLike


def with_tokens(job: Job, rates: TokenRates, bits: Callable[[str], Array]) -> Job:
    """The jobs as requests. `bits(purpose)` is a random word for each."""

    def count(purpose: str, mean: ArrayLike, most: ArrayLike) -> Array:
        tokens = jnp.round(mean * lognormal(bits(purpose), jnp.asarray(rates.cv)))
        return jnp.clip(tokens, 1, most).astype(jnp.int32)

    inputs = count("input tokens", rates.mean_input, MAX_TOKENS - rates.prefix_tokens) + rates.prefix_tokens
    outputs, prefix = count("output tokens", rates.mean_output, MAX_TOKENS), None
    if rates.prefixes is not None:
        prefix = Prefix((draws.below(bits("prefix"), rates.prefixes),), (jnp.full_like(inputs, rates.prefix_tokens),))
    return job._replace(length=jnp.zeros_like(job.length), input_tokens=inputs, output_tokens=outputs, prefix=prefix)
