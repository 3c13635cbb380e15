"""Sorting instances of any problems and sizes into blocks, with few shapes to compile."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxsched.batch.instance import Instance, in_whole_numbers
from jaxsched.runtime import devices, hosts

TASK_STEPS = np.array([128, 512, 2048, 4096, 8192, 16384, 32768, 131072])
NODE_STEPS = np.array([32, 128, 256, 512, 1024, 2048, 8192, 32768, 131072])

BLOCKS_PER_CORE = 6  # blocks differ in cost, so several for each core end closer together
LANES = 16  # instances that a core can run side by side
SMALL_BLOCK = 1024  # tasks, padding included: a block of fewer would mostly pay for its calls
MOST_CELLS_IN_LANES = 2**18  # tasks x nodes, since every lane has its own copy of a method's arrays


class BlockShape(NamedTuple):
    length: int  # rows of the arrays
    used: int  # the most of them that hold instances
    max_tasks: int
    max_nodes: int

    @property
    def fills_lanes(self) -> bool:
        return self.used >= LANES and self.max_tasks * self.max_nodes <= MOST_CELLS_IN_LANES


class Block(NamedTuple):
    """Instances of one group that are solved by the same calls."""

    like: Instance
    shape: BlockShape
    parts: list[tuple[Instance, np.ndarray]]  # batches, and which of their instances
    rows: np.ndarray  # their numbers among all instances


def padded_shape(tasks: Any, nodes: Any) -> tuple[Any, Any]:
    """The class of size that these counts belong to."""
    return TASK_STEPS[np.searchsorted(TASK_STEPS, tasks)], NODE_STEPS[np.searchsorted(NODE_STEPS, nodes)]


def _block_shape(like: Instance, tasks: int, nodes: int, count: int, instances: int, population: int) -> BlockShape:
    """The blocks of `count` instances in one class of size, among so many `instances` in all."""
    if devices.on_cpu():  # one length serves any count, and rows without an instance cost next to nothing
        length = max(1, min(2**16 // tasks, 2**19 // (tasks * nodes) if like.unrelated else 2**16))
        each = -(-instances // (hosts.count() * devices.workers()))
        used = max(SMALL_BLOCK // tasks, 1) if each < LANES else -(-each // (BLOCKS_PER_CORE * LANES)) * LANES
        return BlockShape(length if instances > 1 else 1, min(length, used), tasks, nodes)
    most = devices.most_that_fit(8 * (4 * population * tasks + 3 * (tasks + nodes) * nodes))
    used = min(most, -(-count // (hosts.count() * devices.workers())))
    return BlockShape(min(most, 1 << (used - 1).bit_length()), used, tasks, nodes)


def blocks_of(batches: Sequence[Instance], population: int) -> list[Block]:
    """This process's share of each problem and class of size, for methods that keep `population` solutions.

    Instances of like size go together, since they run side by side. The groups take turns, so that workers compile
    different ones at once.
    """
    groups: dict[tuple[Any, ...], list[tuple[Instance, np.ndarray, int]]] = defaultdict(list)
    offset = 0
    for batch in batches:
        tasks, nodes = padded_shape(batch.tasks, batch.nodes)
        classes = tasks << 32 | nodes
        for code in np.unique(classes):
            groups[batch.problem, batch.capacity.shape[1:], code].append(
                (batch, np.flatnonzero(classes == code), offset)
            )
        offset += len(batch)
    turns: list[tuple[int, Block]] = []
    for members in groups.values():
        source = np.concatenate([np.full(len(chosen), i) for i, (_, chosen, _) in enumerate(members)])
        chosen = np.concatenate([chosen for _, chosen, _ in members])
        rows = np.concatenate([chosen + offset for _, chosen, offset in members])
        tasks = np.concatenate([batch.tasks[chosen] for batch, chosen, _ in members])
        nodes = np.concatenate([batch.nodes[chosen] for batch, chosen, _ in members])
        like, own = members[0][0], np.array(hosts.share(len(rows)), int)
        own = own[np.lexsort((-tasks[own], -nodes[own]))]
        max_tasks, max_nodes = map(int, padded_shape(tasks[0], nodes[0]))
        shape = _block_shape(like, max_tasks, max_nodes, len(rows), offset, population)
        for turn, first in enumerate(range(0, len(own), shape.used)):
            here = own[first : first + shape.used]
            here = here[np.argsort(source[here], kind="stable")]
            parts = [(members[i][0], chosen[here][source[here] == i]) for i in np.unique(source[here])]
            turns.append((turn, Block(like, shape, parts, rows[here])))
    return [block for _, block in sorted(turns, key=lambda pair: pair[0])]


def assemble(block: Block) -> tuple[Instance, np.ndarray]:
    """The block as a full batch in whole numbers with zero padding, and what each instance was multiplied by."""
    like, (length, _, max_tasks, max_nodes) = block.like, block.shape
    sizes = np.zeros((length, *like.kind.size_shape(max_tasks, max_nodes, like.sizes.shape[-1])))
    tasks, nodes, capacity = np.ones(length, int), np.ones(length, int), np.ones((length, *like.capacity.shape[1:]))
    first, scales = 0, np.ones(len(block.rows))
    for batch, chosen in block.parts:
        here = slice(first, first + len(chosen))
        cut = tuple(map(slice, np.minimum(sizes.shape[1:], batch.sizes.shape[1:])))
        part = replace(batch, sizes=batch.sizes[:, *cut])[chosen]  # a copy
        part.sizes[np.arange(part.max_tasks)[None] >= part.tasks[:, None]] = 0
        if part.unrelated:
            part.sizes.mT[np.arange(part.sizes.shape[2])[None] >= part.nodes[:, None]] = 0
        part, scales[here] = in_whole_numbers(part)
        sizes[here, *cut], tasks[here], nodes[here], capacity[here] = part.sizes, part.tasks, part.nodes, part.capacity
        first += len(chosen)
    return Instance(sizes, tasks, nodes, capacity, like.problem, max_nodes), scales
