"""Proximal policy optimization (Schulman et al., 2017) on the dispatch model.

One network treats every machine alike, so it needs few samples and serves any fleet size. Streams come in groups that
face the same jobs, and a stream's advantage is measured against the rest of its group: most of the noise in a return
is the luck of the arrivals, which then cancels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxsched.dispatch.engines.engine import Engine
from jaxsched.dispatch.engines.events.engine import Events
from jaxsched.dispatch.machines import Machines, fleet_arrays
from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.policies.policy import ROUNDING, Batched, Observation, Policy, one_hot, pick
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.errors import InputError
from jaxsched.learn.agent import Agent, Member
from jaxsched.learn.decisions import decisions_for
from jaxsched.learn.episodes import Setting, episodes, only_setting, time_unit, training_streams
from jaxsched.learn.features import sign
from jaxsched.learn.learner import Cohort, Learner, Metrics, static, take
from jaxsched.learn.networks import Chooser
from jaxsched.learn.rewards import REWARDS, PlacedJob, Reward, earning
from jaxsched.runtime import draws
from jaxsched.runtime.matrices import FULL_PRECISION

FEATURES = 11  # of a machine, besides its demand
SEES = "backlogs, lengths, deadlines"
GROUP = 4  # streams that face the same jobs
TRACED = ("price", "learning_rate", "discount", "gae_lambda", "clip", "entropy")


@dataclass(frozen=True)
class Proximal:
    """The `priced` reward is 1 for a success, less `price` x the response in typical jobs."""

    epochs: int = 16
    updates: int = 50  # in an epoch
    streams: int = 128
    horizon: int = 64  # jobs of each stream between two updates
    minibatches: int = 8
    passes: int = 1
    hidden: int = 16
    demand_jobs: int = 50  # in the moving average of each machine's demand; with 0 that is no input
    reward: str = "priced"
    # These are traced, so a grid over them compiles once.
    price: float = 0.17
    learning_rate: float = 0.01
    discount: float = 0.99
    gae_lambda: float = 0.95
    clip: float = 0.2
    entropy: float = 0.1

    def __post_init__(self) -> None:
        for name in ("epochs", "updates", "streams", "horizon", "minibatches", "passes", "hidden"):
            check_number(name, getattr(self, name), 1, 2**16 if name == "streams" else 4096, whole=True)
        check_number("demand_jobs", self.demand_jobs, 0, 10**6, whole=True)
        for name in TRACED:
            check_number(name, getattr(self, name), 0, 1 if name in ("discount", "gae_lambda", "clip") else 1e3)
        check_number("updates x horizon x streams", self.updates * self.horizon * self.streams, 1, 10**8, whole=True)
        if self.streams % GROUP or self.horizon % self.minibatches:
            raise InputError(f"streams must be a multiple of {GROUP}, and horizon a multiple of minibatches")
        if self.reward not in ("priced", *REWARDS):
            raise InputError(f"reward must be one of priced, {', '.join(REWARDS)}, not {self.reward!r}")


def even_demand(params: Any, machines: int) -> Array:
    return jnp.zeros(machines, jnp.float32)


def with_arrival(demand: Array | None, observation: Observation, jobs: int) -> Array | None:
    """A moving average of how far a machine's share of the jobs that it matches is above its share of the slots.

    It is 0 for an even load, and -1 where no job matches. Without it, a network that treats all machines alike
    cannot tell which type is scarce.
    """
    if demand is None:
        return None
    slots = observation.slots.astype(jnp.float32)
    matching = jnp.where(observation.match, slots, 0).sum(axis=0, keepdims=True)
    asked = jnp.where(observation.match, slots.sum(axis=0, keepdims=True) / jnp.maximum(matching, 1), 0)
    return demand + (asked - 1 - demand) / jobs


def encode(observation: Observation, unit: Array, demand: Array | None) -> Float[Array, "machines streams features"]:
    """Each machine's inputs, from -1 to 1. The first marks the machines that are not padding."""

    def squashed(seconds: Array, scale: float) -> Array:
        return seconds / (jnp.abs(seconds) + scale * unit)

    wait, response, deadline = observation.wait, observation.response, jnp.minimum(observation.deadline, 1e30)[None]
    soonest = response.min(axis=0)[None]
    times = [2 * squashed(wait, 1) - 1, 2 * squashed(wait, 0.2) - 1, squashed(deadline - response, 0.2)]
    times += [squashed(observation.execution - unit, 0.2), squashed(response - soonest, 0.5)]
    real, match, in_time = observation.slots > 0, observation.match, response <= deadline * ROUNDING
    idle = [(real & side & (wait == 0)).astype(jnp.float32).sum(axis=0)[None] for side in (match, ~match)]
    idle_peers = jnp.where(match, idle[0], idle[1])
    flags = real, match, in_time, wait == 0, jnp.broadcast_to(soonest <= deadline * ROUNDING, wait.shape)
    scarcity = [] if demand is None else [demand / (demand + 2)]
    return jnp.stack([*map(sign, flags), *times, (idle_peers - 1.5) / (idle_peers + 1.5), *scarcity], axis=-1)


