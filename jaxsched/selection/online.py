"""The DRL selector, which learns while it selects (HCCMS, Algorithms 5 and 6).

Choosing and updating are pure functions, whose random numbers NumPy draws beforehand. On recorded examples the training
driver scans them over the time partitions. A live system alternates them, and runs the chosen algorithms in between.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Scalar
from numpy.random import Generator, default_rng

from jaxsched.learn import driver
from jaxsched.learn.learner import Cohort, Learner, Metrics, stack, static, take
from jaxsched.selection import networks
from jaxsched.selection.examples import Examples, regrets
from jaxsched.selection.framework import Feedback, Requests, Strategy
from jaxsched.selection.networks import Mask, Params, Row, Trainable, best_allowed
from jaxsched.selection.scaling import Scaler
from jaxsched.selection.selector import Selector

STEPS = 16  # gradient steps after each partition
BATCH = 96
LEARNING_RATE = 0.001
FINE_TUNING_RATE = 0.0003
DELAY = 5  # partitions between copies of the delayed network
MEMORY = 10_000  # decisions that long-term replay holds
REPLAYED = 72  # how many of a batch's decisions are drawn from that memory
CHUNK = 5  # partitions in one compiled loop


class Variant(NamedTuple):
    pretrained: bool
    replay: bool
    joint: bool


MODELS = {  # HCCMS, Table 5
    "model1": Variant(pretrained=False, replay=False, joint=False),
    "model2": Variant(pretrained=False, replay=True, joint=False),
    "model3": Variant(pretrained=True, replay=False, joint=False),
    "model4": Variant(pretrained=False, replay=True, joint=True),
    "model5": Variant(pretrained=True, replay=True, joint=True),
}


class Experience(NamedTuple):
    """Training data, with a row for each decision."""

    inputs: Any
    regret: Any  # the cost above that of the cheapest algorithm that was run; NaN for those that were not
    applicable: Any


class OnlineState(NamedTuple):
    agents: tuple[Trainable, ...]  # the first decides; a second trains jointly
    delayed: Params
    memory: Experience  # the latest decisions, newest last; no rows without replay
    decisions: Array
    partitions: Array


class RecordedPartition(NamedTuple):
    """One time partition of the examples, with one seed's random numbers for it."""

    teacher: Any  # which of the pre-trained networks is this seed's
    outcomes: Experience  # of every applicable algorithm
    least_cost: Any
    noise: Any  # from `draw_noise`
    samples: Any  # from `draw_samples`


def feedback_loss(logits: Row, regret: Row, tried: Mask, applicable: Mask, by_reward: Array) -> Scalar:
    """One of the paper's two kinds of feedback: the reward, or the best of the peers' choices as a label.

    The ranking of the peers' choices (Algorithm 6, line 7) always counts, and teaches which algorithms are ruinous.
    """
    reward = networks.policy_gradient_loss(logits, regret, tried)
    label = networks.label_loss(logits, regret, tried, applicable, softness=0.02)
    return jnp.where(by_reward, reward, 0.1 * label) + 0.05 * networks.ranking_loss(logits, regret, tried)


@jax.jit
def _descend(agent: Trainable, batches: Experience, by_reward: Array, rate: Scalar) -> Trainable:
    """A gradient step for each leading entry of `batches` and `by_reward`."""

    def loss(params: Params, batch: Experience, by_reward: Array) -> Scalar:
        logits, tried = networks.scores(params, batch.inputs), ~jnp.isnan(batch.regret)
        losses = jax.vmap(partial(feedback_loss, by_reward=by_reward))
        return losses(logits, jnp.nan_to_num(batch.regret), tried, batch.applicable).mean()

    def step(agent: Trainable, inputs: tuple[Experience, Array]) -> tuple[Trainable, None]:
        updates, optimizer = optax.adam(rate).update(jax.grad(loss)(agent.params, *inputs), agent.optimizer)
        return Trainable(optax.apply_updates(agent.params, updates), optimizer), None

    return jax.lax.scan(step, agent, (batches, by_reward))[0]


