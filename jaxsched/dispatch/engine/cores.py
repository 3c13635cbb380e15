"""The disciplines "shared" and "fifo": n running jobs each advance at min(1, slots / n).

They differ only in how many jobs may run. A machine counts the service that each running job has had, and a job ends
when that count reaches its own mark. The marks are in a heap, so no event touches the other jobs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.discipline import Served, Visit
from jaxsched.dispatch.engine.heap import Heaps, Node
from jaxsched.dispatch.engine.tables import NONE, ZERO, get, put, row_if, select, table_of, when
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.precision import NEVER, NOUGHT, Precise
from jaxsched.dispatch.workloads.jobs import Job


class Load(NamedTuple):
    """Of one machine."""

    running: Any  # jobs
    service: Precise  # seconds at full speed that a job would have had since the machine was last idle
    first_done: Node  # the root of its heap


class Running(NamedTuple):
    load: Load  # [machines], or that of one machine during a visit
    marks: Heaps  # the machine's `service` at which each running job ends


IDLE = Load(ZERO, NOUGHT, Node(NONE, NOUGHT))


def _slowdown(running: Array, slots: Array) -> Array:
    return jnp.maximum(running, slots).astype(jnp.float32) / slots.astype(jnp.float32)


def _caught_up(fleet: FleetArrays, state: Running, visit: Visit) -> Running:
    """The visited machine now."""
    load = get(state.load, visit.machine)
    service = load.service.plus(visit.elapsed / _slowdown(load.running, get(fleet.slots, visit.machine)))
    return Running(load._replace(service=select(load.running > 0, service, NOUGHT)), state.marks)


def _has_room(fleet: FleetArrays, here: Running, visit: Visit) -> Any:
    return fleet.most_running is None or here.load.running < get(fleet.most_running, visit.machine)


def _start(fleet: FleetArrays, here: Running, visit: Visit) -> Running:
    (running, service, first_done), job = here.load, visit.job
    mark = service.plus(job.length * get(get(fleet.pace, job.type), visit.machine))
    marks, first_done = here.marks.push(first_done.row, Node(visit.row, mark))
    return Running(Load(running + 1, service, first_done), marks)


def _stopped(here: Running, marks: Heaps, first_done: Node) -> Running:
    return Running(Load(here.load.running - 1, here.load.service, first_done), marks)


def _visited(fleet: FleetArrays, state: Running, visit: Visit, here: Running) -> tuple[Running, Served]:
    (running, service, first_done), slots = here.load, get(fleet.slots, visit.machine)
    remaining = jnp.maximum(first_done.key.minus(service), 0) * _slowdown(running, slots)
    served = Served(jnp.where(running > 0, remaining, NEVER), jnp.minimum(running, slots).astype(jnp.float32))
    return Running(put(state.load, visit.machine, here.load), here.marks), served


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
        first = here.load.first_done.row
        # After a cancellation the event only fills the free slot.
        waits = fleet.most_running is not None and visit.row >= 0
        finishes = waits is False or ~(waits & _has_room(fleet, here, visit))
        here = when(finishes, lambda here: _stopped(here, *here.marks.pop(first)), here)
        state, served = _visited(fleet, state, visit, when(waits, lambda here: _start(fleet, here, visit), here))
        return state, served._replace(started=waits, finished=row_if(finishes, first))

    def leave(
        self, fleet: FleetArrays, state: Running, visit: Visit, started: Array, queued: Array
    ) -> tuple[Running, Served]:
        def stop(here: Running) -> Running:
            return _stopped(here, *here.marks.remove(here.load.first_done.row, visit.row))

        cancelled = fleet.client_timeout is not None and started
        state, served = _visited(fleet, state, visit, when(cancelled, stop, _caught_up(fleet, state, visit)))
        return state, served._replace(next_event=jnp.where(started & queued, 0, served.next_event))

    def crash(self, fleet: FleetArrays, state: Running, machine: Array) -> Running:
        return state._replace(load=put(state.load, machine, IDLE))

    def observe(self, fleet: FleetArrays, state: Running, elapsed: Array, job: Job, seen: Observation) -> Observation:
        return seen

    def totals(self, state: Running) -> dict[str, Any]:
        return {}
