"""Local times across a change of the clocks, which adds an idle hour to a log or doubles the load of one."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from jaxsched.errors import InputError
from jaxsched.formats.cells import Column
from jaxsched.formats.instants import Instants

HOUR = 3600
# A zone for each of the widespread rules on when, by the local clock, daylight saving begins and ends.
CHANGING_ZONES = (
    *("America/New_York", "America/Santiago", "Europe/London", "Europe/Berlin", "Europe/Athens"),
    *("Asia/Jerusalem", "Africa/Cairo", "Australia/Sydney", "Pacific/Auckland"),
)
# A change that the log can neither show nor rule out may alter this share of its jobs or work, and this of its span.
FEW_JOBS, LITTLE_SPAN = 0.01, 0.05


class Change(NamedTuple):
    start: float  # of the hour that is repeated or missing, in seconds after the log's first time
    is_repeated: bool
    zone: str


def check_zone(zone: str) -> None:
    try:
        ZoneInfo(zone)
    except (KeyError, ValueError, OSError) as error:
        raise InputError(f"--time-zone {zone!r} is not a zone's name, such as Europe/Berlin or UTC") from error


def _is_local(stamps: Instants) -> bool:
    return stamps.first is not None and not stamps.first.tz


def _placed(stamps: Instants, zone: str, is_first_pass: Any) -> pd.DatetimeIndex:
    """The times in `zone`. In a repeated hour they are of its first pass or its second; a missing hour gives NaT."""
    local = stamps.first + pd.to_timedelta((stamps.seconds * 1e6).round(), "us")
    return local.tz_localize(zone, ambiguous=is_first_pass, nonexistent="NaT")


def in_zone(column: Column, stamps: Instants, zone: str) -> Instants:
    """The times as they passed. Where the rows' order does not tell the passes of an hour apart, a draw does."""
    if not _is_local(stamps):
        return stamps
    times = _placed(stamps, zone, np.random.default_rng(0).random(len(stamps.seconds)) < 0.5)
    with suppress(ValueError):
        times = _placed(stamps, zone, "infer")
    if times.hasnans:
        raise column.fault(times.isna(), f"is in an hour that the clocks of {zone} skip; check --time-zone")
    return Instants((times - times.min()).total_seconds().to_numpy(), times.min())


def elapsed(stamps: Instants, zone: str | None) -> np.ndarray:
    """From the starts in the first half of `stamps` to the ends in the second; in a repeated hour, the least time."""
    logged = np.diff(stamps.seconds.reshape(2, -1), axis=0)[0]
    if not zone or not _is_local(stamps):
        return logged
    half = len(logged)
    passes = [_placed(stamps, zone, np.full(2 * half, is_first)) for is_first in (True, False)]
    options = np.array([(end[half:] - start[:half]).total_seconds() for start, end in product(passes, passes)])
    least = np.where(options >= 0, options, np.inf).min(axis=0)
    return np.where(least < np.inf, least, logged)


def _changes(first: pd.Timestamp, span: float) -> Iterator[Change]:
    hours = pd.date_range(first.floor("h"), first + pd.Timedelta(seconds=span), freq="h")
    for zone in CHANGING_ZONES:
        odd = hours[hours.tz_localize(zone, ambiguous="NaT", nonexistent="NaT").isna()]
        repeated = odd.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()
        yield from (Change(*pair, zone) for pair in zip((odd - first).total_seconds(), repeated, strict=True))


def check(column: Column, stamps: Instants, began: np.ndarray, stays: np.ndarray, from_stamps: bool) -> None:
    """Refuse dates without a zone that may cross a change of the clocks, unless that would hardly matter.

    The jobs `began` on the clock of `stamps`, and took `stays` seconds, which may be differences `from_stamps`.
    """
    if stamps.first is None or stamps.first.tz:
        return
    seconds, span = stamps.seconds, max(stamps.seconds.max(), (began + stays).max() * from_stamps)

    def within(start: float, length: float = HOUR) -> np.ndarray:
        return (seconds >= start) & (seconds < start + length)

    for start, is_repeated, zone in _changes(stamps.first, span):
        inside = within(start)
        if is_repeated:
            back = np.diff(seconds, prepend=0) <= -600
            usual = (within(start - HOUR).sum() + within(start + HOUR).sum()) / 2
            is_shown = bool(back.any() and inside[back].all())
            is_ruled_out = not is_shown and inside.sum() < 2 * usual - 5 * np.sqrt(usual)
            is_shown |= not is_ruled_out and inside.sum() > usual + 6 * np.sqrt(usual) > 0
        else:
            is_ruled_out = bool(inside.any() or (from_stamps and ((began + stays - start) // HOUR == 0).any()))
            beside = min(within(start + shift, HOUR / 2).sum() for shift in (-HOUR / 2, HOUR))
            is_shown = not is_ruled_out and beside >= 4
        touched = (began < start + HOUR) & (began + stays >= start)
        matters = touched.mean() > FEW_JOBS or (from_stamps and touched.sum() * HOUR > FEW_JOBS * stays.sum())
        matters |= start > 0 and span > start + HOUR and LITTLE_SPAN * span < HOUR
        is_all_inside = start <= 0 and span < start + HOUR
        if is_shown or (matters and not is_ruled_out and not is_all_inside):
            hour = (stamps.first + pd.Timedelta(seconds=start)).round("h")
            finding, change = "shows" if is_shown else "may cross", "repeat" if is_repeated else "skip"
            raise InputError(
                f"{column.path}: {column.name} has no time zone, and {finding} the hour from {hour:%Y-%m-%d %H:%M} "
                f"that clocks {change}, as in {zone}; pass its zone, or UTC, as --time-zone"
            )
