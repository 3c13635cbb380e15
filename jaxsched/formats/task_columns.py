"""The columns of a log that make its jobs wide, or join its rows into task graphs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from jaxsched.dispatch.workloads.task_rows import TaskRows
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError, counted, printable
from jaxsched.formats.cells import MISSING, Column, text_cells
from jaxsched.formats.tables import Table
from jaxsched.formats.times import PER_SECOND, durations, has_units, in_words, with_unit_endings

TASK_ROLES = ("width", "estimate", "user", "job", "task", "parents")
# In Slurm's accounting. CPUs come before nodes, which several jobs may share.
SLURM_NAMES = {
    "width": ("AllocCPUS", "NCPUS", "ReqCPUS", "AllocTRES", "ReqTRES", "AllocNodes", "NNodes", "ReqNodes"),
    "estimate": ("Timelimit", "TimelimitRaw"),
    "user": ("UID", "Account"),
}
OTHER_NAMES = {  # `processors` and `requested_time` are those of a table made from SWF
    "width": ("processors",),
    "estimate": (*with_unit_endings("estimate"), *with_unit_endings("requested_time")),
}
PARENTS_NAMES = ("parent", "depends_on", "dependencies", "deps", "predecessors", "upstream")  # beside a column `task`
TASK_COLUMNS = (*TASK_ROLES, *chain(*SLURM_NAMES.values(), *OTHER_NAMES.values(), PARENTS_NAMES))
NO_LIMIT = ["unlimited", "partition_limit", "partition+", "invalid", "infinite", "infinity", "inf", "never"]
NO_PARENTS = [*MISSING, "[]"]


def _names_of(table: Table, role: str) -> tuple[str, ...]:
    """That a column with this role may have, the likeliest first."""
    from_slurm = table.roles.get("arrival") == "Submit" or table.roles.get("length") == "Elapsed"
    others = PARENTS_NAMES if role == "parents" and table.find("task") is not None else OTHER_NAMES.get(role, ())
    return role, table.roles.get(role, role), *SLURM_NAMES.get(role, ()) * from_slurm, *others


def with_arrivals(table: Table, given: Mapping[str, str], timing_roles: Sequence[str]) -> Table:
    """Task graphs that are given no times all arrive at 0."""
    is_timed = any(role in given or role in table.roles or table.find(role) is not None for role in timing_roles)
    has_parents = "parents" in given or any(table.find(name) is not None for name in _names_of(table, "parents"))
    times = [name for name in table.names if re.search("(?i)submit|arriv|start|stamp|date", name)]
    if is_timed or times or not has_parents:
        return table
    return table.with_columns({"arrival": text_cells(["0"] * len(table))})


def task_columns(table: Table, found: Mapping[str, Column], widths: bool, is_batch: bool) -> dict[str, Column]:
    """Those that the user named in `found`, and those called by their roles.

    Unless `is_batch`, the rows are requests to a service, where such names mean something else, as `width` does beside
    `height`. A `job` column alone only names the rows.
    """
    own = {}
    for role in TASK_ROLES:
        indices = [index for index in map(table.find, _names_of(table, role)) if index in table.cells]
        if indices and (is_batch or role in ("job", "task", "parents")):
            own[role] = table.column(indices[0])
    if table.find("height") is not None:
        own.pop("width", None)
    if "parents" in own and own["parents"].among(NO_PARENTS).all() and "task" not in own:
        del own["parents"]
    named = own.keys() | found.keys()
    if "parents" not in named and not (is_batch and {"job", "task"} <= named):
        own = {role: column for role, column in own.items() if role not in ("job", "task")}
    own |= {role: column for role, column in found.items() if role in TASK_ROLES}
    if "parents" in own and "task" not in own:
        raise InputError(f"{table.path}: parents lists tasks by name, so name them; pass --column task=NAME")
    own = {role: column for role, column in own.items() if widths or role not in ("width", "estimate")}
    needed = ("job", "task", "parents") if "parents" in own else ("job",)
    own = {role: column for role, column in own.items() if role in needed or not column.missing().all()}
    own = {role: column for role, column in own.items() if role != "task" or own.keys() & {"job", "parents"}}
    return own if own.keys() - {"user"} or "user" in found else {}


def _names(column: Column) -> pd.Series:
    """Whole numbers may have been saved as decimals."""
    return column.text().str.replace(r"^(\d+)\.0+$", r"\1", regex=True)


def _edges(parents: Column, tasks: Column, job: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of each dependency's parent and child. A name may have spaces if commas stand between the names."""
    jobs = job.tolist()
    row_of = {key: row for row, key in enumerate(zip(jobs, _names(tasks).tolist(), strict=True))}
    parent, child, cells = [], [], _names(parents).tolist()
    for row in np.flatnonzero(~parents.among(["", "[]"])).tolist():
        own, cell = jobs[row], cells[row]
        for part in (cell,) if (own, cell) in row_of else re.split("[,;|]", cell.removeprefix("[").removesuffix("]")):
            part = part.strip(" '\"")
            for name in (part,) if (own, part) in row_of else part.split():
                if (found := row_of.get((own, name.strip("'\"")))) is not None:
                    parent.append(found)
                    child.append(row)
                elif cell.lower() not in NO_PARENTS:
                    why = f"names {printable(name[:60])!r}, which is no task of this job"
                    raise parents.fault(np.arange(len(job)) == row, why)
    return np.array(parent, int), np.array(child, int)


