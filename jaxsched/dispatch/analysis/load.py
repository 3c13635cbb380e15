"""How hard a workload presses on a fleet."""

import math
from dataclasses import replace

import numpy as np

from jaxsched.dispatch.analysis import llm_load
from jaxsched.dispatch.machines import slowdowns
from jaxsched.dispatch.model.checks import MAX_MACHINES
from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError

DEFAULT_LOAD = 0.7


def can_lose_jobs(fleet: Fleet) -> bool:
    """Whether load or bad luck can make a job leave without completing."""
    return bounds_waits(fleet) or fleet.timeout is not None or fleet.has_outages


def bounds_waits(fleet: Fleet) -> bool:
    """Whether an overloaded fleet loses jobs, instead of making them wait ever longer."""
    waits_end = fleet.timeout is not None and not any(group.starts_at_once for group in fleet.groups)
    return fleet.queue_limit is not None or waits_end or bool(fleet.client and fleet.client.timeout)


def working_slots(group: Group) -> int:
    """How many of a machine's slots the balancer lets it use."""
    return min(group.slots, group.max_jobs or group.slots)


def capacity(fleet: Fleet) -> float:
    """The length that the whole fleet can serve in a second, with every machine up."""
    return float(sum(group.count * group.speed * working_slots(group) for group in fleet.groups))


def fleet_seconds(trace: Trace, fleet: Fleet) -> np.ndarray:
    """[jobs] The time of the whole fleet that each job takes, with no slowdown."""
    if trace.input_tokens is None or trace.output_tokens is None:
        return trace.length / capacity(fleet)
    decodes = trace.output_tokens - 1.0
    return llm_load.fleet_seconds(fleet, trace.input_tokens.astype(float), decodes, decodes**2)


def _pressure(source: Workload | Trace, fleet: Fleet) -> float:
    """The work that arrives in a second over the fleet's capacity; for a trace, from its first arrival to its last."""
    if source.concurrency:
        return math.nan  # its jobs arrive only as fast as they are served
    if not source.has_tokens:
        return float(np.dot(source.demand(), slowdowns(fleet, source.types).min(axis=1))) / capacity(fleet)
    if isinstance(source, Trace):
        return float(fleet_seconds(source, fleet).sum() / source.arrival[-1]) if source.arrival[-1] else math.inf
    if source.token_table:
        inputs, decodes = source.token_table.counts - np.array([[0.0], [1.0]])
        return source.rate * float(llm_load.fleet_seconds(fleet, inputs, decodes, decodes**2).mean())
    outputs = source.output_tokens or 1
    decodes_squared = (outputs - 1) ** 2 + (outputs * source.tokens_cv) ** 2
    return source.rate * float(llm_load.fleet_seconds(fleet, source.input_tokens, outputs - 1, decodes_squared))


def offered_load(source: Workload | Trace, fleet: Fleet) -> float:
    """The share of the fleet's capacity that the jobs need, if each gets its least slowdown. At 1 nothing keeps up.

    A trace of n jobs has only n - 1 gaps, so it counts as lasting one mean gap longer.
    """
    load = _pressure(source, fleet)
    return load * (1 - 1 / source.jobs) if isinstance(source, Trace) and math.isfinite(load) else load


def check_suited(source: Workload | Trace, fleet: Fleet) -> None:
    """Refuse tokens on machines that need lengths, and lengths on machines that need tokens."""
    if source.has_tokens and not fleet.is_llm:
        raise InputError('these jobs have tokens and no lengths, so they need a --fleet file with discipline = "llm"')
    if fleet.is_llm and not source.has_tokens:
        raise InputError(
            "an llm fleet needs tokens: pass --column input_tokens=NAME --column output_tokens=NAME for a log, "
            "or --input-tokens and --output-tokens"
        )


def sized_for(source: Trace, like: Fleet) -> tuple[Trace, Fleet]:
    """The size of fleet, in the proportions of `like`, whose offered load is nearest 70%; the trace notes it."""
    check_suited(source, like)
    busy = _pressure(source, like) * like.machines
    if not math.isfinite(busy):
        raise InputError("all jobs arrive at the same moment, so they have no load to size a fleet by; pass --fleet")
    if busy / DEFAULT_LOAD > MAX_MACHINES:
        raise InputError(
            f"70% load takes {busy / DEFAULT_LOAD:,.0f} machines, over the limit of {MAX_MACHINES:,}; "
            "if lengths are not seconds pass --speed, and if arrivals are not, --time-unit"
        )
    fleet = like.resized(max(round(busy / DEFAULT_LOAD), math.floor(busy) + 1))
    note = f"No fleet was given, so it has the number of identical machines nearest to 70% load: {fleet.machines}."
    return replace(source, notes=[*source.notes, note]), fleet


def with_defaults(source: Workload | Trace | None, fleet: Fleet | None) -> tuple[Workload | Trace, Fleet]:
    """The paper's workload and fleet where none is given; for a trace, identical machines at about 70% load."""
    if isinstance(source, Trace) and fleet is None:
        return sized_for(source, Fleet.of(1))
    return source or Workload(), fleet or Fleet.of(io=5, compute=5)
