"""Proximal policy optimization (Schulman et al., 2017) on the dispatch model.

One network treats every machine alike, so it needs few samples and serves any fleet size. Streams come in groups that
face the same jobs, and a stream's advantage is measured against the rest of its group: most of the noise in a return
is the luck of the arrivals, which then cancels.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array

from jaxsched.dispatch.model import schema
from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.model.schema import Share, between
from jaxsched.dispatch.policies.policy import ROUNDING, Observation, Policy
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.errors import InputError
from jaxsched.learn.agent import Agent, Member
from jaxsched.learn.episodes import Setting, from_table, job_table, only_setting, training_streams
from jaxsched.learn.features import as_float, sign, table
from jaxsched.learn.learner import Cohort, Metrics, stack, static, take
from jaxsched.learn.networks import Chooser, Dense, Table, first_weights, fixed_size, rate
from jaxsched.learn.rewards import PlacedJob
from jaxsched.learn.simulator import Episode, Simulator, Sums
from jaxsched.learn.trainer import Trainer
from jaxsched.runtime import draws
from jaxsched.runtime.kernels.call import kernel

FEATURES = 11  # of a machine, besides its demand
SEES = "backlogs, lengths, deadlines"
GROUP = 4  # streams that face the same jobs
CALL_DECISIONS = 2**16  # in one call, for a member
TRACED = ("price", "learning_rate", "discount", "gae_lambda", "clip", "entropy")


Size = Annotated[int, between(1, 4096)]
Weight = Annotated[float, between(0, 1e3)]


@dataclass(frozen=True)
class Proximal(schema.Table):
    """The `priced` reward is 1 for a success, less `price` x the response in typical jobs."""

    epochs: Size = 16
    updates: Size = 50  # in an epoch
    streams: Annotated[int, between(1, 2**16)] = 128
    horizon: Size = 64  # jobs of each stream between two updates
    minibatches: Size = 8
    passes: Size = 1
    hidden: Size = 16
    demand_jobs: Annotated[int, between(0, 10**6)] = 50  # in the moving average of demand; with 0 that is no input
    reward: Literal["priced", "deadline", "smooth", "both"] = "priced"
    # These are traced, so a grid over them compiles once.
    price: Weight = 0.17
    learning_rate: Weight = 0.01
    discount: Share = 0.99
    gae_lambda: Share = 0.95
    clip: Share = 0.2
    entropy: Weight = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("updates x horizon x streams", self.updates * self.horizon * self.streams, 1, 10**8, whole=True)
        if self.streams % GROUP or self.horizon % self.minibatches:
            raise InputError(f"streams must be a multiple of {GROUP}, and horizon a multiple of minibatches")

    @property
    def features(self) -> int:
        return FEATURES + bool(self.demand_jobs)


def even_demand(params: Any, machines: int) -> Array:
    return jnp.zeros(machines, jnp.float32)


def with_arrival(demand: Array | None, seen: Observation, jobs: int) -> Array | None:
    """A moving average of how far a machine's share of the jobs that it matches is above its share of the slots.

    It is 0 for an even load, and -1 where no job matches. Without it, a network that treats all machines alike
    cannot tell which type is scarce.
    """
    if demand is None:
        return None
    slots = as_float(seen.slots)
    asked = jnp.where(seen.match, slots.sum() / jnp.maximum(jnp.where(seen.match, slots, 0).sum(), 1), 0)
    return demand + (asked - 1 - demand) / jobs


def encode(seen: Observation, unit: Array, demand: Array | None) -> Table:
    """Each machine's inputs, from -1 to 1. The first marks the usable machines."""

    def squashed(seconds: Array, scale: float) -> Array:
        return seconds / (jnp.abs(seconds) + scale * unit)

    wait, response, deadline = seen.wait, seen.response, jnp.minimum(seen.deadline, 1e30)
    times = [2 * squashed(wait, 1) - 1, 2 * squashed(wait, 0.2) - 1, squashed(deadline - response, 0.2)]
    times += [squashed(seen.execution - unit, 0.2), squashed(response - response.min(), 0.5)]
    idle = [as_float(seen.usable & side & (wait == 0)).sum() for side in (seen.match, ~seen.match)]
    idle_peers = jnp.where(seen.match, idle[0], idle[1])
    in_time, can_succeed = response <= deadline * ROUNDING, response.min() <= deadline * ROUNDING
    flags = seen.usable, seen.match, in_time, wait == 0, can_succeed
    scarcity = [] if demand is None else [demand / (demand + 2)]
    return table([*map(sign, flags), *times, (idle_peers - 1.5) / (idle_peers + 1.5), *scarcity])


class ActorCritic(nn.Module):
    """Embeds each machine, and rates it beside the mean embedding of the fleet, from which the value comes too."""

    hidden: int

    @nn.compact
    def __call__(self, inputs: Table) -> tuple[Array, Array]:
        def dense(width: int, inputs: Array, scale: float = 2) -> Array:
            return Dense(width, kernel_init=nn.initializers.variance_scaling(scale, "fan_in", "uniform"))(inputs)

        usable = inputs[:, :1] > 0
        machines = jnp.where(usable, nn.relu(dense(self.hidden, inputs)), 0)
        fleet = nn.relu(dense(4 * self.hidden, machines.sum(axis=0) / jnp.maximum(as_float(usable).sum(), 1)))
        rated = nn.relu(dense(self.hidden, machines) + dense(self.hidden, fleet)[None])
        return dense(1, rated, 0).squeeze(-1), dense(1, fleet, 0).squeeze(-1)


