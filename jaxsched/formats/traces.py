"""Request logs as traces: which columns play which role, and which rows are jobs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxsched.dispatch.model.checks import MAX_TOKENS, MAX_TRACE_JOBS, MAX_TYPES, check_number
from jaxsched.dispatch.model.fleet import type_key
from jaxsched.dispatch.workloads.prefixes import BLOCK_TOKENS
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError, printable
from jaxsched.formats import token_columns
from jaxsched.formats.cells import MISSING, Column, Stacked
from jaxsched.formats.instants import PER_SECOND, Instants, instants
from jaxsched.formats.opening import keeping_warnings, warn
from jaxsched.formats.registry import read_table
from jaxsched.formats.tables import LIKE_A_VALUE, Table, TableOptions, column_in_words, counted, skipped_in_words
from jaxsched.formats.times import NO_TIME, durations, in_words
from jaxsched.formats.token_columns import COUNT_ROLES, TOKEN_ROLES, Requests
from jaxsched.formats.trace_warnings import METRIC_COLUMNS, about_metrics, about_times, about_units

ROLES = ("arrival", "length", "type", "deadline", "start", "end", *TOKEN_ROLES)
NO_DEADLINE = ["unlimited", "partition_limit", "infinite", "infinity", "inf", "never"]
MAX_TEXT = 20_000_000_000  # characters of a log, most of which may be in columns that are not read


def _named_column(table: Table, role: str, name: str) -> Column:
    """The column that the user gave a role. DATE+TIME joins two, with a space between them."""
    parts = [name] if name in table.names or table.find(name) is not None else re.split(r"\s*[+,]\s*", name)
    first, *others = (table.column(table.index(part, f". Name one: --column {role}=NAME")) for part in parts)
    if table.header_row and LIKE_A_VALUE.fullmatch(first.name):
        why = f"row {table.header_row} looks like a job and not a header; pass --no-header, and give columns by number"
        if not all(name.isdecimal() or not LIKE_A_VALUE.fullmatch(name) for name in table.names):
            raise InputError(f"{table.path}: {why}")
        warn(table.path, f"{why}, if it is one")
    for other in others:
        text = (first.text() + " " + other.text()).mask(first.among(NO_TIME) | other.among(NO_TIME), "")
        first = replace(first, name=f"{first.name}+{other.name}", values=text)
    return first


def _columns_by_role(table: Table, given: Mapping[str, str]) -> dict[str, Column]:
    """The columns in use. Without a length it is end - start; without an arrival, the start, or else end - length.

    Token counts take the place of a length if the user names a role about tokens, or if the log has no length.
    """
    found = {role: _named_column(table, role, name) for role, name in given.items()}

    def has(role: str) -> bool:
        for name in () if role in found else (table.roles.get(role, role), role):
            if (index := table.find(name)) is not None:
                found[role] = table.column(index)
        return role in found

    def timed() -> bool:
        return has("length") or (has("end") and has("start"))

    if given.keys() & TOKEN_ROLES or (not timed() and "length" not in given and any(map(has, COUNT_ROLES))):
        timing = next(filter(has, ("arrival", "start")), "arrival")
        for role in timing, *COUNT_ROLES:
            if not has(role):
                _named_column(table, role, role)
        if "length" in given:
            warn(table.path, f"{found['length'].name} is not read; token counts take the place of a length")
        used = {timing, *filter(has, ("type", "deadline", "end", *TOKEN_ROLES))}
        return {role: found[role] for role in ROLES if role in used}
    if "length" not in given and "end" in given and has("start"):
        length = ["start", "end"]
    else:
        length = ["length"] if has("length") else ["start", "end"] if has("end") and has("start") else []
    arrival = next(([role] for role in ("arrival", "start", "end") if has(role)), [])
    if not length and "end" in given:
        raise InputError(f"{table.path}: a length is end - start, so name both; pass --column start=NAME")
    for role, roles in (("arrival", arrival), ("length", length)):
        if not roles:
            _named_column(table, role, role)
    used = {*arrival, *length, *filter(has, ("type", "deadline"))}
    return {role: found[role] for role in ROLES if role in used}


def _lengths(columns: Mapping[str, Column], unit: str | None, date_format: str | None) -> np.ndarray:
    if "length" in columns:
        return durations(columns["length"])
    known = ~(columns["start"].among(NO_TIME) | columns["end"].among(NO_TIME))
    length = np.full(len(known), np.nan)
    if known.any():
        both = Stacked.of([columns["start"].where(known), columns["end"].where(known)])
        stamps = instants(both, unit, date_format)
        start, end = stamps.seconds.reshape(2, -1)
        length[known] = (end - start).round(9)
        if stamps.dateless and (overnight := length < -43200).any():
            raise columns["end"].fault(overnight, "is before the start, as after midnight; add the dates")
    return length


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
    deadlines[limited] = seconds = durations(column)
    if (bad := ~(seconds >= 0)).any():
        raise column.fault(bad, "is missing or negative; fill it in, or pass --deadline for all jobs")
    if (stamps := seconds > 1e9).any():
        raise column.fault(stamps, "looks like a point in time; a deadline is seconds after the job's arrival")
    return deadlines


def _jobs_only(table: Table, timing: Column, length: np.ndarray, measure: str) -> tuple[np.ndarray, dict[str, int]]:
    """Which rows are jobs, and the counts of all the file's other rows by their reason. `measure` names `length`."""
    measured = length >= 0
    timeless = measured & timing.among(NO_TIME)
    if timeless.any() and (lost := timeless & (length > 0) & timing.among([""])).any():
        raise timing.fault(lost, f"is missing; fill it in, or skip such rows with --where '{timing.name}!='")
    reasons = {f"with a missing or negative {measure}": ~measured, "with no arrival time": timeless}
    skipped = {**table.skipped, **{reason: int(rows.sum()) for reason, rows in reasons.items() if rows.any()}}
    if not (used := measured & ~timeless).any():
        raise InputError(" ".join([f"{table.path} has no jobs.", skipped_in_words(skipped), *table.notes]))
    return used, skipped


