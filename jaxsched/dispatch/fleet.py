"""Fleets as users describe them, and as the arrays that the dynamics read."""

import heapq
import math
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxsched.dispatch.checks import MAX_MACHINES, MAX_SECONDS, MAX_SLOT_TABLE, MAX_SLOTS, check_number
from jaxsched.errors import InputError

MISMATCH = 2.0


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


class Machines(NamedTuple):
    """A fleet as arrays. The last axis is for streams, and has length 1 when they share the fleet."""

    pace: ArrayLike  # [job types, machines, streams]: seconds of execution for a unit of length
    match: ArrayLike  # [job types, machines, streams]: no machine has a lower slowdown for this job type
    speed: ArrayLike  # [machines, streams]
    slots: ArrayLike  # [machines, streams]: 0 marks padding, which comes last
    size: ArrayLike  # [streams]: machines that are not padding
    queue_limit: ArrayLike | None
    timeout: ArrayLike | None


@dataclass(frozen=True)
class Fleet:
    """Machines, numbered in the order of their groups, each with a FIFO queue.

    A job takes length x slowdown / speed seconds. The slowdown is `slowdown[job type][machine type]` where that is
    given, and otherwise 1 when the types match and 2 when they differ. A machine rejects a job that would wait
    behind `queue_limit` others, and a job leaves once it has waited `timeout` seconds.
    """

    groups: Sequence[Group]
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

    def per_machine(self, name: str) -> np.ndarray:
        """A field of `Group`, for each machine."""
        return np.repeat([getattr(group, name) for group in self.groups], [group.count for group in self.groups])

    def slowdowns(self, job_types: Sequence[str]) -> np.ndarray:
        """The slowdown of each job type on each machine."""
        given = {(type_key(j), type_key(m)): x for j, row in self.slowdown.items() for m, x in row.items()}
        table = [
            [
                given.get((j, m), MISMATCH if j and m and j != m else 1.0)
                for m in (type_key(g.type) for g in self.groups)
            ]
            for j in map(type_key, job_types)
        ]
        return np.repeat(table, [group.count for group in self.groups], axis=1)

    def unmatched(self, job_types: Sequence[str]) -> list[str]:
        """The job types that are slow everywhere because no machine and no slowdown row names them."""
        known = {type_key(group.type) for group in self.groups if group.count} | set(map(type_key, self.slowdown))
        untyped = any(group.count and not type_key(group.type) for group in self.groups)
        return [name for name in job_types if type_key(name) and type_key(name) not in known and not untyped]

    def arrays(self, job_types: Sequence[str], width: int | None = None) -> Machines:
        """The arrays for these job types, padded to `width` machines so that several sizes share compiled code."""
        slowdown, speed = self.slowdowns(job_types), self.per_machine("speed")
        padding = (0, (width or self.machines) - self.machines)

        def padded(values: np.ndarray, dtype: type, fill: float) -> np.ndarray:
            widths = [(0, 0)] * (values.ndim - 1) + [padding]
            return np.pad(values, widths, constant_values=fill).astype(dtype)[..., None]

        pace = slowdown / speed
        return Machines(
            pace=padded(pace, np.float32, pace.max()),
            match=padded(slowdown == slowdown.min(axis=1, keepdims=True), bool, False),
            speed=padded(speed, np.float32, 0),
            slots=padded(self.per_machine("slots"), np.int32, 0),
            size=np.array([self.machines], np.int32),
            queue_limit=None if self.queue_limit is None else np.int32(self.queue_limit),
            timeout=None if self.timeout is None else np.float32(self.timeout),
        )
