"""Training the scorer and the balancer by evolution strategies.

Mirrored perturbations of the weights all face the same jobs and outages. Each is judged by its whole episode, so it
does not matter when a job's fate falls.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby
from typing import Annotated, Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxsched.dispatch.model.schema import Table, between
from jaxsched.dispatch.policies.policy import Act, Policy
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.errors import InputError
from jaxsched.learn import balancer, scorer
from jaxsched.learn.agent import Agent, Member
from jaxsched.learn.episodes import Setting, from_table, job_table, training_streams
from jaxsched.learn.learner import Cohort, Metrics, stack, static, take
from jaxsched.learn.networks import first_weights, fixed_size
from jaxsched.learn.simulator import Simulator, Sums
from jaxsched.learn.trainer import Trainer
from jaxsched.runtime import devices
from jaxsched.runtime.kernels.call import kernel

# Beside the mirrored pairs, one stream runs the weights unperturbed and one runs zero weights, which are a rule.
PAIRS = 31
STREAMS = 2 * PAIRS + 2
UNPERTURBED, RULE = -2, -1
STREAMS_PER_CORE = 200  # up to about this many streams for each core, a CPU is taken to be faster than an accelerator
WIDTHS = (6, 10, 16, 32, 64)  # several fleets are padded to these sizes, so that they share compiled code
TRACED = ("price", "allowance", "excess_price", "ttft_price", "learning_rate", "noise")

Price = Annotated[float, between(0, 1e3)]
Count = Annotated[int, between(1, 100_000)]
StepSize = Annotated[float, between(1e-9, 10)]


@dataclass(frozen=True)
class Evolution(Table):
    """The settings of the search. A subclass adds those of its agent's objective."""

    epochs: Count = 10
    generations: Count = 20  # in an epoch
    episodes: Count = 6  # in a generation
    episode_jobs: Count = 2048
    learning_rate: StepSize = 0.08
    noise: StepSize = 0.25


@dataclass(frozen=True)
class ScorerEvolution(Evolution):
    """The scorer maximizes success rate - `price` x r, where r is its mean response over earliest-finish's.

    Past r = `allowance` the price is `excess_price` more.
    """

    price: Price = 0.25
    allowance: Price = 1.04
    excess_price: Price = 0.0
    from_shipped: bool = True  # a network of the user's always starts afresh


@dataclass(frozen=True)
class BalancerEvolution(Evolution):
    """The balancer maximizes success rate - `price` x r, where r is its mean response over its starting rule's.

    On an LLM fleet it also pays `ttft_price` x that ratio of mean times to the first token.
    """

    price: Price = 0.25
    ttft_price: Price = 0.25


class State(NamedTuple):
    weights: Any
    optimizer: optax.OptState


class Trials(NamedTuple):
    """Some episodes of one generation on one setting."""

    setting: int  # an index into `Evolver.simulators`
    seed: Any
    numbers: np.ndarray  # of the episodes in the run
    jobs: Job  # [steps, episodes]


@partial(jax.jit, static_argnums=(0, 1))
def _play(act: Act, init: Any, simulator: Simulator, weights: Any, noise: Any, trials: Trials) -> tuple[Array, Sums]:
    """Each episode's perturbations [episodes, PAIRS, weights], and how its population did [episodes, STREAMS]."""
    (flat, unflatten), count = ravel_pytree(weights), len(trials.numbers)

    def population(number: Any) -> tuple[Array, Array]:
        key = jax.random.fold_in(jax.random.key(trials.seed), number)
        perturbations = jax.random.normal(key, (PAIRS, len(flat)), jnp.float32)
        steps, centre = noise * perturbations, flat[None]
        return perturbations, jnp.concatenate([centre + steps, centre - steps, centre, 0 * centre])

    def play(params: Any, column: Array) -> Sums:
        job_at, outages = partial(from_table, trials.jobs, column, repeats=1), training_streams(trials.numbers[column])
        return simulator.play(act, params, init(params, simulator.fleet.width), job_at, trials.seed, outages)

    perturbations, members = jax.vmap(population)(trials.numbers)
    sums = kernel(play, lanes=1 if simulator.fleet.tasks else None)(
        jax.vmap(unflatten)(members.reshape(-1, len(flat))), jnp.arange(count).repeat(STREAMS)
    )
    return perturbations, jax.tree.map(lambda field: field.reshape(count, STREAMS), sums)


