"""Checks before a run, so that a policy or jobs that do not suit the fleet get a plain message."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched.dispatch.engine.arrays import FleetArrays, fleet_arrays
from jaxsched.dispatch.engine.choice import engine_for
from jaxsched.dispatch.engine.loop import Engine
from jaxsched.dispatch.model.checks import MAX_JOBS
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import TRACKED, Act, Observation, Policy, first_memory
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import Source
from jaxsched.dispatch.workloads.trace import Resampled, Trace
from jaxsched.errors import InputError
from jaxsched.runtime import draws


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
    if fleet.client and fleet.client.eject_after:
        rates["client.eject_interval"] = 1 / fleet.client.eject_interval
    for name, rate in rates.items():
        if rate * seconds > MAX_JOBS:
            raise InputError(
                f"{name} makes {rate * seconds:.2g} events in the {seconds:.3g} s of the arrivals, over the limit of "
                f"{MAX_JOBS:,}; lengthen it, or check the unit of time"
            )


@partial(jax.jit, static_argnums=0)
def _first_observation(engine: Engine, fleet: FleetArrays) -> Observation:
    return engine.observe(fleet, engine.init(fleet))


@partial(jax.jit, static_argnums=0)
def _act(act: Act, seen: Observation, params: Any, memory: Any) -> Any:
    return act(params, memory, seen, draws.to_key((np.uint32(0), np.uint32(0))))  # type: ignore[arg-type]


def _mend(error: Exception, policy: Policy, fleet: Fleet) -> str:
    """Advice for the usual mistakes."""
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerIntegerConversionError):
        return "; a Python `if`, `int` or `float` cannot read the observation, so use jnp.where and jnp functions"
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return "; use jax.numpy in place of numpy"
    if isinstance(error, AttributeError) and isinstance(error.obj, Observation):
        return f"; the fields are {', '.join(Observation._fields)}, wait and response"
    if "None" not in str(error):
        return ""
    causes = [f"{', '.join(TRACKED)} need a Policy with tracks_jobs=True"] * (not policy.tracks_jobs)
    causes += ["only an llm fleet shows tokens, `running` and caches"] * (not fleet.is_llm)
    return f"; it may read a field that is None: {', and '.join(causes)}" if causes else ""


def fields_read(policy: Policy, source: Source, fleet: Fleet, arrays: FleetArrays) -> frozenset[str]:
    """The fields of the observation that a policy uses, so that no engine works out the others.

    It refuses a policy that does not fit the fleet, cannot be compiled or returns the wrong things.
    """
    if policy.machines not in (None, fleet.machines):
        raise InputError(
            f"{policy.name} is a network for exactly {policy.machines} machines and this fleet has "
            f"{fleet.machines}; train it on this fleet, or use a scorer, which serves any size"
        )
    engine = engine_for(source, fleet, held=1, tracks_jobs=policy.tracks_jobs, of_tasks=bool(source.graphs))
    seen = _first_observation.eval_shape(engine, arrays)
    try:
        before = first_memory(policy, arrays.width)
        traced = _act.trace(policy.act, seen, policy.params, before)
        after, machine = traced.out_info
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"{policy.name} cannot be compiled: {cause}{_mend(error, policy, fleet)}") from error
    if getattr(machine, "shape", None) != () or not jnp.issubdtype(machine.dtype, jnp.integer):
        raise InputError(f"{policy.name} must choose one whole number, not {machine}")
    before, after = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", (before, after))
    if before != after:
        raise InputError(f"{policy.name} must keep its memory's shape and type: init gives {before}, act gives {after}")
    jaxpr = traced.jaxpr.jaxpr
    used = {id(operand) for equation in jaxpr.eqns for operand in equation.invars} | set(map(id, jaxpr.outvars))
    shown = [name for name, field in seen._asdict().items() if field is not None]
    return frozenset(name for name, variable in zip(shown, jaxpr.invars, strict=False) if id(variable) in used)


def check_policy(policy: Policy, fleet: Fleet, like: Source | None = None) -> None:
    """Refuse what `fields_read` does. On an llm fleet, the prefixes of `like` decide what a policy is shown."""
    source = (like or Workload(input_tokens=8, output_tokens=8)) if fleet.is_llm else Workload()
    fields_read(policy, source, fleet, fleet_arrays(fleet, source))
