"""Reading a request log as a trace, and saying what was read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsched.dispatch.model.checks import MAX_TOKENS, MAX_TRACE_JOBS, MAX_TYPES, check_number
from jaxsched.dispatch.model.fleet import Fleet, type_key
from jaxsched.dispatch.workloads.graphs import Graphs
from jaxsched.dispatch.workloads.prefixes import BLOCK_TOKENS
from jaxsched.dispatch.workloads.trace import Trace, in_order_of_arrival
from jaxsched.errors import InputError, printable
from jaxsched.formats import clocks, roles, token_columns
from jaxsched.formats.cells import MISSING, Column
from jaxsched.formats.fleets import read_fleet
from jaxsched.formats.instants import Instants
from jaxsched.formats.job_rows import Reading, jobs_in, units_a_second
from jaxsched.formats.layouts import STATUS_COLUMNS
from jaxsched.formats.opening import keeping_warnings
from jaxsched.formats.registry import read_table
from jaxsched.formats.responses import served_work
from jaxsched.formats.roles import ROLES, TIMING_ROLES
from jaxsched.formats.tables import Table, TableOptions, column_in_words, counted, skipped_in_words
from jaxsched.formats.task_columns import TASK_COLUMNS, TASK_ROLES, lengths_in_words, task_rows, task_trace
from jaxsched.formats.times import PER_SECOND, durations, in_words
from jaxsched.formats.token_columns import TOKEN_ROLES, Requests

NO_DEADLINE = ["unlimited", "partition_limit", "infinite", "infinity", "inf", "never"]
MAX_TEXT = 20_000_000_000  # characters of a log, most of which may be in columns that are not read


def _types(column: Column) -> tuple[np.ndarray, list[str]]:
    """Each job's index into the type names. Names that differ only in case are one type, as they are in a fleet."""
    codes, spellings = pd.factorize(column.text())
    if len(spellings) > MAX_TYPES:
        raise InputError(
            f"{column.path}: {column.name} has {len(spellings):,} job types, over the limit of {MAX_TYPES:,}"
        )
    names = ["" if name.lower() in MISSING else printable(name.strip()) for name in spellings]
    merged, _ = pd.factorize(np.array([type_key(name) for name in names], object))
    return merged.astype(np.int32)[codes], [names[i] for i in np.unique(merged, return_index=True)[1]]


def _deadlines(column: Column) -> np.ndarray:
    limited = ~column.among(NO_DEADLINE)
    column, deadlines = column.where(limited), np.full(len(limited), np.inf)
    deadlines[limited] = seconds = durations(column) / units_a_second(column)
    if (bad := ~(seconds >= 0)).any():
        raise column.fault(bad, "is missing or negative; fill it in, or pass --deadline for all jobs")
    if (stamps := seconds > 1e9).any():
        raise column.fault(stamps, "looks like a point in time; a deadline is seconds after the job's arrival")
    return deadlines


def _start(table: Table, stamps: Instants, shift: float) -> str | None:
    """The first arrival as a date and time, which is `shift` seconds after the earliest of `stamps`."""
    first = stamps.first
    if first is None and "epoch" in table.facts and 0 <= stamps.number < 1e9:
        first = pd.Timestamp(table.facts["epoch"] + stamps.number, unit="s", tz="UTC")
    return first and (first + pd.Timedelta(seconds=shift)).strftime("%Y-%m-%d %H:%M:%S %Z").strip()


