"""The pure dispatch and queue environments behind Gymnasium's interfaces."""

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched.dispatch.model.checks import MAX_RECORDS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError, InputWarning, needs_extra
from jaxsched.learn.environments.dispatch import PureDispatchEnv
from jaxsched.learn.environments.queue import PureQueueEnv
from jaxsched.learn.learner import take
from jaxsched.learn.rewards import Reward
from jaxsched.runtime import devices

with needs_extra("gym"):
    import gymnasium
    from gymnasium.vector.utils import batch_space

NOT_STARTED = "call reset() first: the episode has not begun, or has ended"
STREAMS_PER_CORE = 256  # up to which a step on the CPU is quicker than a round trip to an accelerator
RENDERING = {"render_modes": ["ansi"], "render_fps": 4}


@jax.jit
def _where_marked(marked: Any, new: Any, old: Any) -> Any:
    return jax.vmap(lambda flag, *states: jax.tree.map(partial(jnp.where, flag), *states))(marked, new, old)


class Streams:
    """`count` environments. Since `seed` was set, episode e of environment i is stream e x `count` + i."""

    def __init__(self, count: int, env: PureDispatchEnv, device: str, render_mode: str | None) -> None:
        check_number("num_envs x jobs", count * env.workload.jobs, 1, MAX_RECORDS, whole=True)
        if render_mode not in (None, "ansi"):
            raise InputError(f"render_mode must be None or 'ansi', not {render_mode!r}")
        self.count, self.env, self.device, self.seed = count, env, device, 0
        self.state: Any = None
        self.episodes = np.zeros(count, np.int64)
        self.terminated, self.truncated = np.ones(count, bool), np.zeros(count, bool)
        self.has_events = env.fleet.needs_events
        self.observation_space = gymnasium.spaces.Box(-1, 1, env.obs_shape, np.float32)
        self.action_space: gymnasium.Space[Any] = gymnasium.spaces.Discrete(env.num_actions)
        # The workload's and the fleet's own numbers round exactly as they do in `compare`.
        self.params = self._on_device(env.default_params.replace(rate=None, mix=None, deadline=None, speeds=None))

    def _on_device(self, tree: Any) -> Any:
        with devices.use(self.device), devices.cpu_if_narrow(self.count, STREAMS_PER_CORE):
            return jax.device_put(tree, jnp.zeros(()).device)

    @cached_property
    def _begin(self) -> Callable[..., Any]:
        return jax.jit(jax.vmap(self.env.reset_with_outages, (None, 0, 0, None)))

    @cached_property
    def _advance(self) -> Callable[..., Any]:
        def step(state: Any, action: Any, params: Any) -> Any:
            observation, state, reward, terminated, info = self.env.step_env(None, state, action, params)  # type: ignore[arg-type]
            return state, (observation, reward, terminated, self.env.is_truncated(state, params), info)

        return jax.jit(jax.vmap(step, (0, 0, None)), donate_argnums=0)

    def __getstate__(self) -> dict[str, Any]:
        """Compiled functions do not pickle, and are made again when they are next used."""
        return {name: value for name, value in vars(self).items() if name not in ("_begin", "_advance")}

    @property
    def ended(self) -> np.ndarray:
        return self.terminated | self.truncated  # type: ignore[no-any-return]

    @property
    def started(self) -> bool:
        return bool(self.episodes.any())

    def reset(self, seed: int | None, entropy: np.random.Generator) -> np.ndarray:
        if seed is not None or not self.started:
            self.seed, self.episodes[:] = int(entropy.integers(2**32)) if seed is None else seed % 2**32, 0
        return self.restart(np.ones(self.count, bool))

    def restart(self, marked: np.ndarray) -> np.ndarray:
        """Begin the next episode in the `marked` environments. Only their rows of the observations mean anything."""
        streams = (self.episodes * self.count + np.arange(self.count)).astype(np.int32)
        # A trace has one stream of jobs: itself, from its first job.
        of_jobs = 0 * streams if isinstance(self.env.workload, Trace) else streams
        observation, state = self._begin(np.uint32(self.seed), *self._on_device((of_jobs, streams)), self.params)
        self.state = state if marked.all() else _where_marked(marked, state, self.state)
        self.episodes += marked
        self.terminated, self.truncated = self.terminated & ~marked, self.truncated & ~marked
        return np.array(observation)

    def mask(self) -> dict[str, np.ndarray]:
        """The part of `info` that says which machines the next actions may name, where not all always can be."""
        return {"action_mask": np.array(self.state.action_mask, np.int8)} if self.has_events else {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """The results mean nothing for an environment whose episode had already ended."""
        if self.ended.all():
            raise gymnasium.error.ResetNeeded(NOT_STARTED)
        chosen, last = np.asarray(actions).reshape(-1), self.env.num_actions - 1
        if len(chosen) != self.count or chosen.dtype.kind not in "iu" or not 0 <= chosen.min() <= chosen.max() <= last:
            raise InputError(
                f"an action is a machine from 0 to {last} for each of {self.count} streams, not {actions!r}"
            )
        self.state, results = self._advance(self.state, chosen.astype(np.int32), self.params)
        observation, earned, self.terminated, self.truncated, info = jax.tree.map(np.array, results)
        if info["overflowed"].any():
            message = "an episode was truncated because it held more jobs than its room; pass a larger room, or none"
            warnings.warn(message, InputWarning, stacklevel=3)
        return observation, earned, info

    def endings(self) -> tuple[np.ndarray, np.ndarray]:
        """Whether each environment's episode has terminated, and whether it was truncated."""
        return self.terminated.copy(), self.truncated.copy()

    def describe(self, stream: int) -> str:
        """The arriving job, and what each machine would make of it."""
        if not self.started:
            raise gymnasium.error.ResetNeeded(NOT_STARTED)
        state = take(self.state, stream)
        seen = jax.device_get(self.env.policy_observation(state, self.params))
        size = f"length {seen.length:.3g} s" if seen.input_tokens is None else f"{seen.input_tokens} input tokens"
        lines = [f"{'step' if self.has_events else 'job'} {state.time}: {size}, deadline {seen.deadline:.3g} s"]
        for machine, (wait, response) in enumerate(zip(seen.wait.tolist(), seen.response.tolist(), strict=True)):
            forecast = f"wait {wait:.3g} s, response {response:.3g} s" if seen.usable[machine] else "not usable"
            lines.append(f"machine {machine}: {forecast}")
        return "\n".join(lines)


class DispatchEnv(gymnasium.Env):
    """A step places one job. After `reset(seed=s)` the episodes are streams 0, 1, ... of `compare(seed=s)`.

    The arguments are `PureDispatchEnv`'s, a `device`, and `render_mode="ansi"` for `render` to return text.
    """

    metadata = RENDERING

    def __init__(
        self,
        workload: Workload | Trace | None = None,
        fleet: Fleet | None = None,
        *,
        reward: str | Reward = "both",
        estimate_error: float = 0.0,
        inputs: str = "bounded",
        room: int | None = None,
        device: str = "auto",
        render_mode: str | None = None,
    ) -> None:
        env = PureDispatchEnv(workload, fleet, reward=reward, estimate_error=estimate_error, inputs=inputs, room=room)
        self._streams, self.render_mode = Streams(1, env, device, render_mode), render_mode
        self.observation_space, self.action_space = self._streams.observation_space, self._streams.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._streams.reset(seed, self.np_random)[0], take(self._streams.mask(), 0)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, gain, info = self._streams.step(action)
        terminated, truncated = (flags.item() for flags in self._streams.endings())
        info = {name: x.item() for name, x in info.items()} | take(self._streams.mask(), 0)
        return observation[0], gain.item(), terminated, truncated, info

    def render(self) -> Any:
        return self._streams.describe(0) if self.render_mode else None


def _marked(info: dict[str, np.ndarray], marked: np.ndarray) -> dict[str, np.ndarray]:
    """A vector environment's `info`, in which each entry holds for the `marked` environments."""
    return info | {f"_{name}": marked.copy() for name in info}


class DispatchVectorEnv(gymnasium.vector.VectorEnv):
    """`num_envs` streams in one compiled step. The step after one's episode has ended starts its next."""

    metadata = RENDERING | {"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int,
        workload: Workload | Trace | None = None,
        fleet: Fleet | None = None,
        *,
        reward: str | Reward = "both",
        estimate_error: float = 0.0,
        inputs: str = "bounded",
        room: int | None = None,
        device: str = "auto",
        render_mode: str | None = None,
    ) -> None:
        env = PureDispatchEnv(workload, fleet, reward=reward, estimate_error=estimate_error, inputs=inputs, room=room)
        streams = Streams(num_envs, env, device, render_mode)
        self._streams, self.num_envs, self.render_mode = streams, num_envs, render_mode
        self.single_observation_space, self.single_action_space = streams.observation_space, streams.action_space
        self.observation_space = batch_space(streams.observation_space, num_envs)
        self.action_space = batch_space(streams.action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if options and "reset_mask" in options:
            raise InputError("these streams run in step, so they cannot be reset one by one")
        super().reset(seed=seed)
        return self._streams.reset(seed, self.np_random), self._masks()

    def _masks(self) -> dict[str, Any]:
        return _marked(self._streams.mask(), np.ones(self.num_envs, bool))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        streams, restarts = self._streams, self._streams.ended
        if restarts.all() and streams.started:
            return streams.restart(restarts), np.zeros(self.num_envs, np.float32), *streams.endings(), self._masks()
        observation, gain, info = streams.step(actions)
        if restarts.any():
            observation[restarts], gain[restarts] = streams.restart(restarts)[restarts], 0
        return observation, gain, *streams.endings(), _marked(info, ~restarts) | self._masks()

    def render(self) -> Any:
        return tuple(map(self._streams.describe, range(self.num_envs))) if self.render_mode else None


class QueueEnv(gymnasium.Env):
    """A step chooses the waiting task that goes next, in a random episode. The arguments are `PureQueueEnv`'s."""

    def __init__(self, workload: Workload | Trace, fleet: Fleet | None = None, **options: Any) -> None:
        self._env = PureQueueEnv(workload, fleet, **options)
        self._state: Any = None
        self.observation_space = gymnasium.spaces.Box(-1, 1, self._env.obs_shape, np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._env.num_actions)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        observation, self._state = self._env.reset(jax.random.key(self.np_random.integers(2**31)))
        return np.array(observation), {"action_mask": np.array(self._state.action_mask, np.int8)}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded(NOT_STARTED)
        env, params = self._env, self._env.default_params
        observation, state, reward, terminated, info = env.step_env(None, self._state, action, params)
        truncated = bool(env.is_truncated(state, params))
        self._state = None if terminated or truncated else state
        info = {name: x.item() for name, x in info.items()} | {"action_mask": np.array(state.action_mask, np.int8)}
        return np.array(observation), reward.item(), bool(terminated), truncated, info
