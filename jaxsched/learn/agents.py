"""The agents behind one interface, for the training loop and for loading a run."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxsched.dispatch.policy import Policy
from jaxsched.errors import InputError
from jaxsched.learn import dqn, dqn_settings, evolution, scorer
from jaxsched.learn.dqn_settings import QLearning
from jaxsched.learn.episodes import Setting, time_unit
from jaxsched.learn.evolution import Evolution
from jaxsched.runtime.devices import map_blocks, on_cpu, workers

AGENTS = ("dqn", "dueling", "airl", "scorer")
PRESETS = ("default", "paper")
CURVES = ("success_rate", "mean_response", "loss")

Config = QLearning | Evolution


class Member(NamedTuple):
    """One of the learners of a run."""

    seed: int
    config: Any


def configure(agent: str, preset: str, changes: Mapping[str, Any]) -> Config:
    if agent not in AGENTS:
        raise InputError(f"unknown agent {agent!r}; choose from {', '.join(AGENTS)}")
    if preset not in PRESETS or (agent, preset) == ("scorer", "paper"):
        raise InputError(f"{agent} has no preset {preset!r}; the presets are default and, but for scorer, paper")
    config = Evolution() if agent == "scorer" else dqn_settings.preset(preset, agent)
    known = [field.name for field in fields(config)]
    if unknown := [name for name in changes if name not in known]:
        raise InputError(f"{agent} has no hyperparameter {unknown[0]!r}; it has {', '.join(known)}")
    return replace(config, **changes)


class Trainer(Protocol):
    """States have the members as their first axis, and live on the host between epochs."""

    def init(self) -> Any: ...

    def blank(self) -> Any:
        """A state of the right shapes, to load a stored one into."""

    def epoch(self, states: Any, epoch: int) -> np.ndarray:
        """Train `states` in place, and return [members, CURVES]."""

    def weights(self, states: Any) -> Any: ...


def _row(states: Any, rows: int | slice) -> Any:
    return jax.tree.map(lambda leaf: leaf[rows], states)


def _put(states: Any, rows: int | slice, new: Any) -> None:
    jax.tree.map(lambda leaf, value: leaf.__setitem__(rows, value), states, new)


def _room(one: Any, members: int) -> Any:
    return jax.tree.map(lambda leaf: np.zeros((members, *leaf.shape), leaf.dtype), one)


class QTrainer:
    def __init__(self, agent: str, members: Sequence[Member], setting: Setting, director: Policy) -> None:
        fleet = setting.fleet
        shapes = {dqn.Shape.of(agent, member.config, fleet.machines, fleet.most_slots) for member in members}
        if len(shapes) > 1:
            raise InputError(f"a grid may vary only {', '.join(dqn_settings.TRACED)}; run others one at a time")
        self.shape, self.members, self.setting, self.director = shapes.pop(), members, setting, director

    def blank(self) -> Any:
        one = jax.eval_shape(lambda: dqn.fresh_learner(self.shape, np.uint32(0)))
        if (size := 4 * len(self.members) * sum(leaf.size for leaf in jax.tree.leaves(one))) > 2**33:
            raise InputError(
                f"this run would hold {size / 2**30:,.0f} GB, over the limit of 8; lower --seeds or replay"
            )
        return _room(one, len(self.members))

    def init(self) -> Any:
        states = self.blank()
        learners = map_blocks(
            lambda member: dqn.init(self.shape, self.setting, self.director, member.seed), self.members
        )
        for row, learner in enumerate(learners):
            _put(states, row, learner)
        return states

    def epoch(self, states: Any, epoch: int) -> np.ndarray:
        # A core is fastest on one member at a time, which also makes a seed's result independent of the others.
        size = 1 if on_cpu() else min(-(-len(self.members) // workers()), 1024)
        blocks = [slice(first, first + size) for first in range(0, len(self.members), size)]

        def train(block: slice) -> Any:
            return dqn.train_epoch(self.shape, self.setting, self.members[block], _row(states, block), epoch)

        curves = np.zeros((len(self.members), len(CURVES)))
        for block, (learners, figures) in zip(blocks, map_blocks(train, blocks), strict=True):
            _put(states, block, learners)
            curves[block] = figures
        return curves

    def weights(self, states: Any) -> Any:
        return {"network": states.agent.weights, "unit": np.full(len(self.members), time_unit(self.setting))}


class ScorerTrainer:
    def __init__(self, members: Sequence[Member], settings: Sequence[Setting]) -> None:
        if not all(setting.source.has_deadline for setting in settings):
            raise InputError("the scorer learns to meet deadlines, and these jobs have none; pass --deadline")
        if len({member.config.epochs for member in members}) > 1:
            raise InputError("a grid may not vary epochs; run those one at a time")
        self.members, self.settings = members, settings

    def blank(self) -> Any:
        return _room(evolution.init(self.members[0].config, jax.random.key(0)), len(self.members))

    def init(self) -> Any:
        return dqn.stack([evolution.init(member.config, jax.random.key(member.seed)) for member in self.members])

    def epoch(self, states: Any, epoch: int) -> np.ndarray:
        curves = np.zeros((len(self.members), len(CURVES)))
        for row, (seed, config) in enumerate(self.members):
            state, curves[row] = evolution.train_epoch(config, self.settings, seed, _row(states, row), epoch)
            _put(states, row, state)
        return curves

    def weights(self, states: Any) -> Any:
        return states.weights


def weight_shapes(agent: str, config: Any, machines: int) -> Any:
    """The shapes of one member's weights."""
    if agent == "scorer":
        return scorer.weight_shapes()
    learner = jax.eval_shape(lambda: dqn.fresh_learner(dqn.Shape.of(agent, config, machines, 1), np.uint32(0)))
    return {"network": learner.agent.weights, "unit": jax.ShapeDtypeStruct((), np.float32)}


def as_policy(agent: str, member: Member, machines: int, weights: Any, name: str) -> Policy:
    if agent == "scorer":
        return replace(scorer.scorer(weights, name), seed=member.seed)
    return replace(dqn.as_policy(dqn.Shape.of(agent, member.config, machines, 1), weights, name), seed=member.seed)