def _trace(table: Table, how: Reading) -> Trace:
    """The table's jobs. It empties `table.cells`, which take more memory than the trace, before that is built."""
    roles.check_rows_are_jobs(table)
    jobs = jobs_in(table, how)
    found, served, notes = jobs.columns, None, list(table.notes)
    if how.block_tokens and "hash_ids" not in found:
        raise InputError("--block-tokens needs token counts and block hashes; pass --column hash_ids=NAME")
    if how.served_by != "none" and (how.served_by or found.keys() & {"response", "server"}):
        if "input_tokens" in found:
            raise InputError("--served-by is for response times; to fit a language model's server, run calibrate")
        served = served_work(table, jobs, how)
        notes.append(served.note)
    if jobs.spread:
        notes.append(f"The log's times come in steps of {in_words(jobs.step)}, so each is drawn at random in its step.")
    codes, types = _types(found["type"]) if "type" in found else (None, None)
    deadline: Any = _deadlines(found["deadline"]) if "deadline" in found and how.deadline is None else how.deadline
    origin: dict[str, Any] = {"columns": {role: column.name for role, column in found.items()}, "format": table.format}
    origin |= {"units": {role: column.unit for role, column in found.items() if units_a_second(column) != 1}}
    requests, block_tokens = None, how.block_tokens or BLOCK_TOKENS
    if "input_tokens" in found:
        requests = Requests.of(found, jobs.timing, jobs.time_unit, how.date_format, how.block_tokens)
    length = (served.work if served else jobs.seconds) / jobs.speed
    tasks = task_rows(found, jobs.arrival, length, jobs.speed, how.speed)
    if tasks:
        trace = task_trace(tasks, found, codes, deadline, types)
    else:
        origin["columns"] = {role: name for role, name in origin["columns"].items() if role not in TASK_ROLES}
    found.clear()
    table.cells.clear()
    try:
        if requests:
            trace = requests.trace(jobs.arrival, codes, deadline, types)
        elif not tasks:
            trace = Trace.of(jobs.arrival, length, codes, deadline, types=types)
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from error
    if served and served.timeouts:
        origin["timeouts"] = {"jobs": served.timeouts.jobs, "length": served.timeouts.seconds / jobs.speed}
    if served and served.fleet and not tasks:
        logged = (jobs.delay + jobs.seconds)[in_order_of_arrival(jobs.arrival, jobs.seconds >= 0)]
        trace = replace(trace, served_by=served.fleet, measured_response=logged)
        origin |= {"balancer": served.balancer, "speedup": jobs.speed}
    origin |= {"header_row": table.header_row, "skipped_rows": jobs.skipped, "time_unit": jobs.time_unit}
    origin |= {"log_span": float(trace.arrival[-1]), "start": _start(table, jobs.stamps, jobs.arrival.min())}
    origin |= {"block_tokens": block_tokens} if requests and requests.hashes else {}
    origin |= {name: value for name, value in table.facts.items() if name != "epoch"}
    return replace(trace, skipped=sum(jobs.skipped.values()), notes=[*notes, *trace.notes], origin=origin)


