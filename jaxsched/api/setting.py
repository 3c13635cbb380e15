"""What `compare` and `size` share: naming the policies, and describing a run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from jaxsched.api.policies import PolicyLike, default_policies, load_policies
from jaxsched.dispatch.analysis.run_length import is_papers_setting
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.checks import MAX_MACHINES
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.policies.queue import QueuePolicy
from jaxsched.dispatch.workloads.generated import DefaultDeadline, Workload
from jaxsched.dispatch.workloads.graphs import Graphs
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.report.words import listed

DEFAULT_STREAMS, REPLAYS = 64, 32
WIDTHS = (16, 64, 256, 1024, 4096, MAX_MACHINES)
NETWORK_WIDTHS = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, MAX_MACHINES)


def named_policies(
    policies: PolicyLike | Sequence[PolicyLike] | None, fleet: Fleet, graphs: Graphs | None = None
) -> dict[str, list[Policy]]:
    """Each policy's seeds, under a unique name. With None for `policies`, the defaults for the fleet and the jobs."""
    policies = default_policies(fleet, graphs) if policies is None else policies
    given = policies if isinstance(policies, list | tuple) else [policies]
    named: dict[str, list[Policy]] = {}
    for index, policy in enumerate(given):
        if isinstance(policy, str) and policy in given[:index]:
            continue
        for wanted, seeds in groupby(load_policies(policy), key=lambda seed: seed.name):  # type: ignore[arg-type]
            names = (wanted if copy == 1 else f"{wanted} ({copy})" for copy in count(1))
            named[next(name for name in names if name not in named)] = list(seeds)
    if not named:
        raise InputError("name at least one policy")
    if graphs and graphs.estimate is not None:  # then a queue policy is told only what users told a real scheduler
        named = {
            name: [replace(one, real_balancer=True) if isinstance(one, QueuePolicy) else one for one in seeds]
            for name, seeds in named.items()
        }
    return named


def identify(name: str, seeds: Sequence[Policy]) -> dict[str, Any]:
    """The keys that begin a policy's row."""
    return {"policy": name, "sees": seeds[0].sees, "real_balancer": seeds[0].real_balancer}


def how_they_pick(named: Mapping[str, Sequence[Policy]]) -> dict[str, str]:
    """The policies' own descriptions, for the report."""
    return {name: seeds[0].picks for name, seeds in named.items() if seeds[0].picks}


def add_grid_point(row: dict[str, Any], seeds: Sequence[Policy]) -> None:
    """Give a finished row a key for each value of the training grid that made its policy."""
    point = seeds[0].grid_point or {}
    row |= {f"grid_{name}" if name in row else name: value for name, value in point.items()}


def run_config(source: Workload | Trace, streams: int | None, fleet: Fleet | None = None, **others: Any) -> RunConfig:
    """The settings of a run. One stream of a trace is recorded, which makes its quantiles exact.

    A trace is replayed once, unless the fleet fails at random: one draw of the outages would be no answer.
    """
    is_trace = isinstance(source, Trace)
    if streams is None:
        replays = REPLAYS if fleet and any(group.mtbf for group in fleet.groups) else 1
        streams = replays if is_trace else DEFAULT_STREAMS
    return RunConfig(streams, recorded=int(is_trace), **others)


def shared_width(policies: Sequence[Policy], fleet: Fleet, is_long: bool = False) -> int | None:
    """The machines to pad a fleet to, so that sizes share compiled code.

    Users' policies know nothing of padding, and a Q-network has an input for each machine of one size of fleet.
    In a run that `is_long`, rating the padding would take a network longer than compiling it for another width.
    """
    if not all(policy.ignores_padding and policy.machines is None for policy in policies):
        return None
    is_dear = is_long and any(policy.params is not None for policy in policies)
    return next(width for width in (NETWORK_WIDTHS if is_dear else WIDTHS) if width >= fleet.machines)


def describe(
    source: Workload | Trace, fleet: Fleet, config: RunConfig, is_long: bool
) -> tuple[dict[str, Any], list[str]]:
    """A run's settings, and notes on how its jobs were read."""
    notes: list[str] = []
    if isinstance(source, Trace):
        workload = {**source.origin, "jobs": source.jobs, "skipped": source.skipped, "span": source.arrival[-1].item()}
        notes += source.notes
        if source.skipped:
            from jaxsched.formats.tables import skipped_in_words  # it imports pandas, which is slow

            reasons = source.origin.get("skipped_rows") or {"with a missing or negative length": source.skipped}
            notes.append(skipped_in_words(reasons))
        if not source.has_deadline and not fleet.is_llm:
            notes.append("There is no deadline, so no success rate; --deadline gives one.")
        if fleet.most_slots == 1 and not source.graphs and all(group.discipline == "fifo" for group in fleet.groups):
            notes.append("Each machine runs one job at a time; --slots changes that.")
        if "" in source.types and not fleet.is_llm and any(group.type for group in fleet.groups):
            notes.append("Jobs without a type match every machine; --column type=NAME gives them one.")
    else:
        workload = source.settings() | {"long_run": is_long} | ({"jobs": None} if is_long else {})
        if isinstance(source.deadline, DefaultDeadline) and (is_long or not is_papers_setting(source, fleet)):
            workload["default_deadline"] = True
        if is_long and (fleet.autoscale or fleet.has_watts):
            notes.append("Machine-hours, cost and energy are those of an average hour.")
    notes += _operation_notes(source, fleet)
    run = {name: getattr(config, name) for name in ("streams", "seed", "random_ties", "estimate_error")}
    return {"workload": workload, "fleet": fleet.settings(), **run}, notes


def _operation_notes(source: Workload | Trace, fleet: Fleet) -> Iterator[str]:
    """How the fleet's outages and schedule meet these jobs, and where its step times come from."""
    if presets := dict.fromkeys(group.step for group in fleet.groups if isinstance(group.step, str)):
        yield f"The speed of {listed(list(presets))} comes from published measurements, and your servers may differ."
    if any(group.model and group.step is None and group.speed == 1 for group in fleet.groups):
        yield "Step times come from the model's sizes and the GPU's data sheet; jaxsched calibrate fits your own."
    timed = fleet.outages or (fleet.autoscale and fleet.autoscale.schedule)
    if timed and isinstance(source, Trace) and (source.origin.get("load_scale", 1) != 1 or source.origin.get("offset")):
        yield "Outages and schedules count their seconds from the first job that is replayed, at the replay's pace."
