"""The disciplines "shared" and "fifo": n running jobs each advance at min(1, slots / n).

They differ only in how many jobs may run. A machine counts the service that each running job has had, and a job ends
when that count reaches its own mark. The marks are in a heap, so no event touches the other jobs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.backlogs import pace
from jaxsched.dispatch.engine.discipline import Served, Visit
from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.precision import NEVER, NOUGHT, Precise
from jaxsched.dispatch.engine.tables import NONE, ZERO, get, put, row_if, select, table_of, when
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.jobs import Job


class Load(NamedTuple):
    """Of one machine."""

    running: Any  # jobs
    service: Precise  # seconds at full speed that a job would have had since the machine was last idle
    first_done: Any  # the root of its heap


class Running(NamedTuple):
    load: Load  # [machines]
    marks: Heaps  # the machine's `service` at which each running job ends


IDLE = Load(ZERO, NOUGHT, NONE)


class Visited(NamedTuple):
    """One machine during a visit."""

    running: Any
    service: Precise
    marks: Heaps
    first_done: Node


def _slowdown(running: Array, slots: Array) -> Array:
    return jnp.maximum(running, slots).astype(jnp.float32) / slots.astype(jnp.float32)


def _caught_up(fleet: FleetArrays, state: Running, visit: Visit) -> Visited:
    running, service, first_done = get(state.load, visit.machine)
    slots = get(fleet.slots, visit.machine)
    service = service.plus(
        visit.elapsed * (slots.astype(jnp.float32) / jnp.maximum(running, slots).astype(jnp.float32))
    )
    return Visited(running, select(running > 0, service, NOUGHT), state.marks, state.marks.node(first_done))


def _has_room(fleet: FleetArrays, here: Visited, visit: Visit) -> Any:
    return fleet.most_running is None or here.running < get(fleet.most_running, visit.machine)


def _start(fleet: FleetArrays, here: Visited, visit: Visit) -> Visited:
    mark = here.service.plus(visit.job.length * pace(fleet, visit.job, visit.machine))
    return Visited(here.running + 1, here.service, *here.marks.push(here.first_done.row, Node(visit.row, mark)))


def _stopped(here: Visited, marks: Heaps, first_done: Node) -> Visited:
    return Visited(here.running - 1, here.service, marks, first_done)


def _visited(fleet: FleetArrays, state: Running, visit: Visit, here: Visited) -> tuple[Running, Served]:
    (running, service, marks, first_done), slots = here, get(fleet.slots, visit.machine)
    remaining = jnp.maximum(first_done.key.minus(service), 0) * _slowdown(running, slots)
    served = Served(jnp.where(running > 0, remaining, NEVER), jnp.minimum(running, slots).astype(jnp.float32))
    return Running(put(state.load, visit.machine, Load(running, service, first_done.row)), marks), served


@dataclass(frozen=True)
class Cores:
    """A `Discipline`."""

    def init(self, fleet: FleetArrays, capacity: int) -> Running:
        return Running(table_of(IDLE, fleet.width), Heaps.empty(capacity, NOUGHT, fleet.client_timeout is not None))

    def fits(self, fleet: FleetArrays, job: Job) -> None:
        return None

    def join(self, fleet: FleetArrays, state: Running, visit: Visit) -> tuple[Running, Served]:
        here = _caught_up(fleet, state, visit)
        starts = _has_room(fleet, here, visit)
        state, served = _visited(fleet, state, visit, when(starts, lambda here: _start(fleet, here, visit), here))
        return state, served._replace(started=starts)

    def serve(self, fleet: FleetArrays, state: Running, visit: Visit) -> tuple[Running, Served]:
        here = _caught_up(fleet, state, visit)
        first = here.first_done.row
        # After a cancellation the event only fills the free slot.
        waits = fleet.most_running is not None and visit.row >= 0
        finishes = waits is False or ~(waits & _has_room(fleet, here, visit))
        here = when(finishes, lambda here: _stopped(here, *here.marks.pop(first)), here)
        state, served = _visited(fleet, state, visit, when(waits, lambda here: _start(fleet, here, visit), here))
        return state, served._replace(started=waits, finished=row_if(finishes, first))

    def leave(
        self, fleet: FleetArrays, state: Running, visit: Visit, started: Array, queued: Array
    ) -> tuple[Running, Served]:
        def stop(here: Visited) -> Visited:
            return _stopped(here, *here.marks.remove(here.first_done.row, visit.row))

        cancelled = fleet.client_timeout is not None and started
        state, served = _visited(fleet, state, visit, when(cancelled, stop, _caught_up(fleet, state, visit)))
        return state, served._replace(next_event=jnp.where(started & queued, 0, served.next_event))

    def crash(self, fleet: FleetArrays, state: Running, machine: Array) -> Running:
        return state._replace(load=put(state.load, machine, IDLE))

    def observe(self, fleet: FleetArrays, state: Running, elapsed: Array, job: Job, seen: Observation) -> Observation:
        return seen

    def totals(self, state: Running) -> dict[str, Any]:
        return {}
