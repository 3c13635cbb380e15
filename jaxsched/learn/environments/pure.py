"""What the pure environments share: gymnax 1's interface, with its automatic reset."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxsched.errors import InputError
from jaxsched.learn.environments.spaces import Box, Discrete, space

Info = dict[str, Array]


def action_index(action: ArrayLike, actions: int) -> Array:
    """The action as an int32, or -1 if it is out of range, which a plain cast could wrap into range."""
    action = jnp.asarray(action)
    if action.shape or not jnp.issubdtype(action.dtype, jnp.integer):
        raise InputError(f"an action is one integer, not {action.dtype} of shape {action.shape}; use vmap for several")
    action = action.astype(int)
    return jnp.where((action >= 0) & (action < actions), action, -1).astype(jnp.int32)


class PureEnv(ABC):
    """One environment as pure functions of a state and of parameters, for `jit`, `vmap` and `scan`.

    A state has a `time`, and parameters have a `max_steps_in_episode`. An observation is a vector from -1 to 1.
    """

    num_actions: int
    obs_shape: tuple[int]
    default_params: Any

    @abstractmethod
    def reset_env(self, key: Array, params: Any) -> tuple[Array, Any]:
        """The first observation and state of a random episode."""

    @abstractmethod
    def step_env(self, key: Array, state: Any, action: ArrayLike, params: Any) -> tuple[Array, Any, Array, Array, Info]:
        """(observation, state, reward, terminated, info), with no time limit and no reset."""

    @partial(jax.jit, static_argnums=0)
    def reset(self, key: Array, params: Any = None) -> tuple[Array, Any]:
        """Begin a random episode, and return (observation, state)."""
        return self.reset_env(key, params or self.default_params)

    @partial(jax.jit, static_argnums=0)
    def step(
        self, key: Array, state: Any, action: ArrayLike, params: Any = None
    ) -> tuple[Array, Any, Array, Array, Array, Info]:
        """Take an action, and return (observation, state, reward, terminated, truncated, info).

        When an episode ends, the observation and state are the first of a new one that is drawn from `key`, and
        `info["final_observation"]` is the last of the old one.
        """
        params = params or self.default_params

        def step(key: Array, state: Any, action: ArrayLike) -> tuple[Array, Any, Array, Array, Array, Info]:
            last, state, reward, terminated, info = self.step_env(key, state, action, params)
            truncated = self.is_truncated(state, params)
            ended = terminated | truncated
            observation, state = jax.lax.cond(ended, lambda _: self.reset_env(key, params), lambda x: x, (last, state))
            info |= {"terminated": terminated, "truncated": truncated, "final_observation": last}
            return observation, state, reward, terminated, truncated, info

        return self._call(step, key, state, action)  # type: ignore[no-any-return]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, in whichever way suits this environment's state."""
        return function(*arguments)

    def is_truncated(self, state: Any, params: Any) -> Array:
        return jnp.asarray(state.time >= params.max_steps_in_episode)

    @property
    def name(self) -> str:
        return type(self).__name__

    def action_space(self, params: Any = None) -> Any:
        return space(Discrete, self.num_actions)

    def observation_space(self, params: Any = None) -> Any:
        return space(Box, -1.0, 1.0, self.obs_shape)
