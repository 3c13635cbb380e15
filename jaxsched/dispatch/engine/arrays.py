"""A fleet as the arrays that compiled code reads. What a fleet does not use is None, and is not compiled."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsched.dispatch.engine.llm_arrays import llm_arrays, relative_speeds
from jaxsched.dispatch.engine.precision import NEVER, Precise
from jaxsched.dispatch.model.fleet import Fleet, type_key
from jaxsched.dispatch.model.machines import slowdowns
from jaxsched.dispatch.model.operations import CAUSES, METRICS, Autoscale, Client
from jaxsched.dispatch.workloads.jobs import Source, power_of_two

UNLIMITED = 2**30


class ScheduledOutages(NamedTuple):
    edges: Precise  # for one machine after another: the moments at which it goes down and comes up, and then NEVER
    first_edge: Any  # [machines]


class OutageArrays(NamedTuple):
    scheduled: ScheduledOutages | None
    mtbf: Any  # [machines] NEVER for one that does not fail at random; None if none does
    mttr: Any
    detection_delay: Any
    silent: Any


class RetryArrays(NamedTuple):
    most: Any
    causes: Any  # has the bit 2**status for each status that is retried
    backoff: Any
    max_backoff: Any
    jitter: Any
    budget: Any  # None for no limit
    budget_burst: Any


class EjectionArrays(NamedTuple):
    after: Any  # failures in a row
    seconds: Any
    most_seconds: Any
    interval: Any
    most_percent: Any


class Breaker(NamedTuple):
    """Counts of attempts, or the circuit breaker's limits on them."""

    requests: Any  # on machines, and not given up on
    retries: Any  # that back off or are under way


class ScheduleArrays(NamedTuple):
    """The steps of a schedule, and after them the first again, at `repeat` or NEVER."""

    at: Precise
    least: Any  # machines
    steps: Any


class TargetArrays(NamedTuple):
    utilization: Any
    metric: Any  # an index into METRICS, for an llm fleet
    period: Any
    tolerance: Any
    requested: Any  # [machines] slots, of which the utilization is a share
    window: Any  # how many periods' recommendations count for scaling down
    up_machines: Any
    up_share: Any
    down_machines: Any


class AutoscaleArrays(NamedTuple):
    initial: Any
    least: Any  # at the start
    startup: Any
    drain_limit: Any  # None for none
    may_idle: Any  # None unless it can scale to zero
    schedule: ScheduleArrays | None
    target: TargetArrays | None


class FleetArrays(NamedTuple):
    """Times are in seconds."""

    size: Any  # machines that are not padding
    pace: Any  # [job types, machines] seconds of execution for a unit of length
    match: Any  # [job types, machines] no machine has a lower slowdown for this job type
    speed: Any  # [machines], like the next six
    slots: Any  # 0 marks padding, which comes last
    price: Any
    idle_watts: Any  # 0 if the fleet gives none
    busy_watts: Any
    most_running: Any  # jobs that a machine serves at once; None if no machine has a queue
    max_jobs: Any
    priority: Any  # [job types]
    queue_limit: Any
    timeout: Any
    client_timeout: Any
    cancels: Any
    retries: RetryArrays | None
    ejection: EjectionArrays | None
    breaker: Breaker | None
    max_pending: Any
    outages: OutageArrays | None
    autoscale: AutoscaleArrays | None
    has_watts: Any  # None for no
    clients: Any  # of a closed loop
    llm: Any  # the servers of an llm fleet
    sample_every: Any = None  # how often stream 0 notes what the fleet has used
    panic_threshold: Any = None  # this and the next come from the policy
    draws_full: Any = None
    tasks: Any = None  # `TaskArrays`, for jobs with tasks and for a central queue

    @property
    def width(self) -> int:
        """The machines, with the padding."""
        return len(self.slots)

    @property
    def is_split(self) -> bool:
        return self.llm is not None and self.llm.is_split is not None

    @property
    def has_timers(self) -> bool:
        return self.timeout is not None or self.client_timeout is not None or self.retries is not None

    @property
    def changes(self) -> bool:
        """Whether there are events of the fleet as a whole."""
        return any(part is not None for part in (self.outages, self.autoscale, self.ejection, self.sample_every))

    @property
    def holds(self) -> bool:
        """Whether an attempt can wait at the balancer."""
        return self.max_jobs is not None or (self.autoscale is not None and self.autoscale.may_idle is not None)

    @property
    def has_queues(self) -> bool:
        """Whether an attempt can wait: for a slot, at the balancer, or on a dead machine."""
        return self.most_running is not None or self.holds or self.outages is not None


def _padded(values: Sequence[float], fill: float) -> np.ndarray:
    """With at least one `fill`, and a length that many tables share."""
    return np.array([*values, *[fill] * (power_of_two(max(len(values) + 1, 32)) - len(values))], float)


def _scheduled_outages(fleet: Fleet, width: int) -> ScheduledOutages:
    """A machine's outages that overlap or touch are one."""
    spells: list[list[float]] = [[] for _ in range(width)]
    for machine, start, end in fleet.downtimes():
        if (own := spells[machine]) and start <= own[-1]:
            own[-1] = max(own[-1], end)
        else:
            own += [start, end]
    edges, first_edge = [NEVER], np.zeros(width, np.int32)
    for machine, own in enumerate(spells):
        if own:
            first_edge[machine] = len(edges)
            edges += [*own, NEVER]
    return ScheduledOutages(Precise.of(_padded(edges, NEVER)), first_edge)