class ActorCritic(nn.Module):
    """Embeds each machine, and rates it beside the mean embedding of the fleet, from which the value comes too."""

    hidden: int

    @nn.compact
    def __call__(self, inputs: Float[Array, "machines batch features"]) -> tuple[Array, Array]:
        def dense(width: int, inputs: Array, scale: float = 2) -> Array:
            start = nn.initializers.variance_scaling(scale, "fan_in", "uniform")
            return nn.Dense(width, precision=FULL_PRECISION, kernel_init=start)(inputs)

        real = jax.lax.slice_in_dim(inputs, 0, 1, axis=2) > 0
        machines = jnp.where(real, nn.relu(dense(self.hidden, inputs)), 0)
        fleet = machines.sum(axis=0) / jnp.maximum(real.astype(jnp.float32).sum(axis=0), 1)
        fleet = nn.relu(dense(4 * self.hidden, fleet))
        rated = nn.relu(dense(self.hidden, machines) + dense(self.hidden, fleet)[None])
        return jnp.where(real, dense(1, rated, 0), -1e9).squeeze(-1), dense(1, fleet, 0).squeeze(-1)

    @nn.nowrap
    def logits_and_value(self, weights: Any, inputs: Array) -> tuple[Array, Array]:
        return cast(tuple[Array, Array], self.apply(weights, inputs))


class State(NamedTuple):
    weights: Any
    optimizer: optax.OptState
    queues: Any  # the state of the fleet's `decisions`
    demand: Array | None  # [machines, streams]


class Sample(NamedTuple):
    """Steps of all the streams, which are the last axis but for the features of `inputs`."""

    inputs: Array
    machine: Array
    log_chance: Array
    value: Array
    advantage: Any = None
    target: Any = None  # of the value


class Rollout(NamedTuple):
    seed: Any
    jobs: Job  # [horizon + 1, groups]: the last is only bootstrapped from
    hyperparameters: dict[str, Any]  # the `TRACED` ones


def advantages(rewards: Array, values: Array, discount: Array, gae_lambda: Array) -> Array:
    """Generalized advantage estimates for `rewards` [steps, ...]. `values` has one step more."""

    def back(later: Array, error: Array) -> tuple[Array, Array]:
        return (advantage := error + discount * gae_lambda * later), advantage

    errors = rewards + discount * values[1:] - values[:-1]
    return jax.lax.scan(back, jnp.zeros_like(errors[0]), errors, reverse=True)[1]


def clipped_loss(log_ratio: Array, advantage: Array, clip: Array) -> Array:
    """Minus PPO's surrogate objective (Schulman et al., Eq. 7), for each sample."""
    ratio = jnp.exp(log_ratio)
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def _priced(price: Array, unit: Array, job: PlacedJob) -> Array:
    return job.success - price * job.response / unit


def _optimizer(rate: Any) -> optax.GradientTransformation:
    return optax.flatten(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate)))