def _start(table: Table, stamps: Instants, shift: float) -> str | None:
    """The first arrival as a date and time, which is `shift` seconds after the earliest of `stamps`."""
    first = stamps.first
    if first is None and "epoch" in table.facts and 0 <= stamps.number < 1e9:
        first = pd.Timestamp(table.facts["epoch"] + stamps.number, unit="s", tz="UTC")
    return first and (first + pd.Timedelta(seconds=shift)).strftime("%Y-%m-%d %H:%M:%S %Z").strip()


def _trace(
    table: Table,
    given: Mapping[str, str],
    unit: str | None,
    date_format: str | None,
    speed: float,
    deadline: Any,
    block_tokens: int | None,
) -> Trace:
    """The table's jobs. It empties `table.cells`, which take more memory than the trace, before that is built."""
    found = _columns_by_role(table, given) if table.names else {}
    if not len(table) or not found:
        raise InputError(f"{table.path} has no jobs" + f". {skipped_in_words(table.skipped)}" * bool(table.skipped))
    timing = next(role for role in ("arrival", "start", "end") if role in found)
    if tokens := "input_tokens" in found:
        length = np.minimum(*(token_columns.token_counts(found[role]) for role in COUNT_ROLES))
        if speed != 1:
            raise InputError("--speed divides lengths, and tokens have none; set speed in the fleet file")
        if not unit and not date_format:
            unit = token_columns.mooncake_unit(table, found[timing])
    else:
        length = _lengths(found, unit, date_format) / speed
    if block_tokens and "hash_ids" not in found:
        raise InputError("--block-tokens needs token counts and block hashes; pass --column hash_ids=NAME")
    used, skipped = _jobs_only(table, found[timing], length, "token count" if tokens else "length")
    if not used.all():
        found, length = {role: column.where(used) for role, column in found.items()}, length[used]
    stamps = instants(found[timing], unit, date_format)
    arrival, names = stamps.seconds, {role: column.name for role, column in found.items()}
    if timing == "end":
        # A format's own length is the whole stay, which another measure of the work need not be.
        stay = durations(table.column(table.roles["length"]))[used] if "end" in table.roles else length
        arrival = arrival - np.where(stay >= 0, stay, length)
    codes, types = _types(found["type"]) if "type" in found else (None, None)
    cautions = list(about_metrics(table))
    if "length" in found and speed == 1:
        cautions += about_units(found["length"], "for milliseconds pass --speed 1000")
    if not unit and not stamps.first:
        cautions += about_units(found[timing], "pass --time-unit")
    if "deadline" in found and deadline is None:
        deadline = _deadlines(found["deadline"])
        cautions += about_units(found["deadline"], "write the unit in each cell, as in 250ms")
    elif "deadline" in found:
        cautions.append("--deadline takes the place of the deadline column")
    column = replace(found[timing], values=pd.Series())
    requests = Requests.of(found, timing, unit, date_format, block_tokens or BLOCK_TOKENS) if tokens else None
    found.clear()
    table.cells.clear()
    try:
        if requests:
            trace = requests.trace(arrival, codes, deadline, types)
        else:
            trace = Trace.of(arrival, length, codes, deadline, types=types)
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from error
    for caution in (*cautions, *about_times(table, column, stamps, trace)):
        warn(table.path, caution)
    origin = {"columns": names, "format": table.format, "header_row": table.header_row, "skipped_rows": skipped}
    origin |= {"log_span": float(trace.arrival[-1]), "start": _start(table, stamps, arrival.min())}
    origin |= {"time_unit": unit} | ({"block_tokens": requests.block_tokens} if requests and requests.hashes else {})
    origin |= {name: value for name, value in table.facts.items() if name != "epoch"}
    return replace(trace, skipped=sum(skipped.values()), notes=list(table.notes), origin=origin)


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
) -> Trace:
    """Read a log of jobs. docs/traces.md describes the formats.

    Args:
        path: The file, which may be gzipped.
        columns: The column for any of the roles arrival, length, type, deadline, start and end; or, for requests
            to a language model, input_tokens, output_tokens, hash_ids and first_token. By default each is called by its
            role. "date+time" joins two columns.
        time_unit: That of points in time written as numbers: s (the default), ms, us, ns or days.
        date_format: A strptime format, for dates that can be read in two ways.
        speed: A job runs for its length / `speed` seconds.
        deadline: Seconds for every job, in place of a deadline column.
        where: Conditions on the rows to keep, each "COLUMN=VALUE" or "COLUMN!=VALUE".
        header: If False the first row is a job, and columns are numbered from 1.
        format: The format's name, if neither the file's ending nor its first lines tell it.
        pattern: A regular expression whose named groups are the columns of each line.
        block_tokens: The tokens that one of the hash_ids stands for, if not 512.
    """
    path, given = Path(path), {role: str(name) for role, name in (columns or {}).items()}
    if unknown := given.keys() - ROLES:
        raise InputError(f"{min(unknown)!r} is not a column's role; the roles are {', '.join(ROLES)}")
    if time_unit not in (None, *PER_SECOND):
        raise InputError(f"--time-unit must be one of {', '.join(PER_SECOND)}, not {time_unit!r}")
    check_number("speed", speed, 1e-12, 1e18)
    if deadline is not None:
        check_number("deadline", deadline, 1e-9, 1e9)
    if block_tokens is not None:
        check_number("block_tokens", block_tokens, 1, MAX_TOKENS, whole=True)
    unread = TOKEN_ROLES if "length" in given and not given.keys() & TOKEN_ROLES else ()
    known = [*(given.get(role, role) for role in ROLES if role not in unread), *METRIC_COLUMNS]
    known += [part for name in given.values() for part in re.split("[+,]", name)]
    options = TableOptions(format, pattern, header, where)
    with keeping_warnings() as warned:
        table = read_table(path, known, options, only_known=True, max_rows=MAX_TRACE_JOBS, max_text=MAX_TEXT)
        trace = _trace(table, given, time_unit, date_format, speed, deadline, block_tokens)
    origin = {"trace": printable(path.name), **trace.origin, "date_format": date_format}
    origin |= {"speed": speed, "deadline": deadline} | ({"pattern": pattern} if pattern else {})
    return replace(trace, origin=origin | ({"warnings": [f"{text}." for text in warned]} if warned else {}))


