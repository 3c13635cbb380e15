"""Jobs of several tasks. Another engine runs each task as a job that arrives when its parents have ended."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.events import Events, next_event
from jaxsched.dispatch.engine.loop import Carry, OnEnd, Stream
from jaxsched.dispatch.engine.outcome import COMPLETED, Ended, Outcome
from jaxsched.dispatch.engine.precision import NOT_DUE, NOUGHT, Precise
from jaxsched.dispatch.engine.state import ARRIVAL
from jaxsched.dispatch.engine.tables import NO, NONE, YES, ZERO, count, get, put, row_if, select, table_of, when
from jaxsched.dispatch.engine.tasks.arrays import Needs
from jaxsched.dispatch.engine.tasks.central import Central
from jaxsched.dispatch.engine.tasks.queue import Heap
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.generated import LENGTHS
from jaxsched.dispatch.workloads.graphs import length_bits
from jaxsched.dispatch.workloads.jobs import Job, JobFields, estimate_factor
from jaxsched.runtime import draws

NO_TIME = np.float32(0)
NO_OUTCOME = Outcome(NONE, NO_TIME, NO_TIME, COMPLETED)


class Blocks(NamedTuple):
    """Gives each job consecutive rows for its tasks, as many as the next power of two, and reuses them."""

    used: Any  # blocks
    untouched: Any  # the first row that has never been used
    last_freed: Any  # [32] for each power, the first row of a free block
    freed_before: Any  # [rows] the links of those lists

    def _power(self, tasks: Array) -> Array:
        return jnp.sum(tasks > 1 << jnp.arange(31, dtype=jnp.int32), dtype=jnp.int32)

    def rows_needed(self, tasks: Array) -> Array:
        """How many the tables must have for a job of so many `tasks` to be taken."""
        power = self._power(tasks)
        return self.untouched + jnp.where(get(self.last_freed, power) >= 0, 0, 1 << power)

    def take(self, tasks: Array) -> tuple["Blocks", Array]:
        power, untouched = self._power(tasks), self.rows_needed(tasks)
        first = get(self.last_freed, power)
        last_freed = put(self.last_freed, power, row_if(first >= 0, get(self.freed_before, first)))
        after = Blocks(self.used + 1, untouched, last_freed, self.freed_before)
        return after, jnp.where(first >= 0, first, self.untouched)

    def give_back(self, first: Array, tasks: Array) -> "Blocks":
        power = self._power(tasks)
        freed_before = put(self.freed_before, first, get(self.last_freed, power))
        return Blocks(self.used - 1, self.untouched, put(self.last_freed, power, first), freed_before)


class TaskRow(NamedTuple):
    first: Any  # the first row of its job
    parents: Any  # that have yet to end
    length: Any
    estimate: Any
    rank: Any  # the estimated seconds from its start to its job's end, on average machines
    path: Any  # the same by the true lengths, on the fastest machines


class JobRow(NamedTuple):
    """A job, in the first row of its tasks."""

    number: Any
    job: Job
    arrival: Precise
    first_task: Any  # in the table of graphs
    tasks_before: Any  # in the stream
    critical_path: Any
    released: Any  # tasks that have become ready and not ended
    remaining_work: Precise
    wait: Any  # until its first task started
    is_lost: Any


class Tables(NamedTuple):
    """The carry of the engine that runs the tasks. The `graph` of a job that it is offered is a row of these tables."""

    tasks: TaskRow  # [rows]
    jobs: JobRow  # [rows]
    ended: Any = NONE  # the row of the task that has ended in this step
    outcome: Outcome = NO_OUTCOME  # and how

    def in_graphs(self, row: Array) -> Array:
        """A task's place in the table of graphs."""
        first = get(self.tasks.first, row)
        return get(self.jobs.first_task, first) + row - first

    def needs(self, fleet: FleetArrays, task: Job) -> Needs:
        graphs, (first, rank) = fleet.tasks.graphs, get((self.tasks.first, self.tasks.rank), task.graph)
        owner = first if graphs.user is None else get(graphs.user, get(self.jobs.job.graph, first))
        return Needs(get(graphs.width, self.in_graphs(task.graph)), rank, owner)  # type: ignore[arg-type]

    def remaining_work(self, task: Job) -> Array:
        return get(self.jobs.remaining_work.value, get(self.tasks.first, task.graph))  # type: ignore[no-any-return]


