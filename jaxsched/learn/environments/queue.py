"""A central queue as a pure environment. A step chooses the waiting task that goes next, as in RLScheduler."""

from dataclasses import astuple, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxsched.dispatch.analysis.load import with_defaults
from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.tables import NONE, get, put, row_if, table_of
from jaxsched.dispatch.engine.tasks.queue import Waiting
from jaxsched.dispatch.engine.tasks.scheduler import Scheduler, may_go_next, task_in
from jaxsched.dispatch.engine.tasks.state import State
from jaxsched.dispatch.engine.tasks.workflows import Workflows
from jaxsched.dispatch.model.checks import MAX_HELD_JOBS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.queue import QueuePolicy, Task, in_order
from jaxsched.dispatch.workloads.generated import Workload, draw_job
from jaxsched.dispatch.workloads.jobs import Job, power_of_two
from jaxsched.dispatch.workloads.trace import Trace, looped
from jaxsched.errors import InputError
from jaxsched.learn.environments.dispatch import FIRST_RANDOM_STREAM
from jaxsched.learn.environments.pure import Info, PureEnv, action_index
from jaxsched.learn.episodes import Setting
from jaxsched.learn.learner import take
from jaxsched.learn.queue import FEATURES, TINY, features_of
from jaxsched.learn.queue_simulator import OBJECTIVES, QueueSimulator
from jaxsched.learn.simulator import Episode
from jaxsched.runtime.kernels.call import kernel

LAST = np.int32(2**31 - 1)


class Asking(Scheduler):
    """It leaves each choice to the agent."""

    def choose(self, fleet: FleetArrays, state: State, tables: Any) -> State:
        asks = self.best(fleet, state, tables).row >= 0
        return state._replace(stream=state.stream._replace(asks=asks), round=state.round._replace(goes_on=asks))


class QueueParams(struct.PyTreeNode):
    max_steps_in_episode: int = struct.field(pytree_node=False)
    load: ArrayLike  # jobs arrive this many times as fast
    trace: Job | None  # a trace's jobs, which are here so that they are no constants of the compiled code


class QueueState(struct.PyTreeNode):
    time: Array  # steps taken in this episode
    seed: Array
    stream: Array  # of the jobs; on a trace, the first job
    episode: Episode
    rows: Array  # [window] the engine's, of the tasks that are shown; NONE past the last
    tasks: Task  # [window] as a `QueuePolicy` sees them

    @property
    def action_mask(self) -> Array:
        return self.rows >= 0