@jax.jit
def _replay(memory: Experience, decisions: Array, fresh: Experience, rows: Array) -> tuple[Experience, Experience]:
    """The memory with `fresh` appended, and the sampled `rows` of both, with regrets divided by their mean."""
    combined = jax.tree.map(lambda *parts: jnp.concatenate(parts), memory, fresh)
    filled = jnp.arange(len(combined.regret)) >= len(memory.regret) - decisions
    mean_regret = jnp.nanmean(jnp.where(filled[:, None], combined.regret, jnp.nan))
    batches = take(combined, rows)
    batches = batches._replace(regret=batches.regret / jnp.where(mean_regret > 0, mean_regret, 1))
    return take(combined, slice(len(fresh.regret), None)), batches


class Online(Learner):
    """Each subsystem uses the first agent's best-scored algorithm. The choices of its peers also run, as training data.

    The peers are each agent's greedy and sampled choices, the delayed network, a random and a fixed selector, and a
    frozen pre-trained network if the variant has one.
    """

    variant: Variant = static()
    inputs: int = static()
    fixed: Any  # [algorithms]: a one-hot mask of the fixed selector's choice
    teachers: Params | None  # the pre-trained networks, along a first axis

    @classmethod
    def of(cls, model: str, algorithms: tuple[str, ...], scaler: Scaler, pretrained: Selector | None) -> "Online":
        fixed = np.arange(len(algorithms)) == (algorithms.index("greedy") if "greedy" in algorithms else 0)
        teachers = stack(pretrained.networks) if pretrained and MODELS[model].pretrained else None
        return cls(MODELS[model], scaler.outputs, fixed, teachers)

    def draw_keys(self, random: Generator) -> list[np.ndarray]:
        """A key for each agent that starts from scratch."""
        return [networks.draw_key(random) for _ in range(1 + self.variant.joint - self.variant.pretrained)]

    def draw_noise(self, random: Generator, subsystems: int) -> np.ndarray:
        """[agents + 1, subsystems, algorithms]: Gumbel noise for each agent's policy, then the random selector's."""
        shape = subsystems, len(self.fixed)
        return np.array([*random.gumbel(size=(1 + self.variant.joint, *shape)), random.random(shape)], np.float32)

    def draw_samples(self, random: Generator, subsystems: int, decisions: int) -> tuple[np.ndarray, np.ndarray]:
        """For each agent and gradient step: rows of memory and of the new decisions, and the kind of feedback."""
        old, agents = MEMORY * self.variant.replay, []
        for _ in range(1 + self.variant.joint):
            rows = old + random.integers(subsystems, size=(STEPS, BATCH))
            if remembered := min(decisions, old):
                rows[:, :REPLAYED] = random.integers(old - remembered, old + subsystems, size=(STEPS, REPLAYED))
            agents.append((rows.astype(np.int32), random.random(STEPS) < 0.5))
        return stack(agents)

    def _teacher(self, index: Any) -> list[Params]:
        return [] if self.teachers is None else [take(self.teachers, index)]

    def init(self, start: tuple[Array, list[Array]]) -> OnlineState:
        (teacher, keys), shape = start, (self.inputs, len(self.fixed))
        starts = self._teacher(teacher) + [networks.initial_params(key, networks.WIDTHS["dn3"], *shape) for key in keys]
        inputs, regret = (jnp.zeros((MEMORY * self.variant.replay, width), jnp.float32) for width in shape)
        agents = tuple(Trainable(params, optax.adam(0.0).init(params)) for params in starts)
        return OnlineState(agents, starts[0], Experience(inputs, regret, regret > 0), jnp.int32(0), jnp.int32(0))

    @jax.jit
    def choose(self, state: OnlineState, teacher: Any, inputs: Any, applicable: Any, noise: Any) -> tuple[Array, Array]:
        """Each subsystem's algorithm, and a mask of all that the peers choose."""
        picks = []
        for agent, gumbel in zip(state.agents, noise, strict=False):
            logits = jnp.where(applicable, networks.scores(agent.params, inputs), -jnp.inf)
            best_scored = logits == logits.max(axis=1, keepdims=True)  # an untrained network ties on all
            picks += [best_allowed(gumbel, best_scored), best_allowed(logits + gumbel, applicable)]
        frozen = [networks.scores(params, inputs) for params in (state.delayed, *self._teacher(teacher))]
        picks += [best_allowed(values, applicable) for values in (*frozen, noise[-1], self.fixed[None])]
        return picks[0], jax.nn.one_hot(jnp.stack(picks), len(self.fixed), dtype=bool).any(axis=0)

    def learn(self, state: OnlineState, fresh: Experience, samples: tuple[Any, Any]) -> OnlineState:
        (rows, by_reward), agents = samples, []
        memory, batches = _replay(state.memory, state.decisions, fresh, rows)
        for index, agent in enumerate(state.agents):
            rate = FINE_TUNING_RATE if self.variant.pretrained and index == 0 else LEARNING_RATE
            agents.append(_descend(agent, take(batches, index), by_reward[index], np.float32(rate)))
        delayed = optax.tree.where((state.partitions + 1) % DELAY == 0, agents[0].params, state.delayed)
        return OnlineState(tuple(agents), delayed, memory, state.decisions + len(fresh.regret), state.partitions + 1)

    def update(self, state: OnlineState, step: Array, batch: RecordedPartition) -> tuple[OnlineState, Metrics]:
        inputs, regret, applicable = batch.outcomes
        choices, tried = self.choose(state, batch.teacher, inputs, applicable, batch.noise)
        paid = batch.least_cost + jnp.take_along_axis(regret, choices[:, None], axis=1)[:, 0]
        regret = jnp.where(tried, regret, jnp.nan)
        fresh = Experience(inputs, regret - jnp.nanmin(regret, axis=1, keepdims=True), applicable)
        return self.learn(state, fresh, batch.samples), self.logged(choices, tried.sum(axis=1), paid)

    def logged(self, choices: Array, runs: Array, paid: Array) -> Metrics:
        return {"paid_cost": paid.mean(), "runs_per_decision": runs.mean()}

    def weights(self, state: OnlineState) -> Params:
        return state.agents[0].params


