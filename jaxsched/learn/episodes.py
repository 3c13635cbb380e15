"""What a learner trains on: a fleet, and jobs that are in no stream that `compare` scores."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import fleet_arrays
from jaxsched.dispatch.engine.choice import engine_for
from jaxsched.dispatch.model.checks import MAX_STREAMS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.generated import Workload, draw_job
from jaxsched.dispatch.workloads.jobs import Job, with_estimate
from jaxsched.dispatch.workloads.trace import Trace, looped
from jaxsched.errors import InputError
from jaxsched.learn.rewards import REWARDS, Reward, seconds_alone
from jaxsched.learn.simulator import Simulator

FIRST_BUFFER = 256  # jobs that a stream can hold at first
# Passes over a table of jobs. Without a limit, a fleet that is down for good would lose jobs for ever with no decision.
MOST_REPEATS = 64


class Setting(NamedTuple):
    source: Workload | Trace
    fleet: Fleet
    estimate_error: float = 0.0
    reward: Reward | None = None  # the user's own, in place of the agent's

    def simulator(
        self,
        reward: str | Reward | None,
        tracks_jobs: bool = False,
        held: int = FIRST_BUFFER,
        width: int | None = None,
        backlogs: bool = True,
    ) -> Simulator:
        """A simulator that holds up to `held` jobs at once, on a fleet padded to `width` machines.

        It is faster without `backlogs`, which the observation then lacks.
        """
        source, fleet = self.source, self.fleet
        reads = [name for name in Observation._fields if backlogs or name != "backlog"]
        estimates = self.estimate_error > 0
        engine = engine_for(source, fleet, held=held, estimates=estimates, tracks_jobs=tracks_jobs, reads=reads)
        function = REWARDS[reward] if isinstance(reward, str) else reward
        arrays = fleet_arrays(fleet, source, width)
        return Simulator(engine, fleet.needs_events, arrays, function and Partial(function))

    def check(self) -> None:
        check_number("estimate_error", self.estimate_error, 0, 3)
        if self.source.concurrency:
            raise InputError("training takes jobs that arrive at a rate; a --concurrency is for compare and size")
        self.simulator(None)  # refuses jobs that the fleet cannot serve

    def time_unit(self) -> np.float32:
        """A typical job's seconds on a typical machine."""
        source, arrays = self.source, fleet_arrays(self.fleet, self.source)
        length = source.mean_length
        if source.input_tokens is not None and source.output_tokens is not None:
            length = seconds_alone(arrays, np.mean(source.input_tokens), np.mean(source.output_tokens)).item()
        return np.float32(max(length, 1e-9) / arrays.speed.mean(dtype=float))


def only_setting(settings: Sequence[Setting]) -> Setting:
    if len(settings) > 1:
        raise InputError("this agent learns one fleet and workload; only the scorer and the balancer train on several")
    return settings[0]


def training_streams(numbers: Any) -> Any:
    """Stream numbers that `compare` never uses. Negative `numbers` are for held-out streams."""
    return (numbers + 2 * MAX_STREAMS).astype(np.int32)


@partial(jax.jit, static_argnums=(1, 4))
def _drawn(rates: Any, law: Any, seed: Any, streams: Array, count: int) -> Job:
    of_streams = jax.vmap(partial(draw_job, rates, law, seed), (0, None))
    return jax.vmap(of_streams, (None, 0))(streams, jnp.arange(count, dtype=jnp.int32))


@jax.jit
def _estimated(jobs: Job, error: Any, seed: Any, streams: Array) -> Job:
    of_streams = jax.vmap(with_estimate, (0, None, None, 0, None))
    numbers = jnp.arange(len(jobs.gap), dtype=jnp.int32)
    return jax.vmap(of_streams, (0, None, None, None, 0))(jobs, error, seed, streams, numbers)


def job_table(setting: Setting, seed: Any, numbers: np.ndarray, count: int) -> Job:
    """The first jobs [count, streams] of these training streams of a seed. A trace loops from a random job."""
    source, streams, seed = setting.source, training_streams(numbers), np.uint32(seed)
    if isinstance(source, Trace):
        places = np.array([np.random.default_rng([seed, stream]).integers(source.jobs) for stream in streams])
        jobs = looped(source, places[None] + np.arange(count)[:, None])
    else:
        jobs = _drawn(source.rates(), source.law, seed, streams, count)
    return _estimated(jobs, np.float32(setting.estimate_error), seed, streams) if setting.estimate_error else jobs


def from_table(jobs: Job, column: Any, number: Array, repeats: int = MOST_REPEATS) -> Job:
    """Job `number` of one stream of a `job_table`.

    A job that is lost at the balancer takes no decision, so a learner that makes a fixed number of decisions may need
    more jobs than the table has, and then goes through them again.
    """
    count = len(jobs.gap)
    job = jax.tree.map(lambda field: jnp.asarray(field)[jax.lax.rem(number, np.int32(count)), column], jobs)
    return job._replace(gap=jnp.where(number < repeats * count, job.gap, np.float32(np.inf)))  # type: ignore[no-any-return]
