"""A directing policy's choices, which AIRL's expert learns to imitate (AIRL, Algorithm 1)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import Act, Policy
from jaxsched.dispatch.workloads.jobs import Job
from jaxsched.learn.episodes import Setting, from_table, job_table, training_streams
from jaxsched.learn.features import encode
from jaxsched.learn.simulator import Episode, Simulator
from jaxsched.runtime.kernels.call import kernel

DECISIONS, STREAM_NUMBERS = 500, -1 - np.arange(16)


class Demonstrations(NamedTuple):
    inputs: Array  # [decisions, features]
    machines: Array  # [decisions]


@partial(jax.jit, static_argnums=(0, 1, 2))
def _record(
    act: Act, init: Any, encoding: str, simulator: Simulator, params: Any, unit: Any, jobs: Job, seed: Any
) -> Any:
    def one_stream(column: Array, stream: Array) -> Any:
        def decide(carry: tuple[Episode, Any], _: Any) -> Any:
            episode, seen = carry[0], simulator.observe(carry[0])
            memory, machine = act(params, carry[1], seen, episode.state.stream.policy_key())
            episode, _, ended = simulator.step(episode, machine, job_at)
            shown = Demonstrations(encode(encoding, seen, unit), machine.astype(jnp.int32))
            return (episode, memory), (shown, ended.overflows)

        job_at = partial(from_table, jobs, column)
        first = simulator.start(job_at, seed, stream), init(params, simulator.fleet.width)
        return jax.lax.scan(decide, first, length=DECISIONS)[1]

    shown, overflows = kernel(one_stream)(jnp.arange(len(STREAM_NUMBERS)), training_streams(STREAM_NUMBERS))
    return jax.tree.map(lambda array: jax.lax.collapse(array.swapaxes(0, 1), 0, 2), shown), overflows.any()


def demonstrate(setting: Setting, director: Policy, encoding: str, seed: np.uint32) -> Demonstrations:
    simulator = setting.simulator(None, director.tracks_jobs or encoding == "balancer")
    given = director.params, setting.time_unit(), job_table(setting, seed, STREAM_NUMBERS, DECISIONS), seed
    while True:
        shown, overflowed = _record(director.act, director.init, encoding, simulator, *given)
        if not overflowed:
            return shown  # type: ignore[no-any-return]
        simulator = simulator.grown()
