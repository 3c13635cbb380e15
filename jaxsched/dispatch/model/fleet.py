"""Fleets as users describe them."""

import heapq
import math
import unicodedata
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

from jaxsched.dispatch.model.checks import (
    MAX_MACHINES,
    MAX_SECONDS,
    MAX_SLOT_TABLE,
    MAX_SLOTS,
    check_flag,
    check_number,
)
from jaxsched.dispatch.model.llm_step import check_llm
from jaxsched.dispatch.model.operations import LONGEST_RUN, MAX_CHANGES, Autoscale, Client, Outage
from jaxsched.errors import InputError

DISCIPLINES = ("fifo", "shared", "llm")
ALWAYS_RECORDED = ("count", "type", "speed", "slots", "price", "groups", "slowdown", "queue_limit", "timeout")


def type_key(name: str | None) -> str:
    """Type names match whatever their case or Unicode form; the empty name is no type, which matches every type."""
    return unicodedata.normalize("NFKC", name or "").strip().casefold()


@dataclass(frozen=True)
class Group:
    """`count` machines alike. Each runs `slots` jobs at once at the full `speed`, and costs `price` an hour.

    Further jobs wait under the `discipline` "fifo", and under "shared" all jobs share the slots. "llm" batches requests
    as a language model's server does. The balancer gives a machine at most `max_jobs`. A machine fails at random after
    a mean of `mtbf` seconds, for a mean of `mttr`. Busy slots raise its power from `idle_watts` to `busy_watts`.
    """

    count: int
    type: str | None = None
    speed: float = 1.0
    slots: int = 1
    price: float = 1.0
    _: KW_ONLY
    discipline: str = "fifo"
    max_jobs: int | None = None
    mtbf: float | None = None
    mttr: float | None = None
    idle_watts: float | None = None
    busy_watts: float | None = None
    batch_tokens: int | None = None  # this and the rest are for "llm"
    kv_tokens: int | None = None
    step: Mapping[str, float] | str | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        check_number("count", self.count, 0, MAX_MACHINES, whole=True)
        check_number("speed", self.speed, 1e-6, 1e9)
        check_number("slots", self.slots, 1, MAX_SLOTS, whole=True)
        check_number("price", self.price, 0, 1e12)
        if not isinstance(self.type, str | None):
            raise InputError(f"type must be a name in quotes, not {self.type!r}")
        if self.discipline not in DISCIPLINES:
            raise InputError(f"discipline must be one of {', '.join(DISCIPLINES)}, not {self.discipline!r}")
        if self.max_jobs is not None:
            check_number("max_jobs", self.max_jobs, 1, 1e9, whole=True)
        for pair, low, high in (("mtbf", "mttr"), 1e-3, LONGEST_RUN), (("idle_watts", "busy_watts"), 0, 1e9):
            for name, other in pair, pair[::-1]:
                if getattr(self, name) is not None:
                    check_number(name, getattr(self, name), low, high)
                    if getattr(self, other) is None:
                        raise InputError(f"{name} needs {other}")
        if (self.busy_watts or 0) < (self.idle_watts or 0):
            raise InputError(f"busy_watts must be at least idle_watts, {self.idle_watts:g}")
        for name in ("batch_tokens", "kv_tokens", "step"):
            if self.discipline != "llm" and getattr(self, name) is not None:
                raise InputError(f'{name} needs discipline = "llm"')
        check_llm(self.batch_tokens, self.kv_tokens, self.step)

    @property
    def starts_at_once(self) -> bool:
        """Whether no job ever waits for one of these machines, however many it holds."""
        return self.discipline == "shared" and not self.max_jobs


