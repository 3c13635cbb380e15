"""Whole episodes of a central queue under a policy's weights, for the trainers."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine.arrays import fleet_arrays
from jaxsched.dispatch.engine.outcome import COMPLETED, Ended
from jaxsched.dispatch.engine.tally import bounded_slowdown
from jaxsched.dispatch.engine.tasks.choice import check_tasks, task_engine, with_tasks
from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.policies.policy import Act
from jaxsched.dispatch.policies.queue import QueuePolicy, Task
from jaxsched.errors import InputError
from jaxsched.learn.episodes import Setting
from jaxsched.learn.simulator import JobAt, Simulator, Sums

FIRST_BUFFER = 2**11  # tasks that a stream can hold at first


def _minus_slowdown(ended: Ended) -> Any:
    alone = ended.outcome.execution if ended.critical_path is None else ended.critical_path
    return -bounded_slowdown(ended.outcome.response, alone)


OBJECTIVES = {"response": Partial(lambda ended: -ended.outcome.response), "slowdown": Partial(_minus_slowdown)}


class QueueSimulator(Simulator):
    """Its `reward` is a function of a job that has ended."""

    @classmethod
    def of(cls, setting: Setting, policy: QueuePolicy, reward: Any, held: int = FIRST_BUFFER) -> "QueueSimulator":
        source, fleet, error = setting.source, setting.fleet, setting.estimate_error
        if setting.reward:
            raise InputError("a queue policy takes no reward of your own; its `objective` is response or slowdown")
        check_number("estimate_error", error, 0, 3)
        check_tasks(policy, source, fleet)
        engine = task_engine(policy, source, fleet, RunConfig(estimate_error=error), frozenset(Task._fields), held)
        return cls(engine, False, with_tasks(fleet_arrays(fleet, source), policy, source, fleet, error), reward)

    def _count(self, sums: Sums, ended: Ended) -> Sums:
        outcome, reward = ended.outcome, self.reward(ended) if self.reward else np.float32(0)  # type: ignore[arg-type]
        completed = outcome.status == COMPLETED
        return sums._replace(
            jobs=sums.jobs + 1,
            completed=sums.completed + completed,
            successes=sums.successes + outcome.succeeded(ended.job.deadline),
            response=sums.response + jnp.where(completed, outcome.response, 0),
            reward=sums.reward + reward,
        )

    def play(self, act: Act, params: Any, memory: Any, job_at: JobAt, seed: Any, stream: Any) -> Sums:
        own = self.replace(fleet=self.fleet._replace(tasks=self.fleet.tasks._replace(params=params)))
        return own._run(self.engine.init(own.fleet, seed, stream), Sums(), job_at)[1]  # type: ignore[no-any-return]