class PPO(Learner):
    """An update places `horizon` jobs of each stream and learns from them. An epoch starts from idle machines."""

    config: Proximal = static()  # with the `TRACED` fields blank
    engine: Engine = static()
    earns: str | Reward = static()
    fleet: Machines
    unit: Any  # seconds of a typical job

    def init(self, start: Array) -> State:
        weights = _first_weights(self.config, jax.random.key(start))
        idle = self.engine.init(self.fleet, self.config.streams)
        return self.without_scratch(State(weights, _optimizer(0.0).init(weights), idle, self._even_demand()))

    # A chunk is an epoch, so the event engine's state need not be stored, and may change from version to version.
    def with_scratch(self, state: State, batch: Rollout) -> State:
        decisions = decisions_for(self.engine, self.fleet, None, self._each_streams(batch.jobs))
        return state._replace(queues=self._idle(decisions, batch.seed, 0))

    def without_scratch(self, state: State) -> State:
        return state._replace(queues=None) if isinstance(self.engine, Events) else state

    def _each_streams(self, jobs: Job) -> Job:
        """The groups' jobs, for each of their streams."""
        return jax.tree.map(lambda field: jnp.repeat(field, self.config.streams // field.shape[1], axis=1), jobs)  # type: ignore[no-any-return]

    def _idle(self, decisions: Any, seed: Array, epoch: Any) -> Any:
        """The queues at the start of an epoch. The streams of a group will meet the same outages."""
        streams = self.config.streams
        return decisions.idle(streams, seed, training_streams((epoch * streams + jnp.arange(streams)) // GROUP))

    def _even_demand(self) -> Array | None:
        shape = jnp.shape(self.fleet.slots)[0], self.config.streams
        return jnp.zeros(shape, jnp.float32) if self.config.demand_jobs else None

    def _collect(self, state: State, step: Array, batch: Rollout) -> tuple[State, Sample, Metrics]:
        config, hyper, network = self.config, batch.hyperparameters, ActorCritic(self.config.hidden)
        jobs = self._each_streams(batch.jobs)
        numbers = step * config.horizon + jnp.arange(config.horizon)
        bits = draws.threefry(draws.purpose_key(batch.seed, "act"), numbers[:, None], jnp.arange(config.streams)[None])

        earn = Partial(_priced, hyper["price"], self.unit) if self.earns == "priced" else earning(self.earns)
        decisions = decisions_for(self.engine, self.fleet, earn, jobs)
        idle = self._idle(decisions, batch.seed, step // config.updates), self._even_demand()
        queues, demand = optax.tree.where(step % config.updates == 0, idle, (state.queues, state.demand))
        decisions = decisions.going_on_from(queues)

        def one_job(carry: tuple[Any, Array | None], row: tuple[Job, Array]) -> Any:
            def choose(observation: Observation) -> tuple[tuple[Sample, Array | None], Array]:
                demand = with_arrival(carry[1], observation, config.demand_jobs)
                inputs = encode(observation, self.unit, demand)
                logits, value = network.logits_and_value(state.weights, inputs)
                log_chances = jax.nn.log_softmax(logits, axis=0)
                below = jnp.exp(log_chances).cumsum(axis=0)[:-1] < draws.uniform(row[1])[None]
                machine = below.sum(axis=0, dtype=jnp.int32)
                return (Sample(inputs, machine, pick(log_chances, one_hot(machine, logits)), value), demand), machine

            queues, (sample, demand), gain, fates = decisions.decide(carry[0], row[0], choose)
            return (queues, demand), (sample, fates, gain)

        start, rows = (decisions.resumed(queues), demand), (take(jobs, slice(-1)), bits[0])
        (queues, demand), (samples, fates, gains) = jax.lax.scan(one_job, start, rows)
        last_inputs = encode(decisions.observe(queues, take(jobs, -1)), self.unit, demand)
        last = network.logits_and_value(state.weights, last_inputs)[1]
        # Centred rewards keep the values near zero, and change no advantage.
        values = jnp.concatenate([samples.value, last[None]])
        estimates = advantages(gains - gains.mean(), values, hyper["discount"], hyper["gae_lambda"])
        groups = estimates.reshape(config.horizon, -1, GROUP)
        relative = (groups - groups.mean(axis=-1, keepdims=True)).reshape(estimates.shape)
        samples = samples._replace(advantage=relative / (relative.std() + 1e-8), target=samples.value + estimates)
        metrics = decisions.figures(queues, fates, jobs.deadline[:-1])
        return state._replace(queues=queues, demand=demand), samples, metrics

    def update(self, state: State, step: Array, batch: Rollout) -> tuple[State, Metrics]:
        config, hyper = self.config, batch.hyperparameters
        state, samples, metrics = self._collect(state, step, batch)
        left = jnp.float32(optax.linear_schedule(1, 0, config.epochs * config.updates)(step))

        def loss(weights: Any, sample: Sample) -> Array:
            logits, value = ActorCritic(config.hidden).logits_and_value(weights, sample.inputs)
            log_chances = jax.nn.log_softmax(logits, axis=0)
            log_ratio = pick(log_chances, one_hot(sample.machine, logits)) - sample.log_chance
            entropy = -(jnp.exp(log_chances) * log_chances).sum(axis=0)
            policy = clipped_loss(log_ratio, sample.advantage, hyper["clip"]) - left * hyper["entropy"] * entropy
            # The value, too, learns mostly from the differences within a group.
            error = (value - sample.target).reshape(-1, GROUP)
            return policy.mean() + optax.huber_loss(error - 0.8 * error.mean(axis=1, keepdims=True)).mean()

        def descend(state: State, first: Array) -> tuple[State, Array]:
            # A minibatch is every stream at evenly spaced steps.
            part = take(samples, first + jnp.arange(0, config.horizon, config.minibatches))
            inputs = part.inputs.swapaxes(0, 1).reshape(part.inputs.shape[1], -1, part.inputs.shape[-1])
            value, gradient = jax.value_and_grad(loss)(state.weights, Sample(inputs, *map(jnp.ravel, part[1:])))
            changes, optimizer = _optimizer(left * hyper["learning_rate"]).update(gradient, state.optimizer)
            return state._replace(weights=optax.apply_updates(state.weights, changes), optimizer=optimizer), value

        firsts = jnp.tile(jnp.arange(config.minibatches), config.passes)
        state, losses = jax.lax.scan(descend, state, firsts)
        return state, metrics | {"loss": losses.mean()}

    def weights(self, state: State) -> Any:
        return {"network": state.weights, "unit": self.unit}


def _first_weights(config: Proximal, key: Array) -> Any:
    return ActorCritic(config.hidden).init(key, jnp.ones((1, 1, FEATURES + bool(config.demand_jobs)), jnp.float32))


def _cohorts(members: Sequence[Member], settings: Sequence[Setting], director: Policy) -> list[Cohort]:
    config, setting = replace(members[0].config, **dict.fromkeys(TRACED, 0.0)), only_setting(settings)
    seeds, groups = np.array([member.seed for member in members], np.uint32), config.streams // GROUP
    hyper = {name: np.array([getattr(member.config, name) for member in members], np.float32) for name in TRACED}
    epoch_jobs = config.updates * config.horizon + 1

    def batches(rows: range, steps: range) -> Rollout:
        jobs = episodes(setting, seeds[rows], steps.start // config.updates * groups + np.arange(groups), epoch_jobs)
        windows = config.horizon * np.arange(config.updates)[:, None] + np.arange(config.horizon + 1)
        each = np.repeat(np.array(rows)[:, None], config.updates, axis=1)
        return Rollout(seeds[each], take(jobs, np.s_[:, windows]), take(hyper, each))

    fleet = fleet_arrays(setting.fleet, setting.source.types)
    learner = PPO(config, setting.engine(epoch_jobs), setting.reward or config.reward, fleet, time_unit(setting))
    size = 16 * config.streams * (epoch_jobs + config.horizon * setting.fleet.machines * (FEATURES + config.hidden))
    updates = config.epochs * config.updates
    return [Cohort(learner, len(seeds), updates, config.updates, lambda rows: seeds[rows], batches, None, size, 0.25)]


@cache
def _most_likely(hidden: int, demand_jobs: int) -> Chooser:
    def decide(params: Any, memory: Array | None, observation: Observation) -> tuple[Array | None, Array, Array]:
        demand = with_arrival(memory, observation, demand_jobs)
        cost = -ActorCritic(hidden).logits_and_value(params["network"], encode(observation, params["unit"], demand))[0]
        return demand, observation.lowest(cost), cost

    return Chooser(decide)


def _weight_shapes(config: Proximal, machines: int) -> Any:
    return {"network": jax.eval_shape(lambda: _first_weights(config, jax.random.key(0))), "unit": np.float32(0)}


def _policy(config: Proximal, machines: int, weights: Any) -> Policy:
    policy = Batched(_most_likely(config.hidden, config.demand_jobs), params=weights, sees=SEES)
    return replace(policy, init=even_demand) if config.demand_jobs else policy


AGENT = Agent({"default": Proximal()}, TRACED, _cohorts, _weight_shapes, _policy)