@dataclass(frozen=True)
class Fleet:
    """Machines, numbered in the order of their groups, behind one balancer.

    A job takes length x slowdown / speed seconds. The slowdown is `slowdown[job type][machine type]` where that is
    given, and otherwise 1 when the types match and 2 when they differ. A machine rejects a job that would wait
    behind `queue_limit` others, and a job leaves once it has waited `timeout` seconds. Job types of higher
    `priority` leave a queue first; the default is 0.

    The balancer notices after `detection_delay` seconds that a machine has gone down or come back. Jobs there fail at
    once or, with `silent_outages`, hang until then. `client` sets timeouts and retries. With `autoscale`, the groups
    are the most machines that can run.
    """

    groups: Sequence[Group]
    _: KW_ONLY
    slowdown: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    queue_limit: int | None = None
    timeout: float | None = None
    priority: Mapping[str, int] = field(default_factory=dict)
    outages: Sequence[Outage] = ()
    detection_delay: float = 0.0
    silent_outages: bool = False
    client: Client | None = None
    autoscale: Autoscale | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        check_number("the number of machines", self.machines, 1, MAX_MACHINES, whole=True)
        check_number("machines x slots", self.machines * self.most_slots, 1, MAX_SLOT_TABLE, whole=True)
        if self.queue_limit is not None:
            check_number("queue_limit", self.queue_limit, 0, 1e9, whole=True)
        if self.timeout is not None:
            check_number("timeout", self.timeout, 0, MAX_SECONDS)
        types = list(dict.fromkeys(group.type for group in self.groups if group.type))
        shape = f"a table with a number for each machine type ({', '.join(types) or 'the groups have none'})"
        if not isinstance(self.slowdown, Mapping):
            raise InputError(f"slowdown must give each job type {shape}")
        for job_type, row in self.slowdown.items():
            if not isinstance(row, Mapping) or {type_key(name) for name in row} != {type_key(name) for name in types}:
                raise InputError(f"slowdown.{job_type} must be {shape}")
            for machine_type, factor in row.items():
                check_number(f"slowdown.{job_type}.{machine_type}", factor, 1e-6, 1e6)
        self._check_groups_agree()
        self._check_operations()

    def _check_groups_agree(self) -> None:
        if len({group.discipline == "llm" for group in self.groups}) > 1:
            raise InputError(
                'discipline must be "llm" in every group or in none, because jobs have either tokens or lengths; '
                "give each kind of machine a fleet of its own"
            )
        if len({group.idle_watts is None for group in self.groups}) > 1:
            raise InputError("idle_watts and busy_watts must be in every group or in none")

    def _check_operations(self) -> None:
        if not isinstance(self.priority, Mapping):
            raise InputError("priority must be a table with a whole number for some job types")
        for job_type, priority in self.priority.items():
            check_number(f"priority.{job_type}", priority, -1000, 1000, whole=True)
        if not isinstance(self.outages, list | tuple) or not all(isinstance(one, Outage) for one in self.outages):
            raise InputError(f"outages must be a list of Outage, not {self.outages!r}")
        object.__setattr__(self, "outages", tuple(self.outages))
        check_number("the sum of the outages' counts", sum(o.count for o in self.outages), 0, MAX_CHANGES, whole=True)
        for number, outage in enumerate(self.outages, 1):
            if (last := outage.machine + outage.count - 1) >= self.machines:
                raise InputError(f"outage {number}: machine {last} does not exist; they are 0 to {self.machines - 1}")
        check_number("detection_delay", self.detection_delay, 0, MAX_SECONDS)
        check_flag("silent_outages", self.silent_outages)
        for name, kind in ("client", Client), ("autoscale", Autoscale):
            if not isinstance(getattr(self, name), kind | None):
                raise InputError(f"{name} must be made by {kind.__name__}(...), not {getattr(self, name)!r}")
        if self.autoscale:
            self.autoscale.check_fits(self.machines)

    @classmethod
    def of(cls, machines: int | None = None, /, **by_type: int) -> "Fleet":
        """`Fleet.of(8)` is eight identical machines; `Fleet.of(io=5, compute=5)` is the paper's fleet."""
        plain = [] if machines is None else [Group(machines)]
        return cls(plain + [Group(count, name) for name, count in by_type.items()])

    @property
    def machines(self) -> int:
        return sum(group.count for group in self.groups)

    @property
    def most_slots(self) -> int:
        return max(group.slots for group in self.groups)

    @property
    def price(self) -> float:
        return sum(group.count * group.price for group in self.groups)

    @property
    def is_llm(self) -> bool:
        return self.groups[0].discipline == "llm"

    @property
    def has_outages(self) -> bool:
        return bool(self.outages) or any(group.mtbf for group in self.groups)

    @property
    def has_watts(self) -> bool:
        return self.groups[0].idle_watts is not None

    @property
    def needs_events(self) -> bool:
        """Whether a job's fate can change after it is placed, so that a run needs the event engine."""
        waits_or_retries = self.client and (self.client.timeout or self.client.retries)
        unplain = any(group.discipline != "fifo" or group.max_jobs for group in self.groups)
        return bool(unplain or any(self.priority.values()) or self.has_outages or waits_or_retries or self.autoscale)

    def settings(self) -> dict[str, Any]:
        """The fields as plain data, for a run's record. Unused features are left out, as in older records."""

        def used(values: dict[str, Any], unused: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in values.items() if name in ALWAYS_RECORDED or value != unused[name]}

        groups = tuple(used(asdict(group), asdict(Group(1))) for group in self.groups)
        return used(asdict(self), asdict(Fleet.of(1))) | {"groups": groups}

    def __str__(self) -> str:
        return ",".join(f"{group.type}={group.count}" if group.type else str(group.count) for group in self.groups)

    def resized(self, machines: int) -> "Fleet":
        """The same proportions at another size. Huntington-Hill rounding: growing never takes a machine away."""
        check_number("the number of machines", machines, 1, MAX_MACHINES, whole=True)
        counts = [0] * len(self.groups)
        claims = [(0.0, -group.count, i) for i, group in enumerate(self.groups) if group.count]
        heapq.heapify(claims)
        for _ in range(machines):
            _, share, i = heapq.heappop(claims)
            counts[i] += 1
            heapq.heappush(claims, (math.sqrt(counts[i] * (counts[i] + 1)) / -share, share, i))
        return self.with_counts(counts)

    def with_counts(self, counts: Sequence[int]) -> "Fleet":
        """With this many machines in each group. An outage keeps its place in its group as far as it fits there."""
        groups = [replace(group, count=count) for group, count in zip(self.groups, counts, strict=True)]
        before, after = ([0, *accumulate(group.count for group in some)] for some in (self.groups, groups))
        check_number("the number of machines", after[-1], 1, MAX_MACHINES, whole=True)

        def moved(outage: Outage) -> Outage:
            group, count = bisect_right(before, outage.machine) - 1, min(outage.count, after[-1])
            place = max(min(outage.machine - before[group], counts[group] - count), 0)
            return replace(outage, machine=min(after[group] + place, after[-1] - count), count=count)

        outages = self.outages if before == after else [moved(outage) for outage in self.outages]
        autoscale = self.autoscale and self.autoscale.resized(before[-1], after[-1])
        return replace(self, groups=groups, outages=outages, autoscale=autoscale)