def log_chances_and_value(network: nn.Module, weights: Any, inputs: Table) -> tuple[Array, Array]:
    logits, value = rate(network, weights, inputs)
    return jax.nn.log_softmax(jnp.where(inputs[:, 0] > 0, logits, -1e9)), value


class State(NamedTuple):
    weights: Any
    optimizer: optax.OptState


class Stream(NamedTuple):
    episode: Episode
    demand: Array | None  # [machines]


class Sample(NamedTuple):
    """One decision, or many."""

    inputs: Array
    machine: Array
    log_chance: Array
    value: Array
    advantage: Any = None
    target: Any = None  # of the value


class Epoch(NamedTuple):
    """One member's inputs."""

    seed: Any
    jobs: Job  # [updates x horizon + 1, groups]: the last is only bootstrapped from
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


def _optimizer(learning_rate: Any) -> optax.GradientTransformation:
    return optax.flatten(optax.chain(optax.clip_by_global_norm(0.5), optax.adam(learning_rate)))


def _at(values: Array, machine: Array) -> Array:
    return jnp.where(jnp.arange(len(values)) == machine, values, 0).sum()


class PPO(Trainer):
    """A step places `horizon` jobs of each stream in a kernel, and then learns from them by XLA's matrix products."""

    config: Proximal = static()  # with the `TRACED` fields blank
    network: nn.Module = static()
    simulator: Simulator  # without a reward if that is the priced one, whose price is each member's own
    unit: Any  # seconds of a typical job

    @property
    def epoch_steps(self) -> int:
        return self.config.updates

    @property
    def steps_at_once(self) -> int:
        return max(CALL_DECISIONS // (self.config.streams * self.config.horizon), 1)

    def grown(self) -> Self:
        return self.replace(simulator=self.simulator.grown())  # type: ignore[no-any-return]

    def _rewarding(self, batch: Epoch) -> Simulator:
        priced = Partial(_priced, batch.hyperparameters["price"], self.unit)
        return self.simulator.replace(reward=self.simulator.reward or priced)  # type: ignore[no-any-return]

    def init(self, start: Array) -> State:
        weights = first_weights(self.network, jax.random.key(start), self.simulator.fleet.width, self.config.features)
        return State(weights, _optimizer(0.0).init(weights))

    def begin(self, epoch: Array, batch: Epoch) -> Stream:
        config, simulator = self.config, self._rewarding(batch)

        def start(group: Array) -> Stream:
            outages = training_streams(epoch * (config.streams // GROUP) + group)
            episode = simulator.start(partial(from_table, batch.jobs, group), batch.seed, outages)
            return Stream(episode, even_demand(None, simulator.fleet.width) if config.demand_jobs else None)

        return kernel(start)(jnp.arange(config.streams, dtype=jnp.int32) // GROUP)  # type: ignore[no-any-return]

    def _collect(self, weights: Any, number: Array, batch: Epoch, index: Array, stream: Stream) -> Any:
        """One stream after `horizon` decisions; their samples, rewards and ended jobs; and the last state's inputs."""
        config, simulator = self.config, self._rewarding(batch)

        def decide(stream: Stream, decision: Array) -> tuple[Stream, Any]:
            seen = simulator.observe(stream.episode)
            demand = with_arrival(stream.demand, seen, config.demand_jobs)
            inputs = encode(seen, self.unit, demand)
            log_chances, value = log_chances_and_value(self.network, weights, inputs)
            luck = draws.uniform(draws.threefry(draws.purpose_key(batch.seed, "act"), decision, index)[0])
            bounds = jnp.exp(log_chances).cumsum()
            machine = (bounds[:-1] < luck * bounds[-1]).sum(dtype=jnp.int32)
            job_at = partial(from_table, batch.jobs, index // GROUP)
            episode, gain, ended = simulator.step(stream.episode, machine, job_at)
            return Stream(episode, demand), (Sample(inputs, machine, _at(log_chances, machine), value), gain, ended)

        decisions = number * config.horizon + jnp.arange(config.horizon, dtype=jnp.int32)
        stream, steps = jax.lax.scan(decide, stream, decisions)
        return stream, steps, encode(simulator.observe(stream.episode), self.unit, stream.demand)

    def _with_advantages(self, samples: Sample, gains: Array, last_values: Array, hyper: dict[str, Any]) -> Sample:
        """`samples` and `gains` are [horizon, streams]."""
        # Centred rewards keep the values near zero, and change no advantage.
        values = jnp.concatenate([samples.value, last_values[None]])
        estimates = advantages(gains - gains.mean(), values, hyper["discount"], hyper["gae_lambda"])
        groups = estimates.reshape(len(estimates), -1, GROUP)
        relative = (groups - groups.mean(axis=-1, keepdims=True)).reshape(estimates.shape)
        return samples._replace(advantage=relative / (relative.std() + 1e-8), target=samples.value + estimates)

    def step(self, state: State, episodes: Stream, number: Array, batch: Epoch) -> tuple[State, Stream, Sums, Metrics]:
        config, hyper = self.config, batch.hyperparameters
        evaluate = jax.vmap(partial(log_chances_and_value, self.network), (None, 0))
        collect = kernel(partial(self._collect, state.weights, number, batch))
        episodes, steps, last_inputs = collect(jnp.arange(config.streams, dtype=jnp.int32), episodes)
        samples, gains, ended = jax.tree.map(lambda array: array.swapaxes(0, 1), steps)
        samples = self._with_advantages(samples, gains, evaluate(state.weights, last_inputs)[1], hyper)
        left = jnp.float32(optax.linear_schedule(1, 0, config.epochs * config.updates)(number))

        def loss(weights: Any, sample: Sample) -> tuple[Array, Metrics]:
            log_chances, value = evaluate(weights, sample.inputs)
            log_ratio = jax.vmap(_at)(log_chances, sample.machine) - sample.log_chance
            policy_loss = clipped_loss(log_ratio, sample.advantage, hyper["clip"]).mean()
            entropy = -(jnp.exp(log_chances) * log_chances).sum(axis=1).mean()
            # The value, too, learns mostly from the differences within a group.
            error = (value - sample.target).reshape(-1, GROUP)
            value_loss = optax.huber_loss(error - 0.8 * error.mean(axis=1, keepdims=True)).mean()
            total = policy_loss - left * hyper["entropy"] * entropy + value_loss
            return total, {"loss": total, "policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

        def descend(state: State, first: Array) -> tuple[State, Metrics]:
            # A minibatch is every stream at evenly spaced steps.
            part = take(samples, first + jnp.arange(0, config.horizon, config.minibatches))
            part = jax.tree.map(lambda array: jax.lax.collapse(array, 0, 2), part)
            gradient, losses = jax.grad(loss, has_aux=True)(state.weights, part)
            changes, optimizer = _optimizer(left * hyper["learning_rate"]).update(gradient, state.optimizer)
            return State(optax.apply_updates(state.weights, changes), optimizer), losses

        state, losses = jax.lax.scan(descend, state, jnp.tile(jnp.arange(config.minibatches), config.passes))
        return state, episodes, ended.total(), jax.tree.map(jnp.mean, losses)

    def weights(self, state: State) -> Any:
        return {"network": state.weights, "unit": self.unit}


def _most_likely(network: nn.Module, demand_jobs: int, params: Any, demand: Any, seen: Observation) -> Any:
    demand = with_arrival(demand, seen, demand_jobs)
    cost = -rate(network, params["network"], encode(seen, params["unit"], demand))[0]
    return demand, seen.lowest(cost), cost


def agent(own: nn.Module | None) -> Agent:
    def network_for(config: Proximal) -> nn.Module:
        return ActorCritic(config.hidden) if own is None else own

    def cohorts(members: Sequence[Member], settings: Sequence[Setting], director: Policy) -> list[Cohort]:
        config, setting = replace(members[0].config, **dict.fromkeys(TRACED, 0.0)), only_setting(settings)
        seeds, groups = np.array([member.seed for member in members], np.uint32), config.streams // GROUP
        hyper = {name: np.array([getattr(member.config, name) for member in members], np.float32) for name in TRACED}
        epoch_jobs = config.updates * config.horizon + 1

        def batches(rows: range, epochs: range) -> Epoch:
            numbers = epochs.start * groups + np.arange(groups)
            jobs = stack([job_table(setting, seed, numbers, epoch_jobs) for seed in seeds[rows]])
            return jax.device_put(Epoch(seeds[rows], jobs, take(hyper, rows)))  # type: ignore[no-any-return]

        simulator = setting.simulator(setting.reward or (None if config.reward == "priced" else config.reward))
        learner = PPO(config, network_for(config), simulator, setting.time_unit())
        size = 16 * config.streams * (epoch_jobs + config.horizon * setting.fleet.machines * (FEATURES + config.hidden))
        return [Cohort(learner, len(seeds), config.epochs, 1, lambda rows: seeds[rows], batches, None, size, 0.25)]

    def weight_shapes(config: Proximal, machines: int) -> Any:
        weights = jax.eval_shape(
            lambda: first_weights(network_for(config), jax.random.key(0), machines, config.features)
        )
        return {"network": weights, "unit": np.float32(0)}

    def policy(config: Proximal, machines: int, weights: Any) -> Policy:
        act = Chooser(_most_likely, (network_for(config), config.demand_jobs))
        only = None if own is None else fixed_size(own, machines, config.features)
        policy = Policy(act, params=weights, sees=SEES, machines=only, ignores_padding=own is None)
        return replace(policy, init=even_demand) if config.demand_jobs else policy

    return Agent({"default": Proximal()}, TRACED, cohorts, weight_shapes, policy, lambda config: config.features, True)
