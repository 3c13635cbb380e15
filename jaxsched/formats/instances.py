"""Reading batch instances from files: a table of named tasks, or one of the benchmark sets' layouts."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxsched.batch.instance import UNRELATED, Instance, check_problem
from jaxsched.errors import InputError, InputWarning
from jaxsched.formats.instances_table import Parsed, read_task_table
from jaxsched.formats.instances_text import is_benchmark, read_benchmark
from jaxsched.formats.tables import reading

MAX_BYTES = 200_000_000


@dataclass(frozen=True)
class NamedInstance:
    name: str
    instance: Instance
    task_names: list[str]
    node_names: list[str] | None  # of a table's columns
    written: np.ndarray | None  # the sizes as text, where a float may not hold all their digits


def _completed(path: Path, problem: str, parsed: Parsed, nodes: int | None, capacity: float | None) -> NamedInstance:
    nodes = parsed.nodes if nodes is None else nodes
    capacity = parsed.capacity if capacity is None else capacity
    if problem == "bin-packing" and capacity is None:
        raise InputError(f"{path} does not say what a bin holds; pass --capacity")
    if problem in ("makespan", "load-balance") and nodes is None:
        raise InputError(f"{path} does not say how many nodes there are; pass --nodes")
    if problem in UNRELATED and nodes not in (None, parsed.sizes.shape[1]):
        raise InputError(f"{path} has sizes for {parsed.sizes.shape[1]} nodes, not {nodes}; leave out --nodes")
    try:
        instance = Instance.of(problem, parsed.sizes, nodes, capacity)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    name = parsed.name or path.name
    least = parsed.sizes.reshape(len(parsed.sizes), -1).min(1)
    if (large := np.flatnonzero(least > instance.capacity)).size:
        others = f", and so are {len(large) - 1:,} more" if len(large) > 1 else ""
        warnings.warn(
            f"{name} is infeasible: the task in row {parsed.rows[large[0]]} ({least[large[0]]:.15g}) is larger than "
            f"the capacity ({capacity:.15g}){others}",
            InputWarning,
            stacklevel=3,
        )
    names = parsed.task_names or [str(task) for task in range(len(least))]
    return NamedInstance(name, instance, names, parsed.node_names, parsed.written)


def read_named_instances(
    path: str | Path, problem: str, nodes: int | None, capacity: float | None, columns: list[str] | None
) -> list[NamedInstance]:
    path = Path(path)
    check_problem(problem)
    with reading(path):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB; split it")
    if not is_benchmark(path):
        found = [read_task_table(path, problem in UNRELATED, columns or [])]
    elif columns:
        raise InputError(f"{path} has no named columns; leave out --column")
    else:
        found = read_benchmark(path, problem, nodes)
    return [_completed(path, problem, parsed, nodes, capacity) for parsed in found]


def read_instances(
    path: str | Path,
    problem: str,
    *,
    nodes: int | None = None,
    capacity: float | None = None,
    columns: list[str] | None = None,
) -> dict[str, Instance]:
    """The instances in a file, by name. `nodes` and `capacity` take the place of the file's own.

    `columns` names a table's column of sizes or, on unrelated nodes, its columns for the nodes.
    """
    return {each.name: each.instance for each in read_named_instances(path, problem, nodes, capacity, columns)}
