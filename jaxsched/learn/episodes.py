"""The jobs that learners train on. None of them is in a stream that `compare` scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engines.choice import engine_for, most_held
from jaxsched.dispatch.engines.engine import COMPLETED, Outcome
from jaxsched.dispatch.machines import fleet_arrays, per_machine
from jaxsched.dispatch.model.checks import MAX_HELD_JOBS, MAX_STREAMS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.workloads.generated import Workload, draw_jobs
from jaxsched.dispatch.workloads.jobs import Job, power_of_two, with_estimates
from jaxsched.dispatch.workloads.trace import Trace, looped
from jaxsched.errors import InputError
from jaxsched.learn.learner import stack
from jaxsched.learn.rewards import Reward, seconds_alone

LEAST_ROOM, ROOM_PER_BUSY_SLOT = 256, 4


class Setting(NamedTuple):
    """What an agent trains on."""

    source: Workload | Trace
    fleet: Fleet
    estimate_error: float = 0.0
    reward: Reward | None = None  # the user's own, in place of the agent's
    room: int | None = None  # attempts that a stream of the event engine can hold; by default, `usual_room`

    def engine(self, episode_jobs: int | None = None, policy: Policy | None = None, tracks_jobs: bool = False) -> Any:
        room = (self.room or usual_room(self)) if self.fleet.needs_events else None
        shown = {"estimate_error": self.estimate_error, "policy": policy, "tracks_jobs": tracks_jobs}
        return engine_for(self.source, self.fleet, episode_jobs=episode_jobs, room=room, **shown)  # type: ignore[arg-type]

    def check(self) -> None:
        check_number("estimate_error", self.estimate_error, 0, 3)
        if self.room is not None:
            check_number("room", self.room, 1, MAX_HELD_JOBS, whole=True)
        engine_for(self.source, self.fleet)  # refuses jobs that the fleet cannot serve


def usual_room(setting: Setting) -> int:
    """Several times the jobs that run at once on average. Each event takes time in proportion to the room."""
    source, fleet = setting.source, setting.fleet
    rate = source.jobs / max(source.arrival[-1], 1e-9) if isinstance(source, Trace) else source.rate
    busy = min(rate * float(time_unit(setting)), per_machine(fleet, "slots").sum())
    wanted = max(ROOM_PER_BUSY_SLOT * busy, LEAST_ROOM)
    return power_of_two(min(wanted, most_held(fleet, MAX_HELD_JOBS), MAX_HELD_JOBS))


def only_setting(settings: Sequence[Setting]) -> Setting:
    if len(settings) > 1:
        raise InputError("this agent learns one fleet and workload; only the scorer and the balancer train on several")
    return settings[0]


def training_streams(numbers: Any) -> Any:
    """The streams that have these numbers, which may be negative, among those for training."""
    return (numbers + 2 * MAX_STREAMS).astype(np.int32)


def episode(setting: Setting, seed: Any, numbers: np.ndarray, steps: int) -> Job:
    """Jobs [steps, numbers] of these training streams of a uint32 seed. A trace loops from a random job."""
    source, streams = setting.source, training_streams(numbers)
    if isinstance(source, Trace):
        places = np.array([np.random.default_rng([seed, stream]).integers(source.jobs) for stream in streams])
        jobs = looped(source, places[None] + np.arange(steps)[:, None])
    else:
        jobs = draw_jobs(source, source.rates(), seed, streams, np.int32(0), steps)
    if setting.estimate_error:
        jobs = with_estimates(jobs, np.float32(setting.estimate_error), seed, streams, np.int32(0))
    return jobs


def episodes(setting: Setting, seeds: np.ndarray, numbers: np.ndarray, steps: int) -> Job:
    """`episode` for each seed, along a first axis."""
    if len(seeds) > 1 and isinstance(setting.source, Workload):
        return jax.vmap(lambda seed: episode(setting, seed, numbers, steps))(seeds)
    return stack([episode(setting, seed, numbers, steps) for seed in seeds])


def success_and_response(outcomes: Outcome, deadline: Array, axis: int | None = None) -> tuple[Array, Array]:
    """The share of jobs that met their deadline, and the mean response of those that completed."""
    completed = None if outcomes.status is None else outcomes.status == COMPLETED
    return outcomes.succeeded(deadline).mean(axis, np.float32), outcomes.response.mean(axis, where=completed)


def time_unit(setting: Setting) -> np.float32:
    """A typical job's seconds on a typical machine."""
    source, length = setting.source, setting.source.mean_length
    if source.input_tokens is not None and source.output_tokens is not None:
        tokens = np.mean(source.input_tokens), np.mean(source.output_tokens)
        length = seconds_alone(fleet_arrays(setting.fleet, source.types), *tokens).item()
    return np.float32(max(length, 1e-9) / per_machine(setting.fleet, "speed").mean())
