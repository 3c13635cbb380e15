"""Durations, as logs and spreadsheets spell them."""

import math
import re
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd

from jaxsched.formats.cells import MISSING, Column, matches

# Slurm's words for a time that is not known, beside the usual ones.
NO_TIME = [*MISSING, "unknown", "invalid", "unlimited", "partition_limit", "nat"]
CLOCK = r"(?:(\d+)(?:-| days?,? ))?(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)"
MINUTES = r"(\d+):([0-5]\d(?:[.,]\d+)?)"
UNITS = {
    "d|days?": "86400", "h|hrs?|hours?": "3600", "m|mins?|minutes?": "60", "s|secs?|seconds?": "1",
    "ms|msecs?|milliseconds?": "1e-3", "[uµμ]s|usecs?|microseconds?": "1e-6", "ns|nanoseconds?": "1e-9",
}  # fmt: skip
# 250ms, 1m30s, 2 min 5 sec, or ISO 8601's PT1M30S. 1,200 ms is refused, since its comma can be read in two ways.
_AMOUNT = r"(?![1-9]\d{0,2},\d{3}\D)(\d+(?:[.,]\d*)?(?:e-?\d\d?)?|\.\d+)"
WITH_UNITS = re.compile("(?:pt|p(?=\\d+d))?" + "".join(rf"(?:t?{_AMOUNT}\s?(?:{unit}),? ?)?" for unit in UNITS))
# Roughly any of these spellings, in either case.
LIKE_A_DURATION = rf"{CLOCK}|{MINUTES}|(pt?)?(t?[.,]?\d[\d.,e-]*\s?({'|'.join(UNITS)}),? ?)+"
PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "hours": 1 / 3600, "days": 1 / 86400}
UNIT_NAMES = (*PER_SECOND, "sec", "secs", "seconds", "milliseconds", "mins", "minutes", "h", "hr", "hrs")
# nginx lists the time of each server that it tried.
TRIES = r"(?:\d+\.\d{3}|-)(?:(?:,| :) (?:\d+\.\d{3}|-))+"


def unit_in(name: str) -> str | None:
    """The unit of time that ends a column's name, as in duration_ms, latencyMs or "Wait (min)"."""
    if name == "msec" or re.search(r"(?i)\d(h|days)\W*$", name):
        return None  # nginx's $msec is in seconds, and mean_24h names a period
    last = re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+", name)[-1:]
    spellings = {"ms": "ms|msecs?|milli(s.*)?", "us": "[uµ]s|usecs?|micro(s.*)?", "ns": "ns|nsecs?|nano(s.*)?"}
    spellings |= {"min": "min(s|utes)?", "hours": "hours|h(rs?)?", "days": "days"}
    return next((unit for unit, words in spellings.items() if last and re.fullmatch(words, last[0], re.I)), None)


def with_unit_endings(name: str) -> tuple[str, ...]:
    """The name, then as in name_ms, "name (min)" and "name [h]"."""
    return name, *(form.format(name, unit) for unit in UNIT_NAMES for form in ("{}_{}", "{} ({})", "{} [{}]"))


def in_words(seconds: float) -> str:
    """A duration to three digits, in the unit that suits it."""
    for unit, size, least in (("years", 31_557_600, 2), ("days", 86400, 2), ("hours", 3600, 2), ("minutes", 60, 5)):
        if seconds >= least * size:
            return f"{float(f'{seconds / size:.3g}'):,g} {unit}"
    return f"{seconds:.3g} s" if seconds >= 0.1 or not seconds else f"{seconds * 1000:.3g} ms"


def _seconds(text: str, minutes: bool) -> float:
    """One cell in seconds: NaN if it is missing, and infinity if it is no duration. `minutes` allows MM:SS."""
    if re.fullmatch(r"[\d.,]+ ?M", text):  # Mega, as in 512M, and not minutes.
        return math.inf
    text = text.lower()
    if text in NO_TIME or re.fullmatch(r"-[\d.].*", text):
        return math.nan
    if found := re.fullmatch(CLOCK, text) or (minutes and re.fullmatch(f"()(){MINUTES}", text)):
        days, hours, whole_minutes, seconds = (float((part or "0").replace(",", ".")) for part in found.groups())
        return ((days * 24 + hours) * 60 + whole_minutes) * 60 + seconds
    if (found := WITH_UNITS.fullmatch(text)) and found.lastindex and len(text) < 100:
        amounts = zip(found.groups(), UNITS.values(), strict=True)
        return float(sum(Decimal(amount.replace(",", ".")) * Decimal(unit) for amount, unit in amounts if amount))
    return 0 if re.fullmatch(r"0+(\.0*)?", text) else math.inf


def _with_tries_summed(text: pd.Series) -> pd.Series:
    tried = matches(text, TRIES)
    times = (re.findall(r"[\d.]+", cell) for cell in text[tried])
    text = text.copy()
    text[tried] = [str(sum(map(Decimal, each))) if each else "" for each in times]
    return text


def has_units(column: Column) -> bool:
    """Whether the first cells are spelled as durations more often than as bare numbers."""
    if column.values.dtype.kind in "biufm":
        return column.values.dtype.kind == "m"
    text = column.text().iloc[:1000]
    timed = matches(text, f"(?i){LIKE_A_DURATION}")
    return bool(timed.sum() > matches(text, r"[\d.,]*[1-9][\d.,' eE+-]*").sum())


def durations(column: Column) -> np.ndarray:
    """Bare numbers as they stand, or clock times and numbers with units in seconds; NaN where missing."""
    if column.values.dtype.kind == "m":
        return column.values.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    if (plain := column.floats()) is not None and not np.isinf(plain).any():
        return plain
    known = ~column.among(NO_TIME)
    column = replace(column, values=_with_tries_summed(column.text().where(known, "")))
    if not has_units(column.where(known)):
        return column.numbers()
    codes, spellings = pd.factorize(column.values)
    cells = pd.Series(spellings)
    # 05:30 alone may be hours or minutes. Slurm's MM:SS has a fraction, or stands beside H:MM:SS from one hour on.
    clocks = cells[matches(cells, CLOCK)]
    minutes = matches(cells, r"\d+:\d\d[.,]\d+").any() or (len(clocks) > 0 and not matches(clocks, "0+:.*").any())
    seconds = np.array([_seconds(cell, bool(minutes)) for cell in cells])[codes]
    if np.isinf(seconds).any():
        why = "is not a duration like the others; write every row as [D-]HH:MM:SS, with a unit, or as a bare number"
        if re.fullmatch(MINUTES, column.values.iloc[int(np.isinf(seconds).argmax())]):
            why = "may be hours and minutes, or minutes and seconds; write it as HH:MM:SS"
        raise column.fault(np.isinf(seconds), why)
    return seconds
