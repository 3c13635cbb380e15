"""The dispatch model as a pure environment. A step places one job, or one attempt at it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxsched.dispatch.analysis.load import with_defaults
from jaxsched.dispatch.engines.engine import COMPLETED
from jaxsched.dispatch.machines import Machines, fleet_arrays, per_machine, slowdowns
from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation
from jaxsched.dispatch.rollout import peek, place
from jaxsched.dispatch.workloads.generated import Workload, draw_jobs
from jaxsched.dispatch.workloads.jobs import Job, with_estimates
from jaxsched.dispatch.workloads.trace import Trace, looped
from jaxsched.errors import InputError
from jaxsched.learn.decisions import EventDecisions
from jaxsched.learn.environments.pure import Info, PureEnv, action_index
from jaxsched.learn.episodes import Setting, time_unit
from jaxsched.learn.learner import take
from jaxsched.learn.networks import encode, input_size
from jaxsched.learn.rewards import Reward, check_reward, earning, placed_job, reward

FIRST_RANDOM_STREAM = 2**30  # far past those that `compare` scores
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
    job: Job  # the next to arrive, with fields of shape [1]
    engine: Any  # the engine's state before that job arrives; of the event engine, a `Paused` one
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
        room: The most jobs that the event engine can hold at once. `info["overflowed"]` counts those that it could not.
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
        check_reward(reward, fleet.is_llm)
        if inputs not in INPUTS:
            raise InputError(f"inputs must be one of {', '.join(INPUTS)}, not {inputs!r}")
        setting = Setting(source, fleet, estimate_error, room=room)
        setting.check()
        self.workload, self.fleet, self._reward, self._estimate_error = source, fleet, reward, estimate_error
        self._engine = setting.engine(tracks_jobs=inputs == "balancer" or fleet.needs_events)
        self._inputs, self._unit = inputs, time_unit(setting)
        self.num_actions, self.obs_shape = fleet.machines, (input_size(inputs, fleet.machines),)
        params = DispatchParams(source.jobs, speeds=None if fleet.is_llm else np.float32(per_machine(fleet, "speed")))
        if isinstance(source, Trace):
            self.default_params = params.replace(trace=jax.device_put(looped(source, np.arange(source.jobs))))
        else:
            rate, deadline = np.float32(source.rate), np.float32(source.deadline or np.inf)
            mix = None if source.generator else np.array(list(source.mix.values()), np.float32)
            self.default_params = params.replace(rate=rate, mix=mix, deadline=deadline)

    def _machines(self, params: DispatchParams) -> Machines:
        machines = fleet_arrays(self.fleet, self.workload.types)
        if params.speeds is None:
            return machines
        if self.fleet.is_llm:
            raise InputError("params.speeds must be None on an LLM fleet; give its groups their speeds")
        speed = _float32("speeds", params.speeds, (self.num_actions,))[:, None]
        slowdown = slowdowns(self.fleet, self.workload.types).astype(np.float32)[..., None]
        return machines._replace(speed=speed, pace=slowdown / speed[None])

    def _generated_job(self, source: Workload, seed: Array, stream: Array, time: Array, params: DispatchParams) -> Job:
        # XLA rounds products of constants, and of scalars, unlike those in `compare`. Hence the barrier, and two jobs.
        rates = jax.lax.optimization_barrier(source.rates())
        if params.rate is not None:
            rates = rates._replace(mean_gap=1 / _float32("rate", params.rate))
        if params.mix is not None:
            totals = _float32("mix", params.mix, (len(source.types),)).cumsum()
            rates = rates._replace(thresholds=totals[:-1] / totals[-1])
        return take(draw_jobs(source, rates, seed, stream[None], time, 2), 0)

    def _recorded_job(self, source: Trace, stream: Array, time: Array, params: DispatchParams) -> Job:
        row = (stream % source.jobs + time) % source.jobs
        job = jax.tree.map(lambda column: jnp.asarray(column)[row][None], params.trace)
        if params.rate is None:
            return job
        own_rate = np.float32(source.jobs / max(source.arrival[-1], 1e-9))
        return job._replace(gap=job.gap * (own_rate / _float32("rate", params.rate)))

    def _job(self, seed: Array, stream: Array, time: Array, params: DispatchParams) -> Job:
        """Job `time` of a stream that never ends, so an episode's last observation is a true next state."""
        if params.mix is not None and self.default_params.mix is None:
            raise InputError("a trace or a generator gives its jobs their types, so params.mix must be None")
        if isinstance(self.workload, Trace):
            job = self._recorded_job(self.workload, stream, time, params)
        else:
            job = self._generated_job(self.workload, seed, stream, time, params)
        if params.deadline is not None:
            job = job._replace(deadline=_float32("deadline", params.deadline)[None])
        if self._estimate_error:
            error = np.float32(self._estimate_error)
            job = take(with_estimates(take(job, None), error, seed, stream[None], time), 0)
        return job._replace(gap=jnp.where(time > 0, job.gap, 0))

    def _episode_job(self, seed: Array, stream: Array, params: DispatchParams, numbers: Array) -> Job:
        job = self._job(seed, stream, numbers[0], params)
        return job._replace(gap=jnp.where(numbers < params.max_steps_in_episode, job.gap, jnp.inf))

    def _decisions(self, seed: Array, stream: Array, params: DispatchParams) -> EventDecisions:
        supply = Partial(self._episode_job, seed, stream, params)
        return EventDecisions(self._engine, self._machines(params), earning(self._reward), supply)

    def _observed(self, state: DispatchState, params: DispatchParams) -> tuple[Array, DispatchState]:
        """The state's observation, and the state with its mask."""
        seen = self.policy_observation(state, params)
        return self.encode(seen), state.replace(action_mask=seen.slots > 0)

    def reset_stream(self, seed: ArrayLike, stream: ArrayLike, params: Any = None) -> tuple[Array, DispatchState]:
        """`reset` to the jobs that `compare(seed=seed)` runs as `stream`. A trace loops from its job `stream`."""
        return self.reset_apart(seed, stream, stream, params)

    def reset_apart(self, seed: ArrayLike, stream: ArrayLike, outages: ArrayLike, params: Any) -> Any:
        """`reset_stream` to the jobs of one stream, and the random `outages` of another."""
        params = params or self.default_params
        check_number("params.max_steps_in_episode", params.max_steps_in_episode, 1, self.workload.jobs, whole=True)
        seed, stream, time = jnp.asarray(seed, jnp.uint32), jnp.asarray(stream, jnp.int32), jnp.int32(0)
        if self.fleet.needs_events:
            decisions = self._decisions(seed, stream, params)
            idle = decisions.resumed(decisions.idle(1, seed, outages))
            job = idle.job
        else:
            idle, job = self._engine.init(self._machines(params), 1), self._job(seed, stream, time, params)
        return self._observed(DispatchState(time, seed, stream, job, idle, jnp.ones(self.num_actions, bool)), params)

    def reset_env(self, key: Array, params: DispatchParams) -> tuple[Array, DispatchState]:
        seed, bits = jax.random.bits(key, (2,), jnp.uint32)
        return self.reset_stream(seed, FIRST_RANDOM_STREAM + bits % FIRST_RANDOM_STREAM, params)

    def step_env(
        self, key: Array, state: DispatchState, action: ArrayLike, params: DispatchParams
    ) -> tuple[Array, DispatchState, Array, Array, Info]:
        machines, job, machine = self._machines(params), state.job, action_index(action, self.num_actions)[None]
        if self.fleet.needs_events:
            return self._step_events(state, machine, params)
        engine, _, outcome = place(self._engine, machines, state.engine, job, lambda _: (None, machine))
        outcome, time = outcome.checked(machines.size), state.time + 1
        state = state.replace(time=time, job=self._job(state.seed, state.stream, time, params), engine=engine)
        success, completed = outcome.succeeded(job.deadline), jnp.asarray(outcome.status) == COMPLETED
        info = take({"response": outcome.response, "success": success, "completed": completed}, 0)
        earned = reward(self._reward, placed_job(machines, job, outcome))[0]
        return self.get_obs(state, params), state, earned, jnp.asarray(False), info

    def _step_events(self, state: DispatchState, machine: Array, params: DispatchParams) -> Any:
        decisions = self._decisions(state.seed, state.stream, params)
        paused, _, earned, fates = decisions.decide(state.engine, None, lambda _: (None, machine))
        info = {"ended": fates.jobs, "completed": fates.completed, "success": fates.successes}
        info |= {"response": fates.response, "overflowed": paused.state.overflowed}
        state = state.replace(time=state.time + 1, job=paused.job, engine=paused)
        return *self._observed(state, params), earned[0], paused.over[0], take(info, 0)

    def is_truncated(self, state: DispatchState, params: DispatchParams) -> Array:
        return jnp.asarray(False) if self.fleet.needs_events else super().is_truncated(state, params)

    def policy_observation(self, state: DispatchState, params: Any = None) -> Observation:
        """The arriving job and the fleet, in seconds, as `compare` shows them to a `Policy`."""
        fleet_state = state.engine.state if self.fleet.needs_events else state.engine
        seen = peek(self._engine, self._machines(params or self.default_params), fleet_state, state.job)
        return jax.tree.map(lambda leaf: leaf[..., 0], seen)

    def encode(self, observation: Observation) -> Array:
        """A `Policy`'s observation as this environment's vector, so that `compare` can run an agent trained here."""
        one_stream = jax.tree.map(lambda leaf: leaf[..., None], observation)
        return encode(self._inputs, one_stream, jnp.asarray(self._unit))[0]

    def get_obs(self, state: DispatchState, params: Any = None, key: Array | None = None) -> Array:
        """The observation of a state."""
        return self.encode(self.policy_observation(state, params))
