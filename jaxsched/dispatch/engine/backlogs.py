"""When each slot falls free, if a machine serves its jobs in order of arrival (AIRL, Eq. 1-4)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.precision import NEVER, Precise
from jaxsched.dispatch.engine.tables import get, select
from jaxsched.dispatch.workloads.jobs import Job

NO_JOB = np.float32(-1)  # in place of a response


def pace(fleet: FleetArrays, job: Job, machine: Array) -> Array:
    """Seconds of execution for each unit of the job's length."""
    return get(get(fleet.pace, job.type), machine)


def _later(one: Precise, other: Precise) -> Precise:
    return select(one.is_before(other), other, one)


class Slots(NamedTuple):
    """Arrays are [machines, slots], or [slots] for one machine. A machine's slots are in the order of `free`."""

    free: Precise  # NEVER for a slot that does not exist
    believed: Precise | None  # `free` as the estimates of the lengths have it
    response: Any  # of the slot's last job, or NO_JOB once that has been reported; None if none is

    @classmethod
    def idle(cls, fleet: FleetArrays, slots: int, estimates: bool, responses: bool) -> "Slots":
        exists = jnp.arange(slots)[None] < jnp.asarray(fleet.slots)[:, None]
        free = Precise(jnp.where(exists, 0, np.float32(NEVER)), jnp.zeros(exists.shape, jnp.float32))
        return cls(free, free if estimates else None, jnp.full(exists.shape, NO_JOB) if responses else None)

    def first(self) -> "Slots":
        """The slot that falls free first."""
        return jax.tree.map(lambda array: array[..., 0], self)

    def backlog(self, now: Precise) -> Array:
        """Seconds until a slot is free, as a balancer sees it: it knows whether one is busy, but not for how long."""
        if self.believed is None:
            return self.first().free.minus(now)
        actual = self.free.minus(now)
        return jnp.where(actual > 0, jnp.maximum(self.believed.minus(now), 1e-20), actual).min(axis=-1)

    def running(self, now: Precise) -> Array:
        return jnp.sum(now.is_before(self.free) & (self.free.value < NEVER / 2), axis=-1, dtype=jnp.int32)

    def free_by(self, moment: Precise) -> "Slots":
        """With all slots free at `moment` at the latest."""
        late = moment.is_before(self.free) & (self.free.value < NEVER / 2)
        return self._replace(free=select(late, moment, self.free))

    def with_job(self, now: Precise, job: Job, pace: Array, response: Any = None) -> "Slots":
        """One machine's slots, after a job has taken the first of them to fall free."""
        first = self.first()
        believed = first.believed and select(now.is_before(first.free), _later(first.believed, now), now)
        taken = Slots(
            _later(first.free, now).plus(job.length * pace),
            believed and believed.plus(job.estimate * pace),  # type: ignore[operator]
            None if self.response is None else response,
        )
        others = jax.tree.map(lambda array: array[1:], self)
        place = jnp.sum(~taken.free.is_before(others.free), dtype=jnp.int32)
        index = jnp.arange(len(self.free.value), dtype=jnp.int32)

        def insert(array: Array, value: Array) -> Array:
            if len(array) == 1:
                return value[None]
            moved_up = jnp.concatenate([array[1:], value[None]])
            return jnp.where(index < place, moved_up, jnp.where(index == place, value, array))

        return jax.tree.map(insert, self, taken)
