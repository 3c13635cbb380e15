"""Request logs as traces: which rows are jobs, when each arrives and how much work it is."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsched.dispatch.analysis.servers import Visits
from jaxsched.dispatch.model.checks import MAX_MACHINES, MAX_TOKENS, MAX_TRACE_JOBS, MAX_TYPES, check_number
from jaxsched.dispatch.model.fleet import Fleet, type_key
from jaxsched.dispatch.workloads.prefixes import BLOCK_TOKENS
from jaxsched.dispatch.workloads.trace import Trace, in_order_of_arrival
from jaxsched.errors import InputError, printable
from jaxsched.formats import arrivals, responses, roles, token_columns
from jaxsched.formats.cells import MISSING, Column, Stacked
from jaxsched.formats.fleets import read_fleet
from jaxsched.formats.instants import Instants, instants
from jaxsched.formats.opening import keeping_warnings
from jaxsched.formats.registry import read_table
from jaxsched.formats.roles import ROLES, TIMING_ROLES
from jaxsched.formats.tables import Table, TableOptions, column_in_words, counted, skipped_in_words
from jaxsched.formats.times import NO_TIME, PER_SECOND, durations, has_units, in_words
from jaxsched.formats.token_columns import COUNT_ROLES, TOKEN_ROLES, Requests

NO_DEADLINE = ["unlimited", "partition_limit", "infinite", "infinity", "inf", "never"]
MAX_TEXT = 20_000_000_000  # characters of a log, most of which may be in columns that are not read
PREFILL_SECONDS = 0.2  # stands for the length of a request to a language model


class Reading(NamedTuple):
    """The arguments of `read_trace` that apply once the file is a table."""

    columns: Mapping[str, str]
    time_unit: str | None
    date_format: str | None
    speed: float
    deadline: float | None
    block_tokens: int | None
    served_by: Fleet | str | None


class Jobs(NamedTuple):
    """The rows of a table that are jobs."""

    columns: dict[str, Column]  # by role
    timing: str  # the role that places them in time
    time_unit: str | None
    stamps: Instants
    step: float  # to which the stamps were rounded
    spread: bool  # whether they were moved within that step
    arrival: np.ndarray
    seconds: np.ndarray  # each one's length or response, as logged
    speed: float  # what is left of --speed once the unit is allowed for
    delay: np.ndarray  # spent in the proxy before `seconds` began
    queued: np.ndarray  # whether each one waited in the proxy's queue
    skipped: dict[str, int]


def _per_second(column: Column) -> float:
    return PER_SECOND[column.unit] if column.unit and not has_units(column) else 1


def _measured(columns: Mapping[str, Column], how: Reading) -> tuple[np.ndarray, float]:
    """Each row's length or response in seconds, and the speed that it is still to be divided by."""
    if column := columns.get("length") or columns.get("response"):
        per_second = _per_second(column)
        if per_second == 1 and ("length" in columns or (how.speed in (1e3, 1e6, 1e9) and not has_units(column))):
            return durations(column) / how.speed, 1
        # --speed 1000 on a column of milliseconds states their unit again, and --speed 2 does not.
        restated = abs(np.log(how.speed / per_second)) < abs(np.log(how.speed))
        return durations(column) / per_second, how.speed / per_second if restated else how.speed
    first, last = columns.get("start") or columns["arrival"], columns["end"]
    known = ~(first.among(NO_TIME) | last.among(NO_TIME))
    seconds = np.full(len(known), np.nan)
    if known.any():
        stamps = instants(Stacked.of([first.where(known), last.where(known)]), how.time_unit, how.date_format)
        seconds[known] = np.diff(stamps.seconds.reshape(2, -1), axis=0)[0].round(9)
        if stamps.dateless and (overnight := seconds < -43200).any():
            raise last.fault(overnight, "is before the start, as after midnight; add the dates")
    return seconds, how.speed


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
    deadlines[limited] = seconds = durations(column) / _per_second(column)
    if (bad := ~(seconds >= 0)).any():
        raise column.fault(bad, "is missing or negative; fill it in, or pass --deadline for all jobs")
    if (stamps := seconds > 1e9).any():
        raise column.fault(stamps, "looks like a point in time; a deadline is seconds after the job's arrival")
    return deadlines


