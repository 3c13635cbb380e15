"""Jobs as data, and what every source of them offers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.workloads.graphs import Graphs
from jaxsched.dispatch.workloads.prefixes import PrefixTree
from jaxsched.runtime import draws

STEPS = 1024  # jobs of a stream that the host draws at once


def power_of_two(least: float) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(int(np.ceil(least)) - 1, 0).bit_length()


class Job(NamedTuple):
    """One job, or many with axes [steps, streams]. A field that all streams share may have length 1 on that axis."""

    gap: Array  # seconds since the last arrival: absolute times would not survive float32
    length: Array  # seconds on a matching machine of speed 1
    type: Array  # an index into the source's `types`
    deadline: Array  # seconds from arrival; infinite for none
    estimate: Array | None = None  # the length that policies are told, when that is not the true one
    # A request to a language model has these in place of a length. The counts are at least 1.
    input_tokens: Array | None = None
    output_tokens: Array | None = None
    prefix: Array | None = None  # a node of the source's `sharing`; None if no two prompts begin alike
    graph: Array | None = None  # an index into the source's `graphs`, if it has them


class Source(Protocol):
    """Streams of jobs: a generated workload or a trace."""

    @property
    def jobs(self) -> int: ...

    @property
    def types(self) -> Sequence[str]: ...

    @property
    def has_deadline(self) -> bool: ...

    @property
    def has_tokens(self) -> bool:
        """Whether the jobs are requests to a language model, which have tokens and a length of 0."""

    @property
    def sharing(self) -> PrefixTree | None:
        """How their prompts share prefixes, if they do."""

    @property
    def graphs(self) -> Graphs | None:
        """The tasks of the jobs, if those are wide, have estimates or have several."""

    @property
    def concurrency(self) -> int | None:
        """The clients of a closed loop, each of which sends its next job when its last has ended."""

    def demand(self) -> np.ndarray:
        """Length arriving a second, for each type."""

    def draw(self, seed: int, streams: np.ndarray, start: int, steps: int) -> Job:
        """Jobs `start` to `start + steps` of these streams. Steps past the last job have no gap and no length."""


class JobFields(NamedTuple):
    """Which of a job's optional fields a run has."""

    estimates: bool
    tokens: bool
    prefixes: bool
    graphs: bool = False

    def blank(self) -> Job:
        real, whole = jnp.float32(0), jnp.int32(0)
        tokens, prefix = whole if self.tokens else None, whole if self.prefixes else None
        graph = whole if self.graphs else None
        return Job(real, real, whole, real, real if self.estimates else None, tokens, tokens, prefix, graph)


def estimate_factor(bits: Array, error: ArrayLike) -> Array:
    """Log-normal, with the mean 1 and the log deviation `error`."""
    return jnp.exp(error * draws.normal(bits) - error * error / 2)


def with_estimate(job: Job, error: ArrayLike, seed: ArrayLike, stream: ArrayLike, index: ArrayLike) -> Job:
    """Add a length estimate that is right on average, and off by a log-normal factor of log deviation `error`."""
    bits = draws.threefry(draws.purpose_key(seed, "estimate"), stream, index)[0]
    return job._replace(estimate=job.length * estimate_factor(bits, error))
