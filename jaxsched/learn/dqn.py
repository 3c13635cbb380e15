"""DQN, Dueling-DQN and AIRL on the dispatch model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from jaxsched.dispatch.engine.conformance import check_policy
from jaxsched.dispatch.policies.policy import Observation, Policy
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.errors import InputError
from jaxsched.learn import qlearning, replay
from jaxsched.learn.agent import Agent, Member
from jaxsched.learn.demonstrations import Demonstrations, demonstrate
from jaxsched.learn.dqn_settings import AUTHORS, PAPER, TRACED, QLearning
from jaxsched.learn.episodes import Setting, from_table, job_table, only_setting, training_streams
from jaxsched.learn.features import ENCODINGS, encode, encoded_size
from jaxsched.learn.learner import Cohort, Metrics, stack, static, take
from jaxsched.learn.networks import Chooser, count_weights, first_weights, rate, vector_policy
from jaxsched.learn.qlearning import AuthorsQNetwork, Imitation, QNetwork, State, TableQNetwork, Trainable
from jaxsched.learn.simulator import Episode, Simulator, Sums
from jaxsched.learn.trainer import Trainer
from jaxsched.runtime import devices, draws
from jaxsched.runtime.kernels.call import kernel

CLONING_RATE = 0.005
STREAMS_PER_CORE = 6  # up to about this many streams for each core, a CPU is taken to be faster than an accelerator
MAX_BYTES = 2**33  # of all the members' states
FEWEST_IN_LANES = 12  # members; fewer are faster one at a time, with the vectors spanning their matrices
LANE_PRODUCTS = 2**17  # weights x batch, up to which a core takes 16 members at once
KERNEL_PRODUCTS = 2**23  # weights x batch, up to which an update is faster in a kernel than by XLA's matrix products
CALL_PRODUCTS = 2**29  # in one call, for a member
LOOK_AHEAD_PRODUCTS = 2**19  # what running a busy fleet ahead for one decision counts as


class Epoch(NamedTuple):
    """One member's inputs."""

    seed: Any
    jobs: Job  # [steps + 1, streams]: the last is only bootstrapped from
    hyperparameters: dict[str, Any]  # the `TRACED` ones


class Waiting(NamedTuple):
    """A stream that waits for a decision, and what the network is shown of it."""

    episode: Episode
    inputs: Array
    usable: Array


def epsilon_greedy(values: Array, usable: Array, explores: Array, random_bits: Array) -> Array:
    """The usable machine with the highest of the `values` or, if it `explores`, a usable one at random."""
    at_random = (usable.cumsum() <= draws.below(random_bits, usable.sum())).sum()
    return jnp.where(explores, at_random, jnp.where(usable, values, -jnp.inf).argmax()).astype(jnp.int32)


def fourth_best(values: Array, usable: Array) -> Array:
    """The usable machine with the fourth highest of the `values`, or with the lowest if there are fewer."""
    ranked = jnp.argsort(jnp.where(usable, -values, jnp.inf))
    return ranked[jnp.clip(usable.sum() - 1, 0, 3)].astype(jnp.int32)


