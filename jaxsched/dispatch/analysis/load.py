"""How hard a workload presses on a fleet."""

import math
from dataclasses import replace

import numpy as np

from jaxsched.dispatch.analysis import llm_load
from jaxsched.dispatch.model.checks import MAX_MACHINES
from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.model.machines import slowdowns
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import Source, power_of_two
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
        return trace.work / capacity(fleet)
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


def _shares_up(fleet: Fleet) -> np.ndarray:
    """[machines] The share of the long run for which each machine can serve."""
    counts = [group.count for group in fleet.groups]
    up = np.repeat([g.mtbf / (g.mtbf + g.mttr) if g.mtbf and g.mttr else 1.0 for g in fleet.groups], counts)
    if (rules := fleet.autoscale) and not rules.target:
        moments = np.array([moment for moment, _ in rules.schedule])
        weights = np.diff([*moments, rules.repeat]) if rules.repeat else moments == moments[-1]
        is_wanted = np.arange(fleet.machines)[:, None] < rules.least_machines()
        return up * np.average(is_wanted, axis=1, weights=weights)
    up[[one.machine for one in fleet.downtimes() if one.end == math.inf]] = 0
    return up


def least_load(workload: Workload, fleet: Fleet) -> float:
    """The offered load in the long run: on the machines that are up and wanted, and with every prefix cached."""
    if workload.prefixes and workload.input_tokens:
        own = workload.input_tokens - workload.prefix_tokens
        workload = replace(workload, input_tokens=own, prefixes=0, prefix_tokens=0)
    if not fleet.has_outages and not fleet.autoscale:
        return offered_load(workload, fleet)
    parts = np.split(_shares_up(fleet), np.cumsum([group.count for group in fleet.groups])[:-1])
    slowed = [
        replace(group, speed=max(group.speed * up.sum() / max(group.count, 1), 1e-6))
        for group, up in zip(fleet.groups, parts, strict=True)
    ]
    return offered_load(workload, replace(fleet, groups=slowed))


def is_overloaded(workload: Workload, fleet: Fleet, *, at_peak: bool = False) -> bool:
    """Whether no policy can keep up: on average, or else at the peak of the workload's cycle."""
    return (
        not workload.concurrency and least_load(workload, fleet) * (1 + workload.cycle_amplitude * at_peak) >= 1 - 1e-9
    )


def usual_seconds(workload: Workload, fleet: Fleet) -> float:
    """About how long a job takes once it has started, on the slowest kind of machine when that is busy."""
    groups = [group for group in fleet.groups if group.count]
    if workload.has_tokens:  # by Little's law, for one full replica
        replicas = (Fleet([replace(group, count=1, role="both")]) for group in groups)
        return max(offered_load(workload, one) * _batch(workload, one.groups[0]) for one in replicas) / workload.rate
    slowest = min(group.speed for group in groups)
    return workload.usual_length * float(slowdowns(fleet, workload.types).min(axis=1).max()) / slowest


def filling_seconds(workload: Workload, fleet: Fleet) -> float:
    """The time constant with which replicas that start empty approach their steady batches; 0 if they are overloaded.

    A larger batch takes longer steps, which keep its requests longer, and so make it larger still. If a share u of a
    replica's time grows with the batch, a response takes 1 / (1 - u) times its time alone, and settling that squared.
    """
    inputs, outputs = np.array([[workload.input_tokens], [workload.output_tokens]], float)
    alone, load = float(llm_load.time_alone("response", fleet, inputs, outputs, 0)[0]), least_load(workload, fleet)
    if load >= 1 or not math.isfinite(alone):
        return 0.0
    growing_share = load * max(1 - alone / usual_seconds(workload, fleet), 0)
    return alone / (1 - growing_share) ** 2


def _batch(workload: Workload, group: Group) -> float:
    """About how many of these requests a full replica holds."""
    tokens = (workload.input_tokens or 0) + (workload.output_tokens or 0)
    return max(min(working_slots(group), group.server.kv_tokens / tokens), 1)


def at_a_rate(workload: Workload, fleet: Fleet) -> Workload:
    """The workload itself or, for a closed loop, jobs that arrive at about the rate at which its clients send them."""
    if not workload.concurrency:
        return workload
    opened = replace(workload, concurrency=None)
    most = opened.rate / offered_load(opened, fleet)
    return replace(opened, rate=min(workload.concurrency / usual_seconds(opened, fleet), most))


def arrival_span(source: Workload | Trace, fleet: Fleet) -> float:
    """The seconds for which jobs arrive."""
    return float(source.arrival[-1]) if isinstance(source, Trace) else source.jobs / at_a_rate(source, fleet).rate


def check_suited(source: Source, fleet: Fleet) -> None:
    """Refuse tokens on machines that need lengths, and lengths on machines that need tokens."""
    if source.has_tokens and not fleet.is_llm:
        raise InputError('these jobs have tokens and no lengths, so they need a --fleet file with discipline = "llm"')
    if fleet.is_llm and not source.has_tokens:
        raise InputError(
            "an llm fleet needs tokens: pass --column input_tokens=NAME --column output_tokens=NAME for a log, "
            "or --input-tokens and --output-tokens"
        )


def widest_task(source: Workload | Trace) -> int:
    """The most slots that a task needs at once."""
    used = source.graph if isinstance(source, Trace) else slice(None)
    return int(source.graphs.widest[used].max()) if source.graphs else 1


def _with_slots(like: Fleet, slots: int) -> Fleet:
    """Enough machines for so many `slots`. Where they would be too many, each gets more slots."""
    each = max(like.most_slots, power_of_two(slots / MAX_MACHINES))
    return replace(like, groups=[replace(group, slots=each) for group in like.groups]).resized(-(-slots // each))


def sized_for(source: Trace, like: Fleet) -> tuple[Trace, Fleet]:
    """The size of fleet, in the proportions of `like`, whose offered load is nearest 70%; the trace notes it."""
    check_suited(source, like)
    if source.graphs and (processors := source.origin.get("processors")):
        note = f"No fleet was given, so it has a slot for each of the log's {processors:,} processors."
        return replace(source, notes=[*source.notes, note]), _with_slots(like, processors)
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
    if fleet.slots < (widest := widest_task(source)):
        fleet = _with_slots(like, widest)
        note = f"No fleet was given, so it has the {widest:,} slots that the widest task needs."
    return replace(source, notes=[*source.notes, note]), fleet


def with_defaults(source: Workload | Trace | None, fleet: Fleet | None) -> tuple[Workload | Trace, Fleet]:
    """The paper's workload and fleet where none is given; for a trace, its own or machines at about 70% load."""
    if isinstance(source, Trace) and fleet is None:
        return (source, source.served_by) if source.served_by else sized_for(source, Fleet.of(1))
    return source or Workload(), fleet or Fleet.of(io=5, compute=5)
