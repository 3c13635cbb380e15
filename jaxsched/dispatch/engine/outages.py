"""Machines that go down and come back, and what the balancer knows of that."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import OutageArrays
from jaxsched.dispatch.engine.precision import NEVER, NOT_DUE, Precise
from jaxsched.dispatch.engine.tables import NONE, first_marked, get, put, select, table_of
from jaxsched.runtime import draws


class Spells(NamedTuple):
    """Random times up and down, in turns."""

    key: draws.Words
    number: Any  # [machines] of the present spell; even while the machine is up
    end: Precise  # [machines]

    @classmethod
    def in_the_long_run(cls, rules: OutageArrays, key: draws.Words) -> "Spells":
        """A machine is down with the chance that it is so at any later time. A spell's rest is as long as a new one."""
        length, chance = draws.threefry(key, jnp.arange(len(rules.mtbf), dtype=jnp.int32), 0)
        down = draws.uniform(chance) * (rules.mtbf + rules.mttr) < rules.mttr
        end = jnp.where(
            rules.mtbf < NEVER / 2, jnp.where(down, rules.mttr, rules.mtbf) * draws.exponential(length), NEVER
        )
        return cls(key, down.astype(jnp.int32), Precise(end, jnp.zeros_like(end)))

    def at(self, rules: OutageArrays, now: Precise) -> "Spells":
        """With the next spell of the first machine whose own is over."""
        machine = first_marked(~now.is_before(self.end))
        number = get(self.number, machine) + 1
        mean = jnp.where(number & 1, get(rules.mttr, machine), get(rules.mtbf, machine))
        end = now.plus(mean * draws.exponential(draws.threefry(self.key, machine, number)[0]))
        return Spells(self.key, *put((self.number, self.end), machine, (number, end)))


class Outages(NamedTuple):
    """Arrays are [machines]."""

    edges_passed: Any  # of its scheduled outages; odd during one
    next_edge: Precise
    spells: Spells | None
    down: Any
    known_down: Any
    notice: Precise  # when the balancer will learn the truth
    failing: Any  # whether the machine's attempts must fail now
    first_failing: Any  # a machine, or NONE

    @classmethod
    def at_start(cls, rules: OutageArrays, machines: int, key: draws.Words) -> "Outages":
        no, none, never = jnp.zeros(machines, bool), jnp.zeros(machines, jnp.int32), table_of(NOT_DUE, machines)
        spells = None if rules.mtbf is None else Spells.in_the_long_run(rules, key)
        down = spells.number == 1 if spells else no
        return cls(none, _edges(rules, none), spells, down, down, never, no, NONE)

    def moments(self) -> list[Precise]:
        """Of the changes to come."""
        return [self.next_edge, self.notice, *([self.spells.end] if self.spells else [])]

    def at(self, rules: OutageArrays, now: Precise, held: Array) -> "Outages":
        """After the changes that are due, when the machines hold so many attempts."""
        passed = self.edges_passed + ~now.is_before(self.next_edge)
        spells = self.spells and self.spells.at(rules, now)
        down = (passed | spells.number if spells else passed) & 1 == 1
        changed = down != self.down
        notice = select(changed, now.plus(rules.detection_delay), self.notice)
        noticed = (down != self.known_down) & ~now.is_before(notice)
        known_down = jnp.where(noticed, down, self.known_down)
        notice = select(down != known_down, notice, NOT_DUE)
        after = Outages(passed, _edges(rules, passed), spells, down, known_down, notice, self.failing, NONE)
        return after.with_failing(self.failing | (changed & ~(down & rules.silent)) | (noticed & down), held)

    def with_failing(self, failing: Array, held: Array) -> "Outages":
        return self._replace(failing=failing & (held > 0), first_failing=first_marked(failing & (held > 0)))

    def is_dead(self, machine: Array) -> Array:
        """Whether the machine has forgotten the attempts that it holds."""
        return get(self.down, machine) | get(self.failing, machine)


def _edges(rules: OutageArrays, passed: Array) -> Precise:
    """[machines] The next moment at which a scheduled outage begins or ends."""
    if rules.scheduled is None:
        return table_of(NOT_DUE, len(passed))
    edges, first_edge = rules.scheduled
    return jax.tree.map(lambda array: jnp.take(array, first_edge + passed, mode="clip"), edges)
