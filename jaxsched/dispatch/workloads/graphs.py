"""The tasks of jobs: how wide and long each is, and which must end before it starts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxsched.dispatch.model.checks import MAX_TRACE_JOBS, check_number
from jaxsched.errors import InputError
from jaxsched.runtime import draws

SHAPES = "chain:TASKS, fork-join:BRANCHES or layered:LAYERSxWIDTH"
MAX_SHAPE_TASKS = 100_000


def starts_of(sizes: Any) -> np.ndarray:
    """Where each of some consecutive runs begins, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)


def length_bits(seed: Any, stream: Any, job: Any, place: Any) -> Any:
    """The random bits from which a shape's task draws its length. The first task has that of its job instead."""
    return draws.threefry(draws.threefry(draws.purpose_key(seed, "task length"), stream, 0), job, place)[0]


@dataclass(frozen=True, eq=False, repr=False)
class Graphs:
    """Some task graphs end to end, each with its parents before their children. A job is a run of one of them.

    A job that is only wide, or only has an estimate, is a graph of one task. Times are seconds at speed 1.
    """

    first_task: np.ndarray  # [graphs + 1]
    first_edge: np.ndarray  # [tasks + 1]
    child: np.ndarray  # [edges] by its place in its graph
    length: np.ndarray  # [tasks], like the next five
    width: np.ndarray  # slots that it needs at once
    _: KW_ONLY
    estimate: np.ndarray | None = None  # never under the length
    delay: np.ndarray | None = None  # from its job's arrival to its own
    type: np.ndarray | None = None  # None if it has its job's
    names: np.ndarray | None = None
    job_names: np.ndarray | None = None  # [graphs], like the next
    user: np.ndarray | None = None  # numbered from 0
    label: str = ""  # what generated jobs were asked to be
    is_shape: bool = False  # whether each job draws its tasks' lengths anew

    def __repr__(self) -> str:
        return f"<Graphs: {len(self.sizes):,} with {len(self.length):,} tasks>"

    @classmethod
    def of(cls, sizes: Any, parent: np.ndarray, child: np.ndarray, length: Any, width: Any, **more: Any) -> "Graphs":
        """From the graphs' `sizes`, and edges between tasks that are numbered through all the graphs."""
        check_number("the number of dependencies", len(parent), 0, 10 * MAX_TRACE_JOBS, whole=True)
        first_task, order = starts_of(sizes), np.argsort(parent, kind="stable")
        place = child[order] - np.repeat(first_task[:-1], sizes)[child[order]]
        first_edge = starts_of(np.bincount(parent, minlength=len(length)))
        return cls(first_task, first_edge, place.astype(np.int32), length, np.asarray(width, np.int32), **more)

    @classmethod
    def shaped(cls, text: str) -> "Graphs":
        """One graph. In a layered one, a task follows two of the layer before: the one above it and the next."""
        if not (found := re.fullmatch(r"(?:(chain|fork-join):|layered:(\d{1,9})x)(\d{1,9})", text.strip().lower())):
            raise InputError(f"the graph {text!r} is none of {SHAPES}, and no file of that name exists")
        kind, layers, across = found[1], int(found[2] or 1), int(found[3])
        check_number(f"the number of tasks in {text}", layers * across, 1, MAX_SHAPE_TASKS, whole=True)
        tasks = across + 2 if kind == "fork-join" else layers * across
        if kind == "chain":
            edges = {(task - 1, task) for task in range(1, tasks)}
        elif kind == "fork-join":
            edges = {edge for task in range(1, across + 1) for edge in ((0, task), (task, tasks - 1))}
        else:
            later = range(across, tasks)
            edges = {(task - task % across - across + (task + i) % across, task) for task in later for i in (0, 1)}
        parent, child = np.array(sorted(edges), int).reshape(-1, 2).T
        return cls.of([tasks], parent, child, np.ones(tasks), np.ones(tasks), label=found[0], is_shape=True)

    @classmethod
    def joined(cls, parts: Sequence["Graphs"], label: str) -> "Graphs":
        """To draw jobs from, which get their types from the workload and have no users."""

        def column(of: Callable[[Graphs], Any]) -> np.ndarray:
            return np.concatenate([of(part) for part in parts])

        estimate = column(lambda part: part.length if part.estimate is None else part.estimate)
        starts = dict(zip(parts, starts_of([len(part.length) for part in parts]), strict=False))
        return cls.of(
            column(lambda part: part.sizes),
            *(column(lambda part, end=end: part.edges()[end] + starts[part]) for end in (0, 1)),  # type: ignore[misc]
            length=column(lambda part: part.length),
            width=column(lambda part: part.width),
            estimate=estimate if any(part.estimate is not None for part in parts) else None,
            delay=column(lambda part: 0 * part.length if part.delay is None else part.delay),
            label=label,
        )

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.first_task)

    @property
    def has_several_tasks(self) -> bool:
        """Whether any job has."""
        return len(self.length) > len(self.sizes)

    @cached_property
    def widest(self) -> np.ndarray:
        """[graphs] The greatest width of a task."""
        return np.maximum.reduceat(self.width, self.first_task[:-1])

    @cached_property
    def work(self) -> np.ndarray:
        """[graphs] Slot-seconds."""
        return np.add.reduceat(self.length * self.width, self.first_task[:-1])

    def edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The parent and the child of each, numbered through all the graphs."""
        parent = np.repeat(np.arange(len(self.length), dtype=np.int32), np.diff(self.first_edge))
        return parent, self.child + np.repeat(self.first_task[:-1], self.sizes)[parent]

    @cached_property
    def critical_path(self) -> np.ndarray:
        """[graphs] The seconds that each takes alone on enough machines."""
        start = np.zeros(len(self.length)) if self.delay is None else self.delay.astype(float)
        starts, lengths = start.data, self.length.astype(float).data  # views are quick to index one by one
        for parent, child in zip(*(ends.data for ends in self.edges()), strict=True):
            if (ready := starts[parent] + lengths[parent]) > starts[child]:
                starts[child] = ready
        return np.maximum.reduceat(start + self.length, self.first_task[:-1])

    def faster(self, speed: float) -> "Graphs":
        """With lengths and estimates divided by `speed`. A shape gets its lengths from its workload."""
        estimate = None if self.estimate is None else self.estimate / speed
        return self if self.is_shape else replace(self, length=self.length / speed, estimate=estimate)

    def tasks_of(self, graphs: np.ndarray) -> np.ndarray:
        """The tasks of these graphs, one graph after another."""
        sizes = self.sizes[graphs]
        return np.repeat(self.first_task[graphs] - starts_of(sizes)[:-1], sizes) + np.arange(sizes.sum())

    def repeated(self, lengths: np.ndarray) -> "Graphs":
        """Copies of a shape, with these `lengths` [graphs, tasks]."""
        graphs, tasks = lengths.shape
        parent, child = ((tasks * np.arange(graphs)[:, None] + ends).ravel() for ends in self.edges())
        return Graphs.of(np.full(graphs, tasks), parent, child, lengths.ravel(), np.tile(self.width, graphs))

    def demand(self, runs: np.ndarray, types: int) -> np.ndarray:
        """[types] The slot-seconds of so many `runs` of each graph, whose tasks have types of their own."""
        assert self.type is not None
        return np.bincount(self.type, self.length * self.width * np.repeat(runs, self.sizes), types)
