"""A log's time stamps as arrivals: spread out where they were rounded, and refused where they cannot be right."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from jaxsched.errors import InputError
from jaxsched.formats.cells import Column, matches
from jaxsched.formats.instants import Instants
from jaxsched.formats.times import in_words

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
# A zone for each of the widespread rules on when, by the local clock, daylight saving begins and ends.
CHANGING_ZONES = (
    *("America/New_York", "America/Santiago", "Europe/London", "Europe/Berlin", "Europe/Athens"),
    *("Asia/Jerusalem", "Africa/Cairo", "Australia/Sydney", "Pacific/Auckland"),
)
MANY = 100  # rows, from which ties are taken as a sign of rounding


def step_of(seconds: np.ndarray, coarsest: float = 1) -> float:
    """The largest usual step of which all these times are multiples, and at least a microsecond."""
    sample = seconds[:200_000]
    steps = (step for step in (DAY, HOUR, 60, 1, 0.1, 0.01, 0.001) if step <= coarsest)
    return next((step for step in steps if np.allclose(sample, (sample / step).round() * step, 0, 1e-6)), 1e-6)


def resolution(column: Column, stamps: Instants) -> float:
    """The step to which the times were rounded, or 0 if they seem exact, as in a table that someone typed."""
    head = column.text().iloc[:MANY]
    if column.values.dtype.kind != "M" and matches(head, r".*:\d\d[.,]\d{3}.*|\d+[.,]\d{3,}").any():
        return 0.001 * (step_of(stamps.seconds) >= 0.001)
    if stamps.first is not None or stamps.dateless:
        without_seconds = not matches(head, r".*:\d\d:\d\d.*|[\d.e+]+").any()
        return step_of(stamps.seconds, (60 if matches(head, ".*:.*").any() else DAY) if without_seconds else 1)
    step, gaps = step_of(stamps.seconds), np.diff(np.unique(stamps.seconds[:200_000]))
    return step if len(stamps.seconds) >= MANY and len(gaps) and np.mean(gaps < 1.5 * step) > 0.1 else 0


def spread(seconds: np.ndarray, step: float, typical_job: float) -> np.ndarray:
    """Move each time to a random place in its step, if rounding would make bursts of them. Sorted times stay sorted.

    Given their number, Poisson arrivals in an interval are uniform. The draws are the same at each reading.
    """
    tied = np.diff(np.sort(seconds[:200_000])) == 0
    if step <= max(typical_job / (10 if len(seconds) >= MANY else 1), 0.001) or tied.sum() <= 0.05 * len(tied):
        return seconds
    moved = seconds + step * np.random.default_rng(0).random(len(seconds))
    return np.sort(moved) if (np.diff(seconds) >= 0).all() else moved


def check_span(column: Column, stamps: Instants, unit_known: bool) -> None:
    """Refuse a stray date, a wrong unit or lost dates, each of which changes the load."""
    times = np.sort(stamps.seconds)
    span, gaps = times[-1], np.diff(times)
    if stamps.dateless and (back := np.diff(stamps.seconds, prepend=0) <= -600).any():
        raise column.fault(back, "goes back, so the log may cover several days; add the dates, or sort one day's rows")
    if len(gaps) > 1 and (gap := gaps.max()) > max(DAY, min(100 * (span - gap), YEAR), span / 2):
        before = int(gaps.argmax()) + 1
        if gap > YEAR or min(before, len(times) - before) < 0.02 * len(times):
            stray = (stamps.seconds < times[before]) == (before < len(times) / 2)
            raise column.fault(stray, f"is {in_words(gap)} from the other jobs; mend it, or skip it with --where")
    if span > 5 * YEAR and not unit_known and stamps.first is None:
        raise InputError(f"{column.path}: in seconds, {column.name} spans {in_words(span)}; pass --time-unit")


def _clock_changes(first: pd.Timestamp, span: float) -> Iterator[tuple[float, bool]]:
    """The hours that some zone's clocks change in: the seconds from `first` to each, and whether it is repeated."""
    hours = pd.date_range(first.floor("h"), first + pd.Timedelta(seconds=span), freq="h")
    for zone in CHANGING_ZONES:
        odd = hours[hours.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").isna()]
        repeated = odd.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()
        yield from zip((odd - first).total_seconds(), repeated, strict=True)


def check_clock(column: Column, stamps: Instants) -> None:
    """Refuse dates without offsets that show a clock change, which doubles an hour's load or adds an idle hour."""
    if stamps.first is None or stamps.first.tz:
        return
    seconds = stamps.seconds

    def within(start: float, length: float = HOUR) -> np.ndarray:
        return (seconds >= start) & (seconds < start + length)

    for start, is_repeated in _clock_changes(stamps.first, seconds.max()):
        inside = within(start)
        if is_repeated:
            back = np.diff(seconds, prepend=0) <= -600
            usual = max(within(start + shift).sum() for shift in (-DAY, -HOUR, HOUR, DAY))
            is_doubled = usual > 0 and inside.sum() > max(1.5 * usual, usual + 4 * np.sqrt(2 * usual))
            shows = inside * (is_doubled or (back.any() and inside[back].all()))
            why = "is in an hour that the log has twice, as when the clocks go back"
        else:
            before, after = within(start - HOUR / 2, HOUR / 2), within(start + HOUR, HOUR / 2)
            shows = after * (not inside.any() and min(before.sum(), after.sum()) >= 4)
            why = "follows an hour that the log lacks, as when the clocks go forward"
        if shows.any():
            raise column.fault(shows, f"{why}; give the times their offsets from UTC, or use the rows on one side")
