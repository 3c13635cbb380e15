"""A log's time stamps as arrivals: spread out where they were rounded, and refused where they cannot be right."""

import numpy as np

from jaxsched.errors import InputError
from jaxsched.formats.cells import Column, matches
from jaxsched.formats.instants import Instants
from jaxsched.formats.times import in_words

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400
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
