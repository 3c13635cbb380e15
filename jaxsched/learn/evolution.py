"""Training the scorer and the balancer by evolution strategies.

Mirrored perturbations of the weights all face the same jobs and outages. Each is judged by its whole episode, so it
does not matter when a job's fate falls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxsched.dispatch.engines.engine import COMPLETED, Engine
from jaxsched.dispatch.engines.events.engine import Events
from jaxsched.dispatch.machines import Machines, fleet_arrays
from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.policies.policy import Policy, start_memory
from jaxsched.dispatch.rollout import Carry, rollout, run_to_end
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.errors import InputError
from jaxsched.learn import balancer, scorer
from jaxsched.learn.agent import Agent, Member
from jaxsched.learn.episodes import Setting, episode, success_and_response, training_streams
from jaxsched.learn.learner import Cohort, Learner, Metrics, stack, static, take
from jaxsched.learn.rewards import Reward, ended_job, placed_job, reward
from jaxsched.runtime.control import map_side_by_side
from jaxsched.runtime.native import COMPILER_OPTIONS

# Beside the mirrored pairs, one stream runs the weights unperturbed and one runs zero weights, which are a rule.
PAIRS = 31
STREAMS = 2 * PAIRS + 2
STREAMS_PER_CORE = 200  # a core places about this many jobs while an accelerator launches the kernels of one
WIDTHS = (6, 10, 16, 32, 64)  # several fleets are padded to these sizes, so that they share compiled code
TRACED = ("price", "allowance", "excess_price", "ttft_price", "learning_rate", "noise")

Start = Callable[[Any, int], Any]  # (config, seed) -> the first weights


def _check_search(config: Any, prices: Sequence[str]) -> None:
    for name in prices:
        check_number(name, getattr(config, name), 0, 1e3)
    for name in ("epochs", "generations", "episodes", "episode_jobs"):
        check_number(name, getattr(config, name), 1, 100_000, whole=True)
    for name in ("learning_rate", "noise"):
        check_number(name, getattr(config, name), 1e-9, 10)


@dataclass(frozen=True)
class Evolution:
    """The scorer maximizes success rate - `price` x r, where r is its mean response over earliest-finish's.

    Past r = `allowance` the price is `excess_price` more.
    """

    price: float = 0.25
    allowance: float = 1.04
    excess_price: float = 0.0
    epochs: int = 10
    generations: int = 20  # in an epoch
    episodes: int = 6  # in a generation
    episode_jobs: int = 2048
    learning_rate: float = 0.08
    noise: float = 0.25
    from_shipped: bool = True

    def __post_init__(self) -> None:
        _check_search(self, ("price", "allowance", "excess_price"))


@dataclass(frozen=True)
class BalancerEvolution:
    """The balancer maximizes success rate - `price` x r, where r is its mean response over its starting rule's.

    On an LLM fleet it also pays `ttft_price` x that ratio of mean times to the first token.
    """

    price: float = 0.25
    ttft_price: float = 0.25
    epochs: int = 6
    generations: int = 10  # in an epoch
    episodes: int = 2  # in a generation
    episode_jobs: int = 2048
    learning_rate: float = 0.1
    noise: float = 0.15

    def __post_init__(self) -> None:
        _check_search(self, ("price", "ttft_price"))


class State(NamedTuple):
    weights: Any
    optimizer: optax.OptState


class Episode(NamedTuple):
    seed: Any
    number: Any
    kind: Any  # of its fleet: an index into `Evolver.fleets`
    row: Any  # among the fleets of that kind
    jobs: Job  # [steps, 1]


class Trial(NamedTuple):
    perturbations: Array  # [PAIRS, weights]
    success: Array  # [STREAMS]
    response: Array  # [STREAMS]
    earned: Array | None  # [STREAMS]: the mean of the user's own reward
    ttft: Array | None  # [STREAMS] on LLM fleets
    overflowed: Array  # jobs of the unperturbed stream that found no room


def _over_rule(seconds: Array) -> Array:
    """Each stream's mean `seconds` [episodes, STREAMS] over those of zero weights; 1 where no job completed."""
    return jnp.nan_to_num(seconds / jnp.maximum(seconds[:, -1:], 1e-20), nan=1)