class State(NamedTuple):
    stream: Stream  # of jobs. The next one is unpacked as soon as it is offered, and arrives with its first task
    inner: Any  # the state of the engine that runs the tasks
    blocks: Blocks
    tables: Tables
    ready: Heap  # tasks whose parents have ended, by their moments, their jobs and their places in those
    is_unpacked: Any
    tasks_unpacked: Any
    rows_needed: Any
    schedule: Outcome | None  # [recorded tasks] with waits from their jobs' arrivals; a status of NONE if never ready

    @property
    def usage(self) -> Any:
        return self.inner.usage


def _size(fleet: FleetArrays, job: Job) -> Array:
    first_task = fleet.tasks.graphs.first_task
    return get(first_task, job.graph + 1) - get(first_task, job.graph)  # type: ignore[no-any-return,operator]


def _type(fleet: FleetArrays, job: Job, index: Array) -> Array:
    return job.type if fleet.tasks.graphs.type is None else get(fleet.tasks.graphs.type, index)


def _delay(fleet: FleetArrays, index: Array) -> Any:
    return NO_TIME if fleet.tasks.graphs.delay is None else get(fleet.tasks.graphs.delay, index)


def _over_children(fleet: FleetArrays, index: Array, visit: Any, start: Any) -> Any:
    """Fold `visit(place, value)` over the places of a task's children in its graph."""
    graphs = fleet.tasks.graphs
    edges = get(graphs.first_edge, index), get(graphs.first_edge, index + 1)
    return lax.fori_loop(*edges, lambda edge, value: visit(get(graphs.child, edge), value), start)


def _offer(fleet: FleetArrays, state: State) -> Stream:
    """The inner engine's stream, with the first ready task as its next job."""
    row, tables, stream = state.ready.first.row, state.tables, state.inner.stream
    first, length, estimate = get((tables.tasks.first, tables.tasks.length, tables.tasks.estimate), row)
    job, arrival = get((tables.jobs.job, tables.jobs.arrival), first)
    deadline = job.deadline - state.ready.due.minus(arrival)
    task = Job(NO_TIME, length, _type(fleet, job, tables.in_graphs(row)), deadline, estimate, graph=row)  # type: ignore[arg-type]
    return stream._replace(needs_job=NO, job=task, next_arrival=state.ready.due)  # type: ignore[no-any-return]


def _end_task(fleet: FleetArrays, state: State, carry: Carry, on_end: OnEnd[Carry]) -> tuple[State, Carry]:
    """Release its children. A job ends with its last task, or with the first that is lost."""
    tasks, jobs, row, outcome = state.tables
    now, task, index = state.stream.now, get(tasks, row), state.tables.in_graphs(row)
    first, own = task.first, get(jobs, task.first)
    elapsed, goes_on = now.minus(own.arrival), (outcome.status == COMPLETED) & ~own.is_lost

    def release(place: Array, loop: tuple[Any, Heap, Array]) -> tuple[Any, Heap, Array]:
        parents, ready, released = loop
        left, arrival = get(parents, first + place) - 1, own.arrival.plus(_delay(fleet, own.first_task + place))
        key = select(now.is_before(arrival), arrival, now), own.number, place
        ready = when(goes_on & (left == 0), lambda ready: ready.push(first + place, key), ready)
        return put(parents, first + place, left), ready, released + count(goes_on & (left == 0))

    parents, ready, released = _over_children(fleet, index, release, (tasks.parents, state.ready, own.released - 1))
    started = jnp.maximum(now.plus(-outcome.execution).minus(own.arrival), 0)
    wait = jnp.where(goes_on, jnp.minimum(own.wait, started), elapsed)
    work = own.remaining_work.plus(-task.estimate * get(fleet.tasks.graphs.width, index))
    after = own._replace(released=released, remaining_work=work, wait=wait, is_lost=~goes_on)
    blocks = when(released == 0, lambda blocks: blocks.give_back(first, _size(fleet, own.job)), state.blocks)
    schedule = state.schedule and put(state.schedule, own.tasks_before + row - first, outcome._replace(wait=started))
    tables = Tables(tasks._replace(parents=parents), put(jobs, first, after), jnp.asarray(NONE), outcome)
    whole = outcome._replace(wait=wait, execution=elapsed - wait)
    ended = Ended(own.number, own.arrival.value, own.job, whole, jnp.int32(1), critical_path=own.critical_path)
    carry = when(~own.is_lost & (~goes_on | (released == 0)), lambda carry: on_end(carry, ended), carry)
    return state._replace(blocks=blocks, tables=tables, ready=ready, schedule=schedule), carry


