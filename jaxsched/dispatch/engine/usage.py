"""What a fleet has used. Each machine counts its own busy time, and the sums are settled when the fleet changes."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.discipline import Served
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
    load: Any  # what the autoscaler of an llm fleet reads; None in any other fleet
    unsettled_load: Any  # its integral, likewise

    @classmethod
    def idle(cls, fleet: FleetArrays) -> "Activity":
        load = np.float32(0) if fleet.llm is not None and fleet.autoscale and fleet.autoscale.target else None
        return cls(NOUGHT, NOT_DUE, np.float32(0), NOUGHT, load, load)

    def after(self, now: Precise, served: Served) -> "Activity":
        seconds = now.minus(self.visited)
        loads = (None, None) if self.load is None else (served.load, self.unsettled_load + self.load * seconds)
        return Activity(now, now.plus(served.next_event), served.busy, self.unsettled.plus(self.busy * seconds), *loads)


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
        load = utilized
        if activity.load is not None:
            load_since_visit = activity.load * now.minus(activity.visited)
            load, activity = (
                activity.unsettled_load + load_since_visit,
                activity._replace(unsettled_load=-load_since_visit),
            )

        def over(machines: Array, rate: Any = 1) -> Array:
            return jnp.where(machines, rate, 0).sum(dtype=jnp.float32) * seconds

        used = Used(
            busy=busy.sum(),
            machine_seconds=over(paid),
            slot_seconds=over(paid, fleet.slots),
            price_seconds=over(paid, fleet.price),
            energy=over(paid & up, fleet.idle_watts) + (utilized * (fleet.busy_watts - fleet.idle_watts)).sum(),
            in_service=over(in_service),
            utilized=jnp.where(in_service, load, 0).sum(),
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
