"""A fleet machine by machine."""

from collections.abc import Sequence

import numpy as np

from jaxsched.dispatch.model.fleet import Fleet, type_key

MISMATCH = 2.0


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