class PureQueueEnv(PureEnv):
    """A central queue in gymnax's shape. The action is one of the first `window` tasks that may go next.

    That task starts if it fits. Otherwise slots are reserved for it and, with `backfill`, the agent goes on to choose
    among those that can start without delaying it. An episode terminates when its `jobs` have ended, and its return is
    minus the sum of their `objective`: "response" or bounded "slowdown". A lost job costs what `QueueSimulator` says.
    """

    def __init__(
        self,
        workload: Workload | Trace,
        fleet: Fleet | None = None,
        *,
        objective: str = "response",
        jobs: int = 256,
        window: int = 32,
        backfill: bool = True,
    ) -> None:
        source, fleet = with_defaults(workload, fleet)
        if objective not in OBJECTIVES:
            raise InputError(f"objective must be one of {', '.join(OBJECTIVES)}, not {objective!r}")
        check_number("window", window, 1, 4096, whole=True)
        largest = power_of_two(source.graphs.sizes.max() if source.graphs else 1)
        check_number("jobs", jobs, 1, MAX_HELD_JOBS // largest, whole=True)
        self.workload, self.fleet, self.jobs = source, fleet, min(jobs, source.jobs)
        self.num_actions, self.obs_shape = window, (window * (FEATURES + 2),)
        policy, tasks = QueuePolicy(in_order, name="the environment", backfill=backfill), self.jobs * largest
        given = QueueSimulator.of(Setting(source, fleet), policy, objective, self.jobs, tasks)
        central: Any = given.engine.runs_tasks if isinstance(given.engine, Workflows) else given.engine
        engine = replace(central, scheduler=Asking(*astuple(replace(central.scheduler, rescores=False))))
        self._simulator = given.replace(
            engine=replace(given.engine, runs_tasks=engine) if central.in_graphs else engine
        )
        trace = jax.device_put(looped(source, np.arange(source.jobs))) if isinstance(source, Trace) else None
        self.default_params = QueueParams(4 * tasks, np.float32(1), trace)

    def _job(self, seed: Array, stream: Array, params: QueueParams, number: Array) -> Job:
        if isinstance(source := self.workload, Trace):
            job: Any = get(params.trace, (stream % source.jobs + number) % source.jobs)
        else:
            job = draw_job(source.rates(), source.law, seed, stream, number)
        gap = jnp.where(number > 0, job.gap / jnp.asarray(params.load, jnp.float32), 0)
        return job._replace(gap=jnp.where(number < self.jobs, gap, np.float32(np.inf)))  # type: ignore[no-any-return]

    def _call(self, function: Any, *arguments: Any) -> Any:
        """As a kernel, since `vmap` would copy the engine's tables at every event."""
        return take(kernel(function, lanes=1)(*jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], arguments)), 0)

    def _shown(self, episode: Episode) -> tuple[Array, Task]:
        """The rows of the first tasks that may go next, in the order of their coming, and those tasks."""
        fleet, state = self._simulator.fleet, episode.state
        state, tables = (state, None) if isinstance(state, State) else (state.inner, state.tables)

        def keep(task: Waiting, kept: tuple[Array, Array]) -> tuple[Array, Array]:
            return put(kept, row_if(may_go_next(fleet, state, task.row), kept[0].argmax()), (task.key[2], task.row))

        none: Any = table_of((LAST, NONE), self.num_actions)
        numbers, rows = state.queue.search(lambda task, kept: task.key[2] < kept[0].max(), keep, none)
        rows = rows[numbers.argsort()]
        return rows, jax.vmap(partial(task_in, fleet, state, tables))(rows)

    def encode(self, task: Task) -> Array:
        """A task's row of the observation, so that a network which scores rows can be a `QueuePolicy`."""
        seconds = jnp.log((task.estimate + TINY) / np.float32(self.workload.mean_length + TINY))
        return jnp.concatenate([jnp.tanh(features_of(task)), jnp.stack([jnp.tanh(seconds / 4), 1.0])])

    def get_obs(self, state: QueueState, params: Any = None, key: Array | None = None) -> Array:
        return jnp.where(state.action_mask[:, None], jax.vmap(self.encode)(state.tasks), 0).ravel()

    @partial(jax.jit, static_argnums=0)
    def reset_stream(self, seed: ArrayLike, stream: ArrayLike, params: Any = None) -> tuple[Array, QueueState]:
        """`reset` to the jobs that `compare(seed=seed)` runs as `stream`. A trace loops from its job `stream`."""

        def start(seed: Array, stream: Array) -> QueueState:
            episode = self._simulator.start(
                partial(self._job, seed, stream, params or self.default_params), seed, stream
            )
            return QueueState(jnp.int32(0), seed, stream, episode, *self._shown(episode))

        state = self._call(start, jnp.asarray(seed, jnp.uint32), jnp.asarray(stream, jnp.int32))
        return self.get_obs(state), state

    def reset_env(self, key: Array, params: QueueParams) -> tuple[Array, QueueState]:
        seed, bits = jax.random.bits(key, (2,), jnp.uint32)
        return self.reset_stream(seed, FIRST_RANDOM_STREAM + bits % FIRST_RANDOM_STREAM, params)  # type: ignore[no-any-return]

    @partial(jax.jit, static_argnums=0)
    def step_env(
        self, key: Array, state: QueueState, action: ArrayLike, params: QueueParams
    ) -> tuple[Array, QueueState, Array, Array, Info]:
        def step(state: QueueState, place: Array) -> Any:
            row = jnp.where((place >= 0) & state.action_mask[place], state.rows[place], state.rows[0])
            episode, _, ended = self._simulator.step(
                state.episode, row, partial(self._job, state.seed, state.stream, params)
            )
            return QueueState(state.time + 1, state.seed, state.stream, episode, *self._shown(episode)), ended

        state, ended = self._call(step, state, action_index(action, self.num_actions))
        info = {"ended": ended.jobs, "completed": ended.completed, "response": ended.response}
        return self.get_obs(state), state, ended.reward, self._simulator.is_over(state.episode), info
