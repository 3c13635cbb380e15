"""What `train dispatch` needs to know of a learner. A new agent is one file that makes an `Agent`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxsched.dispatch.policies.policy import Policy
from jaxsched.learn.episodes import Setting
from jaxsched.learn.learner import Cohort


class Member(NamedTuple):
    """One seed at one point of a grid."""

    seed: int
    config: Any
    point: Mapping[str, Any]  # the grid's values


class Agent(NamedTuple):
    presets: Mapping[str, Any]  # by name, with "default"; they are frozen dataclasses of hyperparameters, with `epochs`
    varying: Sequence[str]  # the hyperparameters in which members that train together may differ
    # (members, settings, directing policy) -> cohorts of a `Trainer` with those members in order
    cohorts: Callable[[Sequence[Member], Sequence[Setting], Policy], list[Cohort]]
    weight_shapes: Callable[[Any, int], Any]  # (config, machines) -> the shapes of one member's weights
    policy: Callable[[Any, int, Any], Policy]  # (config, machines, weights) -> the trained policy
    features: Callable[[Any], int] = lambda config: 0  # config -> the columns of the table that a user's network gets
    needs_value: bool = False  # whether that network must also give the state's value
    directed: bool = False  # whether it learns from the directing policy
