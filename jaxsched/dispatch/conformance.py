"""Checks before a run, so that a policy or jobs that do not suit the fleet get a plain message."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched.dispatch.engines.choice import engine_for
from jaxsched.dispatch.machines import fleet_arrays
from jaxsched.dispatch.model.checks import MAX_JOBS
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Batched, Policy, start_memory
from jaxsched.dispatch.rollout import peek
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import Source
from jaxsched.dispatch.workloads.trace import Resampled, Trace
from jaxsched.errors import InputError


def check_fleet_events(source: Source, fleet: Fleet) -> None:
    """Refuse a fleet that would change so often during the arrivals that the run would seem to hang."""
    if isinstance(source, Workload):
        seconds = source.jobs / source.rate
    else:
        trace = source.trace if isinstance(source, Resampled) else source
        seconds = trace.arrival[-1] if isinstance(trace, Trace) else 0
    rates = {"mtbf": sum(2 * g.count / (g.mtbf + g.mttr) for g in fleet.groups if g.mtbf and g.mttr)}
    if rules := fleet.autoscale:
        rates["autoscale.period"] = 1 / rules.period if rules.target else 0
        rates["autoscale.repeat"] = len(rules.schedule) / rules.repeat if rules.repeat else 0
    for name, rate in rates.items():
        if rate * seconds > MAX_JOBS:
            raise InputError(
                f"{name} makes {rate * seconds:.2g} events in the {seconds:.3g} s of the arrivals, over the limit of "
                f"{MAX_JOBS:,}; lengthen it, or check the unit of time"
            )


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
