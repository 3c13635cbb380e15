"""How a fleet is operated: its scheduled outages, its clients and its autoscaler. Field names are the file's keys."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise

from jaxsched.dispatch.model.checks import MAX_MACHINES, MAX_SECONDS, check_flag, check_number
from jaxsched.errors import InputError

CAUSES = ("rejected", "timed_out", "failed")  # of a lost job
MAX_RETRIES = 20
MAX_CHANGES = 10_000  # outages of a fleet, and steps of a schedule
LONGEST_RUN = 100 * MAX_SECONDS


def _refuse_unused(settings: object, names: Sequence[str], needs: str) -> None:
    """Refuse a change to any of these fields, which would do nothing without what it `needs`."""
    for field in fields(settings):  # type: ignore[arg-type]
        if field.name in names and getattr(settings, field.name) != field.default:
            raise InputError(f"{field.name} needs {needs}")


@dataclass(frozen=True, kw_only=True)
class Outage:
    """`count` machines, from number `machine` on, go down at `start` for `duration` seconds, or else for good.

    Machines are numbered from 0 in the order of their groups, and times count from the first arrival.
    """

    start: float
    duration: float | None = None
    machine: int = 0
    count: int = 1

    def __post_init__(self) -> None:
        check_number("start", self.start, 0, LONGEST_RUN)
        if self.duration is not None:
            check_number("duration", self.duration, 1e-6, LONGEST_RUN)
        check_number("machine", self.machine, 0, MAX_MACHINES - 1, whole=True)
        check_number("count", self.count, 1, MAX_MACHINES, whole=True)


@dataclass(frozen=True, kw_only=True)
class Client:
    """How the sender of a job waits and tries again. Times are in seconds.

    It gives up on an attempt after `timeout`; the machine works on unless the client `cancels`. An attempt that is lost
    for a cause in `retry_on` is repeated up to `retries` times, after `backoff`, which doubles up to `max_backoff` and
    is shortened by a random share of up to `jitter`. With a `budget`, each new job earns that many retries for all
    clients, who can save up `budget_burst`.
    """

    timeout: float | None = None
    cancels: bool = False
    retries: int = 0
    retry_on: Sequence[str] = CAUSES
    backoff: float = 0.0
    max_backoff: float | None = None
    jitter: float = 0.0
    budget: float | None = None
    budget_burst: int = 10

    def __post_init__(self) -> None:
        if self.timeout is not None:
            check_number("timeout", self.timeout, 1e-6, MAX_SECONDS)
        check_flag("cancels", self.cancels)
        check_number("retries", self.retries, 0, MAX_RETRIES, whole=True)
        if not isinstance(self.retry_on, list | tuple) or any(cause not in CAUSES for cause in self.retry_on):
            raise InputError(f"retry_on must be a list of some of {', '.join(CAUSES)}, not {self.retry_on!r}")
        object.__setattr__(self, "retry_on", tuple(self.retry_on))
        check_number("backoff", self.backoff, 0, MAX_SECONDS)
        if self.max_backoff is not None:
            check_number("max_backoff", self.max_backoff, self.backoff, MAX_SECONDS)
        check_number("jitter", self.jitter, 0, 1)
        if self.budget is not None:
            check_number("budget", self.budget, 0, MAX_RETRIES)
        check_number("budget_burst", self.budget_burst, 1, 100_000, whole=True)
        if self.timeout is None:
            _refuse_unused(self, ["cancels"], "a timeout")
        if self.budget is None:
            _refuse_unused(self, ["budget_burst"], "a budget")


@dataclass(frozen=True, kw_only=True)
class Autoscale:
    """How many of a fleet's machines are wanted: by a `target` utilization, by a `schedule`, or by both.

    The target is followed as Kubernetes' HorizontalPodAutoscaler does, and the defaults are its own. A schedule is a
    list of (seconds from the first arrival, machines), which starts again every `repeat` seconds; beside a target it
    sets the least number. A machine serves `startup` seconds after it is wanted. The most is the whole fleet.
    """

    target: float | None = None
    schedule: Sequence[tuple[float, int]] = ()
    repeat: float | None = None
    startup: float = 0.0
    min_machines: int = 1
    initial: int | None = None
    period: float = 15.0
    tolerance: float = 0.1
    stabilization: float = 300.0
    up_machines: int = 4
    up_percent: float = 100.0
    down_machines: int | None = None

    def __post_init__(self) -> None:
        self._check_schedule()
        check_number("startup", self.startup, 0, MAX_SECONDS)
        check_number("min_machines", self.min_machines, 1, MAX_MACHINES, whole=True)
        if self.initial is not None:
            check_number("initial", self.initial, self.min_machines, MAX_MACHINES, whole=True)
        check_number("period", self.period, 1e-3, MAX_SECONDS)
        check_number("tolerance", self.tolerance, 0, 1)
        check_number("stabilization", self.stabilization, 0, min(MAX_SECONDS, 1e6 * self.period))
        check_number("up_machines", self.up_machines, 1, MAX_MACHINES, whole=True)
        check_number("up_percent", self.up_percent, 0, 100 * MAX_MACHINES)
        if self.down_machines is not None:
            check_number("down_machines", self.down_machines, 1, MAX_MACHINES, whole=True)
        if self.target is not None:
            check_number("target, a utilization such as 0.6,", self.target, 0.01, 1)
        elif not self.schedule:
            raise InputError("target or schedule must be given")
        else:
            rules = ("initial", "period", "tolerance", "stabilization", "up_machines", "up_percent", "down_machines")
            _refuse_unused(self, rules, "a target")

    def _check_schedule(self) -> None:
        steps = self.schedule
        if not isinstance(steps, list | tuple) or any(not isinstance(s, list | tuple) or len(s) != 2 for s in steps):
            raise InputError("schedule must be a list of [seconds, machines], such as [[0, 4], [28800, 10]]")
        check_number("the number of steps in schedule", len(steps), 0, MAX_CHANGES, whole=True)
        for seconds, machines in steps:
            check_number("a time in schedule", seconds, 0, LONGEST_RUN)
            check_number("a number of machines in schedule", machines, 1, MAX_MACHINES, whole=True)
        if steps and (steps[0][0] != 0 or any(later[0] <= earlier[0] for earlier, later in pairwise(steps))):
            raise InputError("the times in schedule must begin at 0 and rise")
        object.__setattr__(self, "schedule", tuple(map(tuple, steps)))
        if self.repeat is not None:
            if not steps:
                raise InputError("repeat needs a schedule")
            check_number("repeat", self.repeat, 1e-3, LONGEST_RUN)
            if self.repeat <= steps[-1][0]:
                raise InputError(f"repeat must be later than the last time in schedule, {steps[-1][0]:g}")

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
