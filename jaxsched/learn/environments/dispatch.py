"""The dispatch model as a pure environment. A step places one job, or one attempt at it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxsched.dispatch.analysis.load import with_defaults
from jaxsched.dispatch.engine.choice import most_held
from jaxsched.dispatch.model.checks import MAX_HELD_JOBS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.machines import slowdowns
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.workloads.generated import Workload, draw_job
from jaxsched.dispatch.workloads.jobs import Job, with_estimate
from jaxsched.dispatch.workloads.trace import Trace, looped
from jaxsched.errors import InputError
from jaxsched.learn.environments.pure import Info, PureEnv, action_index
from jaxsched.learn.episodes import Setting
from jaxsched.learn.features import encode, encoded_size
from jaxsched.learn.learner import take
from jaxsched.learn.rewards import Reward, check_reward
from jaxsched.learn.simulator import Episode, Simulator
from jaxsched.runtime.kernels.call import kernel

FIRST_RANDOM_STREAM = 2**30  # far past those that `compare` scores
MOST_JOBS_IN_LANES = 1024  # a larger job buffer is updated in place, since lanes work on a copy
INPUTS = ("bounded", "balancer")


class DispatchParams(struct.PyTreeNode):
    """The numbers of an episode. One that is None stays as the workload or the fleet has it."""

    max_steps_in_episode: int = struct.field(pytree_node=False)  # jobs; static, and at most the workload's
    rate: ArrayLike | None = None  # jobs a second
    mix: ArrayLike | None = None  # [job types]: their weights, in the order of the workload's `types`
    deadline: ArrayLike | None = None  # seconds; infinite for none
    speeds: ArrayLike | None = None  # [machines]
    trace: Job | None = None  # a trace's jobs, which are here so that they are no constants of the compiled code


class DispatchState(struct.PyTreeNode):
    time: Array  # steps taken in this episode
    seed: Array
    stream: Array  # of the jobs; on a trace, the first job
    episode: Episode
    overflowed: Array  # whether the fleet has held more jobs than `room`
    action_mask: Array  # [machines] which are usable


def _float32(name: str, value: ArrayLike, shape: tuple[int, ...] = ()) -> Array:
    value = jnp.asarray(value, jnp.float32)
    if value.shape != shape:
        raise InputError(f"params.{name} must have shape {shape}, not {value.shape}; use vmap for several settings")
    return value


class PureDispatchEnv(PureEnv):
    """Online dispatch in gymnax's shape. The action is the machine for the job that has just arrived.

    Episodes are truncated, never terminated. A job that is sent to a machine that does not exist is rejected: its
    response is infinite, and it does not succeed.

    On a fleet that needs the event engine, a step places an attempt, on a machine that `state.action_mask` marks. It
    earns the change in the rewards that all jobs so far would get if no more arrived. An episode terminates once all
    its jobs have ended, and its return is the sum of their rewards.

    Args:
        workload: The jobs, and how many an episode has. By default, the AIRL paper's.
        fleet: The machines.
        reward: "deadline", "smooth", "both", or a JAX function of one placed job, as `train_dispatch` takes.
        estimate_error: The log deviation of the length estimates that the agent is shown.
        inputs: "bounded", or "balancer" for an observation of only what a real load balancer knows.
        room: The most jobs that the fleet can hold at once; by default, all of an episode's. Less makes a step faster,
            and an episode that needs more is truncated there, with `info["overflowed"]` set.
    """

    def __init__(
        self,
        workload: Workload | Trace | None = None,
        fleet: Fleet | None = None,
        *,
        reward: str | Reward = "both",
        estimate_error: float = 0.0,
        inputs: str = "bounded",
        room: int | None = None,
    ) -> None:
        source, fleet = with_defaults(workload, fleet)
        check_reward(reward, fleet.is_llm, has_watts=fleet.has_watts)
        if inputs not in INPUTS:
            raise InputError(f"inputs must be one of {', '.join(INPUTS)}, not {inputs!r}")
        if room is not None:
            check_number("room", room, 1, MAX_HELD_JOBS, whole=True)
        setting = Setting(source, fleet, estimate_error)
        setting.check()
        self.workload, self.fleet, self.time_unit = source, fleet, setting.time_unit()
        self._inputs, self._estimate_error = inputs, estimate_error
        held = room or min(most_held(fleet, source.jobs), MAX_HELD_JOBS)
        self._given = setting.simulator(reward, inputs == "balancer" or fleet.needs_events, held)
        self.num_actions, self.obs_shape = fleet.machines, (encoded_size(inputs, fleet.machines),)
        params = DispatchParams(source.jobs, speeds=None if fleet.is_llm else self._given.fleet.speed)
        if isinstance(source, Trace):
            self.default_params = params.replace(trace=jax.device_put(looped(source, np.arange(source.jobs))))
        else:
            rate, deadline = np.float32(source.rate), np.float32(source.deadline or np.inf)
            mix = None if source.generator else np.array(list(source.mix.values()), np.float32)
            self.default_params = params.replace(rate=rate, mix=mix, deadline=deadline)

    def _simulator(self, params: DispatchParams) -> Simulator:
        if params.speeds is None:
            return self._given
        if self.fleet.is_llm:
            raise InputError("params.speeds must be None on an LLM fleet; give its groups their speeds")
        speed = _float32("speeds", params.speeds, (self.num_actions,))
        pace = slowdowns(self.fleet, self.workload.types).astype(np.float32) / speed[None]
        return self._given.replace(fleet=self._given.fleet._replace(speed=speed, pace=pace))  # type: ignore[no-any-return]

    def _generated_job(
        self, source: Workload, seed: Array, stream: Array, number: Array, params: DispatchParams
    ) -> Job:
        # Without the barrier XLA would fold these constants, and round their products unlike `compare`.
        rates = jax.lax.optimization_barrier(source.rates())
        if params.rate is not None:
            rates = rates._replace(mean_gap=1 / _float32("rate", params.rate))
        if params.mix is not None:
            totals = _float32("mix", params.mix, (len(source.types),)).cumsum()
            rates = rates._replace(thresholds=totals[:-1] / totals[-1])
        return draw_job(rates, source.law, seed, stream, number)

    def _recorded_job(self, source: Trace, stream: Array, number: Array, params: DispatchParams) -> Job:
        row = (stream % source.jobs + number) % source.jobs
        job = jax.tree.map(lambda column: jnp.asarray(column)[row], params.trace)
        if params.rate is None:
            return job
        own_rate = np.float32(source.jobs / max(source.arrival[-1], 1e-9))
        return job._replace(gap=job.gap * (own_rate / _float32("rate", params.rate)))

    def _job(self, seed: Array, stream: Array, params: DispatchParams, number: Array) -> Job:
        """A FIFO fleet's jobs never end, so that an episode's last observation is a true next state."""
        if params.mix is not None and self.default_params.mix is None:
            raise InputError("a trace or a generator gives its jobs their types, so params.mix must be None")
        if isinstance(self.workload, Trace):
            job = self._recorded_job(self.workload, stream, number, params)
        else:
            job = self._generated_job(self.workload, seed, stream, number, params)
        if params.deadline is not None:
            job = job._replace(deadline=_float32("deadline", params.deadline))
        if self._estimate_error:
            job = with_estimate(job, np.float32(self._estimate_error), seed, stream, number)
        gap = jnp.where(number > 0, job.gap, 0)
        ended = (number >= params.max_steps_in_episode) & self.fleet.needs_events
        return job._replace(gap=jnp.where(ended, np.float32(np.inf), gap))

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """An engine with a job buffer runs as a kernel, since `vmap` would copy the buffer at every event."""
        if not self._given.engine.capacity:
            return function(*arguments)
        lanes = None if self._given.engine.capacity <= MOST_JOBS_IN_LANES else 1
        return take(kernel(function, lanes=lanes)(*jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], arguments)), 0)

    def _observed(self, state: DispatchState, params: DispatchParams) -> tuple[Array, DispatchState]:
        """The state's observation, and the state with its mask."""
        seen = self.policy_observation(state, params)
        return self.encode(seen), state.replace(action_mask=seen.usable)

    def reset_stream(self, seed: ArrayLike, stream: ArrayLike, params: Any = None) -> tuple[Array, DispatchState]:
        """`reset` to the jobs that `compare(seed=seed)` runs as `stream`. A trace loops from its job `stream`."""
        return self.reset_with_outages(seed, stream, stream, params)  # type: ignore[no-any-return]

    @partial(jax.jit, static_argnums=0)
    def reset_with_outages(self, seed: ArrayLike, stream: ArrayLike, outages: ArrayLike, params: Any) -> Any:
        """`reset_stream` to the jobs of one stream, and the random `outages` of another."""
        params = params or self.default_params
        check_number("params.max_steps_in_episode", params.max_steps_in_episode, 1, self.workload.jobs, whole=True)
        seed, stream = jnp.asarray(seed, jnp.uint32), jnp.asarray(stream, jnp.int32)

        def start(seed: Array, stream: Array, outages: Array) -> Episode:
            return self._simulator(params).start(partial(self._job, seed, stream, params), seed, outages)

        episode, usable = self._call(start, seed, stream, outages), jnp.ones(self.num_actions, bool)
        return self._observed(DispatchState(jnp.int32(0), seed, stream, episode, jnp.bool(False), usable), params)

    def reset_env(self, key: Array, params: DispatchParams) -> tuple[Array, DispatchState]:
        seed, bits = jax.random.bits(key, (2,), jnp.uint32)
        return self.reset_stream(seed, FIRST_RANDOM_STREAM + bits % FIRST_RANDOM_STREAM, params)

    @partial(jax.jit, static_argnums=0)
    def step_env(
        self, key: Array, state: DispatchState, action: ArrayLike, params: DispatchParams
    ) -> tuple[Array, DispatchState, Array, Array, Info]:
        simulator = self._simulator(params)

        def step(episode: Episode, machine: Array, seed: Array, stream: Array) -> Any:
            return simulator.step(episode, machine, partial(self._job, seed, stream, params))

        machine = action_index(action, self.num_actions)
        episode, reward, ended = self._call(step, state.episode, machine, state.seed, state.stream)
        state = state.replace(time=state.time + 1, episode=episode, overflowed=state.overflowed | (ended.overflows > 0))
        if self.fleet.needs_events:
            info = {"ended": ended.jobs, "completed": ended.completed, "success": ended.successes}
            info["response"] = ended.response
        else:
            info = {"completed": ended.completed > 0, "success": ended.successes > 0}
            info["response"] = ended.response + ended.lost_after
        info["overflowed"] = state.overflowed
        return *self._observed(state, params), reward, simulator.is_over(episode), info

    def is_truncated(self, state: DispatchState, params: DispatchParams) -> Array:
        return state.overflowed if self.fleet.needs_events else state.overflowed | super().is_truncated(state, params)

    def policy_observation(self, state: DispatchState, params: Any = None) -> Observation:
        """The arriving job and the fleet, in seconds, as `compare` shows them to a `Policy`."""
        seen = self._simulator(params or self.default_params).observe(state.episode)
        return jax.tree.map(jnp.asarray, seen)  # type: ignore[no-any-return]

    def encode(self, observation: Observation) -> Array:
        """A `Policy`'s observation as this environment's vector, so that `compare` can run an agent trained here."""
        return encode(self._inputs, observation, jnp.asarray(self.time_unit))

    def get_obs(self, state: DispatchState, params: Any = None, key: Array | None = None) -> Array:
        """The observation of a state."""
        return self.encode(self.policy_observation(state, params))