class DeepQ(Trainer):
    """A step of AIRL's Algorithm 2: each stream places a job, and the network makes one update."""

    config: QLearning = static()  # with the `TRACED` fields blank
    network: nn.Module = static()
    products: int = static()  # weights x batch: about the multiplications of an update
    simulator: Simulator
    unit: Any  # seconds of a typical job

    @property
    def epoch_steps(self) -> int:
        return self.config.epoch_steps

    @property
    def steps_at_once(self) -> int:
        decision = self.products // self.config.batch + self.simulator.looks_ahead * LOOK_AHEAD_PRODUCTS
        return max(CALL_PRODUCTS // (self.products + self.config.streams * decision), 1)

    @property
    def masked(self) -> int:
        """The number of machines if some may be unusable, and else 0."""
        return self.simulator.fleet.width if self.simulator.looks_ahead else 0

    @property
    def in_kernel(self) -> bool:
        """Whether whole steps run in a kernel. A GPU's would leave each member's matrix products to one thread."""
        return self.products <= KERNEL_PRODUCTS and devices.on_cpu()

    def grown(self) -> Self:
        return self.replace(simulator=self.simulator.grown())  # type: ignore[no-any-return]

    def over_members(self, function: Callable[..., Any], shared: Any, *members: Any) -> Any:
        if not self.in_kernel:
            return super().over_members(function, shared, *members)
        lanes = None if len(jax.tree.leaves(members)[0]) >= FEWEST_IN_LANES else 1
        return kernel(function, (None, *[0] * len(members)), lanes=lanes)(shared, *members)

    def _over_streams(self, function: Callable[..., Any], *streams: Any) -> Any:
        """`function(stream, ...)` for each of a member's streams."""
        if self.in_kernel and self.config.streams == 1:
            return take(function(0, *take(streams, 0)), None)
        numbers = jnp.arange(self.config.streams, dtype=jnp.int32)
        return (kernel if self.in_kernel or self.simulator.looks_ahead else jax.vmap)(function)(numbers, *streams)

    def init(self, start: tuple[Array, Demonstrations | None]) -> State:
        (seed, shown), config = start, self.config
        features, key = encoded_size(config.inputs, self.simulator.fleet.width), jax.random.key(seed)
        transitions = config.replay * config.streams
        state = qlearning.init(self.network, features, transitions, shown is not None, key, self.masked)
        if shown is None or state.expert is None:
            return state
        return state._replace(
            expert=self._pretrain(state.expert, shown, jax.random.split(jax.random.fold_in(key, 1))[1])
        )

    def _pretrain(self, expert: Trainable, shown: Demonstrations, key: Array) -> Trainable:
        """Algorithm 1: fit the expert to the directing policy's choices."""

        def fit(_: None, expert: Trainable, shown: Demonstrations, batches: Array) -> Any:
            def step(expert: Trainable, rows: Array) -> tuple[Trainable, None]:
                inputs, machines = take(shown, rows)
                return qlearning.clone(self.network, expert, inputs, machines, CLONING_RATE), None

            return jax.lax.scan(step, expert, batches)[0].weights

        shape = self.config.pretraining_steps, self.config.batch
        batches = jax.random.randint(key, shape, 0, len(shown.machines), jnp.int32)
        # The adversarial update starts with a fresh optimizer: cloning's momentum points the other way.
        return expert._replace(weights=take(self.over_members(fit, None, *take((expert, shown, batches), None)), 0))

    def _waiting(self, episode: Episode) -> Waiting:
        seen = self.simulator.observe(episode)
        return Waiting(episode, encode(self.config.inputs, seen, self.unit), seen.usable)

    def begin(self, epoch: Array, batch: Epoch) -> Waiting:
        def start(stream: Array) -> Waiting:
            outages = training_streams(epoch * self.config.streams + stream)
            return self._waiting(self.simulator.start(partial(from_table, batch.jobs, stream), batch.seed, outages))

        return kernel(start)(jnp.arange(self.config.streams, dtype=jnp.int32))  # type: ignore[no-any-return]

    def step(
        self, state: State, episodes: Waiting, number: Array, batch: Epoch
    ) -> tuple[State, Waiting, Sums, Metrics]:
        config, hyper = self.config, batch.hyperparameters

        def bits(purpose: str, index: Any) -> draws.Words:
            return draws.threefry(draws.purpose_key(batch.seed, purpose), number, index)

        def linear(first: Any, last: Any) -> Array:
            return jnp.float32(optax.linear_schedule(first, last, config.epochs * config.epoch_steps)(number))

        def choose(stream: Array, values: Array, usable: Array) -> Array:
            (coin, die), greedy = bits("explore", stream), linear(hyper["greedy"], hyper["final_greedy"])
            explores = draws.uniform(coin) > greedy
            if config.exploration == "random":
                return epsilon_greedy(values, usable, explores, die)
            # The authors' code moves at random in the first epoch alone, and to the fourth best in the first two.
            explores = (number < config.learning_starts) | (explores & (number < config.epoch_steps))
            deviates = (draws.uniform(bits("deviate", stream)[0]) > greedy) & (number < 2 * config.epoch_steps)
            usual = epsilon_greedy(values, usable, explores, die)
            return jnp.where(deviates & ~explores, fourth_best(values, usable), usual)

        def act(stream: Array, before: Waiting, values: Array) -> tuple[Waiting, replay.Transitions, Sums]:
            machine = choose(stream, values, before.usable)
            episode, gain, ended = self.simulator.step(before.episode, machine, partial(from_table, batch.jobs, stream))
            after = self._waiting(episode)
            next_usable = after.usable if self.masked else None
            return after, replay.Transitions(before.inputs, after.inputs, machine, gain, next_usable), ended

        values = qlearning.values(self.network, state.agent.weights, episodes.inputs)
        episodes, new, ended = self._over_streams(act, episodes, values)
        state = state._replace(replay=replay.add(state.replay, number % config.replay * config.streams, new))

        stored = jnp.minimum(number + 1, config.replay) * config.streams
        rows = draws.below(bits("replay", jnp.arange(config.batch))[0], stored)
        share = jnp.where(number >= config.learning_starts, linear(1, hyper["final_rate_share"]), 0)
        adversarial = number // config.epoch_steps >= config.adversarial_epoch
        imitation = Imitation(hyper["imitation"], adversarial, share * hyper["adversarial_rate"])
        sample, step_size = replay.sample(state.replay, rows, self.masked), share * hyper["learning_rate"]
        state, losses = qlearning.learn(
            self.network, state, sample, step_size, hyper["discount"], imitation, config.td_loss
        )
        target = optax.tree.where(number % config.target_interval == 0, state.agent.weights, state.target)
        return state._replace(target=target), episodes, ended.total(), losses

    def weights(self, state: State) -> Any:
        return {"network": state.agent.weights, "unit": self.unit}


def _decide(
    network: nn.Module, encoding: str, params: Any, memory: None, seen: Observation
) -> tuple[Any, Array, Array]:
    cost = -rate(network, params["network"], encode(encoding, seen, params["unit"]))[0]
    return None, seen.lowest(cost), cost


def agent(own: nn.Module | None, dueling: bool, imitates: bool) -> Agent:
    def network_for(config: QLearning, machines: int) -> nn.Module:
        if own is None:
            return (AuthorsQNetwork if config.layers == "authors" else QNetwork)(machines, config.hidden, dueling)
        return TableQNetwork(own, config.inputs, machines, dueling)

    def weight_shapes(config: QLearning, machines: int) -> Any:
        network, features = network_for(config, machines), encoded_size(config.inputs, machines)
        weights = jax.eval_shape(lambda: first_weights(network, jax.random.key(0), features))
        return {"network": weights, "unit": np.float32(0)}

    def policy(config: QLearning, machines: int, weights: Any) -> Policy:
        act = Chooser(_decide, (network_for(config, machines), config.inputs))
        return vector_policy(act, weights, config.inputs, machines)

    def cohorts(members: Sequence[Member], settings: Sequence[Setting], director: Policy) -> list[Cohort]:
        config, setting = replace(members[0].config, **dict.fromkeys(TRACED, 0.0)), only_setting(settings)
        machines, unit = setting.fleet.machines, setting.time_unit()
        weights = count_weights(weight_shapes(config, machines))
        # The replay buffer, and three networks of which two have Adam's moments.
        state_bytes = 4 * (
            config.replay * config.streams * (2 * encoded_size(config.inputs, machines) + 2) + 7 * weights
        )
        if (size := len(members) * state_bytes) > MAX_BYTES:
            raise InputError(
                f"this run would hold {size / 2**30:,.0f} GB, over the limit of 8; lower --seeds or replay"
            )
        if imitates:
            check_policy(director, setting.fleet, setting.source)
        seeds = np.array([member.seed for member in members], np.uint32)
        hyper = {name: np.array([getattr(member.config, name) for member in members], np.float32) for name in TRACED}

        def starts(rows: range) -> tuple[np.ndarray, Demonstrations | None]:
            shown = (demonstrate(setting, director, config.inputs, seed) for seed in seeds[rows])
            return seeds[rows], stack(list(shown)) if imitates else None

        def batches(rows: range, epochs: range) -> Epoch:
            streams = epochs.start * config.streams + np.arange(config.streams)
            jobs = stack([job_table(setting, seed, streams, config.epoch_steps + 1) for seed in seeds[rows]])
            return jax.device_put(Epoch(seeds[rows], jobs, take(hyper, rows)))  # type: ignore[no-any-return]

        products = weights * config.batch * (1 if own is None else machines)
        simulator = setting.simulator(setting.reward or config.reward, tracks_jobs=config.inputs == "balancer")
        learner = DeepQ(config, network_for(config, machines), products, simulator, unit)
        cohort = Cohort(
            learner,
            len(members),
            config.epochs,
            1,
            starts,
            batches,
            members_at_once=16 if products <= LANE_PRODUCTS else 1,
        )
        member_bytes = 4 * state_bytes + 128 * config.epoch_steps * config.streams
        return [cohort._replace(member_bytes=member_bytes, members_per_core=STREAMS_PER_CORE / config.streams)]

    published = {"paper": PAPER, "authors": AUTHORS} if dueling else {"paper": replace(PAPER, discount=0.9)}
    presets = {"default": QLearning()} | published
    return Agent(
        presets, TRACED, cohorts, weight_shapes, policy, lambda config: len(ENCODINGS[config.inputs]), dueling, imitates
    )