def _retries(client: Client) -> RetryArrays:
    return RetryArrays(
        most=np.int32(client.retries),
        causes=np.int32(sum(2 << CAUSES.index(cause) for cause in set(client.retry_on))),
        backoff=np.float32(client.backoff),
        max_backoff=np.float32(NEVER if client.max_backoff is None else client.max_backoff),
        jitter=np.float32(client.jitter),
        budget=None if client.budget is None else np.float32(client.budget),
        budget_burst=np.float32(client.budget_burst),
    )


def _ejection(client: Client) -> EjectionArrays:
    return EjectionArrays(
        after=np.int32(client.eject_after or 0),
        seconds=np.float32(client.eject_for),
        most_seconds=np.float32(max(client.max_eject_for, client.eject_for)),
        interval=np.float32(client.eject_interval),
        most_percent=np.float32(client.max_ejected_percent),
    )


def _autoscale(rules: Autoscale, machines: int, slots: np.ndarray) -> AutoscaleArrays:
    least = rules.least_machines()
    initial, schedule, target = least[0], None, None
    if rules.schedule:
        moments = _padded([*(at for at, _ in rules.schedule), rules.repeat or NEVER], NEVER)
        counts = _padded([*least, least[0]], 0).astype(np.int32)
        schedule = ScheduleArrays(Precise.of(moments), counts, np.int32(len(least)))
    if rules.target is not None:
        initial = max(rules.initial or machines, initial)
        target = TargetArrays(
            utilization=np.float32(rules.target),
            metric=np.int32(METRICS.index(rules.metric)),
            period=np.float32(rules.period),
            tolerance=np.float32(rules.tolerance),
            requested=np.full(len(slots), rules.request or np.maximum(slots, 1), np.float32),
            window=np.int32(max(math.ceil(rules.stabilization / rules.period - 1e-9), 1)),
            up_machines=np.int32(rules.up_machines),
            up_share=np.float32(rules.up_percent / 100),
            down_machines=np.int32(rules.down_machines or machines),
        )
    drain_limit = None if rules.drain_limit is None else np.float32(rules.drain_limit)
    times, may_idle = (np.float32(rules.startup), drain_limit), np.True_ if 0 in least else None
    return AutoscaleArrays(np.int32(initial), np.int32(least[0]), *times, may_idle, schedule, target)


def fleet_arrays(fleet: Fleet, source: Source, width: int | None = None) -> FleetArrays:
    """For the jobs of `source`, padded to `width` machines so that several sizes share compiled code."""
    groups, client, width = fleet.groups, fleet.client or Client(), width or fleet.machines
    counts = [*(group.count for group in groups), width - fleet.machines]

    def column(values: Sequence[Any], dtype: type = np.float32, default: float = 0) -> np.ndarray:
        """Each machine's value, from each group's."""
        return np.repeat(np.array([default if value is None else value for value in (*values, None)], dtype), counts)

    def optional(values: Sequence[Any], dtype: type, default: float) -> np.ndarray | None:
        return None if all(value is None for value in values) else column(values, dtype, default)

    def seconds(value: float | None) -> np.float32 | None:
        return None if value is None else np.float32(value)

    slowdown, padding = slowdowns(fleet, source.types), ((0, 0), (0, counts[-1]))
    pace = slowdown / column([group.speed for group in groups], float)[: fleet.machines]
    priority = {type_key(name): value for name, value in fleet.priority.items() if value}
    slots = column([group.slots for group in groups], np.int32)
    limits = client.max_requests, client.max_active_retries
    kills = fleet.autoscale and fleet.autoscale.drain_limit is not None  # which is like an outage to the attempts
    outages = OutageArrays(
        scheduled=_scheduled_outages(fleet, width) if fleet.outages else None,
        mtbf=optional([group.mtbf for group in groups], np.float32, NEVER),
        mttr=optional([group.mttr for group in groups], np.float32, 0),
        detection_delay=np.float32(fleet.detection_delay),
        silent=np.bool_(fleet.silent_outages),
    )
    return FleetArrays(
        size=np.int32(fleet.machines),
        pace=np.pad(pace, padding, constant_values=pace.max()).astype(np.float32),
        match=np.pad(slowdown == slowdown.min(axis=1, keepdims=True), padding),
        speed=column(relative_speeds(fleet) if fleet.is_llm else [group.speed for group in groups]),
        slots=slots,
        price=column([group.price for group in groups]),
        idle_watts=column([group.idle_watts for group in groups]),
        busy_watts=column([group.busy_watts for group in groups]),
        most_running=optional([None if g.discipline == "shared" else g.slots for g in groups], np.int32, UNLIMITED),
        max_jobs=optional([group.max_jobs for group in groups], np.int32, UNLIMITED),
        priority=np.array([priority.get(type_key(name), 0) for name in source.types], np.int32) if priority else None,
        queue_limit=None if fleet.queue_limit is None else np.int32(fleet.queue_limit),
        timeout=seconds(fleet.timeout),
        client_timeout=seconds(client.timeout),
        cancels=np.bool_(client.cancels),
        retries=_retries(client) if client.retries else None,
        ejection=_ejection(client) if client.eject_after else None,
        breaker=Breaker(*(np.int32(most or UNLIMITED) for most in limits)) if any(limits) else None,
        max_pending=np.int32(client.max_pending) if client.max_pending else None,
        outages=outages if fleet.has_outages or kills else None,
        autoscale=_autoscale(fleet.autoscale, fleet.machines, slots) if fleet.autoscale else None,
        has_watts=np.True_ if fleet.has_watts else None,
        clients=None if source.concurrency is None else np.int32(source.concurrency),
        llm=llm_arrays(fleet, source.sharing, width) if fleet.is_llm else None,
    )