class LoggingOnline(Online):
    """The DRL selector, logging every decision instead of each partition's means."""

    def logged(self, choices: Array, runs: Array, paid: Array) -> Metrics:
        return {"choices": choices, "runs": runs}


def _cohort(
    learner: Online,
    examples: Examples,
    scaler: Scaler,
    shape: tuple[int, int, int],
    start: Callable[[int], Generator],
    partition: Callable[[int, int], tuple[np.ndarray, Generator]],
) -> Cohort:
    """`shape` is (seeds, partitions, subsystems). `partition(seed, number)` gives its rows and its random numbers."""
    seeds, partitions, subsystems = shape
    outcomes = Experience(scaler(examples.features), regrets(examples.costs).astype(np.float32), examples.applicable)
    least = np.nanmin(examples.costs, axis=1).astype(np.float32)
    teacher = np.arange(seeds, dtype=np.int32) % len(jax.tree.leaves(learner.teachers or np.zeros(1))[0])

    def recorded(index: int, number: int) -> RecordedPartition:
        rows, random = partition(index, number)
        filled = np.arange(subsystems) % len(rows)  # a short last partition repeats its rows
        noise = learner.draw_noise(random, len(rows))[:, filled]
        samples = learner.draw_samples(random, subsystems, number * subsystems)
        return RecordedPartition(teacher[index], take(outcomes, rows[filled]), least[rows[filled]], noise, samples)

    return Cohort(
        learner,
        seeds,
        partitions,
        CHUNK,
        starts=lambda rows: stack([(teacher[index], learner.draw_keys(start(index))) for index in rows]),
        batches=lambda rows, steps: stack([stack([recorded(index, step) for step in steps]) for index in rows]),
        evaluate=lambda weights, steps: {"partition": steps.stop},
    )


