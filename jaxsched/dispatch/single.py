"""The dynamics of one stream as pure functions, for users' own loops under `jit`, `vmap` and `scan`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsched.dispatch.analysis.load import with_defaults
from jaxsched.dispatch.engine.arrays import FleetArrays, fleet_arrays
from jaxsched.dispatch.engine.balancer import least_loaded
from jaxsched.dispatch.engine.choice import engine_for, most_held
from jaxsched.dispatch.engine.loop import Engine, Stream, run
from jaxsched.dispatch.engine.outcome import Ended, Outcome
from jaxsched.dispatch.engine.tables import NONE, get, put, row_if, table_of, when
from jaxsched.dispatch.model.checks import MAX_UNFINISHED_JOBS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError

UNKNOWN = Outcome(NONE, np.float32(np.nan), np.float32(np.nan), NONE)


class Dynamics(NamedTuple):
    jobs: Callable[[ArrayLike, ArrayLike], Job]  # (seed, stream) -> the jobs that `compare` runs, on a first axis
    init: Callable[[], Any]  # the state of idle machines
    observe: Callable[[Any, Job], Observation]  # (state, job) -> what a policy is shown when the job arrives
    step: Callable[[Any, Job, ArrayLike], tuple[Any, Outcome]]  # (state, job, machine): the job arrives and is placed


class EventDynamics(Dynamics):
    """Of a fleet in which a job's fate is known only later. `init(seed, stream)` chooses the random outages."""

    outcomes: Callable[[Any], Outcome]  # (state) -> every job's, on a first axis, if no more arrive


class Progress(NamedTuple):
    state: Any
    outcomes: Outcome  # [jobs] UNKNOWN until a job has ended


def _offered(state: Any, job: Job) -> Any:
    like = state.stream.job
    job = jax.tree.map(lambda field, own: jnp.asarray(field, own.dtype), job, like)
    return state._replace(stream=state.stream.offered(job))


def _fifo_dynamics(engine: Engine, fleet: FleetArrays, jobs: Callable[..., Job]) -> Dynamics:
    def arrived(state: Any, job: Job) -> Any:
        return engine.step(fleet, _offered(state, job), None, lambda *_: None)[0]

    def step(state: Any, job: Job, machine: ArrayLike) -> tuple[Any, Outcome]:
        machine = jnp.asarray(machine, jnp.int32)
        state, outcome = engine.place(fleet, arrived(state, job), machine, UNKNOWN, lambda _, ended: ended.outcome)
        return state, outcome._replace(machine=machine, wait=jnp.where(outcome.machine < 0, jnp.inf, outcome.wait))

    def observe(state: Any, job: Job) -> Observation:
        return engine.observe(fleet, arrived(state, job))

    return Dynamics(jobs, lambda: jax.tree.map(jnp.asarray, engine.init(fleet)), observe, step)


def _event_dynamics(engine: Engine, fleet: FleetArrays, count: int, jobs: Any) -> EventDynamics:
    def init(seed: ArrayLike = 0, stream: ArrayLike = 0) -> Progress:
        return Progress(engine.init(fleet, seed, stream), table_of(UNKNOWN, count))

    def on_end(outcomes: Outcome, ended: Ended) -> Outcome:
        wait = jnp.where(get(outcomes.wait, ended.number) == jnp.inf, jnp.inf, ended.outcome.wait)
        return put(outcomes, ended.number, ended.outcome._replace(wait=wait))

    def until_arrival(progress: Progress, job: Job) -> Progress:
        """Up to the decision about `job`, or just past its arrival if there is none."""

        def place_earlier_attempt(progress: Progress) -> Progress:
            state, outcomes = progress
            machine = least_loaded(fleet, state.held, engine.observe(fleet, state).usable)
            return Progress(*engine.place(fleet, state, machine, outcomes, on_end))

        def has_arrived(_: Any, stream: Stream) -> Array:
            return stream.needs_job  # type: ignore[no-any-return]

        def go_on(progress: Progress) -> Progress:
            progress = when(progress.state.stream.asks, place_earlier_attempt, progress)
            return Progress(*run(engine, fleet, *progress, job_at=lambda _: job, on_end=on_end, pauses=has_arrived))

        def goes_on(progress: Progress) -> Array:
            state = progress.state
            return ~(state.stream.needs_job | engine.is_over(state) | engine.is_full(state))

        state = _offered(progress.state, job)
        job = state.stream.job
        return jax.lax.while_loop(goes_on, go_on, Progress(state, progress.outcomes))  # type: ignore[no-any-return]

    def observe(progress: Progress, job: Job) -> Observation:
        return engine.observe(fleet, until_arrival(progress, job).state)

    def step(progress: Progress, job: Job, machine: ArrayLike) -> tuple[Progress, Outcome]:
        number, machine = progress.state.stream.arrived, jnp.asarray(machine, jnp.int32)
        state, outcomes = until_arrival(progress, job)
        nowhere = state.stream.asks & ((machine < 0) | (machine >= fleet.size))
        outcomes = outcomes._replace(wait=put(outcomes.wait, row_if(nowhere, number), jnp.inf))
        state, outcomes = when(
            state.stream.asks, lambda both: engine.place(fleet, both[0], machine, both[1], on_end), (state, outcomes)
        )

        def report_loss(both: tuple[Any, Outcome]) -> tuple[Any, Outcome]:
            return engine.step(fleet, *both, on_end)

        state, outcomes = when(state.loss.row >= 0, report_loss, (state, outcomes))
        return Progress(state, outcomes), get(outcomes, number)

    def outcomes(progress: Progress) -> Outcome:
        state, outcome = until_arrival(progress, progress.state.stream.job._replace(gap=jnp.inf))
        wait, execution = (
            jnp.where(engine.is_over(state), time, jnp.nan) for time in (outcome.wait, outcome.execution)
        )
        return outcome._replace(wait=wait, execution=execution)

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
    queue, go to the least loaded machine. `room` is how many jobs the state must be able to hold at once, by default
    all of them. Less is faster under `vmap`, and all times are NaN if it was too little.
    """
    source, fleet = with_defaults(workload, fleet)
    if source.concurrency:
        raise InputError("dynamics takes jobs that arrive at a rate; a concurrency is for compare and size")
    if room is not None:
        check_number("room", room, 1, MAX_UNFINISHED_JOBS, whole=True)
    is_plain = not (fleet.needs_events or source.concurrency)
    held = most_held(fleet, source.jobs) if is_plain or room is None else room
    engine, arrays = engine_for(source, fleet, held=held, tracks_jobs=tracks_jobs), fleet_arrays(fleet, source)

    def jobs(seed: ArrayLike = 0, stream: ArrayLike = 0) -> Job:
        drawn = source.draw(seed, jnp.asarray(stream)[None], 0, source.jobs)  # type: ignore[arg-type]
        return jax.tree.map(lambda field: field[:, 0], drawn)  # type: ignore[no-any-return]

    return _fifo_dynamics(engine, arrays, jobs) if is_plain else _event_dynamics(engine, arrays, source.jobs, jobs)
