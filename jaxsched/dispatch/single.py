"""The dynamics of one stream as pure functions, for users' own loops under `jit`, `vmap` and `scan`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.analysis.load import with_defaults
from jaxsched.dispatch.engines.choice import engine_for
from jaxsched.dispatch.engines.engine import Outcome
from jaxsched.dispatch.engines.events.balancer import least_loaded
from jaxsched.dispatch.engines.events.engine import Events, Turn
from jaxsched.dispatch.engines.events.masks import if_only
from jaxsched.dispatch.engines.events.state import State
from jaxsched.dispatch.machines import Machines, fleet_arrays
from jaxsched.dispatch.model.checks import MAX_HELD_JOBS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.rollout import peek, place
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.runtime.tables import write_rows


class Dynamics(NamedTuple):
    jobs: Callable[[ArrayLike, ArrayLike], Job]  # (seed, stream) -> the jobs that `compare` runs, on a first axis
    init: Callable[[], Any]  # the state of idle machines
    observe: Callable[[Any, Job], Observation]  # (state, job) -> what a policy is shown when the job arrives
    step: Callable[[Any, Job, ArrayLike], tuple[Any, Outcome]]  # (state, job, machine): the job arrives and is placed


class EventDynamics(Dynamics):
    """Of a fleet in which a job's fate is known only later. `init(seed, stream)` chooses the random outages."""

    outcomes: Callable[[Any], Outcome]  # (state) -> every job's, on a first axis, if no more arrive


class Progress(NamedTuple):
    state: State
    outcomes: Outcome  # [jobs, 1]; the status is -1 and the times are NaN until a job has ended


def _one_stream(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[..., None], tree)


def _only_stream(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[..., 0], tree)


def _event_dynamics(engine: Events, fleet: Machines, count: int, jobs: Callable[..., Job]) -> EventDynamics:
    def init(seed: ArrayLike = 0, stream: ArrayLike = 0) -> Progress:
        none, unknown = jnp.full((count, 1), -1, jnp.int32), jnp.full((count, 1), jnp.nan, jnp.float32)
        return Progress(engine.init(fleet, 1, seed, stream), Outcome(none, unknown, unknown, none))

    def handle(progress: Progress, turn: Turn, job: Job, machine: Array) -> Progress:
        state, ended = engine.step(fleet, turn, job, machine)
        write = lambda column, value: write_rows(column, ended.number, value)  # noqa: E731
        return Progress(state, jax.tree.map(write, progress.outcomes, ended.outcome))

    def until_arrival(progress: Progress, job: Job) -> tuple[Progress, Turn, Observation]:
        """Handle the events before `job` arrives."""

        def one_event(loop: tuple[Progress, Array]) -> tuple[Progress, Array]:
            turn, seen = engine.observe(fleet, loop[0].state, job)
            machine = least_loaded(fleet, turn.state.held, seen.slots > 0)
            return handle(loop[0], engine.held_back(turn, turn.arrives), job, machine), ~(turn.arrives | turn.idle)[0]

        progress = jax.lax.while_loop(lambda loop: loop[1], one_event, (progress, jnp.array(True)))[0]
        turn, seen = engine.observe(fleet, progress.state, job)
        return progress, turn, seen

    def observe(progress: Progress, job: Job) -> Observation:
        return _only_stream(until_arrival(progress, _one_stream(job))[2])

    def step(progress: Progress, job: Job, machine: ArrayLike) -> tuple[Progress, Outcome]:
        progress, turn, _ = until_arrival(progress, job := _one_stream(job))
        chosen = _one_stream(machine).astype(jnp.int32)
        progress = handle(progress, turn, job, chosen)
        nowhere = if_only(turn.asks & ((chosen < 0) | (chosen >= fleet.size)), turn.number)
        wait = write_rows(progress.outcomes.wait, nowhere, jnp.float32([jnp.inf]))
        progress = progress._replace(outcomes=progress.outcomes._replace(wait=wait))
        return progress, jax.tree.map(lambda column: column[turn.number[0], 0], progress.outcomes)

    def outcomes(progress: Progress) -> Outcome:
        like = jax.eval_shape(lambda: jobs(0, 0))
        none = jax.tree.map(lambda field: jnp.zeros(1, field.dtype), like)._replace(gap=jnp.float32([jnp.inf]))
        (state, outcome), *_ = until_arrival(progress, none)
        wait, execution = (jnp.where(state.overflowed > 0, jnp.nan, time) for time in (outcome.wait, outcome.execution))
        return _only_stream(outcome._replace(wait=wait, execution=execution))

    functions = EventDynamics(jobs, init, observe, step)
    functions.outcomes = outcomes
    return functions


def dynamics(
    workload: Workload | Trace | None = None,
    fleet: Fleet | None = None,
    *,
    tracks_jobs: bool = False,
    room: int | None = None,
) -> Dynamics:
    """The functions that `compare` steps one stream of `workload` on `fleet` with, for `workload.jobs` steps.

    `tracks_jobs` adds counts and finished responses to the observation. A job that is sent to a machine that does not
    exist is rejected: it changes no queue, its wait and response are infinite, and it does not succeed.

    On a fleet that needs the event engine, `step` gives NaN times unless the job is lost at once, and a fifth function,
    `outcomes(state)`, finishes all the jobs and returns their outcomes. Retries, and attempts that leave the balancer's
    queue, go to the least loaded machine. `room` is the most jobs that the state can hold at once, by default all of
    them. Less is faster on a GPU, and all times are NaN if it was too little.
    """
    source, fleet = with_defaults(workload, fleet)
    if room is not None:
        check_number("room", room, 1, MAX_HELD_JOBS, whole=True)
    engine, machines = engine_for(source, fleet, tracks_jobs=tracks_jobs, room=room), fleet_arrays(fleet, source.types)

    def jobs(seed: ArrayLike = 0, stream: ArrayLike = 0) -> Job:
        return _only_stream(source.draw(seed, _one_stream(stream), 0, source.jobs))  # type: ignore[arg-type]

    if isinstance(engine, Events):
        return _event_dynamics(engine, machines, source.jobs, jobs)

    def observe(state: Any, job: Job) -> Observation:
        return _only_stream(peek(engine, machines, state, _one_stream(job)))

    def step(state: Any, job: Job, machine: ArrayLike) -> tuple[Any, Outcome]:
        state, _, outcome = place(engine, machines, state, _one_stream(job), lambda _: (None, _one_stream(machine)))
        return state, _only_stream(outcome.checked(machines.size))

    return Dynamics(jobs, lambda: engine.init(machines, 1), observe, step)
