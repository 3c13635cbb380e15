"""Arrival times and durations, as logs and spreadsheets spell them."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from jaxsched.errors import InputError, InputWarning
from jaxsched.formats.cells import NUMBER, Column, matches

PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, "days": 1 / 86400}
CLOCK = r"(?:(?P<days>\d+)(?:-| days?,? ))?(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:[.,]\d+)?)"
ZONED = r".*:\d\d([.,]\d+)?( ?[AP]M)? ?(Z|UTC|GMT|[+-]\d\d(:?\d\d)?)"
# Spellings that pandas does not guess: web servers' logs, and two-digit years.
OTHER_SPELLINGS = ["%d/%b/%Y:%H:%M:%S %z", "%Y-%m-%dT%H:%M:%S"] + [
    f"{day} {time}"
    for day in ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y", "%m/%d/%Y", "%d/%m/%Y", "%d-%b-%y", "%b %d, %Y")
    for time in ("%H:%M:%S", "%H:%M", "%I:%M:%S %p", "%I:%M %p")
]
ROWS_AT_ONCE = 500_000


def durations(column: Column) -> np.ndarray:
    """Numbers, or [D-]HH:MM:SS as seconds; NaN where missing, as a negative time of that form is."""
    if column.values.dtype.kind == "m":
        return column.values.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if pd.api.types.is_numeric_dtype(column.values) or not matches(column.text(), ".*:.*").any():
        return column.numbers()
    parts = column.text().str.extract(f"^{CLOCK}$")
    bad = parts["hours"].isna().to_numpy(bool) & ~column.missing() & ~matches(column.text(), r"-[\d:.-]+")
    if bad.any():
        raise column.fault(bad, "is not [D-]HH:MM:SS; write every row that way, or every row in seconds")
    days, hours, minutes, seconds = (
        parts[name].replace("", "0").str.replace(",", ".").astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)
        for name in parts
    )
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def arrivals(column: Column, unit: str | None, date_format: str | None) -> np.ndarray:
    """Seconds after the earliest arrival. The subtraction is exact, so shifting a trace changes nothing."""
    if column.values.dtype.kind == "M":
        stamps = pa.array(column.values)
        if stamps.null_count:
            raise column.fault(column.values.isna().to_numpy(), "is missing; every job needs an arrival")
        return _since_first(
            stamps.cast(pa.timestamp("ns", stamps.type.tz if pa.types.is_timestamp(stamps.type) else None))
            .cast(pa.int64())
            .to_numpy()
        )
    if (missing := column.missing()).any():
        raise column.fault(missing, "is missing; every job needs an arrival")
    sample = column.text().iloc[:101]
    if not date_format and matches(sample, NUMBER + "|[0-9.,' \xa0\u202f]*").mean() >= 0.5 and not _is_date(sample):
        return _numeric(column, unit)
    if not date_format and matches(sample, CLOCK).mean() >= 0.5:
        seconds = durations(column)
        if seconds.max() < 86400 and (back := np.diff(seconds, prepend=0) < -43200).any():
            raise column.fault(back, "goes back by half a day or more, as after midnight; add the dates")
        return seconds - seconds.min()
    return _dates(column, date_format)


def _is_date(sample: pd.Series) -> bool:
    return bool(matches(sample, r"\d\d?\.\d\d?\.\d{4}").all())


def _since_first(nanoseconds: np.ndarray) -> np.ndarray:
    return (nanoseconds - nanoseconds.min()) / 1e9


def _numeric(column: Column, unit: str | None) -> np.ndarray:
    text = pa.array(column.plain_numbers())
    rough = text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    if (huge := np.abs(rough) >= (1e20 if unit else 1e11)).any():
        raise column.fault(huge, "is too large for seconds; pass --time-unit ms, us or ns (or --date-format)")
    if not unit and 36526 <= rough.min() <= rough.max() < min(rough.min() + 400, 55000) and (rough % 1).any():
        message = (
            f"{column.path}: {column.name} is read as seconds; if these are spreadsheet dates, pass --time-unit days"
        )
        warnings.warn(message, InputWarning, stacklevel=2)
    exact = text.cast(options=pc.CastOptions(pa.decimal128(37, 17), allow_decimal_truncate=True))
    return pc.subtract(exact, pc.min(exact)).cast(pa.float64()).to_numpy(zero_copy_only=False) / PER_SECOND[unit or "s"]


def _parse(text: pd.Series, spelling: str) -> np.ndarray:
    """Nanoseconds, with the least int64 where `spelling` does not fit. A fraction of a second may come and go."""
    pieces = []
    for first in range(0, len(text), ROWS_AT_ONCE):
        rows = text.iloc[first : first + ROWS_AT_ONCE].astype(object)
        stamps = np.full(len(rows), np.datetime64("NaT", "ns"))
        whole = spelling.replace("%S.%f", "%S")
        for form in dict.fromkeys([spelling, whole, whole.replace("%S", "%S.%f")]):
            left = np.isnat(stamps)
            parsed = pd.to_datetime(rows[left], format=form, utc=True, errors="coerce").dt.tz_localize(None)
            stamps[left] = parsed.where(parsed.between("1900", "2200")).to_numpy("datetime64[ns]")
        pieces.append(stamps.view(np.int64))
    return np.concatenate(pieces)


def _spellings(example: str) -> list[str]:
    if example[:4].isdigit() and example[4:5] == "-":
        return ["ISO8601", guess_datetime_format(example) or "ISO8601"]
    with warnings.catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(example, dayfirst=dayfirst) for dayfirst in (False, True)]
    # No one writes year, day, month; and dates with dots begin with the day.
    found = [g for g in guesses if g and not g.startswith("%m.") and "%Y/%d" not in g and "%Y.%d" not in g]
    one = pd.Series([example])
    return found + [s for s in OTHER_SPELLINGS if s not in found and _parse(one, s)[0] != pd.NaT.value]


def _dates(column: Column, date_format: str | None) -> np.ndarray:
    text = column.text().str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True).str.replace("[\xa0\u202f]", " ", regex=True)
    zoned = matches(text, ZONED)
    if zoned.any() and not zoned.all():
        raise column.fault(zoned != zoned[0], "differs from the first row in having a time zone; give all or none one")
    try:
        readings = {
            s: _parse(text, s) for s in dict.fromkeys([date_format] if date_format else _spellings(text.iloc[0]))
        }
    except ValueError as error:
        raise InputError(f"--date-format {date_format!r} is not a strptime format: {error}") from error
    whole = {s: _since_first(stamps) for s, stamps in readings.items() if (stamps != pd.NaT.value).all()}
    if not whole:
        unread = min((stamps == pd.NaT.value for stamps in readings.values()), key=np.sum, default=np.ones(1, bool))
        raise column.fault(unread, "is neither a number nor a date like the others; mend it, or pass --date-format")
    (spelling, seconds), *others = whole.items()
    for other, differently in others:
        if not np.array_equal(seconds, differently):
            why = f"may have its day or its month first; pass --date-format '{spelling}' or '{other}'"
            raise column.fault(seconds != differently, why)
    return seconds