class Evolver(Learner):
    """An update is one generation: the population is tried on each of several episodes, and Adam takes one step."""

    compiler_options = COMPILER_OPTIONS
    uses_threads = True

    policy: Callable[[Any], Policy] = static()  # of some weights
    engines: tuple[Engine, ...] = static()  # for each kind of fleet
    earns: Reward | None = static()
    fleets: tuple[Machines, ...]  # those of one kind have the same shapes, and are stacked
    generations: Any  # in all
    hyperparameters: dict[str, Any]  # the `TRACED` ones

    def init(self, start: Any) -> State:
        return State(start, optax.scale_by_adam().init(start))

    def _play(self, kind: int, population: Any, episode: Episode) -> tuple[Any, ...]:
        """The fields of a `Trial` after its first."""
        engine, fleet, policy = self.engines[kind], take(self.fleets[kind], episode.row), self.policy(population)
        state = engine.init(fleet, STREAMS, episode.seed, training_streams(episode.number))
        idle = Carry(state, start_memory(policy, len(fleet.slots), STREAMS))
        if isinstance(engine, Events):
            carry, ended = run_to_end(engine, policy.act, population, fleet, idle, episode.jobs)
            outcomes, overflowed = ended.outcome, carry.state.overflowed[-2].astype(jnp.float32)
            jobs = jax.vmap(partial(ended_job, fleet))(ended)
        else:
            outcomes, overflowed = rollout(engine, policy.act, population, fleet, idle, episode.jobs)[1], jnp.float32(0)
            jobs = jax.vmap(partial(placed_job, fleet))(episode.jobs, outcomes)
        earned = jax.vmap(partial(reward, self.earns))(jobs).mean(0) if self.earns else None
        ttft = None if jobs.ttft is None else jobs.ttft.mean(0, where=outcomes.status == COMPLETED)
        return *success_and_response(outcomes, episode.jobs.deadline, axis=0), earned, ttft, overflowed

    @jax.jit
    def _ascend(self, state: State, generation: Array, trials: Trial) -> tuple[State, Metrics]:
        hyper, ratio = self.hyperparameters, _over_rule(trials.response)
        value = trials.success - hyper["price"] * ratio
        if "excess_price" in hyper:
            value -= hyper["excess_price"] * jnp.maximum(ratio - hyper["allowance"], 0)
        if "ttft_price" in hyper and trials.ttft is not None:
            value -= hyper["ttft_price"] * _over_rule(trials.ttft)
        value = value if trials.earned is None else trials.earned
        gains = value[:, :PAIRS] - value[:, PAIRS : 2 * PAIRS]
        # Each episode counts about alike, so that a few wild ones do not steer; those where little is at stake, less.
        gains /= jnp.sqrt((gains**2).mean(axis=1, keepdims=True)) + 0.005
        gradient = ravel_pytree(state.weights)[1]((gains[..., None] * trials.perturbations).mean(axis=(0, 1)))
        direction, optimizer = optax.scale_by_adam().update(gradient, state.optimizer)
        rate = optax.linear_schedule(hyper["learning_rate"], 0, 1)(generation / self.generations)
        figures = {"success_rate": trials.success, "mean_response": trials.response, "loss": -value}
        unperturbed = {name: values[:, -2].mean() for name, values in figures.items()}
        unperturbed["overflowed"] = trials.overflowed.sum()
        return State(optax.tree.add_scale(state.weights, rate, direction), optimizer), unperturbed

    def update(self, state: State, step: Array, batch: Episode) -> tuple[State, Metrics]:
        return self._ascend(state, step, map_side_by_side(_trial, (self, state.weights), batch))

    def weights(self, state: State) -> Any:
        return state.weights


def _trial(given: tuple[Evolver, Any], episode: Episode) -> Trial:
    """Every member of a new population places the episode's jobs, each on a stream of its own."""
    learner, weights = given
    (flat, unflatten), key = ravel_pytree(weights), jax.random.fold_in(jax.random.key(episode.seed), episode.number)
    perturbations = jax.random.normal(key, (PAIRS, len(flat)), jnp.float32)
    steps = learner.hyperparameters["noise"] * perturbations
    members = jnp.concatenate([flat[None] + steps, flat[None] - steps, flat[None], 0 * flat[None]])
    population = take(jax.vmap(unflatten, out_axes=-1)(members), np.s_[..., 0, :])
    plays = [partial(learner._play, kind) for kind in range(len(learner.engines))]
    return Trial(perturbations, *jax.lax.switch(episode.kind, plays, population, episode))


