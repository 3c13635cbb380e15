"""A fleet machine by machine, as the arrays that compiled code reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxsched.dispatch.model.fleet import Fleet, type_key
from jaxsched.dispatch.operation_arrays import Operations, operation_arrays

MISMATCH = 2.0


class Machines(NamedTuple):
    """A fleet as arrays. The last axis is for streams, and has length 1 when they share the fleet."""

    pace: ArrayLike  # [job types, machines, streams]: seconds of execution for a unit of length
    match: ArrayLike  # [job types, machines, streams]: no machine has a lower slowdown for this job type
    speed: ArrayLike  # [machines, streams]
    slots: ArrayLike  # [machines, streams]: 0 marks padding, which comes last
    size: ArrayLike  # [streams]: machines that are not padding
    queue_limit: ArrayLike | None
    timeout: ArrayLike | None
    operations: Operations | None = None  # for the event engine

    @property
    def rules(self) -> Operations:
        """`operations`, in code that only the event engine runs."""
        assert self.operations is not None
        return self.operations


def per_machine(fleet: Fleet, name: str) -> np.ndarray:
    """A field of `Group`, for each machine."""
    return np.repeat([getattr(group, name) for group in fleet.groups], [group.count for group in fleet.groups])


def slowdowns(fleet: Fleet, job_types: Sequence[str]) -> np.ndarray:
    """The slowdown of each job type on each machine."""
    given = {(type_key(j), type_key(m)): x for j, row in fleet.slowdown.items() for m, x in row.items()}
    table = [
        [given.get((j, m), MISMATCH if j and m and j != m else 1.0) for m in (type_key(g.type) for g in fleet.groups)]
        for j in map(type_key, job_types)
    ]
    return np.repeat(table, [group.count for group in fleet.groups], axis=1)


def unmatched(fleet: Fleet, job_types: Sequence[str]) -> list[str]:
    """The job types that are slow everywhere because no machine and no slowdown row names them."""
    known = {type_key(group.type) for group in fleet.groups if group.count} | set(map(type_key, fleet.slowdown))
    untyped = any(group.count and not type_key(group.type) for group in fleet.groups)
    return [name for name in job_types if type_key(name) and type_key(name) not in known and not untyped]


def fleet_arrays(fleet: Fleet, job_types: Sequence[str], width: int | None = None) -> Machines:
    """The arrays for these job types, padded to `width` machines so that several sizes share compiled code."""
    slowdown, speed = slowdowns(fleet, job_types), per_machine(fleet, "speed")
    padding = (0, (width or fleet.machines) - fleet.machines)

    def padded(values: np.ndarray, dtype: type, fill: float) -> np.ndarray:
        widths = [(0, 0)] * (values.ndim - 1) + [padding]
        return np.pad(values, widths, constant_values=fill).astype(dtype)[..., None]

    pace = slowdown / speed
    return Machines(
        pace=padded(pace, np.float32, pace.max()),
        match=padded(slowdown == slowdown.min(axis=1, keepdims=True), bool, False),
        speed=padded(speed, np.float32, 0),
        slots=padded(per_machine(fleet, "slots"), np.int32, 0),
        size=np.array([fleet.machines], np.int32),
        queue_limit=None if fleet.queue_limit is None else np.int32(fleet.queue_limit),
        timeout=None if fleet.timeout is None else np.float32(fleet.timeout),
        operations=operation_arrays(fleet, job_types, width or fleet.machines) if fleet.needs_events else None,
    )