def _note_end(tables: Tables, ended: Ended) -> Tables:
    return tables._replace(ended=ended.job.graph, outcome=ended.outcome)


@dataclass(frozen=True)
class Workflows:
    """An `Engine` around another, which ends at most one task in a step."""

    capacity: int  # tasks that a stream can hold at once
    fields: JobFields
    runs_tasks: Events | Central
    law: str | None  # by which lengths are drawn; None if the graphs have them
    recorded_tasks: int

    @property
    def inner(self) -> Any:
        return replace(self.runs_tasks, capacity=self.capacity)

    def init(self, fleet: FleetArrays, seed: Any = 0, stream: Any = 0) -> State:
        own, rows = Stream.new(seed, stream, self.fields.blank()), self.capacity
        task = TaskRow(ZERO, ZERO, NO_TIME, NO_TIME, NO_TIME, NO_TIME)
        job = JobRow(ZERO, own.job, NOUGHT, ZERO, ZERO, NO_TIME, ZERO, NOUGHT, NO_TIME, NO)
        state = State(
            stream=own,
            inner=self.inner.init(fleet, seed, stream),
            blocks=Blocks(ZERO, ZERO, table_of(NONE, 32), table_of(NONE, rows)),
            tables=Tables(table_of(task, rows), table_of(job, rows)),
            ready=Heap.empty(rows, (NOT_DUE, ZERO, ZERO), removable=False),
            is_unpacked=NO,
            tasks_unpacked=ZERO,
            rows_needed=ZERO,
            schedule=table_of(NO_OUTCOME._replace(status=NONE), self.recorded_tasks) if self.recorded_tasks else None,
        )
        return jax.tree.map(jnp.asarray, state)  # type: ignore[no-any-return]

    def _times(self, fleet: FleetArrays, stream: Stream, place: Array, index: Array) -> tuple[Array, Array]:
        """The length and the estimate of a task of the next job."""
        length, estimate = get((fleet.tasks.graphs.length, fleet.tasks.graphs.estimate), index)
        if self.law:
            (mean, cv), bits = fleet.tasks.lengths, length_bits(stream.seed, stream.number, stream.arrived, place)
            drawn = mean * LENGTHS[self.law].draw(bits, cv)
            length = estimate = jnp.where(place == 0, stream.job.length, drawn)
        if fleet.tasks.estimate_error is not None:
            bits = draws.threefry(stream.key("task estimate"), stream.arrived, place)[0]
            estimate *= estimate_factor(bits, fleet.tasks.estimate_error)
        return length, estimate

    def _unpack(self, fleet: FleetArrays, state: State) -> State:
        """Give the next job's tasks their rows, from the last to the first, and make ready those with no parents."""
        stream, graphs, job, size = state.stream, fleet.tasks.graphs, state.stream.job, _size(fleet, state.stream.job)
        (blocks, first), first_task = state.blocks.take(size), get(graphs.first_task, job.graph)

        def add(later: Array, loop: tuple[TaskRow, Heap, JobRow]) -> tuple[TaskRow, Heap, JobRow]:
            (tasks, ready, own), place = loop, size - 1 - later
            index = first_task + place
            (length, estimate), (parents, width) = (
                self._times(fleet, stream, place, index),
                get((graphs.parents, graphs.width), index),
            )

            def longer(child: Array, longest: tuple[Array, Array]) -> tuple[Array, Array]:
                return jax.tree.map(jnp.maximum, longest, get((tasks.rank, tasks.path), first + child))  # type: ignore[no-any-return]

            rank, path = _over_children(fleet, index, longer, (NO_TIME, NO_TIME))
            mean_pace, least_pace = get((fleet.tasks.mean_pace, fleet.tasks.least_pace), _type(fleet, job, index))
            task = TaskRow(first, parents, length, estimate, rank + estimate * mean_pace, path + length * least_pace)
            key = own.arrival.plus(_delay(fleet, index)), own.number, place
            own = own._replace(
                critical_path=jnp.maximum(own.critical_path, _delay(fleet, index) + task.path),
                released=own.released + count(parents == 0),
                remaining_work=own.remaining_work.plus(estimate * width),
            )
            return put(tasks, first + place, task), when(parents == 0, lambda h: h.push(first + place, key), ready), own

        known = stream.arrived, job, stream.next_arrival, first_task, state.tasks_unpacked
        own = JobRow(*known, NO_TIME, ZERO, NOUGHT, np.float32(np.inf), NO)
        tasks, ready, own = lax.fori_loop(ZERO, size, add, (state.tables.tasks, state.ready, own))
        tables = state.tables._replace(tasks=tasks, jobs=put(state.tables.jobs, first, own))
        unpacked = jnp.minimum(state.tasks_unpacked + size, self.recorded_tasks)
        return state._replace(blocks=blocks, tables=tables, ready=ready, is_unpacked=YES, tasks_unpacked=unpacked)

    def _with_inner(self, state: State, inner: Any) -> State:
        shown = {name: getattr(inner.stream, name) for name in ("now", "asks", "asked_job", "asked_retries", "invalid")}
        return state._replace(stream=state.stream._replace(**shown), inner=inner)

    def _step_inner(self, fleet: FleetArrays, state: State, carry: Carry, on_end: OnEnd[Carry]) -> tuple[State, Carry]:
        inner, offered_job = state.inner._replace(stream=_offer(fleet, state)), state.ready.first.key[1]
        if isinstance(self.runs_tasks, Events):  # it would take a task after an event that makes earlier ones ready
            inner = inner._replace(stream=inner.stream._replace(needs_job=next_event(fleet, inner).kind != ARRIVAL))
        inner, tables = self.inner.step(fleet, inner, state.tables, _note_end)
        is_taken = inner.stream.arrived != state.inner.stream.arrived
        arrives = is_taken & (offered_job == state.stream.arrived)
        state = state._replace(
            stream=select(arrives, state.stream.after_arrival(state.stream.next_arrival), state.stream),
            tables=tables,
            ready=when(is_taken, Heap.pop, state.ready),
            is_unpacked=state.is_unpacked & ~arrives,
        )
        both = self._with_inner(state, inner), carry
        return when(tables.ended >= 0, lambda both: _end_task(fleet, *both, on_end), both)

    def step(self, fleet: FleetArrays, state: State, carry: Carry, on_end: OnEnd[Carry]) -> tuple[State, Carry]:
        def unpack(state: State) -> State:
            state = state._replace(rows_needed=state.blocks.rows_needed(_size(fleet, state.stream.job)))
            return when(state.rows_needed <= self.capacity, lambda state: self._unpack(fleet, state), state)

        state = when(state.stream.has_job & ~state.is_unpacked, unpack, state)
        goes_on = ~(self.is_full(state) | self.is_over(state))
        return when(goes_on, lambda both: self._step_inner(fleet, *both, on_end), (state, carry))

    def observe(self, fleet: FleetArrays, state: State) -> Observation:
        return self.inner.observe(fleet, state.inner)  # type: ignore[no-any-return]

    def place(
        self, fleet: FleetArrays, state: State, machine: Array, carry: Carry, on_end: OnEnd[Carry]
    ) -> tuple[State, Carry]:
        return self._with_inner(state, self.inner.place(fleet, state.inner, machine, None, None)[0]), carry

    def is_over(self, state: State) -> Array:
        return state.stream.exhausted & (state.blocks.used == 0) & (state.inner.rows.used == 0)

    def is_full(self, state: State) -> Array:
        return (state.rows_needed > self.capacity) | self.inner.is_full(state.inner)

    def sample(self, fleet: FleetArrays, state: State) -> Array:
        return self.inner.sample(fleet, state.inner)  # type: ignore[no-any-return]

    def totals(self, fleet: FleetArrays, state: State) -> dict[str, Any]:
        last_arrival = state.stream.last_arrival
        own = {"duration": last_arrival, "drain": state.stream.now.minus(last_arrival)}
        return self.inner.totals(fleet, state.inner) | own  # type: ignore[no-any-return]
