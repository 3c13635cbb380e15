"""Inputs that several networks share, each from -1 to 1, and what a real load balancer knows in that form."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsched.dispatch.policies.policy import ROUNDING, Observation

TINY = 1e-20
COUNT_FEATURES, TOKEN_FEATURES = 6, 6
BALANCER_FEATURES = COUNT_FEATURES + TOKEN_FEATURES

# Each encoding is a sequence of blocks. True marks a block with a number for each machine, and False a single number.
ENCODINGS = {
    "bounded": (True, False, False, True, True),
    "raw": (True, True, False, False),
    "waits": (True, False),
    "balancer": (True,) * BALANCER_FEATURES,
}


def sign(flag: Array) -> Array:
    """1 where `flag` is set, and -1 elsewhere."""
    return jnp.where(flag, np.float32(1), np.float32(-1))


def share(part: Array | float, rest: Array | float) -> Array:
    """part / (part + rest), stretched to run from -1 to 1."""
    return jnp.asarray((part - rest) / (part + rest + TINY))


def as_float(count: Array | None) -> Array:
    """A field of the observation that the policy has asked for."""
    assert count is not None
    return count.astype(jnp.float32)


def table(columns: list[Array]) -> Float[Array, "machines features"]:
    """Features of each machine and of the whole fleet, side by side."""
    return jnp.stack(jnp.broadcast_arrays(*columns), axis=-1)


def mean_of_usable(values: Array, seen: Observation) -> Array:
    """The mean of `values` [machines] over the machines that can take the job."""
    return jnp.where(seen.usable, values, 0).sum() / jnp.maximum(as_float(seen.usable).sum(), 1)


def _over_least(values: Array, seen: Observation) -> Array:
    """-1 on the usable machine with the least of these positive `values`, and near 1 where they are far higher."""
    least = jnp.where(seen.usable, values, 1e30).min()
    return 1 - 2 * jnp.minimum(least / (values + TINY), 1)


def occupancy(seen: Observation) -> Array:
    """[machines] Jobs for each slot, with the one that is to be placed."""
    return (as_float(seen.unfinished) + 1) / jnp.maximum(as_float(seen.slots), 1)


def expected_delay(seen: Observation) -> Array:
    """[machines] The response of a job of length 1, if all were that long and the machine's count stayed as it is."""
    return jnp.maximum(occupancy(seen), 1) / jnp.maximum(seen.speed, 1e-6)


def _count_features(seen: Observation) -> list[Array]:
    unfinished, slots = as_float(seen.unfinished), as_float(seen.slots)
    return [
        sign(seen.usable),
        share(unfinished, slots),
        sign(unfinished < slots),
        share(seen.speed, mean_of_usable(seen.speed, seen)),
        _over_least(expected_delay(seen), seen),
        _over_least(occupancy(seen) / jnp.maximum(seen.speed, 1e-6), seen),
    ]


def _token_features(seen: Observation) -> list[Array]:
    """On an LLM fleet, `wait`, `execution` and `response` are about prefill alone, and tell no output's length."""
    if seen.input_tokens is None:
        return [jnp.zeros_like(seen.speed)] * TOKEN_FEATURES
    used, prompt = as_float(seen.kv_used), as_float(seen.input_tokens)
    cached = jnp.zeros_like(used) if seen.cached_tokens is None else as_float(seen.cached_tokens)
    return [
        _over_least(seen.response, seen),
        share(seen.wait, seen.execution),
        share(cached, prompt - cached),
        share(used, mean_of_usable(used, seen)),
        share(used + as_float(seen.prefill_tokens) + prompt, as_float(seen.kv_tokens)),
        share(as_float(seen.unfinished) - as_float(seen.running), 1),
    ]


def balancer_features(seen: Observation) -> list[Array]:
    """Features [machines] that need no job's length, type or deadline. The first marks the usable machines."""
    return _count_features(seen) + _token_features(seen)


def encode(encoding: str, seen: Observation, unit: Array) -> Float[Array, " features"]:
    """The job and all machines as a vector. `unit` is a typical job's seconds.

    `raw` is the AIRL paper's state, and `waits` that of its authors' code. Under both a queue that runs away makes the
    inputs explode, so `bounded` keeps every input within -1 and 1. So does `balancer`, which holds only what a real
    load balancer knows.
    """
    if encoding == "balancer":
        blocks = balancer_features(seen)
    elif encoding == "raw":
        deadline = jnp.where(seen.deadline < jnp.inf, seen.deadline, 0)
        blocks = [jnp.where(seen.usable, seen.wait, 0), sign(seen.match), seen.length, deadline]
    elif encoding == "waits":
        blocks = [jnp.where(seen.usable, seen.wait, 0), as_float(seen.type)]
    else:
        deadline = jnp.maximum(seen.deadline, 0)  # that of a retry may have passed
        blocks = [1 - 2 * unit / (seconds + unit) for seconds in (seen.wait, seen.length, deadline)]
        blocks += [sign(seen.match), sign(seen.response <= seen.deadline * ROUNDING)]
    return jnp.concatenate([block.reshape(-1) for block in blocks])


def _block_sizes(encoding: str, machines: int) -> list[int]:
    return [machines if per_machine else 1 for per_machine in ENCODINGS[encoding]]


def encoded_size(encoding: str, machines: int) -> int:
    return sum(_block_sizes(encoding, machines))


def as_table(encoding: str, vector: Array, machines: int) -> Float[Array, "machines features"]:
    """An encoded vector with a column for each of its blocks."""
    return table(jnp.split(vector, np.cumsum(_block_sizes(encoding, machines))[:-1]))
