"""Outlier detection as in Envoy: the balancer passes over a machine for a while after several failures in a row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import EjectionArrays
from jaxsched.dispatch.engine.precision import NEVER, NOT_DUE, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import ZERO, count, get, put, row_if, select, table_of


class Ejection(NamedTuple):
    """Arrays are [machines]."""

    failures: Any  # in a row
    multiplier: Any  # of the time for which it is ejected
    until: Precise  # the first sweep from then on takes it back; NEVER if it is not ejected
    next_sweep: Precise

    @classmethod
    def none(cls, rules: EjectionArrays, machines: int) -> "Ejection":
        return cls(*table_of((ZERO, ZERO, NOT_DUE), machines), NOUGHT.plus(rules.interval))

    @property
    def ejected(self) -> Array:
        return self.until.value < NEVER / 2

    def counted(self, rules: EjectionArrays, machine: Array, failed: Array) -> tuple["Ejection", Array]:
        """After an attempt has ended on `machine`, and whether that makes it an outlier."""
        failures = jnp.where(failed, get(self.failures, machine) + 1, 0)
        is_outlier = (machine >= 0) & (failures >= rules.after)
        return self._replace(failures=put(self.failures, machine, jnp.where(is_outlier, 0, failures))), is_outlier

    def with_outlier(self, rules: EjectionArrays, machine: Array, now: Precise, started: Array) -> "Ejection":
        """Eject the machine, unless too many of the `started` ones would then be out."""
        within_limit = 100 * (count(self.ejected & started) + 1) <= rules.most_percent * count(started)
        multiplier = get(self.multiplier, machine)
        multiplier += count(rules.seconds * multiplier < rules.most_seconds + rules.seconds)
        until = now.plus(jnp.minimum(rules.seconds * multiplier, rules.most_seconds))
        machine = row_if(within_limit & ~get(self.ejected, machine), machine)
        return self._replace(
            multiplier=put(self.multiplier, machine, multiplier), until=put(self.until, machine, until)
        )

    def swept(self, rules: EjectionArrays, now: Precise) -> "Ejection":
        returns = ~now.is_before(self.until)
        return Ejection(
            jnp.where(returns, 0, self.failures),
            jnp.where(self.ejected, self.multiplier, jnp.maximum(self.multiplier - 1, 0)),
            select(returns, NOT_DUE, self.until),
            self.next_sweep.plus(rules.interval),
        )
