"""One stream of a fleet as a learner meets it: a whole episode under a policy, or one decision at a time.

On a FIFO fleet a decision places a job and earns that job's reward. On any other fleet a job's fate falls later, and a
decision also changes the fates of earlier jobs, such as those that share its machine. There the fleet is run ahead
after each decision as if no more jobs came, and the decision earns the change in the sum of all the jobs' rewards.
An episode's rewards then add up to those of its jobs, and none waits for a later step or is discounted for that wait.

Running ahead takes an event for each job in the fleet. So that a step takes about the same time under overload, a fleet
that holds very many is run ahead only at every second, fourth or eighth decision, and so on. That decision earns the
change since the last run, and those between earn nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.loop import Stream, run
from jaxsched.dispatch.engine.outcome import Ended
from jaxsched.dispatch.engine.tables import branch, when
from jaxsched.dispatch.model.checks import MAX_HELD_JOBS
from jaxsched.dispatch.policies.policy import Act, Observation
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.errors import InputError
from jaxsched.learn.rewards import Reward, placed_job

JobAt = Callable[[Array], Job]  # the job with this number in its stream, with an infinite gap past the last

GROWTH = 4  # the factor by which a job buffer that was too small is enlarged
FEW_WAITING = 128  # jobs beyond the fleet's slots, up to which it is run ahead at every decision


class Sums(NamedTuple):
    """Sums over some jobs that have ended."""

    jobs: Any = np.int32(0)
    completed: Any = np.int32(0)
    successes: Any = np.int32(0)
    response: Any = np.float32(0)  # of those that completed
    lost_after: Any = np.float32(0)  # seconds until the others left
    ttft: Any = np.float32(0)
    reward: Any = np.float32(0)
    overflows: Any = np.int32(0)  # how often the job buffer was full; unless this is 0, the other sums are incomplete

    def total(self) -> "Sums":
        """The sums over all the streams or steps that the fields have."""
        return Sums(*(field.sum(dtype=field.dtype) for field in self))

    def means(self) -> dict[str, Any]:
        """On the host. A mean over no jobs is NaN."""
        jobs, completed = (np.where(count > 0, count, np.nan) for count in (self.jobs, self.completed))
        return {
            "success_rate": self.successes / jobs,
            "mean_response": self.response / completed,
            "reward": self.reward / jobs,
        }


class Episode(NamedTuple):
    """A stream that is paused at its next decision, or has ended."""

    state: Any  # the engine's
    prepaid: Any  # what earlier steps were paid beyond the rewards of the jobs that had ended
    unreported: Sums  # of the jobs that were lost before the first decision


def _earliest_finish(carry: Any, stream: Stream, seen: Observation) -> tuple[Any, Array]:
    return carry, seen.lowest(seen.response)


class Simulator(struct.PyTreeNode):
    engine: Any = struct.field(pytree_node=False)
    looks_ahead: bool = struct.field(pytree_node=False)  # whether a job's fate falls after the decision that places it
    fleet: FleetArrays
    reward: Reward | None  # as a `jax.tree_util.Partial`; None saves the running ahead

    def grown(self) -> Self:
        """With a larger job buffer, which changes no result."""
        if self.engine.capacity >= MAX_HELD_JOBS:
            raise InputError(
                f"a training stream held over {MAX_HELD_JOBS:,} jobs at once; train with less load or shorter episodes"
            )
        return self.replace(engine=replace(self.engine, capacity=GROWTH * self.engine.capacity))  # type: ignore[no-any-return]

    def _count(self, sums: Sums, ended: Ended) -> Sums:
        outcome = ended.outcome
        if not self.looks_ahead:  # there only an invalid choice leaves a job without a machine, to wait for ever
            outcome = outcome._replace(wait=jnp.where(outcome.machine < 0, np.float32(np.inf), outcome.wait))
        job = placed_job(self.fleet, ended._replace(outcome=outcome))
        return Sums(
            sums.jobs + 1,
            sums.completed + job.completed,
            sums.successes + job.success,
            sums.response + jnp.where(job.completed, job.response, 0),
            sums.lost_after + jnp.where(job.completed, 0, job.response),
            sums.ttft if job.ttft is None else sums.ttft + job.ttft,
            sums.reward + jnp.asarray(self.reward(job), jnp.float32) if self.reward else sums.reward,
            sums.overflows,
        )

    def _noting_overflow(self, state: Any, sums: Sums) -> Sums:
        stalled = self.engine.is_full(state) & ~self.engine.is_over(state)
        return sums._replace(overflows=sums.overflows + stalled)

    def _run(self, state: Any, sums: Sums, job_at: JobAt, decide: Any = None) -> tuple[Any, Sums]:
        state, sums = run(self.engine, self.fleet, state, sums, job_at=job_at, on_end=self._count, decide=decide)
        return state, self._noting_overflow(state, sums)

    def play(self, act: Act, params: Any, memory: Any, job_at: JobAt, seed: Any, stream: Any) -> Sums:
        """A whole episode under a policy. `seed` and `stream` choose the random outages."""

        def decide(carry: tuple[Sums, Any], stream: Stream, seen: Observation) -> tuple[tuple[Sums, Any], Array]:
            memory, machine = act(params, carry[1], seen, stream.policy_key())
            return (carry[0], memory), machine

        def on_end(carry: tuple[Sums, Any], ended: Ended) -> tuple[Sums, Any]:
            return self._count(carry[0], ended), carry[1]

        idle, carry = self.engine.init(self.fleet, seed, stream), (Sums(), memory)
        state, (sums, _) = run(self.engine, self.fleet, idle, carry, job_at=job_at, on_end=on_end, decide=decide)
        return self._noting_overflow(state, sums)

    def start(self, job_at: JobAt, seed: Any, stream: Any) -> Episode:
        """Idle machines, run up to the first decision."""
        state, lost = self._run(self.engine.init(self.fleet, seed, stream), Sums(), job_at)
        return Episode(state, np.float32(0), lost)

    def observe(self, episode: Episode) -> Observation:
        return self.engine.observe(self.fleet, episode.state)  # type: ignore[no-any-return]

    def is_over(self, episode: Episode) -> Array:
        return self.engine.is_over(episode.state)  # type: ignore[no-any-return]

    def _is_due(self, state: Any) -> Array:
        """Whether to run ahead after the decision that is asked for."""
        number = state.stream.asked_job + 1
        power_of_two = number & -number  # the highest that divides it
        return state.rows.used // (FEW_WAITING + self.fleet.slots.sum()) < power_of_two  # type: ignore[no-any-return]

    def _ahead(self, state: Any) -> Sums:
        """How the jobs in the fleet would end if no more arrived, with any retries going by earliest-finish."""
        no_job = state.stream.job._replace(gap=np.float32(np.inf))
        closed = state._replace(stream=state.stream.offered(no_job))
        return self._run(closed, Sums(), lambda _: no_job, _earliest_finish)[1]

    def step(self, episode: Episode, machine: Array, job_at: JobAt) -> tuple[Episode, Array, Sums]:
        """Place the waiting attempt and run to the next decision. Gives the reward, and the jobs that ended."""

        def place(before: tuple[Any, Sums]) -> tuple[Any, Sums]:
            return self.engine.place(self.fleet, before[0], machine.astype(jnp.int32), before[1], self._count)  # type: ignore[no-any-return]

        state, sums = when(episode.state.stream.asks, place, (episode.state, episode.unreported))
        ahead, expected = Sums(), sums.reward
        if self.looks_ahead and self.reward:
            is_due = self._is_due(episode.state)
            ahead = branch(is_due, self._ahead, lambda _: Sums(), state)
            expected = jnp.where(is_due, sums.reward + ahead.reward, episode.prepaid)
        state, sums = self._run(state, sums._replace(overflows=sums.overflows + ahead.overflows), job_at)
        owed = jnp.where(self.engine.is_over(state), sums.reward, expected)
        after = Episode(state, owed - sums.reward, jax.tree.map(jnp.zeros_like, sums))
        return after, owed - episode.prepaid, sums
