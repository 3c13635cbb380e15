"""Which rows of a log are jobs, when each arrives and how long it took."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.errors import InputError
from jaxsched.formats import arrivals, clocks, roles, token_columns
from jaxsched.formats.cells import Column, Stacked
from jaxsched.formats.instants import Instants, instants
from jaxsched.formats.layouts import STATUS_COLUMNS
from jaxsched.formats.roles import TIMING_ROLES
from jaxsched.formats.tables import Table, skipped_in_words
from jaxsched.formats.task_columns import with_arrivals
from jaxsched.formats.times import NO_TIME, PER_SECOND, durations, has_units
from jaxsched.formats.token_columns import COUNT_ROLES

AT_ONCE = 0.005  # seconds, within which a 502 or 503 shows that the request was turned away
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
    widths: bool = True
    time_zone: str | None = None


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
    speed: float  # by which `seconds` is still to be divided: --speed, less any part of it that stated the unit
    delay: np.ndarray  # spent in the proxy before `seconds` began
    queued: np.ndarray  # whether each one waited in the proxy's queue
    skipped: dict[str, int]
    status: Column | None  # HTTP's


def units_a_second(column: Column) -> float:
    return PER_SECOND[column.unit] if column.unit and not has_units(column) else 1


def _measured(columns: Mapping[str, Column], how: Reading) -> tuple[np.ndarray, float]:
    """Each row's length or response in seconds, and the speed that it is still to be divided by."""
    if column := columns.get("length") or columns.get("response"):
        per_second = units_a_second(column)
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
        seconds[known] = clocks.elapsed(stamps, how.time_zone).round(9)
        if stamps.dateless and (overnight := seconds < -43200).any():
            raise last.fault(overnight, "is before the start, as after midnight; add the dates")
    return seconds, how.speed


def _status(table: Table) -> Column | None:
    return next((table.column(index) for index in map(table.find, STATUS_COLUMNS) if index in table.cells), None)


def _unserved(table: Table, columns: Mapping[str, Column], size: np.ndarray, as_load: bool) -> np.ndarray:
    """The requests that no server worked on. A proxy also names a server that at once refused or shed a request.

    Requests that were turned away are load of unknown work, so a log that is read `as_load` may have only a few.
    """
    unserved = columns["server"].missing() if "server" in columns else np.zeros(len(size), bool)
    if status := _status(table):
        at_once = (size <= AT_ONCE) & ("response" in columns)
        refused = (unserved | at_once) & status.text().isin(["502", "503"]).to_numpy(bool)
        if as_load and refused.sum() > max(5, 0.01 * len(table)):
            raise InputError(
                f"{table.path}: no server took {refused.mean():.0%} of the requests, so their work is unknown; use a "
                "calmer period or, to leave them out of the load, pass "
                f"--where {status.name}!=502 --where {status.name}!=503"
            )
        unserved = unserved | refused
    return unserved


def _jobs_only(
    table: Table, columns: Mapping[str, Column], timing: Column, size: np.ndarray, as_load: bool
) -> tuple[np.ndarray, dict[str, int]]:
    """Which rows are jobs, and the counts of all the file's other rows by their reason."""
    unserved = _unserved(table, columns, size, as_load)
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


def jobs_in(table: Table, how: Reading, as_load: bool = True) -> Jobs:
    """The table's jobs. `as_load` is false for rows that only show what occupied the servers, and are not replayed."""
    if not len(table):
        raise InputError(f"{table.path} has no jobs" + f". {skipped_in_words(table.skipped)}" * bool(table.skipped))
    table = with_arrivals(table, how.columns, TIMING_ROLES)
    found = roles.columns_by_role(table, how.columns, how.widths)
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
    used, skipped = _jobs_only(table, found, stamped, size, as_load)
    if (column := found.get("task") or found.get("job")) and not used.all():
        raise column.fault(~used, "lacks its length or arrival, and its job cannot do without it; fill that in")
    found, stamped, size = {role: column.where(used) for role, column in found.items()}, stamped.where(used), size[used]
    stamps = instants(stamped, unit, how.date_format)
    arrivals.check_span(stamped, stamps, bool(unit or how.date_format))
    step = arrivals.resolution(stamped, stamps)
    if how.time_zone:
        stamps = clocks.in_zone(stamped, stamps, how.time_zone)
    else:
        began = stamps.seconds - size * (timing == "end" and not tokens)
        stays = np.zeros(len(size)) if tokens else size / speed
        clocks.check(stamped, stamps, began, stays, not tokens and not found.keys() & {"length", "response"})
    arrival = arrivals.spread(stamps.seconds, step, PREFILL_SECONDS if tokens else size.mean())
    arrival = stamps.seconds if found.keys() & {"job", "parents"} else arrival  # a job's tasks arrive together
    spread, delay, queued = arrival is not stamps.seconds, np.broadcast_to(0.0, len(size)), np.zeros(len(size), bool)
    if timing == "end":
        # The format's response is the whole stay, which a length that the user chose need not be.
        stay = durations(table.column(table.roles["response"]))[used] if "response" in table.roles else size
        arrival = arrival - np.where(stay >= 0, stay, size)
    if "delay" in table.roles:
        delay = table.column(table.roles["delay"]).numbers()[used]
        queued = table.column("queue_time").numbers()[used] > 0.002  # less may be the proxy's own work
    status = (column := _status(table)) and column.where(used)
    return Jobs(found, timing, unit, stamps, step, spread, arrival, size, speed, delay, queued, skipped, status)
