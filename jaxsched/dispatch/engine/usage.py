"""What a fleet has used. Each visit adds a machine's work, and the sums are settled when the fleet changes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.discipline import Served
from jaxsched.dispatch.engine.precision import NEVER, NOT_DUE, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import ZERO, get, put

MOST_SAMPLES = 1024
SAMPLED = ("moment", "paid", "in_service", "busy", "jobs", "attempts")


class Activity(NamedTuple):
    """A machine as its last visit left it."""

    visited: Precise
    due: Precise  # its own next event
    busy: Any  # slots
    load: Any  # what the autoscaler of an llm fleet reads; None in any other fleet

    @classmethod
    def idle(cls, fleet: FleetArrays) -> "Activity":
        load = np.float32(0) if fleet.llm is not None and fleet.autoscale and fleet.autoscale.target else None
        return cls(NOUGHT, NOT_DUE, np.float32(0), load)

    def after(self, now: Precise, served: Served) -> "Activity":
        return Activity(now, now.plus(served.next_event), served.busy, None if self.load is None else served.load)


class Work(NamedTuple):
    """What machines have done. A sum that nothing reads is None."""

    busy: Any  # slot-seconds
    energy: Any  # joules beyond those of idle machines
    utilized: Any  # machine-seconds in service, each weighted by its share of busy slots
    load: Any  # the same, weighted by what the autoscaler reads

    @classmethod
    def of(
        cls, fleet: FleetArrays, own: Callable[[Any], Any], activity: Activity, in_service: Any, seconds: Any
    ) -> "Work":
        """Of the machines that `own` picks from the fleet's arrays, which have been so active for these `seconds`."""
        busy, energy, utilized, load = activity.busy * seconds, None, None, None
        share = busy / jnp.maximum(own(fleet.slots), 1).astype(jnp.float32)
        if fleet.has_watts is not None:
            energy = share * (own(fleet.busy_watts) - own(fleet.idle_watts))
        if fleet.sample_every is not None:
            utilized = jnp.where(own(in_service), share, 0)
        if target := fleet.autoscale and fleet.autoscale.target:
            load = busy / own(target.requested) if activity.load is None else activity.load * seconds
            load = jnp.where(own(in_service), load, 0)
        return cls(busy, energy, utilized, load)


class Used(NamedTuple):
    """What the fleet has used: `Work`, with the energy of idle machines too, and the time that it has run."""

    busy: Any
    energy: Any
    utilized: Any
    load: Any
    in_service: Any  # machine-seconds
    machine_seconds: Any  # that are paid for, like the next two
    slot_seconds: Any
    price_seconds: Any


def _is_sum(node: Any) -> bool:
    return isinstance(node, Precise)


class Usage(NamedTuple):
    settled: Precise  # when
    totals: Precise  # [the fields of `Used`] until then
    work: Work  # since then, up to each machine's last visit
    sampled: Any  # how often
    samples: Any  # [MOST_SAMPLES, SAMPLED] sums from the start, or None

    @classmethod
    def none(cls, fleet: FleetArrays) -> "Usage":
        samples = None if fleet.sample_every is None else jnp.zeros((MOST_SAMPLES, len(SAMPLED)), jnp.float32)
        work = Work.of(fleet, lambda array: array, Activity.idle(fleet), True, 0)
        return cls(NOUGHT, Precise.full(len(Used._fields)), jax.tree.map(lambda _: NOUGHT, work), ZERO, samples)

    def _unsettled(self, fleet: FleetArrays, now: Precise, activity: Activity) -> Array:
        seconds = now.minus(activity.visited)
        return jnp.minimum(seconds, now.minus(self.settled)) if fleet.changes else seconds

    def with_visit(
        self, fleet: FleetArrays, now: Precise, machine: Array, before: Activity, in_service: Array
    ) -> "Usage":
        more = Work.of(
            fleet, lambda array: get(array, machine), before, in_service, self._unsettled(fleet, now, before)
        )
        return self._replace(work=jax.tree.map(Precise.summed, self.work, more, is_leaf=_is_sum))

    def settle(
        self, fleet: FleetArrays, now: Precise, activity: Activity, paid: Array, in_service: Array, up: Any
    ) -> tuple["Usage", Used]:
        """Add and return what was used until `now`, while the marked machines were paid for, in service and up."""
        rest = Work.of(fleet, lambda array: array, activity, in_service, self._unsettled(fleet, now, activity))
        work = jax.tree.map(lambda total, more: total.value + more.sum(), self.work, rest, is_leaf=_is_sum)
        busy, energy, utilized, load = (jnp.float32(0) if total is None else total for total in work)

        def over(machines: Array, rate: Any = 1) -> Array:
            return jnp.where(machines, rate, 0).sum(dtype=jnp.float32) * now.minus(self.settled)

        times = over(in_service), over(paid), over(paid, fleet.slots), over(paid, fleet.price)
        used = Used(busy, energy + over(paid & up, fleet.idle_watts), utilized, load, *times)
        none = jax.tree.map(jnp.zeros_like, self.work)
        return self._replace(settled=now, totals=self.totals.plus(jnp.stack(used)), work=none), used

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
