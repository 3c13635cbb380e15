"""Reading batch instances from files: a table of named tasks, or one of the benchmark sets' layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.registry import find_problem
from jaxsched.errors import InputError, counted, printable
from jaxsched.formats.instances_table import Parsed, read_task_table
from jaxsched.formats.instances_text import is_benchmark_instance, read_benchmark
from jaxsched.formats.opening import ending, warn
from jaxsched.formats.tables import TableOptions
from jaxsched.formats.vectors import EXAMPLE, Resource, parse_resources, read_resource_table, read_vbp

Capacity = float | str | Mapping[str, float | str] | None


@dataclass(frozen=True)
class NamedInstance:
    name: str
    instance: Instance
    task_names: list[str]
    node_names: list[str] | None  # of a table's columns
    written: np.ndarray | None  # the sizes as text, where a float may not hold all their digits
    file: str = ""
    description: str = ""  # sentences on which columns were read, and which rows skipped
    resources: Sequence[Resource] = ()  # in vector packing


def _warn_of_oversized(path: Path, parsed: Parsed, instance: Instance, resources: Sequence[Resource]) -> None:
    """Name the first task that fits no node, for each resource that some task needs too much of."""
    for (tasks, needs), resource in zip(instance.oversized(), resources, strict=True):
        if len(tasks):
            task = repr(parsed.task_names[tasks[0]][:80]) if parsed.task_names else "the task"
            needed = resource.in_words(needs[0], 15) + f" of {resource.name}" * bool(resource.name)
            amounts = f"it needs {needed}, and a node has {resource.in_words(resource.capacity, 15)}"
            others = f"; {len(tasks) - 1:,} more need too much" if len(tasks) > 1 else ""
            warn(path, f"row {parsed.rows[tasks[0]]}: {task} fits no node: {amounts}{others}")


def _completed(
    path: Path, problem: str, parsed: Parsed, nodes: int | None, limit: float | None, resources: Sequence[Resource] = ()
) -> NamedInstance:
    """The instance, with the flags' `nodes` and `limit`, or `resources`, in place of the file's own."""
    nodes, limit = parsed.nodes if nodes is None else nodes, limit or parsed.capacity
    try:
        instance = Instance.of(problem, parsed.sizes, nodes, [each.capacity for each in resources] or limit)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    _warn_of_oversized(path, parsed, instance, resources or [Resource("", limit or np.inf)])
    name, tasks = parsed.name or path.name, parsed.task_names or [str(task) for task in range(len(parsed.sizes))]
    return NamedInstance(
        name, instance, tasks, parsed.node_names, parsed.written, path.name, parsed.description, resources
    )


def _one_capacity(problem: str, capacity: Capacity) -> float | None:
    try:
        if capacity is None or float(capacity) > 0:  # type: ignore[arg-type]
            return capacity if capacity is None else float(capacity)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        pass
    several = "; for several resources, pass --problem vector-packing" * (
        isinstance(capacity, Mapping) or "=" in str(capacity)
    )
    raise InputError(f"--capacity must be a positive number in {problem}, not {capacity!r}{several}")


def _read_vectors(
    path: Path, problem: str, nodes: int | None, capacity: Capacity, columns: list[str], table: TableOptions | None
) -> NamedInstance:
    """Read a table, or a .vbp file if `table` is None. `capacity` replaces a .vbp file's own resources."""
    resources = [] if capacity is None else parse_resources(capacity)
    if table is None:
        parsed, own = read_vbp(path, problem)
        resources = resources or own
    elif not resources:
        raise InputError(f"{path} does not say what a node holds; name its columns, as in --capacity {EXAMPLE}")
    else:
        parsed = read_resource_table(path, resources, columns, table)
    return _completed(path, problem, parsed, nodes, None, resources)


def read_named_instances(
    path: str | Path,
    problem: str,
    nodes: int | None,
    capacity: Capacity,
    columns: list[str] | None,
    options: TableOptions | None = None,
) -> list[NamedInstance]:
    path, kind, options = Path(path), find_problem(problem), options or TableOptions()
    table = options.format or options.pattern or not options.header or not is_benchmark_instance(path)
    if not table and (columns or options.where):
        raise InputError(f"{path} has no named columns; leave out --column and --where, or pass --no-header")
    if kind.vector:
        return [_read_vectors(path, problem, nodes, capacity, columns or [], options if table else None)]
    if ending(path) == ".vbp":
        raise InputError(f"{path} has several resources for each task; pass --problem vector-packing")
    limit = _one_capacity(problem, capacity)
    if table:
        found = [read_task_table(path, kind.unrelated, columns or [], options, packing=kind.packing)]
    else:
        found = read_benchmark(path, problem, nodes)
    return [_completed(path, problem, parsed, nodes, limit) for parsed in found]


def describe_instances(found: Sequence[NamedInstance]) -> str:
    """What was read from one file, in a few sentences."""
    tasks = counted(sum(len(each.task_names) for each in found), "task")
    resources = found[0].resources or [Resource("", 0)]
    means = np.concatenate([each.instance.sizes.reshape(-1, len(resources)) for each in found]).mean(0)
    what = f"{len(found):,} instances with {tasks} in all" if len(found) > 1 else tasks
    sizes = (
        each.in_words(mean, 4) + f" ({each.name})" * bool(each.name)
        for each, mean in zip(resources, means, strict=True)
    )
    return printable(
        f"Read {what} from {found[0].file}, with a mean size of {', '.join(sizes)}. {found[0].description}".strip()
    )


def read_instances(
    path: str | Path,
    problem: str,
    *,
    nodes: int | None = None,
    capacity: Capacity = None,
    columns: list[str] | None = None,
    where: Sequence[str] = (),
    header: bool = True,
    format: str | None = None,
    pattern: str | None = None,
) -> dict[str, Instance]:
    """The instances in a file, by name. "Task files" in docs/batch.md describes the formats.

    `nodes` and `capacity` take the place of the file's own. `columns` names a table's column of sizes or, on unrelated
    nodes, its columns for the nodes; "name=COLUMN" and "count=COLUMN" give the tasks' names and how many there are of
    each. In vector packing, `capacity` names the resources' columns, as in {"cpu": 96, "memory": "384Gi"}.
    `where`, `header`, `format` and `pattern` are as in `read_trace`.
    """
    found = read_named_instances(path, problem, nodes, capacity, columns, TableOptions(format, pattern, header, where))
    return {each.name: each.instance for each in found}
