"""Fleets as users describe them."""

import heapq
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from jaxsched.dispatch.checks import MAX_MACHINES, MAX_SECONDS, MAX_SLOT_TABLE, MAX_SLOTS, check_number
from jaxsched.errors import InputError


def type_key(name: str | None) -> str:
    """Type names match whatever their case or Unicode form; the empty name is no type, which matches every type."""
    return unicodedata.normalize("NFKC", name or "").strip().casefold()


@dataclass(frozen=True)
class Group:
    """`count` machines alike. Each runs `slots` jobs at once, each job at the full `speed`, and costs `price`."""

    count: int
    type: str | None = None
    speed: float = 1.0
    slots: int = 1
    price: float = 1.0

    def __post_init__(self) -> None:
        check_number("count", self.count, 0, MAX_MACHINES, whole=True)
        check_number("speed", self.speed, 1e-6, 1e9)
        check_number("slots", self.slots, 1, MAX_SLOTS, whole=True)
        check_number("price", self.price, 0, 1e12)
        if not isinstance(self.type, str | None):
            raise InputError(f"type must be a name in quotes, not {self.type!r}")


@dataclass(frozen=True)
class Fleet:
    """Machines, numbered in the order of their groups, each with a FIFO queue.

    A job takes length x slowdown / speed seconds. The slowdown is `slowdown[job type][machine type]` where that is
    given, and otherwise 1 when the types match and 2 when they differ. A machine rejects a job that would wait
    behind `queue_limit` others, and a job leaves once it has waited `timeout` seconds.
    """

    groups: Sequence[Group]
    _: KW_ONLY
    slowdown: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    queue_limit: int | None = None
    timeout: float | None = None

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
        return replace(self, groups=[replace(group, count=n) for group, n in zip(self.groups, counts, strict=True)])
