"""What the dispatch agents share: epochs that start from idle machines, and are logged several times as they run."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import Act, Policy
from jaxsched.dispatch.policies.queue import QueuePolicy
from jaxsched.learn.episodes import Setting, from_table, job_table, training_streams
from jaxsched.learn.learner import Learner, Metrics, map_members, take
from jaxsched.learn.queue_simulator import QueueSimulator
from jaxsched.learn.rewards import Reward
from jaxsched.learn.simulator import Simulator, Sums
from jaxsched.runtime import devices
from jaxsched.runtime.kernels.call import kernel

CURVES = ("success_rate", "mean_response", "loss")  # the figures that are kept for each whole epoch
LOG = "log/"  # begins the names of those that are kept for each part of an epoch
LOG_POINTS = 8  # parts of an epoch
HELD_OUT_NUMBERS, HELD_OUT_JOBS = -1000 - np.arange(16), 1024  # training streams that no agent trains on


class Trainer(Learner):
    """A learner whose chunk is one epoch of `step`s. Its episodes last for that epoch, so no checkpoint holds them."""

    @property
    def epoch_steps(self) -> int:
        raise NotImplementedError

    @property
    def steps_at_once(self) -> int:
        """Steps in one call of `run_steps`. Ctrl-C cannot stop a call, so it should take well under a second."""
        return 16

    def begin(self, epoch: Array, batch: Any) -> Any:
        """One member's episodes at the start of an epoch."""
        return None

    def step(self, state: Any, episodes: Any, number: Array, batch: Any) -> tuple[Any, Any, Sums | None, Metrics]:
        """The state and episodes after step `number` of the run, the jobs that ended, and figures such as losses."""
        raise NotImplementedError

    def grown(self) -> Self:
        """The same learner with larger job buffers."""
        raise NotImplementedError

    def over_members(self, function: Callable[..., Any], shared: Any, *members: Any) -> Any:
        """`function(shared, *member)` for each member of a block."""
        return map_members(partial(function, shared), *members)

    @jax.jit
    def begin_all(self, epoch: Any, batches: Any) -> Any:
        return map_members(partial(self.begin, epoch), batches)

    @jax.jit
    def run_steps(self, states: Any, episodes: Any, batches: Any, first: Any, stop: Any) -> tuple[Any, Any, Any]:
        """Run each member from step `first` up to `stop`. Also gives the sums of its ended jobs and of its figures."""

        def run(shared: Any, state: Any, episodes: Any, batch: Any) -> tuple[Any, Any, Any]:
            learner, first, stop = shared
            step = jax.jit(type(learner).step)  # traced once, for its shapes and for the loop

            def one_step(number: Array, before: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
                state, episodes, *logged = step(learner, *before[:2], number, batch)
                return state, episodes, jax.tree.map(jnp.add, before[2], tuple(logged))

            nothing = jax.tree.map(jnp.zeros_like, step.eval_shape(learner, state, episodes, first, batch)[2:])
            return jax.lax.fori_loop(first, stop, one_step, (state, episodes, nothing))  # type: ignore[no-any-return]

        return self.over_members(run, (self, first, stop), states, episodes, batches)  # type: ignore[no-any-return]


@partial(jax.jit, static_argnums=(1, 2))
def _play_streams(simulator: Simulator, act: Act, init: Any, params: Any, jobs: Any, streams: Array) -> Sums:
    def play(shared: Any, column: Array, stream: Array) -> Sums:
        simulator, params, jobs = shared
        job_at = partial(from_table, jobs, column, repeats=1)
        return simulator.play(act, params, init(params, simulator.fleet.width), job_at, 0, stream)  # type: ignore[no-any-return]

    over_streams = kernel(play, (None, 0, 0), lanes=1 if simulator.fleet.tasks else None)
    return over_streams((simulator, params, jobs), jnp.arange(len(streams)), streams).total()  # type: ignore[no-any-return]


class HeldOut:
    """Scores weights, without exploration, on the same jobs and outages each time."""

    def __init__(self, setting: Setting, policy: Policy, reward: str | Reward | None) -> None:
        self.policy, self.simulator = (
            policy,
            QueueSimulator.of(setting, policy, None)
            if isinstance(policy, QueuePolicy)
            else setting.simulator(reward, policy.tracks_jobs),
        )
        self.jobs = job_table(setting, 0, HELD_OUT_NUMBERS, min(HELD_OUT_JOBS, setting.source.jobs))

    def score(self, weights: Any) -> dict[str, float]:
        simulator, streams = self.simulator, training_streams(HELD_OUT_NUMBERS)
        while True:
            sums = jax.device_get(
                _play_streams(simulator, self.policy.act, self.policy.init, weights, self.jobs, streams)
            )
            if not sums.overflows:
                break
            self.simulator = simulator = simulator.grown()
        return {f"held_out_{name}": x for name, x in sums.means().items() if name != "reward" or simulator.reward}


def _figures(sums: Sums | None, metrics: Metrics, steps: int) -> dict[str, Any]:
    return (sums.means() if sums else {}) | {name: total / steps for name, total in metrics.items()}


def _summed(parts: list[Any]) -> Any:
    """Add in a fixed order. That of `np.sum` depends on the number of members, and so would a seed's log."""
    return jax.tree.map(lambda *each: reduce(np.add, each), *parts)


class Epochs:
    """The `run` of a trainer's cohort. An epoch in which a job buffer fills is run again with larger buffers."""

    def __init__(self, held_out: HeldOut | None, deadlines: bool) -> None:
        self.held_out, self.deadlines, self.growths = held_out, deadlines, 0

    def __call__(self, trainer: Trainer, states: Any, epochs: np.ndarray, batches: Any) -> tuple[Any, Metrics]:
        growths = self.growths
        for _ in range(growths):
            trainer = trainer.grown()
        while (result := self._attempt(trainer, states, int(epochs[0]), batches)) is None:
            trainer, growths = trainer.grown(), growths + 1
        self.growths = max(self.growths, growths)
        return result

    def _held_out_figures(self, trainer: Trainer, states: Any) -> dict[str, Any]:
        if self.held_out is None:
            return {}
        weights = jax.device_get(trainer.all_weights(states))
        scores = [self.held_out.score(take(weights, row)) for row in range(len(jax.tree.leaves(weights)[0]))]
        return {name: np.array([score[name] for score in scores]) for name in scores[0]}

    def _attempt(self, trainer: Trainer, states: Any, epoch: int, batches: Any) -> tuple[Any, Metrics] | None:
        steps, members = trainer.epoch_steps, len(jax.tree.leaves(states)[0])
        edges = epoch * steps + np.unique(np.arange(LOG_POINTS + 1) * steps // LOG_POINTS).astype(np.int32)
        episodes, parts = trainer.begin_all(np.int32(epoch), batches), []
        logged: dict[str, Any] = {}
        for point, (first, stop) in enumerate(pairwise(edges)):
            calls = []
            for steps_of_call in devices.cut(range(first, stop), trainer.steps_at_once):
                devices.raise_if_cancelled()
                bounds = np.int32(steps_of_call.start), np.int32(steps_of_call.stop)
                states, episodes, result = trainer.run_steps(states, episodes, batches, *bounds)
                sums, metrics = jax.device_get(result)
                if sums and sums.overflows.any():
                    return None
                calls.append((sums, metrics))
            sums, metrics = _summed(calls)
            parts.append((sums, metrics))
            figures = {"step": stop, **_figures(sums, metrics, stop - first), **self._held_out_figures(trainer, states)}
            for name, values in figures.items():
                logged.setdefault(LOG + name, np.full((members, LOG_POINTS), np.nan))[:, point] = values
        # A learner that does not count its own jobs is described by the held-out ones.
        whole = {name.removeprefix("held_out_"): x for name, x in figures.items() if name.startswith("held_out_")}
        sums, metrics = _summed(parts)
        whole |= _figures(sums, metrics, steps)
        logged |= {name: whole[name] for name in CURVES if name in whole}
        return states, {name: x for name, x in logged.items() if self.deadlines or not name.endswith("success_rate")}
