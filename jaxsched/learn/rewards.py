"""What a job earns its agent: the AIRL paper's reward, two variants of it, or a function of the user's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.engine.arrays import FleetArrays
from jaxsched.dispatch.engine.outcome import COMPLETED, Ended
from jaxsched.dispatch.engine.tables import get
from jaxsched.dispatch.model.llm.step import Step
from jaxsched.errors import InputError


class PlacedJob(NamedTuple):
    """One job and what became of it. Fields are scalars, and times are in seconds."""

    length: Array  # the true one, on a matching machine of speed 1; for a request to a language model, `seconds_alone`
    deadline: Array  # infinite when there is none
    type: Array
    machine: Array  # the last that it was sent to, or -1
    speed: Array  # of that machine, or 0
    wait: Array  # until it started or left
    execution: Array  # 0 if it never ran
    response: Array
    completed: Array  # False if it was lost
    success: Array  # whether it completed within its deadline
    attempts: Array
    # Joules beyond what its machine would have drawn idle; 0 if it was lost. None for a request to a language model.
    energy: Array | None = None
    # The rest are None unless the machines are replicas of a language model.
    input_tokens: Array | None = None
    output_tokens: Array | None = None
    ttft: Array | None = None  # 0 if it was lost
    tpot: Array | None = None  # 0 if it was lost or has one output token


Reward = Callable[[PlacedJob], Array]


def _promptness(late_share: float, job: PlacedJob) -> Array:
    """The ideal time over the response time; `late_share` of that for a late job, and 0 for one that never ran."""
    ratio = jnp.where(job.response > 0, job.length / job.speed / job.response, 1)
    return jnp.where(job.completed, ratio, 0) * jnp.where(job.success, 1, late_share)


# `deadline` is AIRL's Eq. 5, `smooth` has no cut-off, and `both` is their mean.
REWARDS = {name: partial(_promptness, share) for name, share in (("deadline", 0.0), ("smooth", 1.0), ("both", 0.5))}


def placed_job(fleet: FleetArrays, ended: Ended) -> PlacedJob:
    job, outcome = ended.job, ended.outcome
    machine, completed = outcome.machine, outcome.status == COMPLETED
    speed = jnp.where((machine >= 0) & (machine < fleet.size), get(fleet.speed, machine), 0)
    times = outcome.wait, outcome.execution, outcome.response
    fate = completed, outcome.succeeded(job.deadline), jnp.asarray(ended.attempts)
    placed = PlacedJob(job.length, job.deadline, job.type, machine, speed, *times, *fate)
    if job.input_tokens is None or job.output_tokens is None:
        busy_watts, idle_watts, slots = get((fleet.busy_watts, fleet.idle_watts, fleet.slots), machine)
        slot_seconds = job.length * jnp.asarray(fleet.pace)[job.type, machine]
        return placed._replace(energy=jnp.where(completed, slot_seconds * (busy_watts - idle_watts) / slots, 0))
    length = seconds_alone(fleet, job.input_tokens.astype(jnp.float32), job.output_tokens.astype(jnp.float32))
    tokens = {"input_tokens": job.input_tokens, "output_tokens": job.output_tokens}
    return placed._replace(length=length, ttft=ended.ttft, tpot=ended.tpot, **tokens)


def seconds_alone(fleet: FleetArrays, input_tokens: Any, output_tokens: Any) -> Any:
    """About how long a request takes with a replica to itself, at speed 1 and with the fleet's mean step."""
    steps = fleet.llm.servers.step
    step = Step(*((seconds * fleet.speed).sum() / fleet.size for seconds in steps))
    step, inputs = step._replace(expert_share=steps.expert_share[0]), input_tokens * np.float32(1)
    decode_step = step.seconds(0, 1, inputs + output_tokens / 2)
    return step.seconds(inputs, 0, 0, inputs**2 / 2) + (output_tokens - 1) * decode_step


def _sample_jobs(llm: bool) -> PlacedJob:
    """Three fixed jobs: one on time, one late and one lost. Run folders store their rewards, so they never change."""
    length, deadline, wait, execution = jnp.float32([[0.2, 0.3, 7], [0.25, 0.5, 9], [0, 0.4, 2], [0.2, 0.6, 0]])
    index, speed = jnp.int32([0, 1, 0]), jnp.float32([1, 1.5, 1])
    fate = jnp.array([True, True, False]), jnp.array([True, False, False]), jnp.int32([1, 2, 3])
    jobs = PlacedJob(length, deadline, index, index, speed, wait, execution, wait + execution, *fate)
    if not llm:
        return jobs._replace(energy=100 * execution)
    ttft, tpot = jnp.float32([[0.1, 0.5, 0], [0.01, 0.02, 0]])
    inputs, outputs = jnp.int32([[100, 700, 9000], [11, 26, 300]])
    return jobs._replace(input_tokens=inputs, output_tokens=outputs, ttft=ttft, tpot=tpot)


def _cause(error: Exception, reward: Reward, llm: bool) -> str:
    """Why a reward cannot run on this kind of fleet."""
    if isinstance(error, AttributeError) and isinstance(error.obj, PlacedJob):
        return f"the reward reads job.{error.name}, and a job has only {', '.join(PlacedJob._fields)}"
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return "the reward uses Python's `if`, `and`, `or`, `min` or `max` on a job's field; use jnp.where, & and |"
    jobs, others = _sample_jobs(llm), _sample_jobs(not llm)
    complete = others._replace(**{name: field for name, field in jobs._asdict().items() if field is not None})
    try:
        jax.eval_shape(jax.vmap(reward), complete)
    except Exception:
        first_line = str(error).partition("\n")[0]
        return f"the reward must be JAX code for one job, and it gave {type(error).__name__}: {first_line}"
    if llm:
        return "the reward reads job.energy, which a request on an LLM fleet does not have"
    return "the reward reads tokens, ttft or tpot, which only an LLM fleet's jobs have"


def check_reward(reward: str | Reward, llm: bool, has_deadline: bool = True, has_watts: bool = True) -> list[float]:
    """Refuse a reward that cannot serve such jobs and such a fleet. Returns the rewards of a few fixed jobs."""
    if not callable(reward) and reward not in REWARDS:
        raise InputError(f"reward must be one of {', '.join(REWARDS)}, or a function, not {reward!r}")
    function = reward if callable(reward) else REWARDS[reward]
    rewards, jobs = jax.jit(jax.vmap(lambda job: jnp.asarray(function(job), jnp.float32))), _sample_jobs(llm)
    try:
        values = np.asarray(rewards(jobs))
    except Exception as error:
        raise InputError(_cause(error, function, llm)) from error
    if values.ndim > 1:
        raise InputError(f"the reward must be one number for a job, not an array of shape {values.shape[1:]}")
    if not has_deadline and not np.isfinite(rewards(jobs._replace(deadline=jnp.full_like(jobs.wait, np.inf)))).all():
        raise InputError("the reward is not finite for a job whose deadline is infinity, as these are; pass --deadline")
    if not (has_watts or llm):
        without_energy = rewards(jobs._replace(energy=jnp.zeros_like(jobs.wait)))
        if not np.array_equal(values, without_energy, equal_nan=True):
            raise InputError("the reward reads job.energy, which is 0 unless the fleet's groups give their busy_watts")
    return [float(f"{value:.4g}") for value in np.nan_to_num(values)]