def _jobs_only(
    table: Table, columns: Mapping[str, Column], timing: Column, size: np.ndarray
) -> tuple[np.ndarray, dict[str, int]]:
    """Which rows are jobs, and the counts of all the file's other rows by their reason."""
    unserved = columns["server"].missing() if "server" in columns else np.zeros(len(size), bool)
    if unserved.sum() > 5 and (status := table.find("status")) in table.cells:
        refused = unserved & table.column(status).text().isin(["502", "503"]).to_numpy(bool)
        if refused.sum() > max(5, 0.01 * len(size)):
            mend = "use a calmer period or, to leave them out of the load, pass --where status!=502 --where status!=503"
            raise InputError(
                f"{table.path}: no server took {refused.mean():.0%} of the requests, so their work is unknown; {mend}"
            )
    measured = (size >= 0) & ~unserved
    timeless = measured & timing.among(NO_TIME)
    if timeless.any() and (lost := timeless & (size > 0) & timing.among([""])).any():
        raise timing.fault(
            lost, f"is missing; fill it in, or skip such rows with --where '{timing.name.split('+')[-1]}!='"
        )
    lacking = f"with a missing or negative {'token count' if 'input_tokens' in columns else 'length'}"
    reasons = {"that no server handled": unserved, lacking: ~measured & ~unserved, "with no arrival time": timeless}
    skipped = dict(table.skipped + Counter({reason: int(rows.sum()) for reason, rows in reasons.items()}))
    if not (used := measured & ~timeless).any():
        raise InputError(" ".join([f"{table.path} has no jobs.", skipped_in_words(skipped), *table.notes]))
    return used, skipped


def _jobs(table: Table, how: Reading) -> Jobs:
    if not len(table):
        raise InputError(f"{table.path} has no jobs" + f". {skipped_in_words(table.skipped)}" * bool(table.skipped))
    found = roles.columns_by_role(table, how.columns)
    timing = next(role for role in TIMING_ROLES if role in found)
    stamped, unit = roles.with_dates(table, timing, found[timing]), how.time_unit or found[timing].unit
    if tokens := "input_tokens" in found:
        size, speed = np.minimum(*(token_columns.token_counts(found[role]) for role in COUNT_ROLES)), 1.0
        if how.speed != 1:
            raise InputError("--speed divides lengths, and tokens have none; set speed in the fleet file")
        if not unit and not how.date_format:
            unit = token_columns.mooncake_unit(table, stamped)
    else:
        size, speed = _measured(found, how._replace(time_unit=unit))
    used, skipped = _jobs_only(table, found, stamped, size)
    found, stamped, size = {role: column.where(used) for role, column in found.items()}, stamped.where(used), size[used]
    stamps = instants(stamped, unit, how.date_format)
    arrivals.check_span(stamped, stamps, bool(unit or how.date_format))
    step = arrivals.resolution(stamped, stamps)
    arrival = arrivals.spread(stamps.seconds, step, PREFILL_SECONDS if tokens else size.mean())
    spread, delay, queued = arrival is not stamps.seconds, np.broadcast_to(0.0, len(size)), np.zeros(len(size), bool)
    if timing == "end":
        # The format's response is the whole stay, which a length that the user chose need not be.
        stay = durations(table.column(table.roles["response"]))[used] if "response" in table.roles else size
        arrival = arrival - np.where(stay >= 0, stay, size)
    if "delay" in table.roles:
        delay, queued = (
            table.column(table.roles["delay"]).numbers()[used],
            table.column("queue_time").numbers()[used] > 0.002,
        )
    return Jobs(found, timing, unit, stamps, step, spread, arrival, size, speed, delay, queued, skipped)


