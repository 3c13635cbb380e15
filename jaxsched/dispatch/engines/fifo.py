"""Machines that serve their jobs in order of arrival, so that a job's fate is known once it is placed (AIRL, Eq. 1-4).

A feature that a run does not use is None in the state or the fleet, and is not compiled.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.engines.engine import COMPLETED, REJECTED, ROUNDING, TIMED_OUT, Outcome
from jaxsched.dispatch.engines.queues import Queues
from jaxsched.dispatch.machines import Machines
from jaxsched.dispatch.policies.policy import Observation, machine_index, one_hot, pick
from jaxsched.dispatch.precision import NEVER, add_exactly
from jaxsched.dispatch.workloads.jobs import Job


class State(NamedTuple):
    backlog: Array  # [slots, machines, streams]: seconds until the slot is free; negative once it is; NEVER if absent
    residue: Array | None  # what rounding took from `backlog`
    believed: Array | None  # `backlog` as the length estimates have it
    queues: Queues | None


def for_type(table: ArrayLike, job_type: Array) -> Array:
    """[machines, streams] Each stream's row of `table` [job types, machines, streams]."""
    table = jnp.asarray(table)
    if len(table) > 4:
        return jnp.take_along_axis(table, job_type[None, None], axis=0, mode="promise_in_bounds")[0]
    row = jnp.broadcast_to(table[0], (table.shape[1], len(job_type)))
    for index in range(1, len(table)):
        row = jnp.where(job_type[None] == index, table[index], row)
    return row


def _positive(backlog: Array) -> Array:
    return jnp.where(backlog > 0, backlog, 0)


def worked_off(state: State, seconds: Array) -> State:
    """The backlogs some `seconds` [streams] later."""
    (backlog, residue, believed, queues), gap = state, seconds[None, None]
    backlog, residue = (backlog - gap, None) if residue is None else add_exactly(backlog, residue, -gap)
    if believed is not None:
        # A balancer knows whether a slot is busy, but not for how much longer.
        believed = jnp.where(backlog > 0, jnp.maximum(believed - gap, 1e-20), backlog)
    return State(backlog, residue, believed, queues)


def observation_of(fleet: Machines, job: Job, backlog: Array) -> Observation:
    """What every policy is shown, when the machines have this `backlog` [machines, streams]."""
    length = job.length if job.estimate is None else job.estimate
    return Observation(
        length=length,
        deadline=job.deadline,
        type=job.type,
        gap=job.gap,
        machines=jnp.broadcast_to(fleet.size, length.shape),
        backlog=backlog,
        execution=length[None] * for_type(fleet.pace, job.type),
        match=for_type(fleet.match, job.type),
        speed=jnp.broadcast_to(fleet.speed, backlog.shape),
        slots=jnp.broadcast_to(fleet.slots, backlog.shape),
        tiebreak=machine_index(backlog),
        usable=jnp.broadcast_to(jnp.asarray(fleet.slots) > 0, backlog.shape),
    )


def _admit(fleet: Machines, outcome: Outcome, waiting: Array | None) -> Outcome:
    """Apply the fleet's timeout and queue limit to a job that finds `waiting` others in its machine's queue."""
    if fleet.timeout is None and fleet.queue_limit is None:
        return outcome
    machine, wait, execution, _ = outcome
    status = jnp.full(machine.shape, COMPLETED, jnp.int32)
    if fleet.timeout is not None:
        status = jnp.where(wait > fleet.timeout * ROUNDING, TIMED_OUT, status)
    if fleet.queue_limit is not None and waiting is not None:
        status = jnp.where((wait > 0) & (waiting >= fleet.queue_limit), REJECTED, status)
    patience = 0.0 if fleet.timeout is None else fleet.timeout
    wait = jnp.where(status == COMPLETED, wait, jnp.where(status == TIMED_OUT, patience, 0))
    return Outcome(machine, wait, jnp.where(status == COMPLETED, execution, 0), status)