def _cohort(
    policy: Callable[[Any], Policy], start: Start, config: Any, seeds: Sequence[int], settings: Sequence[Setting]
) -> Cohort:
    kinds: dict[tuple[Engine, Any, Any], list[Machines]] = {}
    places, shown = [], policy(start(config, 0))
    padded = len({setting.fleet.machines for setting in settings}) > 1
    for setting in settings:
        width = next((w for w in WIDTHS if w >= setting.fleet.machines and padded), None)
        fleet = fleet_arrays(setting.fleet, setting.source.types, width)
        shapes = tuple(map(np.shape, jax.tree.leaves(fleet)))
        kind = setting.engine(config.episode_jobs, shown), jax.tree.structure(fleet), shapes
        kinds.setdefault(kind, []).append(fleet)
        places.append(np.array([list(kinds).index(kind), len(kinds[kind]) - 1], np.int32))

    def one_episode(seed: int, number: int) -> Episode:
        jobs = episode(settings[number % len(settings)], np.uint32(seed), np.array([number]), config.episode_jobs)
        kind, row = places[number % len(settings)]
        return Episode(np.uint32(seed), np.int32(number), kind, row, jobs)

    def generation(seed: int, step: int) -> Episode:
        return stack([one_episode(seed, step * config.episodes + each) for each in range(config.episodes)])

    engines, fleets = tuple(kind[0] for kind in kinds), tuple(map(stack, kinds.values()))
    total = config.epochs * config.generations
    hyper = {name: np.float32(getattr(config, name)) for name in TRACED if hasattr(config, name)}
    return Cohort(
        Evolver(policy, engines, settings[0].reward, fleets, np.float32(total), hyper),
        len(seeds),
        total,
        config.generations,
        starts=lambda rows: stack([start(config, seeds[row]) for row in rows]),
        batches=lambda rows, steps: stack([stack([generation(seeds[row], step) for step in steps]) for row in rows]),
        member_bytes=32 * config.episodes * config.episode_jobs * (STREAMS + config.generations),
        members_per_core=STREAMS_PER_CORE / (STREAMS * config.episodes),
    )


def _agent(default: Any, policy: Callable[[Any], Policy], start: Start, needs_deadlines: bool) -> Agent:
    def cohorts(members: Sequence[Member], settings: Sequence[Setting], director: Policy) -> list[Cohort]:
        """A cohort for each point of the grid."""
        if needs_deadlines and not all(setting.source.has_deadline for setting in settings):
            raise InputError("the scorer learns to meet deadlines, and these jobs have none; pass --deadline")
        sources = [setting.source for setting in settings]
        if len({(source.has_tokens, source.sharing and source.sharing.levels) for source in sources}) > 1:
            raise InputError("workloads that train together must be alike in having tokens, and in having prefixes")
        points = groupby(members, lambda member: member.config)
        return [_cohort(policy, start, config, [one.seed for one in alike], settings) for config, alike in points]

    return Agent(
        presets={"default": default},
        varying=[field.name for field in fields(default) if field.name != "epochs"],
        cohorts=cohorts,
        weight_shapes=lambda config, machines: jax.eval_shape(lambda: start(config, 0)),
        policy=lambda config, machines, weights: policy(weights),
    )


def _first_scorer(config: Evolution, seed: int) -> Any:
    return scorer.shipped().params if config.from_shipped else scorer.first_weights(jax.random.key(seed))


def _first_balancer(config: BalancerEvolution, seed: int) -> Any:
    return balancer.first_weights(jax.random.key(seed))


SCORER: Agent = _agent(Evolution(), scorer.scorer, _first_scorer, needs_deadlines=True)
BALANCER: Agent = _agent(BalancerEvolution(), balancer.balancer, _first_balancer, needs_deadlines=False)
