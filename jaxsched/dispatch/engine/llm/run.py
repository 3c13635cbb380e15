"""A run is a series of steps with the same requests and the same number of tokens. Its time has a closed form."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array


class Run(NamedTuple):
    elapsed: Any  # seconds from its start to the replica's last visit
    steps: Any  # 0 if none is under way
    first: Any  # the seconds of the first step
    growth: Any  # how much longer each step is than the one before
    prefill_seconds: Any  # the part of `first` that prefill takes
    prefill: Any  # tokens in each step
    decoding: Any  # requests

    def seconds(self, steps: Array) -> Array:
        """From the run's start to the end of that many `steps`."""
        count = steps.astype(jnp.float32)
        return count * (self.first + self.growth * (count - 1) / 2)

    def ended_by(self, seconds: Array) -> Array:
        """How many steps end within these `seconds`. The quadratic's root may be one off, which is then mended."""
        slope, seconds = self.first - self.growth / 2, jnp.maximum(seconds, 0)
        root = 2 * seconds / jnp.maximum(slope + jnp.sqrt(slope * slope + 2 * self.growth * seconds), 1e-30)
        steps = jnp.minimum(root, self.steps.astype(jnp.float32)).astype(jnp.int32)
        steps += (self.seconds(steps + 1) <= seconds).astype(jnp.int32) - (self.seconds(steps) > seconds)
        return jnp.minimum(steps, self.steps)

    def begun_before(self, seconds: Array) -> Array:
        """How many steps begin before these `seconds` have passed."""
        ended = self.ended_by(seconds)
        return jnp.minimum(ended + (self.seconds(ended) < seconds), self.steps)