def _served(table: Table, jobs: Jobs, how: Reading) -> responses.Served:
    """The work in the jobs' response times."""
    fleet, rows = how.served_by if isinstance(how.served_by, Fleet) else None, jobs.columns[jobs.timing].rows
    if (named := jobs.columns.get("server")) and (whole := table.unfiltered):
        # Requests that --where left out still occupied these servers.
        elsewhere = ~whole.column(named.name).text().isin(named.text().unique()).to_numpy(bool)
        jobs = _jobs(whole.without(elsewhere, "at other servers"), how)
    server, names = pd.factorize(jobs.columns["server"].text()) if named else (np.zeros(len(rows), int), [""])
    # Servers are numbered in the order of their names, with s2 before s10.
    order = np.argsort([re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names])
    start, tick = jobs.arrival + jobs.delay, max(jobs.step, arrivals.step_of(jobs.seconds))
    visits, lack = Visits(start, start + jobs.seconds, np.argsort(order)[server], tick), None
    if jobs.step > max(np.median(jobs.seconds) / 20, 0.001) and jobs.step > 10 * arrivals.step_of(jobs.seconds):
        visits = visits._replace(tick=0.001)
        lack = (
            f"its times come in steps of {in_words(jobs.step)}: log finer ones, such as nginx's $msec or Traefik's JSON"
        )
    # Addresses that seldom repeat are clients', not servers'.
    if len(names) > np.clip(len(server) / 5, 20, MAX_MACHINES) or not (named or (fleet and fleet.machines == 1)):
        mend = "log it, as nginx's $upstream_addr beside $msec, or pass --column server=NAME"
        visits, lack = visits._replace(server=server * 0), f"it names no server for each request: {mend}"
    if lack and fleet:
        raise InputError(f"--served-by cannot recover the work in {table.path}, because {lack}")
    if lack:
        served = responses.as_work(table.path, visits, lack)._replace(work=jobs.seconds)
    else:
        served = responses.recovered(table.path, visits, fleet, held=jobs.queued)
    return served._replace(work=served.work[np.isin(jobs.columns[jobs.timing].rows, rows)])


def _start(table: Table, stamps: Instants, shift: float) -> str | None:
    """The first arrival as a date and time, which is `shift` seconds after the earliest of `stamps`."""
    first = stamps.first
    if first is None and "epoch" in table.facts and 0 <= stamps.number < 1e9:
        first = pd.Timestamp(table.facts["epoch"] + stamps.number, unit="s", tz="UTC")
    return first and (first + pd.Timedelta(seconds=shift)).strftime("%Y-%m-%d %H:%M:%S %Z").strip()