def _estimates(column: Column, speed: float, bare_speed: float) -> np.ndarray:
    """NaN where there is none. Bare numbers of no stated unit are divided by `bare_speed`, as such lengths are."""
    limited, estimates = ~column.among(NO_LIMIT), np.full(len(column.rows), np.nan)
    if limited.any():
        column = column.where(limited)
        divisor = speed if has_units(column) else PER_SECOND[column.unit] * speed if column.unit else bare_speed
        estimates[limited] = durations(column) / divisor
    return estimates


def task_rows(found: Mapping[str, Column], arrival: np.ndarray, length: np.ndarray, *speeds: float) -> TaskRows | None:
    """None if the columns say nothing that a plain trace does not."""
    rows = TaskRows(arrival, length)
    if column := found.get("width"):
        if column.name.upper().endswith("TRES"):  # Slurm's list of resources, such as billing=8,cpu=8,mem=4G
            column = replace(column, values=column.text().str.extract(r"(?:^|,)cpu=(\d+)(?:,|$)")[0].fillna(""))
        width = column.numbers()
        width = np.where(~(width > 0) & (length == 0), 1, width)  # as of a job that was cancelled before it started
        rows = replace(rows, width=width) if (width != 1).any() else rows
    if (column := found.get("estimate")) and ((estimate := _estimates(column, *speeds)) > 0).any():
        rows = replace(rows, estimate=estimate)
    if column := found.get("job"):
        if (unnamed := column.among([""])).any():
            raise column.fault(unnamed, "is missing; every task needs its job")
        job, names = pd.factorize(_names(column))
        rows = replace(rows, job=job, job_names=np.asarray(names, object))
    elif "parents" in found:
        rows = replace(rows, job=np.zeros(len(length), int))
    if (column := found.get("task")) and rows.job is not None:
        if (again := pd.DataFrame({"job": rows.job, "task": _names(column)}).duplicated().to_numpy()).any():
            mend = "give each run a job of its own, or name the column that does with --column job=NAME"
            raise column.fault(again, f"is in its job twice; {mend}")
        edges = _edges(found["parents"], column, rows.job) if "parents" in found else None
        rows = replace(rows, names=np.asarray(column.text(), object), edges=edges)
    if rows.width is None and rows.estimate is None and rows.job is None and len(found.keys() & TASK_ROLES) > 1:
        return None
    if column := found.get("user"):
        rows = replace(rows, user=pd.factorize(column.text())[0])
    return rows if any(x is not None for x in (rows.width, rows.estimate, rows.job, rows.user)) else None


def task_trace(rows: TaskRows, found: Mapping[str, Column], type: Any, deadline: Any, types: Any) -> Trace:
    """The trace, with a note on any estimates that are not the log's."""

    def fault(role: str, bad: np.ndarray, why: str) -> InputError:
        return (found.get(role) or next(iter(found.values()))).fault(bad, why)

    if rows.estimate is None:
        notes = ["There are no estimates, so policies are told the true lengths."]
    else:
        lacking = int(np.count_nonzero(~(rows.estimate >= rows.length)))
        notes = [f"The true length stands in for {counted(lacking, 'estimate')}, missing or too short."] * bool(lacking)
    return replace(rows.trace(type, deadline, types, fault), notes=notes)


def lengths_in_words(trace: Trace) -> str:
    """Ends the sentence of `describe_trace`."""
    graphs, mean, instant = trace.graphs, in_words(trace.mean_length), int((trace.length == 0).sum())
    words = f"the mean length is {mean}. " + f"The length is 0 for {counted(instant, 'job')}. " * bool(instant)
    if graphs and graphs.has_several_tasks:
        words = f"there are {len(graphs.length):,} tasks. The mean critical path is {mean}. "
    return words + (f"The greatest width is {graphs.width.max():,}. " if graphs and graphs.width.max() > 1 else "")
