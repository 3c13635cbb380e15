"""Which columns of a log play which role."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from jaxsched.errors import InputError
from jaxsched.formats.cells import Column, matches
from jaxsched.formats.tables import LIKE_A_VALUE, Table
from jaxsched.formats.task_columns import OTHER_NAMES, TASK_ROLES, task_columns
from jaxsched.formats.times import NO_TIME, unit_in, with_unit_endings
from jaxsched.formats.token_columns import COUNT_ROLES, TOKEN_ROLES

ROLES = ("arrival", "length", "response", "server", "type", "deadline", "start", "end", *TOKEN_ROLES, *TASK_ROLES)
TIMING_ROLES = ("arrival", "start", "end")  # The first that a log has places its jobs in time.
DEADLINE_COLUMNS = with_unit_endings("deadline")
# Names match without their case and underscores, so the unit of one such as deadlinems has to be looked up.
NAMED_UNITS = {name: unit for name in (*DEADLINE_COLUMNS, *OTHER_NAMES["estimate"]) if (unit := unit_in(name))}
DATE_COLUMNS = ("date", "day", "datum")
METRIC_COLUMNS = ("metric", "metric_name")
LIKE_A_RESPONSE = r"(?i)latency|response.?time|request.?time|total_time"
LIKE_A_DATE = r"(?<![a-z])(dat(e|um)|day)|Dat(e|um)|Day|DATE"


def _joined(first: Column, second: Column) -> Column:
    text = (first.text() + " " + second.text()).mask(first.among(NO_TIME) | second.among(NO_TIME), "")
    return replace(first, name=f"{first.name}+{second.name}", values=text)


def _named_column(table: Table, role: str, name: str) -> Column:
    """The column that the user gave a role. DATE+TIME joins two, with a space between them."""
    parts = [name] if name in table.names or table.find(name) is not None else re.split(r"\s*[+,]\s*", name)
    column, *others = (table.column(table.index(part, f". Name one: --column {role}=NAME")) for part in parts)
    if table.header_row and LIKE_A_VALUE.fullmatch(column.name):
        mend = "pass --no-header and give columns by number, or give the columns names"
        raise InputError(f"{table.path}: row {table.header_row} looks like a job and not a header; {mend}")
    for other in others:
        column = _joined(column, other)
    return column


def with_dates(table: Table, role: str, column: Column) -> Column:
    """Times of day joined to the table's column of dates, if it has one."""
    dates = [name for name in table.names if re.search(LIKE_A_DATE, name) and name != column.name]
    if not dates or not matches(column.text().iloc[:100], r"\d\d?:\d\d[\d:.,]*( ?[APap][Mm])?").any():
        return column
    if len(dates) > 1 or table.index(dates[0]) not in table.cells:
        mend = f"pass --column {role}={dates[0]}+{column.name}, or rename {dates[0]} if it holds other dates"
        raise InputError(f"{table.path}: {column.name} has times of day and no dates; {mend}")
    return _joined(table.column(dates[0]), column)


def check_rows_are_jobs(table: Table) -> None:
    """Refuse tables whose rows are not jobs or tasks."""
    for name in METRIC_COLUMNS:
        if name in table.names and (metrics := table.column(name).text()).nunique() > 1:
            why = f"has rows for several metrics of each request; pass --where {name}=NAME for the one that is its time"
            raise InputError(f"{table.path} {why}, among {', '.join(metrics.unique()[:20])}")


def _size_roles(table: Table, given: Mapping[str, str], has: Callable[[str], bool]) -> list[str]:
    """The roles that give a job's time, if the user named neither a length nor a response."""
    spanned = has("start") and has("end")
    if spanned and "end" in given:
        return ["start", "end"]
    if has("length"):
        return ["length"]
    if has("response") and ("response" in table.roles or not spanned):
        return ["response"]
    if spanned or all(map(has, ("arrival", "end", "server"))):
        return ["start" if spanned else "arrival", "end"]
    if "end" in given:
        raise InputError(f"{table.path}: a length is end - start, so name both; pass --column start=NAME")
    return []


def columns_by_role(table: Table, given: Mapping[str, str], widths: bool = True) -> dict[str, Column]:
    """The columns in use: one of `TIMING_ROLES`, and a length, a response, a start and an end, or token counts."""
    table = replace(table, units={**table.units, **NAMED_UNITS})
    found = {role: _named_column(table, role, name) for role, name in given.items()}

    def has(role: str) -> bool:
        # A column called by its role wins over the layout's, except that HAProxy's `server` lacks its backend.
        names = (role, table.roles.get(role, role))[:: -1 if role == "server" else 1]
        names += DEADLINE_COLUMNS if role == "deadline" else ()
        if role not in found and (indices := [index for index in map(table.find, names) if index in table.cells]):
            found[role] = table.column(indices[0])
        return role in found

    def require(role: str) -> str:
        if not has(role):
            _named_column(table, role, role)  # raises the error that lists the table's columns
        return role

    sizes = [role for role in ("length", "response") if role in given]
    if sizes == ["length"] and re.search(LIKE_A_RESPONSE, given["length"]):
        sizes, found["response"] = ["response"], found.pop("length")
    if len(sizes) + bool(given.keys() & TOKEN_ROLES) > 1:
        raise InputError("a job has a length, a response or token counts; pass --column for only one of them")
    timed = has("length") or (has("end") and has("start")) or "response" in given or "response" in table.roles
    if given.keys() & TOKEN_ROLES or (not timed and any(map(has, COUNT_ROLES))):
        used = [next(filter(has, ("arrival", "start")), None) or require("arrival"), *map(require, COUNT_ROLES)]
        used += filter(has, ("end", *TOKEN_ROLES))
    else:
        timing = next(filter(has, TIMING_ROLES), None) or require("arrival")
        used = [timing, *(sizes or _size_roles(table, given, has) or [require("length")])]
        # Between a start and an end that follow the arrival there is no waiting.
        if "server" in given or not ("length" in used or set(TIMING_ROLES) <= set(used)):
            used += ["server"] * (has("server") and not found["server"].missing().all())
    tasks = task_columns(table, found, widths, is_batch=not {"response", "server", "input_tokens"} & {*used})
    if tasks and "input_tokens" in used:
        raise InputError(f"{table.path}: requests to a language model cannot be wide or wait for others")
    return {role: found[role] for role in ROLES if role in used or (role in ("type", "deadline") and has(role))} | tasks
