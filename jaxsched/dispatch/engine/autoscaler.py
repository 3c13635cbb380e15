"""Which machines are wanted: by a schedule, and by a target utilization as in Kubernetes' HorizontalPodAutoscaler."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import AutoscaleArrays, ScheduleArrays, TargetArrays
from jaxsched.dispatch.engine.precision import NEVER, NOT_DUE, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NO, count, get, select, table_of
from jaxsched.dispatch.engine.usage import Used

ONE, LONG_AGO = np.int32(1), np.int32(-(2**30))  # periods
SLACK = 1e-6  # keeps rounding from moving a number across a threshold that it only meets


def _rounded_up(number: Array) -> Array:
    return jnp.ceil(number).astype(jnp.int32)


class Schedule(NamedTuple):
    step: Any  # the next one
    began: Precise  # the present round

    def moment(self, rules: ScheduleArrays) -> Precise:
        offset = get(rules.at, self.step)
        return self.began.plus(offset.value).plus(offset.residue)

    def after_step(self, rules: ScheduleArrays, now: Precise) -> "Schedule":
        return select(self.step == rules.steps, Schedule(ONE, now), self._replace(step=self.step + 1))


class Period(NamedTuple):
    """The one that is running."""

    number: Any
    end: Precise
    in_service: Precise  # machine-seconds so far
    load: Precise  # their utilization x those seconds
    recommended: Any  # [machines]: in row i, the last period that recommended more than i machines

    def recommendation(self, rules: TargetArrays, current: Array, ready: Array) -> Array:
        percent = jnp.floor(100 * self.load.value / jnp.maximum(self.in_service.value, 1e-30) + 0.001)
        ratio = percent / (100 * rules.utilization)
        needed, tolerance = ready.astype(jnp.float32) * ratio, rules.tolerance + SLACK
        waiting_suffices = (ratio > 1) & (needed <= (1 + tolerance) * current.astype(jnp.float32))
        stays = (jnp.abs(ratio - 1) <= tolerance) | (ready == 0) | (self.in_service.value <= 0) | waiting_suffices
        return jnp.where(stays, current, jnp.maximum(_rounded_up(needed - 0.001), count(self.load.value > 0)))

    def ended(self, rules: TargetArrays, current: Array, ready: Array) -> tuple["Period", Array]:
        """The next period, and the number of machines to want, when `current` are wanted and `ready` in service."""
        advice = self.recommendation(rules, current, ready)
        recommended = jnp.where(jnp.arange(len(self.recommended)) < advice, self.number, self.recommended)
        highest = count(self.number - recommended < rules.window)
        most_added = jnp.maximum(_rounded_up(current * rules.up_share * (1 - SLACK)), rules.up_machines)
        raised = jnp.minimum(advice, current + most_added)
        lowered = jnp.clip(highest, current - rules.down_machines, current)
        following = Period(self.number + 1, self.end.plus(rules.period), NOUGHT, NOUGHT, recommended)
        return following, jnp.where(advice > current, raised, lowered)


def _first(number: Array, preferred: Array, others: Array) -> Array:
    """Marks the first `number` of the `preferred` machines and, if those are too few, of the `others`."""
    rest = number - count(preferred)
    return (preferred & (preferred.cumsum(dtype=jnp.int32) <= number)) | (
        others & (others.cumsum(dtype=jnp.int32) <= rest)
    )


class Autoscaler(NamedTuple):
    wanted: Any  # [machines]
    ready: Precise  # [machines] when a starting machine will serve; NEVER for any other
    drained_by: Precise | None  # [machines] when a draining machine is stopped; NEVER for any other
    least: Any  # machines
    schedule: Schedule | None
    period: Period | None

    @classmethod
    def at_start(cls, rules: AutoscaleArrays, machines: int) -> "Autoscaler":
        wanted = jnp.arange(machines) < rules.initial
        recommended = jnp.where(wanted, 0, LONG_AGO)
        period = rules.target and Period(ONE, NOUGHT.plus(rules.target.period), NOUGHT, NOUGHT, recommended)
        never, schedule = table_of(NOT_DUE, machines), rules.schedule and Schedule(ONE, NOUGHT)
        return cls(wanted, never, None if rules.drain_limit is None else never, rules.least, schedule, period)

    @property
    def started(self) -> Array:
        """[machines] Whether a machine is wanted, and its start-up is over."""
        return self.wanted & (self.ready.value > NEVER / 2)

    def moments(self, rules: AutoscaleArrays) -> list[Precise]:
        """Of the changes to come."""
        steps = [self.schedule.moment(rules.schedule)] if self.schedule and rules.schedule else []
        return [*filter(None, (self.ready, self.drained_by, self.period and self.period.end)), *steps]

    def will_start(self, rules: AutoscaleArrays) -> Any:
        """Whether a fleet that has scaled to zero will have a machine again."""
        if rules.may_idle is None:
            return NO
        steps_on = self.schedule.moment(rules.schedule).value < NEVER / 2 if self.schedule and rules.schedule else NO
        return ~self.started.any() & (self.wanted.any() | steps_on | (rules.target is not None))

    def stopped(self, now: Precise) -> tuple["Autoscaler", Array]:
        """Marks the machines that have drained for as long as they may."""
        assert self.drained_by
        overdue = ~now.is_before(self.drained_by)
        return self._replace(drained_by=select(overdue, NOT_DUE, self.drained_by)), overdue

    def at(
        self, rules: AutoscaleArrays, now: Precise, used: Used, exists: Array, known_down: Array, waiting: Any
    ) -> "Autoscaler":
        """After the changes that are due, when the fleet has `used` so much since the last.

        While an attempt is `waiting` at the balancer, a target keeps at least one machine wanted.
        """
        wanted, ready, drained_by, least, schedule, period = self
        ready = select(now.is_before(ready), ready, NOT_DUE)
        in_service = wanted & (ready.value > NEVER / 2) & ~known_down
        if schedule and rules.schedule:
            stepped = get(rules.schedule.least, schedule.step), schedule.after_step(rules.schedule, now)
            least, schedule = select(now.is_before(schedule.moment(rules.schedule)), (least, schedule), stepped)
        desired = least
        if period and rules.target:
            period = period._replace(
                in_service=period.in_service.plus(used.in_service), load=period.load.plus(used.load)
            )
            desired = jnp.maximum(count(wanted), least)
            ended = period.ended(rules.target, desired, count(in_service))
            period, desired = select(now.is_before(period.end), (period, desired), ended)
            desired = jnp.clip(desired, jnp.maximum(least, count(waiting)), count(exists))

        more, spare = desired - count(wanted), exists & ~wanted
        added = _first(more, spare & ~known_down, spare & known_down)
        removed = _first(-more, (wanted & ~in_service)[::-1], in_service[::-1])[::-1]
        ready = select(added, now.plus(rules.startup), select(removed, NOT_DUE, ready))
        drained_by = drained_by and select(removed, now.plus(rules.drain_limit), select(added, NOT_DUE, drained_by))
        return Autoscaler((wanted | added) & ~removed, ready, drained_by, least, schedule, period)
