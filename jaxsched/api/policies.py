"""Finding a policy by what users call it: a built-in name, a run folder, or `file.py:name`."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array

from jaxsched.dispatch.engine.tasks.choice import unqueued_keys
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Observation, Policy
from jaxsched.dispatch.policies.queue import QUEUED
from jaxsched.dispatch.policies.registry import FIXED, LLM_DEFAULTS, NEWER, ROUTERS
from jaxsched.dispatch.workloads.graphs import Graphs
from jaxsched.errors import InputError
from jaxsched.runtime.runs import SETTINGS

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


def default_policies(fleet: Fleet, graphs: Graphs | None = None) -> tuple[str, ...]:
    """The policies that run when none is named. For `graphs`, those that would act like another are left out."""
    is_wide = bool(graphs and graphs.widest.max() > 1)
    if graphs and (is_wide or graphs.has_several_tasks):
        queued = ["fcfs", *["easy"] * is_wide, "shortest-first", "least-work"]
        queued += ["critical-path"] * graphs.has_several_tasks
        queued += ["fair-share"] * (graphs.has_several_tasks or graphs.user is not None)
        dispatched = () if is_wide else ("least-request", "earliest-finish")
        return dispatched if dispatched and unqueued_keys(fleet) else (*queued, *dispatched)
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


def own_code(text: str) -> Any:
    """The network or learner that `FILE.py:NAME` names. A class is called with no arguments."""
    path, _, name = text.rpartition(":")
    found = defined_in(path or text, name)
    if found is None:
        raise InputError(f"{path} has nothing called {name!r}")
    try:
        return found() if isinstance(found, type) else found
    except TypeError as error:
        raise InputError(f"{name} needs arguments; in {path}, give a name to {name}(...), and pass that") from error


def _from_file(path: str, name: str) -> Policy:
    found = defined_in(path, name)
    if not isinstance(found, Policy) and not callable(found):
        raise InputError(
            f"{path} has no policy called {name!r}; define a jaxsched.Policy, or a function of the observation"
        )
    return replace(found if isinstance(found, Policy) else _from_function(found), name=name)


def load_trained(policy: PolicyLike) -> Trained | None:
    """The training run that `policy` is, or names as `FOLDER` or, with the user's code, as `FOLDER@FILE.py:NAME`."""
    if not isinstance(policy, str | Path):
        return policy if isinstance(policy, Trained) else None
    folder, _, code = str(policy).rpartition("@")
    if not (folder and ".py" in code and (Path(folder) / SETTINGS).is_file()):
        folder, code = str(policy), ""
    elif ".py:" not in code:
        raise InputError(f"{policy} does not say which network or learner of that file; write {policy}:NAME")
    if policy in (*POLICIES, *NEWER, *ROUTERS, *QUEUED) or not Path(folder).is_dir():
        return None
    from jaxsched.learn.training import load_run

    return load_run(folder, own_code(code) if code else None)


def load_policies(policy: PolicyLike) -> list[Policy]:
    """The policy that this stands for, or one for each grid point and seed of a run."""
    if isinstance(policy, Policy):
        return [policy]
    if run := load_trained(policy):
        if not run.policies:
            raise InputError(
                "every seed's loss turned NaN, so there is no policy; train with a lower learning_rate, and see that "
                "a reward of your own is finite for every job, lost ones too"
            )
        return run.policies
    if callable(policy):
        return [_from_function(policy)]
    if isinstance(policy, str):
        if built_in := (FIXED | NEWER | ROUTERS | QUEUED).get(policy):
            return [built_in]
        # Flax and Optax are imported only for a network: they would add a second to every command.
        if policy == "scorer":
            from jaxsched.learn.scorer import shipped

            return [shipped()]
        path, _, name = policy.rpartition(":")
        if path.endswith(".py"):
            return [_from_file(path, name)]
    names = ", ".join([*POLICIES, *NEWER, *ROUTERS, *QUEUED])
    raise InputError(f"unknown policy {str(policy)!r}; choose from {names}, a run folder, or FILE.py:NAME")
