"""Generated requests to a language model: their token counts, and prompts that begin with a shared prefix."""

import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.model.checks import MAX_TOKENS
from jaxsched.dispatch.workloads.jobs import Job, power_of_two
from jaxsched.errors import InputError
from jaxsched.runtime import draws


def lognormal(bits: Array, cv: Array) -> Array:
    """Mean 1, and this coefficient of variation."""
    variance = jnp.log1p(cv * cv)
    return jnp.exp(jnp.sqrt(variance) * draws.normal(bits) - variance / 2)


class TokenTable:
    """The input and output tokens of some requests, from which a workload draws its own."""

    def __init__(self, input_tokens: Any, output_tokens: Any) -> None:
        if np.ndim(input_tokens) != 1 or np.shape(input_tokens) != np.shape(output_tokens) or not len(input_tokens):
            raise InputError("a table of tokens needs two lists of counts, of the same length")
        counts = np.array([input_tokens, output_tokens], float)
        if not ((counts >= 1) & (counts <= MAX_TOKENS) & (counts % 1 == 0)).all():
            raise InputError(f"token counts must be whole numbers from 1 to {MAX_TOKENS:,}")
        self.counts = counts.astype(np.int32)  # [2, requests]

    def __repr__(self) -> str:
        return f"{self.counts.shape[1]:,} rows ({hashlib.sha256(self.counts.data).hexdigest()[:12]})"

    def arrays(self) -> tuple[Any, Any]:
        """The number of rows, and the counts with padding, so that several tables share compiled code."""
        rows = self.counts.shape[1]
        return np.int32(rows), np.pad(self.counts, ((0, 0), (0, power_of_two(rows) - rows)))


class TokenRates(NamedTuple):
    """A workload's numbers about tokens, which are traced."""

    mean_input: ArrayLike  # of a prompt's own tokens, after its prefix
    mean_output: ArrayLike
    cv: ArrayLike
    prefixes: ArrayLike | None
    prefix_tokens: ArrayLike
    table: tuple[Any, Any] | None = None  # from `TokenTable.arrays`; without it, counts are log-normal


def with_tokens(job: Job, rates: TokenRates, bits: Callable[[str], Array]) -> Job:
    """The jobs as requests. `bits(purpose)` is a random word for each."""

    def count(purpose: str, mean: ArrayLike, most: ArrayLike) -> Array:
        tokens = jnp.round(mean * lognormal(bits(purpose), jnp.asarray(rates.cv)))
        return jnp.clip(tokens, 1, most).astype(jnp.int32)

    inputs = count("input tokens", rates.mean_input, MAX_TOKENS - rates.prefix_tokens) + rates.prefix_tokens
    outputs, prefix = count("output tokens", rates.mean_output, MAX_TOKENS), None
    if rates.table is not None:
        inputs, outputs = jnp.asarray(rates.table[1])[:, draws.below(bits("input tokens"), rates.table[0])]
    if rates.prefixes is not None:
        prefix = 1 + draws.below(bits("prefix"), rates.prefixes)  # node 0 is the tree's root
    return job._replace(length=jnp.zeros_like(job.length), input_tokens=inputs, output_tokens=outputs, prefix=prefix)
