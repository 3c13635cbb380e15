"""Points in time, as logs and spreadsheets spell them: dates, times of day and numbers."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from jaxsched.errors import InputError
from jaxsched.formats.cells import NUMBER, Column, matches
from jaxsched.formats.opening import warn
from jaxsched.formats.times import CLOCK, PER_SECOND, durations

ZONED = r".*:\d\d([.,]\d+)?( ?[AP]M)? ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)"
YEAR_FIRST = ("%y/%m/%d", "%y-%m-%d", "%y.%m.%d")
# Spellings that pandas does not guess: web servers' logs, two-digit years, and times of day.
_DAYS = ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%m-%d-%y", "%d-%m-%y", "%m/%d/%Y", "%d/%m/%Y", "%d-%b-%y", "%b %d, %Y")
OTHER_SPELLINGS = ["%d/%b/%Y:%H:%M:%S %z", "%d/%b/%Y:%H:%M:%S", "%Y-%m-%dT%H:%M:%S"] + [
    f"{day} {time}".strip()
    for day in (*_DAYS, *YEAR_FIRST, "")
    for time in ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p", "")
    if day or time
]
# By their number of digits.
COMPACT_SPELLINGS = {4: "%H%M", 6: "%H%M%S", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
UNIX_TIMES = 9.5e8, 2.5e9  # from 2000 to 2049
SERIAL_DATES = 36526, 55000  # about the same years, as a spreadsheet counts days
ROWS_AT_ONCE = 500_000
UNREAD = pd.NaT.value


class Instants(NamedTuple):
    seconds: np.ndarray  # after the earliest. The subtraction is exact, so shifting a log changes nothing.
    first: pd.Timestamp | None = None  # the earliest, if the log tells its date
    number: float = 0  # the earliest in seconds, if the log has numbers
    dateless: bool = False  # whether these are times of day


def instants(column: Column, unit: str | None, date_format: str | None) -> Instants:
    """Read a column without missing cells. `unit` is that of numbers, and `date_format` is for strptime."""
    if column.values.dtype.kind == "M":
        stamps = pa.array(column.values)
        zone = getattr(stamps.type, "tz", None)
        return _since_first(stamps.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy(), bool(zone))
    if column.values.dtype.kind == "m":
        return Instants((seconds := durations(column)) - seconds.min())
    head = replace(column, values=column.values.iloc[:101])
    if date_format or _mostly(head, r"\d\d?\.\d\d?\.\d\d(\d\d)?"):
        return _dates(column, date_format)
    if _mostly(head, NUMBER + "|[0-9.,' \xa0\u202f]*"):
        return _numbers(column, unit)
    if not _mostly(head, CLOCK + r"|[\d.]+ ?[a-zµ]+"):
        return _dates(column, None)
    seconds = durations(column)
    if np.isnan(seconds).any():
        raise column.fault(np.isnan(seconds), "is no point in time")
    found = Instants(seconds - seconds.min())
    return _times_of_day(column, found) if _mostly(head, CLOCK) and seconds.max() < 86400 else found


def _mostly(column: Column, pattern: str) -> bool:
    return bool(matches(column.text(), pattern).mean() >= 0.5)


def _since_first(nanoseconds: np.ndarray, zoned: bool) -> Instants:
    first = nanoseconds.min()
    seconds = np.subtract(nanoseconds, first, out=np.empty(len(nanoseconds)), dtype=np.int64)
    return Instants(np.divide(seconds, 1e9, out=seconds), pd.Timestamp(first, tz="UTC" if zoned else None))


def _times_of_day(column: Column, found: Instants) -> Instants:
    back = -np.diff(found.seconds, prepend=0) * (np.diff(column.rows, prepend=0) > 0)
    mend = "add the dates or, if another column has them, pass both as --column ROLE=DATE+TIME"
    if (back > 43200).any():
        raise column.fault(back > 43200, f"goes back by half a day or more, as after midnight; {mend}")
    return Instants(found.seconds, dateless=True)


def _check_compact(column: Column, text: pd.Series, values: np.ndarray) -> None:
    """Refuse whole numbers that all spell a time or a date without separators, such as 085959."""
    text, values = text.iloc[:10_000], values[:10_000]
    digits, padded = int(text.str.len().max()), matches(text, r"0\d+").any()
    digits += digits == 5
    if digits not in COMPACT_SPELLINGS or not matches(text, r"\d+").all() or not (padded or values.min() >= 10_000):
        return
    stamps = _parse(text.str.pad(digits, fillchar="0"), spelling := COMPACT_SPELLINGS[digits])
    if (stamps != UNREAD).all() and not np.array_equal(_since_first(stamps, False).seconds, values - values.min()):
        mend = f"pass --date-format {spelling}, or --time-unit for a number"
        raise column.fault(matches(text, r"0\d+"), f"may be a date or a time of day; {mend}")


def _numbers(column: Column, unit: str | None) -> Instants:
    text = column.text() if (rough := column.floats()) is not None else column.plain_numbers()
    rough = column.numbers() if rough is None or np.isinf(rough).any() else rough
    rounded = matches(text.iloc[:101], r"\d(\.\d{1,5})?[eE]\+?(09|1\d)")
    if len(text) > 1 and rounded.mean() > 0.5 and column.values.dtype.kind != "f":
        raise column.fault(rounded, "has lost most of its digits, as in a spreadsheet; export the original log again")
    if not unit:
        _check_compact(column, text, rough)
    if (huge := ~(np.abs(rough) < (1e20 if unit else 1e11))).any():
        raise column.fault(huge, "is too large for seconds; pass --time-unit ms, us or ns (or --date-format)")
    least, per_second = rough.min(), PER_SECOND[unit or "s"]
    if not unit and SERIAL_DATES[0] <= least <= rough.max() < min(least + 400, SERIAL_DATES[1]) and (rough % 1).any():
        raise column.fault(rough % 1 > 0, "may be a spreadsheet's date or seconds; pass --time-unit days or s")
    since_1970 = [
        other for other, per in PER_SECOND.items() if UNIX_TIMES[0] < least / per < UNIX_TIMES[1] and per >= 1
    ]
    if since_1970 and PER_SECOND[since_1970[0]] > per_second:
        raise column.fault(rough == least, f"is too large for {unit}; pass --time-unit {since_1970[0]}")
    if since_1970 and since_1970 != [unit or "s"]:
        warn(column.path, f"{column.name} is read in {unit}; if it is Unix time, pass --time-unit {since_1970[0]}")
    offsets = rough - least
    with suppress(pa.ArrowInvalid):
        exact = pa.array(text).cast(options=pc.CastOptions(pa.decimal128(37, 17), allow_decimal_truncate=True))
        offsets = pc.subtract(exact, pc.min(exact)).cast(pa.float64()).to_numpy(zero_copy_only=False)
    first = pd.Timestamp(least / per_second, unit="s", tz="UTC") if since_1970 == [unit or "s"] else None
    return Instants(offsets / per_second, first, least / per_second)


def _iso_8601(text: pd.Series) -> Instants | None:
    """Arrow reads the usual spelling many times faster than pandas."""
    cells = pa.array(text)
    # Arrow may not notice a year that nanoseconds cannot hold.
    for zone in (None, "UTC") if pc.all(pc.starts_with(cells, "20")).as_py() else ():
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(pa.timestamp("ns", zone))
            return _since_first(cells.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy(), bool(zone))
    return None


def _parse(text: pd.Series, spelling: str) -> np.ndarray:
    """Nanoseconds, and UNREAD where `spelling` does not fit. Fractions of a second are optional."""
    codes, distinct = pd.factorize(text)
    pieces = []
    for first in range(0, len(distinct), ROWS_AT_ONCE):
        cells = pd.Series(distinct[first : first + ROWS_AT_ONCE], dtype=object)
        stamps = np.full(len(cells), np.datetime64("NaT", "ns"))
        whole = spelling.replace("%S.%f", "%S")
        for form in dict.fromkeys([spelling, whole, whole.replace("%S", "%S.%f")]):
            if (left := np.isnat(stamps)).any():
                parsed = pd.to_datetime(cells[left], format=form, utc=True, errors="coerce").dt.tz_localize(None)
                stamps[left] = parsed.where(parsed.between("1900", "2200")).to_numpy("datetime64[ns]")
        pieces.append(stamps.view(np.int64))
    return np.concatenate(pieces)[codes]


def _spellings(example: str) -> list[str]:
    if example[:4].isdigit() and example[4:5] == "-":
        return ["ISO8601", guess_datetime_format(example) or "ISO8601"]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(example[:100], dayfirst=dayfirst) for dayfirst in (False, True)]
    # Drop guesses that no convention uses: year-day-month, and month first with dots.
    found = [g for g in guesses if g and not g.startswith("%m.") and "%Y/%d" not in g and "%Y.%d" not in g]
    for spelling in OTHER_SPELLINGS:
        for form in (spelling, spelling.replace("%S", "%S.%f")):
            with suppress(ValueError):
                pd.to_datetime(example, format=form)
                found.append(spelling)
    return found


def _dates(column: Column, date_format: str | None) -> Instants:
    if not date_format and (found := _iso_8601(column.text())):
        return found
    text = column.text().str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True).str.replace("[\xa0\u202f]", " ", regex=True)
    text = text.str.replace(r"( [+-]\d{4}) [A-Z]+$", r"\1", regex=True)  # Go adds the zone's name to its offset.
    zoned = matches(text, ZONED)
    if zoned.any() and not zoned.all():
        raise column.fault(zoned != zoned[0], "differs from the first row in having a time zone; give all or none one")
    try:
        parsed = {s: _parse(text, s) for s in dict.fromkeys([date_format] if date_format else _spellings(text.iloc[0]))}
    except (ValueError, re.error) as error:
        raise InputError(f"--date-format {date_format!r} is not a strptime format: {error}") from error
    readings = {s: _since_first(stamps, zoned[0]) for s, stamps in parsed.items() if (stamps != UNREAD).all()}
    if not readings:
        unread = min((stamps == UNREAD for stamps in parsed.values()), key=np.sum, default=np.ones(1, bool))
        raise column.fault(unread, "is neither a number nor a date like the others; mend it, or pass --date-format")
    (spelling, found), *others = readings.items()
    for other, reading in others:
        # A two-digit year rarely comes first, so such a reading is ignored if it makes the log longer.
        if other.startswith(YEAR_FIRST) and reading.seconds.max() > found.seconds.max():
            continue
        if (differs := found.seconds != reading.seconds).any():
            parts = "its day or its year" if other.startswith(YEAR_FIRST) else "its day or its month"
            raise column.fault(differs, f"may have {parts} first; pass --date-format '{spelling}' or '{other}'")
        found = found._replace(first=found.first if found.first == reading.first else None)
    if parsed[spelling].max() < pd.Timestamp("1900-01-02").value:
        return _times_of_day(column, found)
    return found._replace(first=None) if found.first and found.first.year == 1900 else found
