"""How a fleet is operated: its scheduled outages, its clients and its autoscaler. Field names are the file's keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Literal, get_args

from msgspec import Meta

from jaxsched.dispatch.model.checks import MAX_MACHINES, MAX_SECONDS, MAX_SLOTS
from jaxsched.dispatch.model.schema import Example, MachineCount, Needs, Says, Seconds, Share, Table, between
from jaxsched.errors import InputError

Cause = Literal["rejected", "timed_out", "failed"]  # of a lost job
CAUSES: tuple[Cause, ...] = get_args(Cause)
Metric = Literal["demand", "waiting", "cache", "busy"]  # that the autoscaler of an llm fleet follows
METRICS: tuple[Metric, ...] = get_args(Metric)
MAX_RETRIES = 20
MAX_CHANGES = 10_000  # outages of a fleet, and steps of a schedule
LONGEST_RUN = 100 * MAX_SECONDS
Moment = Annotated[float, between(0, LONGEST_RUN)]  # seconds from the first arrival
Interval = Annotated[float, between(1e-3, LONGEST_RUN)]
MachineNumber = Annotated[int, between(0, MAX_MACHINES - 1)]
Machines = Annotated[int, between(0, MAX_MACHINES)]
Limit = Annotated[int | None, between(1, 10**9)]
FOR_EJECTION = Needs("eject_after")
FOR_TARGET = Needs("target", article="a ")


@dataclass(frozen=True, kw_only=True)
class Outage(Table):
    """`count` machines, from number `machine` on, go down at `start` for `duration` seconds, or else for good.

    Machines are numbered from 0 in the order of their groups, and times count from the first arrival. With a `zone`,
    all machines of that zone go down instead.
    """

    start: Moment
    duration: Annotated[float, between(1e-6, LONGEST_RUN)] | None = None
    machine: MachineNumber = 0
    count: MachineCount = 1
    zone: MachineNumber | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zone is not None and (self.machine, self.count) != (0, 1):
            raise InputError("give either zone, or machine and count")

    @property
    def end(self) -> float:
        return self.start + (self.duration or math.inf)


@dataclass(frozen=True, kw_only=True)
class Client(Table):
    """How the sender of a job waits and tries again. Times are in seconds.

    It gives up on an attempt after `timeout`; the machine works on unless the client `cancels`. An attempt that is lost
    for a cause in `retry_on` is repeated up to `retries` times, after `backoff`, which doubles up to `max_backoff` and
    is shortened by a random share of up to `jitter`. With a `budget`, each new job earns that many retries for all
    clients, who can save up `budget_burst`.

    The rest follows Envoy. After `eject_after` failures in a row a machine is passed over for `eject_for`, times its
    recent ejections. The circuit breaker rejects an attempt beyond `max_requests` on the machines or `max_pending` at
    the balancer, and makes no retry beyond `max_active_retries`.
    """

    timeout: Annotated[float | None, between(1e-6, MAX_SECONDS), Says("A client waits {time} for an answer.")] = None
    cancels: Annotated[bool, Needs("timeout", article="a "), Says("A machine drops an abandoned job.")] = False
    retries: Annotated[int, between(0, MAX_RETRIES)] = 0
    retry_on: Sequence[Cause] = CAUSES
    backoff: Annotated[Seconds, Says("The first retry waits {time}, and each later one twice as long.")] = 0.0
    max_backoff: Seconds | None = None
    jitter: Share = 0.0
    budget: Annotated[float, between(0, MAX_RETRIES)] | None = None
    budget_burst: Annotated[int, between(1, 100_000), Needs("budget", article="a ")] = 10
    eject_after: Annotated[Limit, Says("A machine is passed over after {value} failures in a row.")] = None
    eject_for: Annotated[Interval, FOR_EJECTION] = 30.0
    max_eject_for: Annotated[Interval, FOR_EJECTION] = 300.0
    eject_interval: Annotated[Interval, FOR_EJECTION] = 10.0
    max_ejected_percent: Annotated[float, between(0, 100), FOR_EJECTION] = 10.0
    max_requests: Annotated[Limit, Says("Beyond {value} unanswered jobs, new ones are rejected.")] = None
    max_pending: Annotated[Limit, Says("At most {value} jobs wait at the balancer.")] = None
    max_active_retries: Annotated[Limit, Needs("retries"), Says("At most {value} retries are under way.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_backoff is not None and self.max_backoff < self.backoff:
            raise InputError(f"max_backoff must be at least backoff, {self.backoff:g}")


@dataclass(frozen=True, kw_only=True)
class Autoscale(Table):
    """How many of a fleet's machines are wanted: by a `target` utilization, by a `schedule`, or by both.

    The target is followed as Kubernetes' HorizontalPodAutoscaler does, and the defaults are its own. A schedule is a
    list of (seconds from the first arrival, machines), which starts again every `repeat` seconds; beside a target it
    sets the least number. A machine serves `startup` seconds after it is wanted. The most is the whole fleet.
    Utilization is a share of the `request`, in slots, or else of all of a machine's slots.
    """

    target: Annotated[float | None, between(0.01, 100), Example("a utilization such as 0.6")] = None
    metric: Annotated[Metric, FOR_TARGET, Says("The target is for the replicas' metric {value}.")] = "demand"
    schedule: Annotated[
        Sequence[tuple[Moment, Machines]],
        Meta(max_length=MAX_CHANGES),
        Example("[seconds, machines] such as [[0, 4], [28800, 10]]"),
    ] = ()
    repeat: Annotated[Interval | None, Needs("schedule", article="a ")] = None
    startup: Annotated[Seconds, Says("A new machine takes {time} to start.")] = 0.0
    drain_limit: Annotated[Seconds | None, Says("Jobs fail on a machine that has drained for {time}.")] = None
    min_machines: Machines = 1
    request: Annotated[float | None, between(1e-3, MAX_SLOTS), FOR_TARGET] = None
    initial: Annotated[MachineCount | None, FOR_TARGET] = None
    period: Annotated[float, between(1e-3, MAX_SECONDS), FOR_TARGET] = 15.0
    tolerance: Annotated[Share, FOR_TARGET] = 0.1
    stabilization: Annotated[Seconds, FOR_TARGET] = 300.0
    up_machines: Annotated[MachineCount, FOR_TARGET] = 4
    up_percent: Annotated[float, between(0, 100 * MAX_MACHINES), FOR_TARGET] = 100.0
    down_machines: Annotated[MachineCount | None, FOR_TARGET] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        times = [seconds for seconds, _ in self.schedule]
        if self.target is None and not times:
            raise InputError("target or schedule must be given")
        if times and (times[0] != 0 or any(later <= earlier for earlier, later in pairwise(times))):
            raise InputError("the times in schedule must begin at 0 and rise")
        if self.target is None and not any(self.least_machines()):
            raise InputError("schedule never has a machine")
        if (self.target or 0) > 1 and self.request is None and self.metric != "waiting":
            raise InputError(f"target is a utilization such as 0.6, not {self.target:g}; to pass 1 it needs a request")
        if self.repeat is not None and self.repeat <= times[-1]:
            raise InputError(f"repeat must be later than the last time in schedule, {times[-1]:g}")
        if self.initial is not None and self.initial < self.min_machines:
            raise InputError(f"initial must be at least min_machines, {self.min_machines}")
        if self.stabilization > 1e6 * self.period:
            raise InputError("stabilization must be at most a million times period")

    def least_machines(self) -> list[int]:
        """In each step of the schedule, or throughout. A step to 0 overrides the default of `min_machines`."""
        least = 0 if self.min_machines == 1 else self.min_machines
        return [max(count, least) for _, count in self.schedule] or [self.min_machines]

    def check_fits(self, machines: int) -> None:
        """Refuse a number above the fleet's `machines`."""
        most = max((count for _, count in self.schedule), default=1)
        for name, count in ("min_machines", self.min_machines), ("initial", self.initial or 1), ("schedule", most):
            if count > machines:
                raise InputError(
                    f"autoscale.{name} asks for {count} machines and the groups have {machines}; "
                    "their counts are the most that can run"
                )

    def resized(self, before: int, after: int) -> "Autoscale":
        """For a fleet that goes from `before` machines to `after`. The schedule keeps its proportions."""
        return replace(
            self,
            schedule=[(seconds, math.ceil(count * after / before)) for seconds, count in self.schedule],
            min_machines=min(self.min_machines, after),
            initial=self.initial and min(self.initial, after),
        )