def online_cohort(
    examples: Examples, scaler: Scaler, model: str, seed: int, shape: tuple[int, int, int], pretrained: Selector | None
) -> Cohort:
    """Training for (seeds, partitions, subsystems): each seed passes over the examples in random orders."""
    subsystems = min(shape[2], len(examples))

    @lru_cache(maxsize=8)
    def order(index: int, epoch: int) -> np.ndarray:
        return default_rng((seed, index, 1, epoch)).permutation(len(examples))

    def partition(index: int, number: int) -> tuple[np.ndarray, Generator]:
        epoch, place = divmod(number, len(examples) // subsystems)
        return order(index, epoch)[place * subsystems :][:subsystems], default_rng((seed, index, 2, number))

    learner = Online.of(model, examples.algorithms, scaler, pretrained)
    return _cohort(learner, examples, scaler, (*shape[:2], subsystems), lambda i: default_rng((seed, i)), partition)


def _first_scaler(model: str, pretrained: Selector | None, features: np.ndarray) -> Scaler:
    return pretrained.scaler if pretrained and MODELS[model].pretrained else Scaler.fit(features)


def decide_in_order(
    examples: Examples, model: str, pretrained: Selector | None, seed: int, seeds: int, subsystems: int
) -> tuple[np.ndarray, float]:
    """What `drl_strategy` chooses for each row, as [seeds, rows], and the mean number of algorithms that it runs."""
    subsystems = min(subsystems, len(examples))
    scaler = _first_scaler(model, pretrained, examples.features[:subsystems])
    partitions = -(-len(examples) // subsystems)
    learner = LoggingOnline.of(model, examples.algorithms, scaler, pretrained)

    def partition(index: int, number: int) -> tuple[np.ndarray, Generator]:
        random, first = default_rng((seed, index, 3, number)), number % partitions * subsystems
        if number == 0:
            learner.draw_keys(random)  # skip the draws that `init` made from the same generator
        return np.arange(first, min(first + subsystems, len(examples))), random

    shape = seeds, partitions + -partitions % CHUNK, subsystems  # padded, so that all chunks have one shape
    log = driver.train([_cohort(learner, examples, scaler, shape, lambda i: default_rng((seed, i, 3, 0)), partition)])
    choices, runs = (log.history[name].reshape(seeds, -1)[:, : len(examples)] for name in ("choices", "runs"))
    return choices.astype(int), float(runs.mean())


class LiveState(NamedTuple):
    """What the selector keeps between the partitions of a live system."""

    learner: Online
    scaler: Scaler
    state: OnlineState


def drl_strategy(model: str, algorithms: tuple[str, ...], pretrained: Selector | None) -> Strategy:
    """The selector for partitions that come one at a time. It starts from the first of the `pretrained` networks."""

    def init(requests: Requests, random: Generator) -> LiveState:
        scaler = _first_scaler(model, pretrained, requests.features)
        learner = jax.device_put(Online.of(model, algorithms, scaler, pretrained))
        return LiveState(learner, scaler, jax.jit(Online.init)(learner, (0, learner.draw_keys(random))))

    def select(live: LiveState, requests: Requests, random: Generator) -> tuple[np.ndarray, np.ndarray]:
        noise = live.learner.draw_noise(random, len(requests.features))
        return live.learner.choose(live.state, 0, live.scaler(requests.features), requests.applicable, noise)

    def update(live: LiveState, requests: Requests, feedback: Feedback, random: Generator) -> LiveState:
        fresh = Experience(live.scaler(requests.features), np.float32(regrets(feedback.costs)), requests.applicable)
        samples = live.learner.draw_samples(random, len(requests.features), int(live.state.decisions))
        return live._replace(state=live.learner.learn(live.state, fresh, samples))

    return Strategy(init, select, update)
