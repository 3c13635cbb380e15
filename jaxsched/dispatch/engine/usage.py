"""What a fleet has used. Each machine counts its own busy time, and the sums are settled when the fleet changes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.tables import ZERO, put
from jaxsched.dispatch.precision import NEVER, NOT_DUE, NOUGHT, Precise

MOST_SAMPLES = 1024
SAMPLED = ("moment", "paid", "in_service", "busy", "jobs", "attempts")


class Activity(NamedTuple):
    """A machine as its last visit left it."""

    visited: Precise
    due: Precise  # its own next event
    busy: Any  # slots
    unsettled: Precise  # busy slot-seconds up to the visit that are not in `Usage` yet

    def after(self, now: Precise, next_event: Any, busy: Any) -> "Activity":
        return Activity(now, now.plus(next_event), busy, self.unsettled.plus(self.busy * now.minus(self.visited)))


IDLE = Activity(NOUGHT, NOT_DUE, np.float32(0), NOUGHT)


class Used(NamedTuple):
    busy: Any  # slot-seconds
    machine_seconds: Any  # that are paid for, like the next two
    slot_seconds: Any
    price_seconds: Any
    energy: Any  # joules
    in_service: Any  # machine-seconds
    utilized: Any  # the same, each weighted by its machine's utilization


class Usage(NamedTuple):
    settled: Precise  # when
    totals: Precise  # [the fields of `Used`]
    sampled: Any  # how often
    samples: Any  # [MOST_SAMPLES, SAMPLED] sums from the start, or None

    @classmethod
    def none(cls, fleet: FleetArrays) -> "Usage":
        samples = None if fleet.sample_every is None else jnp.zeros((MOST_SAMPLES, len(SAMPLED)), jnp.float32)
        return cls(NOUGHT, Precise.full(len(Used._fields)), ZERO, samples)

    def settle(
        self, fleet: FleetArrays, now: Precise, activity: Activity, paid: Array, in_service: Array, up: Any
    ) -> tuple["Usage", Activity, Used]:
        """Add and return what was used until `now`, while the marked machines were paid for, in service and up."""
        seconds, since_visit = now.minus(self.settled), activity.busy * now.minus(activity.visited)
        busy = activity.unsettled.plus(since_visit).value
        utilized = busy / jnp.maximum(fleet.slots, 1).astype(jnp.float32)

        def over(machines: Array, rate: Any = 1) -> Array:
            return jnp.where(machines, rate, 0).sum(dtype=jnp.float32) * seconds

        used = Used(
            busy=busy.sum(),
            machine_seconds=over(paid),
            slot_seconds=over(paid, fleet.slots),
            price_seconds=over(paid, fleet.price),
            energy=over(paid & up, fleet.idle_watts) + (utilized * (fleet.busy_watts - fleet.idle_watts)).sum(),
            in_service=over(in_service),
            utilized=jnp.where(in_service, utilized, 0).sum(),
        )
        activity = activity._replace(unsettled=Precise(-since_visit, jnp.zeros_like(since_visit)))
        return self._replace(settled=now, totals=self.totals.plus(jnp.stack(used))), activity, used

    def next_sample(self, fleet: FleetArrays, stream: Array) -> Precise:
        moment = self.sampled.astype(jnp.float32) * fleet.sample_every
        return Precise(jnp.where((stream == 0) & (self.sampled < MOST_SAMPLES), moment, NEVER), np.float32(0))

    def figures(self, jobs: Array, attempts: Array) -> Array:
        """[SAMPLED]"""
        used = Used(*self.totals.value)
        figures = self.settled.value, used.machine_seconds, used.in_service, used.utilized, jobs, attempts
        return jnp.stack([figure.astype(jnp.float32) for figure in figures])

    def with_sample(self, figures: Array) -> "Usage":
        return self._replace(sampled=self.sampled + 1, samples=put(self.samples, self.sampled, figures))
