"""Whole episodes of a central queue under a policy's weights, for the trainers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxsched.dispatch.analysis.load import capacity
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.arrays import fleet_arrays
from jaxsched.dispatch.engine.outcome import COMPLETED, Ended
from jaxsched.dispatch.engine.tables import get
from jaxsched.dispatch.engine.tally import SHORT_JOB, bounded_slowdown
from jaxsched.dispatch.engine.tasks.choice import check_tasks, task_engine, with_tasks
from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.policies.policy import Act
from jaxsched.dispatch.policies.queue import QueuePolicy, Task
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.errors import InputError
from jaxsched.learn.episodes import Setting
from jaxsched.learn.simulator import JobAt, Simulator, Sums

FIRST_BUFFER = 2**11  # tasks that a stream can hold at first


def _minus_slowdown(ended: Ended) -> Any:
    alone = ended.outcome.execution if ended.critical_path is None else ended.critical_path
    return -bounded_slowdown(ended.outcome.response, alone)


OBJECTIVES = {"response": Partial(lambda ended: -ended.outcome.response), "slowdown": Partial(_minus_slowdown)}


def _longest_wait(setting: Setting, jobs: int) -> float:
    """The seconds that the fleet needs for the work of so many `jobs`, and for its longest outage."""
    source, fleet = setting.source, setting.fleet
    work = source.demand().sum() / source.rate if isinstance(source, Workload) else source.work.mean()
    outages = [one.end - one.start for one in fleet.downtimes()] + [group.mttr or 0 for group in fleet.groups]
    return float(jobs * work / capacity(fleet) + max(filter(math.isfinite, outages)))


class QueueSimulator(Simulator):
    """Its `reward` is a function of a job that has ended.

    A lost job counts as if it ran again, and also costs `loss_price`: that of waiting behind a whole episode's work.
    This is about the most that finishing an average job could cost it and the others, so a loss is no shortcut.
    """

    loss_price: Any

    @classmethod
    def of(
        cls, setting: Setting, policy: QueuePolicy, objective: str | None, jobs: int = 0, held: int = FIRST_BUFFER
    ) -> "QueueSimulator":
        """For episodes of so many `jobs`, with room for `held` tasks at once. With no `objective`, no rewards."""
        source, fleet, error = setting.source, setting.fleet, setting.estimate_error
        if setting.reward:
            raise InputError("a queue policy takes no reward of your own; its `objective` is response or slowdown")
        check_number("estimate_error", error, 0, 3)
        check_tasks(policy, source, fleet)
        engine = task_engine(policy, source, fleet, RunConfig(estimate_error=error), frozenset(Task._fields), held)
        arrays = with_tasks(fleet_arrays(fleet, source), policy, source, fleet, error)
        loss_price = _longest_wait(setting, jobs) / (SHORT_JOB if objective == "slowdown" else 1)
        return cls(engine, False, arrays, OBJECTIVES[objective] if objective else None, np.float32(loss_price))

    def _count(self, sums: Sums, ended: Ended) -> Sums:
        outcome, alone, completed = ended.outcome, ended.critical_path, ended.outcome.status == COMPLETED
        alone = ended.job.length * get(self.fleet.tasks.least_pace, ended.job.type) if alone is None else alone
        charged = outcome._replace(execution=outcome.execution + jnp.where(completed, 0, alone))
        reward = self.reward(ended._replace(outcome=charged)) if self.reward else np.float32(0)  # type: ignore[arg-type]
        return sums._replace(
            jobs=sums.jobs + 1,
            completed=sums.completed + completed,
            successes=sums.successes + outcome.succeeded(ended.job.deadline),
            response=sums.response + jnp.where(completed, outcome.response, 0),
            reward=sums.reward + reward,
        )

    def _run(self, state: Any, sums: Sums, job_at: JobAt, decide: Any = None) -> tuple[Any, Sums]:
        """Losses are charged last, so that their price does not round the other jobs' small rewards away."""
        state, after = super()._run(state, sums, job_at, decide)
        lost = (after.jobs - after.completed) - (sums.jobs - sums.completed)
        return state, after._replace(reward=after.reward - self.loss_price * lost.astype(jnp.float32))

    def play(self, act: Act, params: Any, memory: Any, job_at: JobAt, seed: Any, stream: Any) -> Sums:
        own = self.replace(fleet=self.fleet._replace(tasks=self.fleet.tasks._replace(params=params)))
        return own._run(self.engine.init(own.fleet, seed, stream), Sums(), job_at)[1]  # type: ignore[no-any-return]
