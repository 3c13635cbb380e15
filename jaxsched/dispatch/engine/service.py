"""What happens on a machine: an attempt joins it, starts, finishes or is taken away, or the machine crashes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.discipline import Discipline, Served, Visit
from jaxsched.dispatch.engine.heap import Node
from jaxsched.dispatch.engine.precision import NEVER, Precise
from jaxsched.dispatch.engine.state import Progress, State
from jaxsched.dispatch.engine.tables import NO, NONE, ZERO, count, first_marked, get, put, row_if, select, when
from jaxsched.dispatch.workloads.jobs import Job


def progressed(state: State, row: Array, **fields: Any) -> State:
    """With these fields of the attempt's `Progress` changed, as far as the fleet keeps them."""
    kept = {name: getattr(state.progress, name) for name in fields if getattr(state.progress, name) is not None}
    return state._replace(progress=state.progress._replace(**put(kept, row, {name: fields[name] for name in kept})))


def queue_key(fleet: FleetArrays, job: Job, order: Array) -> tuple[Any, Array]:
    return None if fleet.priority is None else -get(fleet.priority, job.type), order


def _by_job(fleet: FleetArrays, number: Array) -> tuple[Any, Array]:
    return None if fleet.priority is None else ZERO, number


def _enqueue(state: State, machine: Array, new: Node) -> State:
    queues = state.queues
    assert queues
    heaps, first = queues.heaps.push(get(queues.first, machine), new)
    queues = queues._replace(heaps=heaps, first=put(queues.first, machine, first.row), entries=queues.entries + 1)
    return state._replace(queues=queues)


def _soonest(due: Precise) -> Node:
    moment = due.least()
    return Node(first_marked((due.value == moment.value) & (due.residue == moment.residue)), moment)


def _visit(state: State, machine: Array, row: Array, job: Job, waited: Any) -> Visit:
    return Visit(machine, state.now.minus(get(state.activity.visited, machine)), row, job, waited)


def _waited(fleet: FleetArrays, state: State, row: Array) -> Array | None:
    return None if fleet.llm is None or not state.progress.placed else state.now.minus(get(state.progress.placed, row))


def _after_visit(fleet: FleetArrays, state: State, machine: Array, served: Served, was_soonest: Any = None) -> State:
    before = get(state.activity, machine)
    own, usage = (
        before.after(state.now, served),
        state.usage.with_visit(fleet, state.now, machine, before, state.roster.in_service),
    )
    activity, soonest = put(state.activity, machine, own), state.soonest
    sooner = jnp.where(machine < soonest.row, ~soonest.key.is_before(own.due), own.due.is_before(soonest.key))
    was_soonest = machine == soonest.row if was_soonest is None else was_soonest
    soonest = when(was_soonest, lambda _: _soonest(activity.due), select(sooner, Node(machine, own.due), soonest))
    return state._replace(activity=activity, soonest=soonest, usage=usage)


def _held_changed(fleet: FleetArrays, state: State, machine: Array, change: Any) -> State:
    before, roster = get(state.held, machine), state.roster
    after = before + change
    if fleet.max_jobs is not None:
        most = jnp.where(get(roster.open, machine), get(fleet.max_jobs, machine), 0)
        roster = roster._replace(with_room=roster.with_room + count(after < most) - count(before < most))
    if roster.passed_over is not None:
        roster = roster._replace(passed_over=put(roster.passed_over, row_if(after < before, machine), False))
    if state.autoscaler:
        drained = (after == 0) & (before > 0) & ~get(state.autoscaler.wanted, machine)
        roster = roster._replace(next_change=select(drained, state.now, roster.next_change))
    return state._replace(held=put(state.held, machine, after), roster=roster)


def join(fleet: FleetArrays, discipline: Discipline, state: State, machine: Array) -> State:
    """The attempt that is being sent comes to `machine`. On a dead one it hangs."""
    row, attempt, _ = state.sending
    alive = state.outages is None or ~state.outages.is_dead(machine)

    def visit(both: tuple[State, Array]) -> tuple[State, Array]:
        state = both[0]
        own, served = discipline.join(fleet, state.discipline, _visit(state, machine, row, attempt.job, np.float32(0)))
        return _after_visit(fleet, state._replace(discipline=own), machine, served), jnp.asarray(served.started)

    state, started = when(alive, visit, (_held_changed(fleet, state, machine, 1), jnp.asarray(NO)))
    if state.queues:
        key = select(alive, queue_key(fleet, attempt.job, state.queues.entries), _by_job(fleet, attempt.number))
        state = when(~started, lambda state: _enqueue(state, machine, Node(row, key)), state)
    return progressed(state, row, machine=machine, placed=state.now, waiting=~started, started=state.now)


