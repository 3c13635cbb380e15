"""Finding a policy by what users call it: a built-in name, a run folder, or `file.py:name`."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array

from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation, Policy
from jaxsched.dispatch.policies.registry import FIXED, LLM_DEFAULTS, ROUTERS
from jaxsched.errors import InputError

POLICIES = (*FIXED, "scorer")
# Each policy compiles the event engine anew, so a run that names none gets only these.
EVENT_POLICIES = (
    "random",
    "round-robin",
    "nginx-least-conn",
    "haproxy-leastconn",
    "envoy-least-request",
    "earliest-finish",
)


@runtime_checkable
class Trained(Protocol):
    @property
    def policies(self) -> list[Policy]: ...


@dataclass
class Loaded:
    """The seeds of one row. Loaded once for many comparisons, a policy also compiles only once."""

    policies: list[Policy]


PolicyLike = str | Path | Policy | Trained | Callable[[Observation], Array]


def default_policies(fleet: Fleet) -> tuple[str, ...]:
    return LLM_DEFAULTS if fleet.is_llm else EVENT_POLICIES if fleet.needs_events else POLICIES


def _from_function(choose: Callable[[Observation], Array]) -> Policy:
    def act(params: None, memory: None, observation: Observation, key: Array) -> tuple[None, Array]:
        return None, choose(observation)

    return Policy(act, name=getattr(choose, "__name__", "policy"))


def defined_in(path: str, name: str) -> Any:
    """What the user's Python file defines under `name`, or None."""
    if not Path(path).is_file():
        raise InputError(f"{path} does not exist; code of your own is FILE.py:NAME")
    try:
        names: dict[str, Any] = runpy.run_path(path)
    except Exception as error:
        raise InputError(f"{path} failed to run: {type(error).__name__}: {error}") from error
    return names.get(name)


def _from_file(path: str, name: str) -> Policy:
    found = defined_in(path, name)
    if not isinstance(found, Policy) and not callable(found):
        raise InputError(
            f"{path} has no policy called {name!r}; define a jaxsched.Policy, or a function of the observation"
        )
    return replace(found if isinstance(found, Policy) else _from_function(found), name=name)


def load_policies(policy: PolicyLike) -> list[Policy]:
    """The policy that this stands for, or one for each grid point and seed of a run."""
    if isinstance(policy, Policy):
        return [policy]
    if isinstance(policy, Trained):
        if not policy.policies:
            raise InputError("every seed's loss turned NaN, so there is no policy; train with a lower learning_rate")
        return policy.policies
    if callable(policy):
        return [_from_function(policy)]
    if isinstance(policy, str):
        if built_in := FIXED.get(policy) or ROUTERS.get(policy):
            return [built_in]
        # Flax and Optax are imported only for a network: they would add a second to every command.
        if policy == "scorer":
            from jaxsched.learn.scorer import shipped

            return [shipped()]
        path, _, name = policy.rpartition(":")
        if path.endswith(".py"):
            return [_from_file(path, name)]
    if Path(policy).is_dir():
        from jaxsched.learn.training import load_run

        return load_policies(load_run(policy))
    raise InputError(
        f"unknown policy {str(policy)!r}; choose from {', '.join([*POLICIES, *ROUTERS])}, a run folder, or FILE.py:NAME"
    )