def _trace(table: Table, how: Reading) -> Trace:
    """The table's jobs. It empties `table.cells`, which take more memory than the trace, before that is built."""
    roles.check_rows_are_jobs(table)
    jobs = _jobs(table, how)
    found, served, notes = jobs.columns, None, list(table.notes)
    if how.block_tokens and "hash_ids" not in found:
        raise InputError("--block-tokens needs token counts and block hashes; pass --column hash_ids=NAME")
    if how.served_by != "none" and (how.served_by or found.keys() & {"response", "server"}):
        if "input_tokens" in found:
            raise InputError("--served-by is for response times; to fit a language model's server, run calibrate")
        served = _served(table, jobs, how)
        notes.append(served.note)
    if jobs.spread:
        notes.append(f"The log's times come in steps of {in_words(jobs.step)}, so each is drawn at random in its step.")
    codes, types = _types(found["type"]) if "type" in found else (None, None)
    deadline: Any = _deadlines(found["deadline"]) if "deadline" in found and how.deadline is None else how.deadline
    origin: dict[str, Any] = {"columns": {role: column.name for role, column in found.items()}, "format": table.format}
    origin |= {"units": {role: column.unit for role, column in found.items() if _per_second(column) != 1}}
    requests, block_tokens = None, how.block_tokens or BLOCK_TOKENS
    if "input_tokens" in found:
        requests = Requests.of(found, jobs.timing, jobs.time_unit, how.date_format, block_tokens)
    found.clear()
    table.cells.clear()
    try:
        if requests:
            trace = requests.trace(jobs.arrival, codes, deadline, types)
        else:
            length = (served.work if served else jobs.seconds) / jobs.speed
            trace = Trace.of(jobs.arrival, length, codes, deadline, types=types)
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from error
    if served and served.fleet:
        logged = (jobs.delay + jobs.seconds)[in_order_of_arrival(jobs.arrival, jobs.seconds >= 0)]
        trace = replace(trace, served_by=served.fleet, measured_response=logged)
        origin |= {"balancer": served.balancer, "speedup": jobs.speed}
    origin |= {"header_row": table.header_row, "skipped_rows": jobs.skipped, "time_unit": jobs.time_unit}
    origin |= {"log_span": float(trace.arrival[-1]), "start": _start(table, jobs.stamps, jobs.arrival.min())}
    origin |= {"block_tokens": block_tokens} if requests and requests.hashes else {}
    origin |= {name: value for name, value in table.facts.items() if name != "epoch"}
    return replace(trace, skipped=sum(jobs.skipped.values()), notes=notes, origin=origin)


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
) -> Trace:
    """Read a log of jobs. docs/traces.md describes the formats.

    Args:
        path: The file, which may be gzipped.
        columns: The column for any of the roles arrival, length, response, server, type, deadline, start and end; or,
            for requests to a language model, input_tokens, output_tokens, hash_ids and first_token. By default each is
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
    if served_by is not None and served_by != "none" and not isinstance(served_by, Fleet):
        served_by = read_fleet(str(served_by))
    unread = (
        [*TOKEN_ROLES, "response"]
        if "length" in given
        else ["response", "server"]
        if given.keys() & TOKEN_ROLES
        else []
    )
    helpful = [
        *(role for role in ("response", "server") if role not in unread),
        "parents",
        "status",
        *roles.DATE_COLUMNS,
    ]
    known = [role for role in ROLES if role not in (*given, *unread, *helpful)] + [*roles.METRIC_COLUMNS]
    known += [part for name in given.values() for part in (name, *re.split("[+,]", name))]
    options = TableOptions(format, pattern, header, where)
    with keeping_warnings() as warned:
        limits = {"max_rows": MAX_TRACE_JOBS, "max_text": MAX_TEXT}
        table = read_table(path, known, options, only_known=True, helpful=helpful, **limits)
        trace = _trace(table, Reading(given, time_unit, date_format, speed, deadline, block_tokens, served_by))
    origin = {"trace": printable(path.name), **trace.origin, "date_format": date_format}
    origin |= {"speed": speed, "deadline": deadline} | ({"pattern": pattern} if pattern else {})
    return replace(trace, origin=origin | ({"warnings": [f"{text}." for text in warned]} if warned else {}))


def describe_trace(trace: Trace) -> str:
    """What `read_trace` read, in a few sentences."""
    origin, names = trace.origin, trace.origin["columns"]
    label = {role: column_in_words(name) for role, name in names.items()}
    label |= {role: f"{label[role]} in {unit}" for role, unit in origin["units"].items() if role not in TIMING_ROLES}
    sources = {"arrival": label.get("arrival") or label.get("start") or f"{label['end']} minus the time taken"}
    if trace.has_tokens:
        sources["arrival"] += f" in {origin['time_unit']}" * bool(origin["time_unit"])
        sources |= {role: label[role] for role in (*TOKEN_ROLES, "end") if role in label}
        sizes = token_columns.tokens_in_words(trace)
    else:
        size = "length" if "length" in label or not label.keys() & {"response", "server"} else "response"
        sources[size] = label.get(size) or f"{label['end']} minus {label.get('start') or label['arrival']}"
        sources[size] += f" divided by {origin['speed']:g}" * (origin["speed"] != 1 and size not in origin["units"])
        instant = int((trace.length == 0).sum())
        sizes = f"the mean length is {in_words(trace.mean_length)}. "
        sizes += f"The length is 0 for {counted(instant, 'job')}. " * bool(instant)
    sources |= {role: label[role] for role in ("server", "type", "deadline") if role in label}
    form = origin["format"] + f", header in row {origin['header_row']}" * (origin["header_row"] > 1)
    start = f" from {origin['start']}" if origin["start"] else ""
    return (
        f"Read {counted(trace.jobs, 'job')} from {origin['trace']} ({form}): "
        f"{', '.join(f'{role} from {source}' for role, source in sources.items())}. "
        f"The span is {in_words(origin['log_span'])}{start}, and {sizes}" + skipped_in_words(origin["skipped_rows"])
    )
