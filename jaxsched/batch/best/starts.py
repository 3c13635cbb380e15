"""The first solutions of `best`. They take about n log n steps on the host, and no compilation."""

import bisect
import heapq
from collections.abc import Iterator

import numpy as np

from jaxsched.batch.best.record import host_loads
from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.bin_packing import by_resource
from jaxsched.batch.problems.problem import Bound

GROUP_TASKS = 512  # with several resources, first fit packs so many tasks at a time


def _to_lightest(sizes: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """Longest processing time first, on nodes that begin with `loads`."""
    heap, nodes = sorted(zip(loads.tolist(), range(len(loads)), strict=True)), np.zeros(len(sizes), int)
    order = np.argsort(-sizes, kind="stable")
    for task, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        load, node = heap[0]
        nodes[task] = node
        heapq.heapreplace(heap, (load + size, node))
    return nodes


def _to_fullest(sizes: np.ndarray, capacity: float) -> np.ndarray:
    """Best fit decreasing, with as many bins as it takes."""
    rooms: list[tuple[float, int]] = []
    bins, order = np.zeros(len(sizes), int), np.argsort(-sizes, kind="stable")
    for task, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        place = bisect.bisect_left(rooms, (size, 0))
        room, number = rooms.pop(place) if place < len(rooms) else (capacity, len(rooms))
        bisect.insort(rooms, (room - size, number))
        bins[task] = number
    return bins


def bulk(sizes: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """Each task's shares of a node, summed with each resource weighted by its total demand."""
    shares = sizes / capacity[None]
    return (shares * shares.sum(0)).sum(1)  # a matrix product would round differently from one CPU to the next


def _to_first_in_groups(sizes: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """First fit decreasing for several resources. Tasks are dealt into groups, which are packed side by side."""
    order, groups = np.argsort(-bulk(sizes, capacity), kind="stable"), -(-len(sizes) // GROUP_TASKS)
    rooms, bins, opened = np.tile(capacity[:, None, None], (1, groups, GROUP_TASKS)), np.zeros(len(sizes), int), 0
    for tasks in np.split(order, range(groups, len(sizes), groups)):
        needs, group = sizes[tasks].T, np.arange(len(tasks))
        chosen = (needs[:, :, None] <= rooms[:, : len(tasks), : opened + 1]).all(0).argmax(1)
        rooms[:, group, chosen] -= needs
        bins[tasks], opened = chosen * groups + group, max(opened, chosen.max() + 1)
    return np.unique(bins, return_inverse=True)[1]


def _to_cheapest(sizes: np.ndarray, prices: np.ndarray, limit: float) -> np.ndarray:
    """Each task, the dearest first, to its cheapest node, with a heavy charge for load past `limit`."""
    loads, nodes = np.zeros(len(prices)), np.zeros(len(sizes), int)
    for task in np.argsort(-(sizes * prices).min(1), kind="stable"):
        nodes[task] = node = np.argmin(sizes[task] * prices + 4 * np.maximum(loads + sizes[task] - limit, 0))
        loads[node] += sizes[task, node]
    return nodes


def packed(sizes: np.ndarray, capacity: np.ndarray) -> np.ndarray:
    """A bin for each task, numbered from 0 without gaps. `sizes` is [tasks, resources], and none is too large."""
    return _to_fullest(sizes[:, 0], float(capacity[0])) if len(capacity) == 1 else _to_first_in_groups(sizes, capacity)


def _on_fewer(sizes: np.ndarray, assignment: np.ndarray, nodes: int) -> np.ndarray:
    """Keep the fullest `nodes`, and spread the other nodes' tasks over them whatever the capacity."""
    loads = np.bincount(assignment, sizes, nodes)
    kept = np.argsort(-loads, kind="stable")
    result = np.argsort(kept)[assignment]
    result[result >= nodes] = _to_lightest(sizes[result >= nodes], loads[kept[:nodes]])
    return result


def prices_of(instance: Instance, bound: Bound) -> np.ndarray:
    """What a search charges for a unit of load on each node."""
    return np.maximum(bound.prices, 1e-3) if instance.kind.peak else np.ones(instance.nodes)


def starts(instance: Instance, bound: Bound) -> Iterator[np.ndarray]:
    """Assignments for an unpadded instance, the most needed first."""
    kind, sizes, nodes = instance.kind, instance.sizes, int(instance.nodes)
    if kind.unrelated:
        yield _to_cheapest(sizes, prices_of(instance, bound), bound.value if kind.peak else instance.capacity)
    elif kind.packing:
        sizes, capacity = by_resource(instance)
        yield _on_fewer((sizes / capacity[None]).sum(1), packed(sizes, capacity), nodes)
    else:
        yield (start := _to_lightest(sizes, np.zeros(nodes)))
        # With many sizes to choose from, filling nodes to just over an even share is far better than LPT.
        share = max(sizes.sum() / nodes, bound.value * kind.peak)
        for margin in (0.01, 0, 0.05, 0.25):
            capacity = share + margin * (host_loads(instance, start).max() - share)
            yield _on_fewer(sizes, _to_fullest(sizes, capacity), nodes)
