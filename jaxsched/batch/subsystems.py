"""A system divided into subsystems, each of which schedules its share of the tasks on its own nodes."""

import numpy as np

from jaxsched.batch.instance import Instance
from jaxsched.errors import InputError


def split(instance: Instance, count: int) -> list[Instance]:
    """Share out an unpadded instance's tasks and nodes by index, as evenly as they go.

    In bin packing with as many bins as it takes, each subsystem has as many as it takes.
    """
    tasks, nodes = int(instance.tasks), int(instance.nodes)
    sizes, capacity = instance.sizes, np.asarray(instance.capacity)
    enough = instance.kind.most_nodes(sizes, tasks, capacity)
    unlimited = enough is not None and nodes >= enough
    if not 1 <= count <= (most := tasks if unlimited else min(tasks, nodes)):
        raise InputError(f"each subsystem needs a task and a node, so there can be 1 to {most:,}, not {count:,}")
    shares = zip(np.array_split(sizes, count), np.array_split(np.arange(nodes), count), strict=True)
    return [
        Instance.of(
            instance.problem,
            part[:, own] if instance.unrelated else part,
            None if unlimited else len(own),
            capacity.tolist(),
        )
        for part, own in shares
    ]


def join(parts: list[Instance], assignments: np.ndarray) -> np.ndarray:
    """The whole system's assignment, from a padded one for each subsystem."""
    firsts = np.cumsum([0, *(part.nodes for part in parts[:-1])])
    return np.concatenate(
        [own[: part.tasks] + first for part, own, first in zip(parts, assignments, firsts, strict=True)]
    )