def _over_rule(total_seconds: Array, sums: Sums) -> Array:
    """[episodes, STREAMS] Each stream's mean time for a job, over the rule's. It is 1 where no job completed."""
    mean = total_seconds / sums.completed
    return jnp.nan_to_num(mean / jnp.maximum(mean[:, RULE:], 1e-20), nan=1)


def _objective(hyper: dict[str, Any], sums: Sums) -> Array:
    ratio = _over_rule(sums.response, sums)
    value = sums.successes / sums.jobs - hyper["price"] * ratio
    if "excess_price" in hyper:
        value -= hyper["excess_price"] * jnp.maximum(ratio - hyper["allowance"], 0)
    if "ttft_price" in hyper:  # which only an LLM fleet pays
        value -= hyper["ttft_price"] * jnp.where(sums.ttft.any(), _over_rule(sums.ttft, sums), 0)
    return value  # type: ignore[no-any-return]


@partial(jax.jit, static_argnums=0)
def _ascend(own_reward: bool, hyper: dict[str, Any], state: State, done: Any, perturbations: Array, sums: Sums) -> Any:
    """Take one step of Adam, and also return the unperturbed weights' objective. `done` is the run's progress."""
    value = (sums.reward / sums.jobs if own_reward else _objective(hyper, sums)).astype(jnp.float32)
    gains = value[:, :PAIRS] - value[:, PAIRS : 2 * PAIRS]
    # Each episode's gains are normalized, so that a few noisy ones do not dominate. The constant damps tiny gains.
    gains /= jnp.sqrt((gains**2).mean(axis=1, keepdims=True)) + 0.005
    gradient = ravel_pytree(state.weights)[1]((gains[..., None] * perturbations).mean(axis=(0, 1)))
    direction, optimizer = optax.scale_by_adam().update(gradient, state.optimizer)
    weights = optax.tree.add_scale(state.weights, hyper["learning_rate"] * (1 - done), direction)
    return State(weights, optimizer), value[:, UNPERTURBED].mean()


class Evolver(Trainer):
    """A step is one generation: the population is tried on each of several episodes, and Adam takes one step.

    The host runs it, so that the episodes of a single member fill the cores, and may be on fleets of any shapes.
    """

    config: Any = static()
    act: Act = static()
    memory: Any = static()  # the policy's `init`
    simulators: tuple[Simulator, ...]  # one for each setting

    @property
    def epoch_steps(self) -> int:
        return self.config.generations  # type: ignore[no-any-return]

    @property
    def steps_at_once(self) -> int:
        return 1

    def grown(self) -> Self:
        return self.replace(simulators=tuple(one.grown() for one in self.simulators))  # type: ignore[no-any-return]

    def init(self, start: Any) -> State:
        return State(start, optax.scale_by_adam().init(start))

    def begin_all(self, epoch: Any, batches: Any) -> None:  # type: ignore[override]
        return None

    def step(self, state: State, episodes: None, number: Any, batch: Any) -> tuple[State, None, Sums, Metrics]:
        config = self.config
        hyper = {name: np.float32(getattr(config, name)) for name in TRACED if hasattr(config, name)}

        def play(trials: Trials) -> Any:
            return _play(self.act, self.memory, self.simulators[trials.setting], weights, hyper["noise"], trials)

        weights = jax.device_get(state.weights)
        perturbations, sums = jax.tree.map(
            lambda *parts: np.concatenate(parts), *devices.map_blocks(play, batch(number))
        )
        done, own_reward = np.float32(number / (config.epochs * config.generations)), bool(self.simulators[0].reward)
        state, value = _ascend(own_reward, hyper, state, done, perturbations, sums)
        unperturbed = take(sums, np.s_[:, UNPERTURBED]).total()._replace(overflows=sums.overflows.sum())
        return state, None, unperturbed, {"reward": value, "loss": -value}

    def run_steps(self, states: State, episodes: None, batches: Any, first: Any, stop: Any) -> Any:  # type: ignore[override]
        """Generation `first` of each member in turn."""
        states = jax.device_get(states)
        steps = [self.step(take(states, row), None, int(first), batch) for row, batch in enumerate(batches)]
        return stack([(state, None, (sums, metrics)) for state, _, sums, metrics in steps])

    def weights(self, state: State) -> Any:
        return state.weights


