"""Checks before a run, so that a policy or jobs that do not suit the fleet get a plain message."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched.dispatch.engines.choice import engine_for
from jaxsched.dispatch.machines import fleet_arrays
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Batched, Policy, start_memory
from jaxsched.dispatch.rollout import peek
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import Source
from jaxsched.errors import InputError


def check_policy(policy: Policy, fleet: Fleet, like: Source | None = None) -> None:
    """Refuse a policy that does not fit the fleet, cannot be compiled or returns the wrong things.

    On an llm fleet it is tried on a request of the source `like`, whose prefixes decide what it is shown.
    """
    if policy.machines not in (None, fleet.machines):
        raise InputError(
            f"{policy.name} is a network for exactly {policy.machines} machines and this fleet has "
            f"{fleet.machines}; train it on this fleet, or use a scorer, which serves any size"
        )
    if isinstance(policy, Batched):
        return

    source = (like or Workload(input_tokens=8, output_tokens=8)) if fleet.is_llm else Workload()
    engine, machines = engine_for(source, fleet, policy=policy), fleet_arrays(fleet, source.types)

    def first_choice() -> tuple[object, object, jax.Array]:
        job = jax.tree.map(lambda field: field[0], source.draw(0, np.zeros(1, np.int32), 0, 1))
        seen = peek(engine, machines, engine.init(machines, 1), job)
        seen, before = jax.tree.map(lambda leaf: leaf[..., 0], (seen, start_memory(policy, fleet.machines, 1)))
        after, machine = policy.act(policy.params, before, seen, jax.random.key(0))
        return before, after, machine

    try:
        before, after, machine = jax.eval_shape(first_choice)
    except Exception as error:
        hint = "; `unfinished` and the finished responses need tracks_jobs=True" if "None" in str(error) else ""
        cause = str(error).partition("\n")[0]
        raise InputError(f"{policy.name} cannot be compiled: {type(error).__name__}: {cause}{hint}") from error
    if getattr(machine, "shape", None) != () or not jnp.issubdtype(machine.dtype, jnp.integer):
        raise InputError(f"{policy.name} must choose one whole number, not {machine}")
    before, after = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", (before, after))
    if before != after:
        raise InputError(f"{policy.name} must keep its memory's shape and type: init gives {before}, act gives {after}")
