"""Jobs from a function of the user's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.model.checks import MAX_SECONDS
from jaxsched.errors import InputError
from jaxsched.runtime import draws

JobFunction = Callable[[Array, Array, Array], tuple[Any, Any, Any]]  # (key, index, stream_key) -> (gap, length, type)

SAMPLED_STREAMS, SAMPLED_JOBS = 64, 4096


def call(function: JobFunction, seed: Any, stream: Array, index: Array) -> tuple[Array, Array, Array]:
    """The gap, length and type of the job at `index` of a stream."""
    key = draws.to_key(draws.threefry(draws.purpose_key(seed, "generator"), stream, index))
    stream_key = draws.to_key(draws.threefry(draws.purpose_key(seed, "generator's stream"), stream, 0))
    gap, length, kind = map(jnp.asarray, function(key, index, stream_key))
    return gap.astype(jnp.float32), length.astype(jnp.float32), kind.astype(jnp.int32)


class UserJobs(NamedTuple):
    """A user's function, and the means of a sample of its jobs."""

    function: JobFunction
    rate: float
    mean_length: float
    job_shares: tuple[float, ...]  # for each type
    work_shares: tuple[float, ...]

    @classmethod
    def of(cls, function: JobFunction, jobs: int, types: int) -> "UserJobs":
        """Check `function` on jobs from all over streams of this many `jobs`, and measure them."""
        name = getattr(function, "__name__", "the generator")
        index = np.random.default_rng(0).choice(jobs, min(jobs, SAMPLED_JOBS), replace=False).astype(np.int32)
        try:
            each = jax.vmap(jax.vmap(partial(call, function, 0), (0, None)), (None, 0))
            sample = jax.jit(each)(np.arange(SAMPLED_STREAMS), index)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise InputError(
                f"{name} must be JAX code from (key, index, stream_key) to (gap, length, type): {cause}"
            ) from error
        if any(field.ndim != 2 for field in sample):
            raise InputError(f"{name} must give one job: a gap, a length and a type that are each a single number")
        gap, length, kind = (np.asarray(field, float).ravel() for field in sample)
        for what, values, most in ("gap", gap, MAX_SECONDS), ("length", length, MAX_SECONDS), ("type", kind, types - 1):
            if (wrong := values[~((values >= 0) & (values <= most))]).size:
                raise InputError(f"{name} gave the {what} {wrong[0]:g}; it must be from 0 to {most:g}")
        if not (gap.any() and length.any()):
            raise InputError(f"{name} gave only gaps of 0, or only lengths of 0")

        # Rounded, so that a run's record is the same on every device.
        def shares(weights: np.ndarray) -> tuple[float, ...]:
            return tuple((np.bincount(kind.astype(int), weights, types) / weights.sum()).round(4).tolist())

        rate, mean_length = float(f"{1 / gap.mean():.4g}"), float(f"{length.mean():.4g}")
        return cls(function, rate, mean_length, shares(np.ones_like(gap)), shares(length))