def _columns_to_read(given: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """The names by which a header is recognized, and others that are read if the table has them."""
    unread: Sequence[str] = ()
    if "length" in given:
        unread = (*TOKEN_ROLES, "response")
    elif given.keys() & TOKEN_ROLES:
        unread = ("response", "server")
    helpful = [role for role in ("response", "server") if role not in unread]
    helpful += [*TASK_COLUMNS, *STATUS_COLUMNS, *roles.DATE_COLUMNS, *roles.DEADLINE_COLUMNS[1:]]
    known = [role for role in ROLES if role not in (*given, *unread, *helpful)] + [*roles.METRIC_COLUMNS]
    return known + [part for name in given.values() for part in (name, *re.split("[+,]", name))], helpful


def read_trace(
    path: str | Path,
    columns: Mapping[str, str | int] | None = None,
    *,
    time_unit: str | None = None,
    date_format: str | None = None,
    speed: float = 1.0,
    deadline: float | None = None,
    where: Sequence[str] = (),
    header: bool = True,
    format: str | None = None,
    pattern: str | None = None,
    block_tokens: int | None = None,
    served_by: Fleet | str | Path | None = None,
    widths: bool = True,
    time_zone: str | None = None,
) -> Trace:
    """Read a log of jobs. docs/traces.md describes the formats.

    Args:
        path: The file, which may be gzipped.
        columns: The column for any of the roles arrival, length, response, server, type, deadline, start and end; or,
            for requests to a language model, input_tokens, output_tokens, hash_ids and first_token. For wide jobs and
            task graphs there are also width, estimate, user, job, task and parents. By default each is
            called by its role. "date+time" joins two columns.
        time_unit: That of points in time written as numbers: s (the default), ms, us, ns, min, hours or days.
        date_format: A strptime format, for dates that can be read in two ways.
        speed: A job runs for its length / `speed` seconds.
        deadline: Seconds for every job, in place of a deadline column.
        where: Conditions on the rows to keep, each "COLUMN=VALUE" or "COLUMN!=VALUE".
        header: If False the first row is a job, and columns are numbered from 1.
        format: The format's name, if neither the file's ending nor its first lines tell it.
        pattern: A regular expression whose named groups are the columns of each line.
        block_tokens: The tokens that one of the hash_ids stands for, if not 512.
        served_by: The fleet whose response times the log holds, as a `Fleet` or as --fleet takes it; or "none" if the
            times are pure work. By default it is inferred from the log.
        widths: If False, widths and estimates are not read, so that every job needs one slot.
        time_zone: That of dates without an offset, such as Europe/Berlin or UTC, for a log across a clock change.
    """
    path, given = Path(path), {role: str(name) for role, name in (columns or {}).items()}
    if unknown := given.keys() - ROLES:
        raise InputError(f"{min(unknown)!r} is not a column's role; the roles are {', '.join(ROLES)}")
    if time_unit not in (None, *PER_SECOND):
        raise InputError(f"--time-unit must be one of {', '.join(PER_SECOND)}, not {time_unit!r}")
    if time_zone is not None:
        clocks.check_zone(time_zone)
    check_number("speed", speed, 1e-12, 1e18)
    if deadline is not None:
        check_number("deadline", deadline, 1e-9, 1e9)
    if block_tokens is not None:
        check_number("block_tokens", block_tokens, 1, MAX_TOKENS, whole=True)
    if served_by is not None and served_by != "none" and not isinstance(served_by, Fleet):
        served_by = read_fleet(str(served_by))
    known, helpful = _columns_to_read(given)
    how = Reading(given, time_unit, date_format, speed, deadline, block_tokens, served_by, widths, time_zone)
    options = TableOptions(format, pattern, header, where)
    with keeping_warnings() as warned:
        limits = {"max_rows": MAX_TRACE_JOBS, "max_text": MAX_TEXT}
        table = read_table(path, known, options, only_known=True, helpful=helpful, **limits)
        trace = _trace(table, how)
    origin = {"trace": printable(path.name), **trace.origin, "date_format": date_format}
    origin |= {"speed": speed, "deadline": deadline} | ({"pattern": pattern} if pattern else {})
    origin |= {"time_zone": time_zone} if time_zone else {}
    return replace(trace, origin=origin | ({"warnings": [f"{text}." for text in warned]} if warned else {}))


def describe_trace(trace: Trace) -> str:
    """What `read_trace` read, in a few sentences."""
    origin, names = trace.origin, trace.origin["columns"]
    label = {role: column_in_words(name) for role, name in names.items()}
    label |= {
        role: f"{label[role]} in {unit}"
        for role, unit in origin["units"].items()
        if role in label.keys() - TIMING_ROLES
    }
    sources = {"arrival": label.get("arrival") or label.get("start") or f"{label['end']} minus the time taken"}
    if trace.has_tokens:
        sources["arrival"] += f" in {origin['time_unit']}" * bool(origin["time_unit"])
        sources |= {role: label[role] for role in (*TOKEN_ROLES, "end") if role in label}
        sizes = token_columns.tokens_in_words(trace)
    else:
        size = "length" if "length" in label or not label.keys() & {"response", "server"} else "response"
        sources[size] = label.get(size) or f"{label['end']} minus {label.get('start') or label['arrival']}"
        sources[size] += f" divided by {origin['speed']:g}" * (origin["speed"] != 1 and size not in origin["units"])
        sizes = lengths_in_words(trace)
    sources |= {role: label[role] for role in ("server", "type", "deadline", *TASK_ROLES) if role in label}
    form = origin["format"] + f", header in row {origin['header_row']}" * (origin["header_row"] > 1)
    start = f" from {origin['start']}" if origin["start"] else ""
    return (
        f"Read {counted(trace.jobs, 'job')} from {origin['trace']} ({form}): "
        f"{', '.join(f'{role} from {source}' for role, source in sources.items())}. "
        f"The span is {in_words(origin['log_span'])}{start}, and {sizes}" + skipped_in_words(origin["skipped_rows"])
    )


def read_graphs(*sources: str | Path) -> Graphs:
    """For `Workload(graphs=...)`: the jobs in some WfFormat files or tables of tasks, or one shape such as chain:5."""
    if len(sources) == 1 and not Path(sources[0]).exists():
        return Graphs.shaped(str(sources[0]))
    found = [read_trace(source).graphs for source in sources]
    if not (found and all(found)):
        raise InputError("to draw task graphs, name files that all have parents or widths, or else one shape")
    return Graphs.joined([*filter(None, found)], ", ".join(printable(Path(source).name) for source in sources))