def serve(fleet: FleetArrays, discipline: Discipline, state: State) -> tuple[State, Served]:
    """The own event of the machine that is due."""
    machine, head = state.soonest.row, jnp.asarray(NONE)
    if state.queues and fleet.most_running is not None:
        head = get(state.queues.first, machine)
    visit = _visit(state, machine, head, get(state.attempts.job, head), _waited(fleet, state, head))
    own, served = discipline.serve(fleet, state.discipline, visit)

    def start_head(state: State) -> State:
        assert state.queues
        heaps, first = state.queues.heaps.pop(head)
        queues = state.queues._replace(heaps=heaps, first=put(state.queues.first, machine, first.row))
        return progressed(state._replace(queues=queues), head, waiting=False, started=state.now)

    state = when(fleet.most_running is not None and served.started, start_head, state._replace(discipline=own))
    state = _held_changed(
        fleet, _after_visit(fleet, state, machine, served, True), machine, -count(served.finished >= 0)
    )
    if (finished := state.notes.finished) and state.progress.placed:
        response = state.now.minus(get(state.progress.placed, served.finished))
        finished = finished.with_one(row_if(served.finished >= 0, machine), response)
        state = state._replace(notes=state.notes._replace(finished=finished))
    return state, served


def take_out(fleet: FleetArrays, discipline: Discipline, state: State, row: Array, progress: Progress) -> State:
    """Take an attempt away from its machine, or out of the balancer's queue."""
    machine = progress.machine
    alive = machine >= 0 if state.outages is None else (machine >= 0) & ~state.outages.is_dead(machine)

    def dequeue(state: State) -> State:
        queues = state.queues
        assert queues
        root = jnp.where(machine >= 0, get(queues.first, machine), queues.first_at_balancer)
        heaps, first = queues.heaps.remove(root, row)
        queues = queues._replace(
            heaps=heaps,
            first=put(queues.first, machine, first.row),
            first_at_balancer=jnp.where(machine < 0, first.row, queues.first_at_balancer),
            at_balancer=queues.at_balancer - count(machine < 0),
        )
        return state._replace(queues=queues)

    def visit(state: State) -> State:
        queued = get(state.queues.first, machine) >= 0 if state.queues else jnp.asarray(NO)
        seen = _visit(state, machine, row, get(state.attempts.job, row), _waited(fleet, state, row))
        own, served = discipline.leave(fleet, state.discipline, seen, ~progress.waiting, queued)
        return _after_visit(fleet, state._replace(discipline=own), machine, served, True)

    state = when(state.queues is not None and progress.waiting | ~alive, dequeue, state)
    state = when((fleet.timeout is not None or fleet.client_timeout is not None) and alive, visit, state)
    state = _held_changed(fleet, state, machine, -count(machine >= 0))
    if outages := state.outages:
        emptied = (machine == outages.first_failing) & (get(state.held, machine) == 0)
        state = state._replace(outages=when(emptied, lambda own: own.with_failing(own.failing, state.held), outages))
    return state


def crash(fleet: FleetArrays, discipline: Discipline, state: State, machine: Array) -> State:
    """The machine stops. All its attempts go into its queue, from which they will fail in the order of their jobs.

    Finding them takes a pass over the table, which the attempts that fail pay for.
    """
    assert state.queues

    def strand(row: Array, state: State) -> State:
        new = Node(row, _by_job(fleet, get(state.attempts.number, row)))
        return when(get(state.progress.machine, row) == machine, lambda state: _enqueue(state, machine, new), state)

    queues = state.queues._replace(first=put(state.queues.first, machine, NONE))
    state = state._replace(queues=queues, discipline=discipline.crash(fleet, state.discipline, machine))
    state = _after_visit(fleet, state, machine, Served(np.float32(NEVER), np.float32(0), load=np.float32(0)), True)
    rows = jnp.where(get(state.held, machine) > 0, state.rows.untouched, 0)
    return lax.fori_loop(ZERO, rows, strand, state)  # type: ignore[no-any-return]


def store(state: State, row: Array, attempt: Any) -> State:
    """Write the fields of the attempt that the table keeps."""
    kept = jax.tree.map(
        lambda column, value: None if column is None else value, state.attempts, attempt, is_leaf=lambda x: x is None
    )
    return state._replace(attempts=put(state.attempts, row, kept))