def describe_trace(trace: Trace) -> str:
    """What `read_trace` read, in a few sentences."""
    origin, names = trace.origin, trace.origin["columns"]
    label = {role: column_in_words(name) for role, name in names.items()}
    sources = {"arrival": label.get("arrival") or label.get("start") or f"{label['end']} minus the time taken"}
    if trace.has_tokens:
        sources["arrival"] += f" in {origin['time_unit']}" * bool(origin["time_unit"])
        sources |= {role: label[role] for role in (*TOKEN_ROLES, "end") if role in label}
        sizes = token_columns.tokens_in_words(trace)
    else:
        sources["length"] = label.get("length") or f"{label['end']} minus {label['start']}"
        sources["length"] += f" divided by {origin['speed']:g}" * (origin["speed"] != 1)
        instant = int((trace.length == 0).sum())
        sizes = f"the mean length is {in_words(trace.mean_length)}. "
        sizes += f"The length is 0 for {counted(instant, 'job')}. " * bool(instant)
    sources |= {role: label[role] for role in ("type", "deadline") if role in label}
    form = origin["format"] + f", header in row {origin['header_row']}" * (origin["header_row"] > 1)
    start = f" from {origin['start']}" if origin["start"] else ""
    return (
        f"Read {counted(trace.jobs, 'job')} from {origin['trace']} ({form}): "
        f"{', '.join(f'{role} from {source}' for role, source in sources.items())}. "
        f"The span is {in_words(origin['log_span'])}{start}, and {sizes}" + skipped_in_words(origin["skipped_rows"])
    )
