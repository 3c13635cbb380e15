"""What a policy is shown."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.tables import ZERO, get, put, table_of
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.jobs import Job


class View(NamedTuple):
    """Which parts of the observation an engine works out. The others are shown as 0."""

    tracks_jobs: bool  # without it, counts and responses are None instead
    backlogs: bool
    counts: bool
    responses: bool


class Finished(NamedTuple):
    """[machines] The jobs that finished since the last decision: how many, and their responses' sum and peak."""

    jobs: Any
    total: Any
    peak: Any

    @classmethod
    def none(cls, fleet: FleetArrays) -> "Finished":
        return table_of(cls(ZERO, np.float32(0), np.float32(0)), fleet.width)

    def joined(self, other: "Finished") -> "Finished":
        return Finished(self.jobs + other.jobs, self.total + other.total, jnp.maximum(self.peak, other.peak))

    def with_one(self, machine: Array, response: Array) -> "Finished":
        return put(self, machine, get(self, machine).joined(Finished(1, response, response)))


def observation(
    fleet: FleetArrays, view: View, job: Job, backlog: Array, unfinished: Array | None, finished: Finished | None
) -> Observation:
    """With every machine usable that is not padding."""
    length = job.length if job.estimate is None else job.estimate
    seen = Observation(
        length=length,
        deadline=job.deadline,
        type=job.type,
        gap=job.gap,
        machines=jnp.asarray(fleet.size),
        backlog=backlog,
        execution=length * get(fleet.pace, job.type),
        match=get(fleet.match, job.type),
        speed=jnp.asarray(fleet.speed),
        slots=jnp.asarray(fleet.slots),
        tiebreak=jnp.arange(fleet.width, dtype=jnp.int32),
        usable=jnp.asarray(fleet.slots) > 0,
        idle_watts=jnp.asarray(fleet.idle_watts),
        busy_watts=jnp.asarray(fleet.busy_watts),
    )
    if not view.tracks_jobs:
        return seen
    jobs, total, peak = finished or Finished.none(fleet)
    return seen._replace(
        unfinished=jnp.zeros_like(jobs) if unfinished is None else unfinished,
        finished=jobs,
        mean_response=total / jnp.maximum(jobs, 1).astype(jnp.float32),
        peak_response=peak,
    )
