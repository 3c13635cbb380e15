"""The dispatch agents by name."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any

import flax.linen as nn

from jaxsched.errors import InputError
from jaxsched.learn import custom, dqn, evolution, ppo, queue
from jaxsched.learn.agent import Agent
from jaxsched.learn.custom import DispatchLearner

# Each makes the agent from the user's network, or from None for its own.
AGENTS: dict[str, Callable[[nn.Module | None], Agent]] = {
    "dqn": partial(dqn.agent, dueling=False, imitates=False),
    "dueling": partial(dqn.agent, dueling=True, imitates=False),
    "airl": partial(dqn.agent, dueling=True, imitates=True),
    "ppo": ppo.agent,
    "scorer": evolution.scorer_agent,
    "balancer": evolution.balancer_agent,
    "queue": queue.agent,
}


def agent_name(agent: str | DispatchLearner) -> str:
    return agent if isinstance(agent, str) else type(agent).__name__


def find_agent(agent: str | DispatchLearner, network: nn.Module | None = None) -> Agent:
    if isinstance(agent, DispatchLearner):
        if network is not None:
            raise InputError(f"{agent_name(agent)} makes its own network; `network` is for the built-in agents")
        return custom.agent(agent)
    if agent not in AGENTS:
        raise InputError(f"unknown agent {agent!r}; choose from {', '.join(AGENTS)}, or give a DispatchLearner()")
    return AGENTS[agent](network)


def configure(agent: str | DispatchLearner, preset: str, changes: Mapping[str, Any]) -> Any:
    """An agent's hyperparameters: a preset, with these changes."""
    presets, name = find_agent(agent).presets, agent_name(agent)
    if preset not in presets:
        raise InputError(f"{name} has no preset {preset!r}; it has {', '.join(presets)}")
    known = [field.name for field in fields(presets[preset])]
    if unknown := [key for key in changes if key not in known]:
        raise InputError(f"{name} has no hyperparameter {unknown[0]!r}; it has {', '.join(known)}")
    return replace(presets[preset], **changes)