def _generation(settings: Sequence[Setting], config: Any, seed: int, generation: int) -> list[Trials]:
    """A generation's episodes, which take the settings in turn, cut into at least one block for each worker."""
    numbers = range(generation * config.episodes, (generation + 1) * config.episodes)
    size = -(-config.episodes // devices.workers()) if len(settings) == 1 else 1

    def trials(block: range) -> Trials:
        index, numbers = block.start % len(settings), np.array(block, np.int32)
        return Trials(index, np.uint32(seed), numbers, job_table(settings[index], seed, numbers, config.episode_jobs))

    return [trials(block) for block in devices.cut(numbers, size)]


def evolving(
    evolver: Evolver, settings: Sequence[Setting], seeds: Sequence[int], start: Callable[[int], Any]
) -> Cohort:
    """`start` gives a seed's first weights."""
    return Cohort(
        evolver,
        len(seeds),
        evolver.config.epochs,
        1,
        starts=lambda rows: stack([start(seeds[row]) for row in rows]),
        batches=lambda rows, epochs: [partial(_generation, settings, evolver.config, seeds[row]) for row in rows],
        members_per_core=STREAMS_PER_CORE / (STREAMS * evolver.config.episodes),
    )


def evolved_agent(
    default: Evolution,
    cohort: Callable[[Any, Sequence[int], Sequence[Setting]], Cohort],
    start: Callable[[Any, int, int], Any],
    policy: Callable[[Any, int, Any], Policy],
) -> Agent:
    """`cohort(config, seeds, settings)` trains a point of a grid from the weights `start(config, machines, seed)`."""

    def cohorts(members: Sequence[Member], settings: Sequence[Setting], director: Policy) -> list[Cohort]:
        points = groupby(members, lambda member: member.config)
        return [cohort(config, [member.seed for member in alike], settings) for config, alike in points]

    return Agent(
        presets={"default": default},
        varying=[field.name for field in fields(default) if field.name != "epochs"],
        cohorts=cohorts,
        weight_shapes=lambda config, machines: jax.eval_shape(lambda: start(config, machines, 0)),
        policy=policy,
    )


def _check_settings(settings: Sequence[Setting], policy: Policy) -> None:
    sources = [setting.source for setting in settings]
    if not policy.real_balancer and not all(source.has_deadline for source in sources):
        raise InputError("the scorer learns to meet deadlines, and these jobs have none; pass --deadline")
    if policy.machines and any(setting.fleet.machines != policy.machines for setting in settings):
        raise InputError(f"this network serves exactly {policy.machines} machines, so all the fleets must have as many")


def _agent(default: Any, policy_of: Callable[..., Policy], network: nn.Module, features: int, own: bool) -> Agent:
    def start(config: Any, machines: int, seed: int) -> Any:
        if getattr(config, "from_shipped", False) and not own:
            return scorer.shipped().params
        return first_weights(network, jax.random.key(seed), machines, features)

    def policy(config: Any, machines: int, weights: Any) -> Policy:
        return replace(policy_of(network, weights), machines=fixed_size(network, machines, features) if own else None)

    def cohort(config: Any, seeds: Sequence[int], settings: Sequence[Setting]) -> Cohort:
        machines = settings[0].fleet.machines
        shown, padded = policy(config, machines, None), any(one.fleet.machines != machines for one in settings)
        _check_settings(settings, shown)

        def simulator(setting: Setting) -> Simulator:
            width = next((width for width in WIDTHS if padded and not own and width >= setting.fleet.machines), None)
            return setting.simulator(setting.reward, shown.tracks_jobs, width=width, backlogs=not shown.real_balancer)

        evolver = Evolver(config, shown.act, shown.init, tuple(map(simulator, settings)))
        return evolving(evolver, settings, seeds, partial(start, config, machines))

    return evolved_agent(default, cohort, start, policy)._replace(features=lambda config: features)


def scorer_agent(own: nn.Module | None) -> Agent:
    return _agent(ScorerEvolution(), scorer.scorer, own or scorer.ScoreNetwork(), scorer.FEATURES, own is not None)


def balancer_agent(own: nn.Module | None) -> Agent:
    network = own or balancer.BalancerNetwork()
    default = BalancerEvolution(epochs=6, generations=10, episodes=2, learning_rate=0.1, noise=0.15)
    return _agent(default, balancer.balancer, network, balancer.FEATURES, own is not None)