@dataclass(frozen=True)
class Fifo:
    """An `Engine` whose `step` returns the job that it has just placed. `engine_for` sets the fields."""

    slots: int  # the most that a machine can use
    compensated: bool  # whether backlogs carry their rounding errors
    estimates: bool  # whether policies are told estimates of the lengths
    queued_jobs: int  # how many jobs the queues must have room for; with 0, no jobs are counted
    responses: bool  # whether the queues also report the jobs that finish
    caught_up: bool = False  # whether `observe` may take it that `catch_up` has left it no queue to shorten

    def init(self, fleet: Machines, streams: int, seed: ArrayLike = 0, numbers: ArrayLike | None = None) -> State:
        exists = jnp.arange(self.slots)[:, None, None] < jnp.asarray(fleet.slots)[None]
        backlog = jnp.broadcast_to(jnp.where(exists, 0, jnp.float32(NEVER)), (*exists.shape[:2], streams))
        return State(
            backlog,
            jnp.zeros_like(backlog) if self.compensated else None,
            backlog if self.estimates else None,
            Queues.empty(backlog.shape, self.queued_jobs, self.responses) if self.queued_jobs else None,
        )

    def observe(self, fleet: Machines, state: State, job: Job) -> tuple[State, Observation]:
        backlog, residue, believed, queues = worked_off(state, job.gap)
        observation = observation_of(fleet, job, (backlog if believed is None else believed).min(axis=0))
        if queues is not None:
            queues, finished = queues.advance(job.gap, backlog, self.caught_up)
            running = jnp.minimum(observation.slots, self.slots) - (backlog <= 0).sum(axis=0, dtype=jnp.int32)
            observation = observation._replace(unfinished=queues.waiting + running)
            if finished is not None:
                mean = finished.total / jnp.maximum(finished.jobs, 1).astype(jnp.float32)
                observation = observation._replace(
                    finished=finished.jobs, mean_response=mean, peak_response=finished.peak
                )
        return State(backlog, residue, believed, queues), observation

    def step(self, fleet: Machines, state: State, job: Job, machine: Array) -> tuple[State, Outcome]:
        backlog, residue, believed, queues = state
        soonest = backlog.min(axis=0)
        chosen = one_hot(machine, soonest)
        pace = for_type(fleet.pace, job.type)
        # Multiplied after the pick, the execution would fuse into later sums and round differently from loop to loop.
        outcome = Outcome(machine, _positive(pick(soonest, chosen)), pick(job.length[None] * pace, chosen), None)
        outcome = _admit(fleet, outcome, None if queues is None else pick(queues.waiting, chosen))

        # The job takes the first of its machine's slots to fall free.
        slot = (chosen if outcome.status is None else chosen & (outcome.status == COMPLETED)[None])[None]
        if self.slots > 1:
            index = machine_index(backlog)
            slot = slot & (index == jnp.where(backlog == soonest[None], index, self.slots).min(axis=0, keepdims=True))
        if believed is not None and job.estimate is not None:
            believed = jnp.where(slot, _positive(believed) + (job.estimate[None] * pace)[None], believed)
        if queues is not None:
            queues = queues.enter(chosen, slot, outcome.wait, outcome.response)
        if residue is None:
            longer = outcome.response[None, None]
        else:
            busy_residue = jnp.where(backlog > 0, residue, 0)
            longer, kept = add_exactly(_positive(backlog), busy_residue, outcome.execution[None, None])
            residue = jnp.where(slot, kept, residue)
        return State(jnp.where(slot, longer, backlog), residue, believed, queues), outcome

    @property
    def has_queues(self) -> bool:
        """Whether `observe` loops over the jobs that leave queues. Only then are the next two methods called."""
        return self.queued_jobs > 0

    def catch_up(self, state: Any, job: Job) -> tuple["Fifo", State, Array]:
        """Remove a fixed number of the jobs that leave before `job` arrives, so that an accelerator need not loop.

        Returns an engine whose `observe` removes none, the state, and for each stream whether none is left.
        """
        queues, ready = state.queues.catch_up(job.gap, worked_off(state, job.gap).backlog)
        return replace(self, caught_up=True), state._replace(queues=queues), ready

    def select(self, streams: Array, new: Any, old: Any) -> Any:
        """The state `new` in the marked `streams`. In the others, `old`: the state one step before it."""

        # The table is too large to copy. What an undone step wrote there is a link that nothing follows yet.
        def choose(one: Array, other: Array) -> Array:
            return one if one is new.queues.follower else jnp.where(jnp.broadcast_to(streams, one.shape), one, other)

        return jax.tree.map(choose, new, old)

    def drain_time(self, state: State) -> np.ndarray:
        """[streams] Seconds until the last job placed so far finishes, on the host."""
        backlog = np.asarray(state.backlog)
        return backlog.max(axis=(0, 1), where=backlog < NEVER / 2, initial=0)  # type: ignore[no-any-return]
