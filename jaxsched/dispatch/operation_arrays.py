"""All that the event engine reads of a fleet beyond `Machines`, as arrays. What a fleet does not use is None.

Arrays for machines are [machines, 1], tables are [rows] and the rest are scalars. Times are in seconds.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsched.dispatch.model.fleet import Downtime, Fleet, type_key
from jaxsched.dispatch.model.operations import CAUSES, Autoscale, Client
from jaxsched.dispatch.precision import NEVER, Precise
from jaxsched.dispatch.workloads.jobs import power_of_two

UNLIMITED = 2**30


class Changes(NamedTuple):
    """The moments at which a scheduled outage of a machine begins or ends, in order. The last is NEVER."""

    at: Precise
    machine: Any


class OutageArrays(NamedTuple):
    scheduled: Changes | None
    mtbf: Any  # NEVER for a machine that does not fail at random; None if none does
    mttr: Any
    detection_delay: Any
    silent: Any


class RetryArrays(NamedTuple):
    most: Any
    causes: Any  # has the bit 2**status for each status that is retried
    backoff: Any
    max_backoff: Any
    jitter: Any  # None for none
    budget: Any  # None for no limit
    budget_burst: Any


class ScheduleArrays(NamedTuple):
    """The steps of a schedule, and after them the first again, at `repeat` or NEVER."""

    at: Precise
    least: Any  # machines
    steps: Any


class TargetArrays(NamedTuple):
    utilization: Any
    period: Any
    tolerance: Any
    window: Any  # how many periods' recommendations count for scaling down
    up_machines: Any
    up_share: Any
    down_machines: Any


class AutoscaleArrays(NamedTuple):
    initial: Any
    least: Any  # at the start
    startup: Any
    schedule: ScheduleArrays | None
    target: TargetArrays | None


class Operations(NamedTuple):
    price: Any
    most_running: Any  # jobs that a machine serves at once; None if no machine has a queue
    max_jobs: Any
    priority: Any  # [job types]
    idle_watts: Any
    busy_watts: Any
    client_timeout: Any
    cancels: Any
    retries: RetryArrays | None
    outages: OutageArrays | None
    autoscale: AutoscaleArrays | None
    llm: Any  # the servers of an llm fleet


def _padded(values: Sequence[float], fill: float) -> np.ndarray:
    """With at least one `fill`, and a length that many tables share."""
    return np.array([*values, *[fill] * (power_of_two(max(len(values) + 1, 16)) - len(values))], float)


def _changes(downtimes: Sequence[Downtime]) -> Changes:
    """A machine's outages that overlap or touch are one."""
    spells: dict[int, list[float]] = defaultdict(list)
    for machine, start, end in downtimes:
        if (own := spells[machine]) and start <= own[-1]:
            own[-1] = max(own[-1], end)
        else:
            own += [start, end]
    moments, machines = zip(*sorted((at, machine) for machine, own in spells.items() for at in own), strict=True)
    return Changes(Precise.of(_padded(moments, NEVER)), _padded(machines, 0).astype(np.int32))


def _retries(client: Client) -> RetryArrays:
    return RetryArrays(
        most=np.int32(client.retries),
        causes=np.int32(sum(2 << CAUSES.index(cause) for cause in set(client.retry_on))),
        backoff=np.float32(client.backoff),
        max_backoff=np.float32(NEVER if client.max_backoff is None else client.max_backoff),
        jitter=np.float32(client.jitter) if client.jitter else None,
        budget=None if client.budget is None else np.float32(client.budget),
        budget_burst=np.float32(client.budget_burst),
    )


def _autoscale(rules: Autoscale, machines: int) -> AutoscaleArrays:
    least = [max(count, rules.min_machines) for _, count in rules.schedule] or [rules.min_machines]
    initial, schedule, target = least[0], None, None
    if rules.schedule:
        moments = _padded([*(at for at, _ in rules.schedule), rules.repeat or NEVER], NEVER)
        counts = _padded([*least, least[0]], 0).astype(np.int32)
        schedule = ScheduleArrays(Precise.of(moments), counts, np.int32(len(least)))
    if rules.target is not None:
        initial = max(rules.initial or machines, initial)
        target = TargetArrays(
            utilization=np.float32(rules.target),
            period=np.float32(rules.period),
            tolerance=np.float32(rules.tolerance),
            window=np.int32(max(math.ceil(rules.stabilization / rules.period - 1e-9), 1)),
            up_machines=np.int32(rules.up_machines),
            up_share=np.float32(rules.up_percent / 100),
            down_machines=np.int32(rules.down_machines or machines),
        )
    return AutoscaleArrays(np.int32(initial), np.int32(least[0]), np.float32(rules.startup), schedule, target)


def operation_arrays(fleet: Fleet, job_types: Sequence[str], width: int) -> Operations:
    """The arrays for these job types, padded to `width` machines."""
    groups, client = fleet.groups, fleet.client or Client()

    def column(values: Sequence[Any], dtype: type, default: float) -> np.ndarray | None:
        """Each machine's value, from each group's. None if no group has one."""
        if all(value is None for value in values):
            return None
        given = [default if value is None else value for value in values]
        counts = [*(group.count for group in groups), width - fleet.machines]
        return np.repeat(np.array([*given, default], dtype), counts)[:, None]

    def setting(name: str, dtype: type = np.float32, default: float = 0) -> np.ndarray | None:
        return column([getattr(group, name) for group in groups], dtype, default)

    outages = OutageArrays(
        scheduled=_changes(fleet.downtimes()) if fleet.downtimes() else None,
        mtbf=setting("mtbf", default=NEVER),
        mttr=setting("mttr"),
        detection_delay=np.float32(fleet.detection_delay),
        silent=np.bool_(fleet.silent_outages),
    )
    priority = {type_key(name): value for name, value in fleet.priority.items() if value}
    return Operations(
        price=setting("price"),
        most_running=column([None if g.discipline == "shared" else g.slots for g in groups], np.int32, UNLIMITED),
        max_jobs=setting("max_jobs", np.int32, UNLIMITED),
        priority=np.array([priority.get(type_key(name), 0) for name in job_types], np.int32) if priority else None,
        idle_watts=setting("idle_watts"),
        busy_watts=setting("busy_watts"),
        client_timeout=None if client.timeout is None else np.float32(client.timeout),
        cancels=np.bool_(client.cancels),
        retries=_retries(client) if client.retries else None,
        outages=outages if fleet.has_outages else None,
        autoscale=_autoscale(fleet.autoscale, fleet.machines) if fleet.autoscale else None,
        llm=None,
    )
