"""Numbers, workloads and SLOs in plain words."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import PurePath
from typing import Any

from jaxsched.dispatch.model.slo import TOKEN_TIMES, Slo
from jaxsched.errors import counted

# Each unit's name, its length in seconds, and how many of it a time must reach to be given in it.
UNITS = (("days", 86400.0, 3), ("h", 3600.0, 3), ("min", 60.0, 10), ("s", 1.0, 1), ("ms", 1e-3, 1), ("µs", 1e-6, 0))


def listed(items: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if len(items) > 1 else "".join(items)


def values_words(values: Mapping[str, Any], between: str = ", ") -> str:
    return between.join(f"{name}={value}" for name, value in values.items())


def decimals(value: float, digits: int) -> int:
    """How many decimals show this many significant digits of `value`."""
    return min(max(digits - 1 - math.floor(math.log10(abs(value))), 0), 12) if value else 0


def time_unit(seconds: float) -> tuple[str, float]:
    """The name and the length in seconds of the unit that suits this time."""
    return next(
        ((name, length) for name, length, least in UNITS if abs(seconds) > 0 and abs(seconds) >= least * length),
        ("s", 1.0),
    )


def duration(seconds: float, digits: int = 3) -> str:
    """A time with its unit and no trailing zeros, such as `250 ms` or `23.1 days`."""
    unit, length = time_unit(seconds)
    return f"{round(seconds / length, decimals(seconds / length, digits)):,.12g} {unit}"


def percent(share: float) -> str:
    """A percentage with one decimal, or with more where it would round to 0% or 100%."""
    nearest_end = 100 * min(share, 1 - share)
    return f"{share:.{max(decimals(nearest_end, 1), 1) if nearest_end > 1e-9 else 0}%}"


def round_percent(share: float) -> str:
    """A share that a user chose, such as `60%`."""
    return f"{100 * share:.12g}%"


def amount(value: float) -> str:
    """A number to three digits, or whole."""
    return f"{value:,.{decimals(value, 3)}f}"


def slo_words(slo: Slo, jobs: str = "jobs") -> str:
    """What a fleet does that meets the SLO, such as `answer 99% of jobs within 2 s`."""
    share = "all" if slo.share == 1 else f"{100 * slo.share:.12g}% of"
    if slo.measure == "success":
        return f"finish {share} jobs by their deadline"
    if not slo.is_of_time:
        return f"use at most {slo.limit:,.12g} {slo.unit}" + " for a job" * (slo.measure == "job_energy")
    exact = slo.limit / time_unit(slo.limit)[1]
    limit = duration(slo.limit, 9) if round(exact, 2) == exact else f"{slo.limit:,.12g} s"
    if slo.measure in TOKEN_TIMES:
        what = "a first token within {}" if slo.measure == "ttft" else "a further token every {} on average"
        return f"give {share} {jobs} {what.format(limit)}"
    verb = "start" if slo.measure == "wait" else "answer"
    return f"{verb} {share} {jobs} " + (f"within {limit}" if slo.limit else "at once")


def spare_words(spare: int | str) -> str:
    return counted(spare, "machine") if isinstance(spare, int) else "a zone"


def machines_words(fleet: Mapping[str, Any]) -> str:
    """How many machines a fleet has, as a run's settings hold it."""
    return "up to " * ("autoscale" in fleet) + counted(sum(group["count"] for group in fleet["groups"]), "machine")


def first_arrival(workload: Mapping[str, Any]) -> datetime | None:
    """The date and time of the first job that ran, if its log has dates."""
    if not workload.get("start"):
        return None
    start = datetime.fromisoformat(workload["start"].replace(" UTC", "+00:00"))
    return start + timedelta(seconds=workload.get("offset", 0))


def period_words(workload: Mapping[str, Any], start: float, end: float | None) -> str:
    """A stretch of a run, given in seconds after its first arrival: by the log's clock where it has one."""
    first = first_arrival(workload)
    if end is None:
        since = first and first + timedelta(seconds=start * workload.get("load_scale", 1))
        moment = (
            f"{since.day} {since:%b %Y %H:%M:%S %Z}".rstrip() if since else f"{duration(start)} after the first job"
        )
        return f"from {moment} on"
    if first is None:
        return f"from {duration(start)} to {duration(end)} after the first job"
    since, until = (first + timedelta(seconds=time * workload.get("load_scale", 1)) for time in (start, end))
    clock = "%H:%M" if end - start >= 600 else "%H:%M:%S"
    day = "" if since.date() == until.date() else f"{until.day} {until:%b %Y} "
    return f"from {since.day} {since:%b %Y} {since:{clock}} to {day}{until:{clock}} {first:%Z}".rstrip()


def workload_words(settings: Mapping[str, Any]) -> str:
    """The jobs of a run, in sentences: the log's name and span, or how they were generated."""
    workload = settings["workload"]
    if "span" in workload:
        name = PurePath(workload["trace"]).name if "trace" in workload else "a recorded log"
        scale = workload.get("load_scale", 1)
        text = f"{counted(workload['jobs'], 'job')} in {name}, over {duration(workload['span'] * scale)}"
        text += f", {period_words(workload, 0, workload['span'])}." if first_arrival(workload) else "."
        if "window" in workload or "offset" in workload:
            text += " They are part of a longer log."
        if scale != 1:
            text += f" They are replayed at {scale:g} times the recorded rate."
    else:
        if "input_tokens" in workload:
            size = f"having {workload['input_tokens']:,g} input and {workload['output_tokens']:,g} output tokens"
        else:
            size = f"taking {duration(workload['mean_length'])}"
            if "graphs" in workload:
                size = f"drawn from {workload['graphs']} with {workload['tasks']:,.4g} tasks"
        if clients := workload.get("concurrency"):
            pace = f"sent in turn by {counted(clients, 'client')}"
        else:
            pace = f"arriving at {workload['rate']:,.6g} a second"
        text = "The long run of generated jobs"
        if not workload["long_run"]:
            text = f"{counted(settings['streams'], 'simulated run')} of {counted(workload['jobs'], 'generated job')}"
        text += f", {pace} and {size} on average."
    return text + (f" The deadline is {duration(workload['deadline'])}." if workload.get("deadline") else "")


def without_flags(note: str) -> str:
    """Remove a note's clauses about command-line flags, which mean nothing to the reader of a page."""
    clauses = re.split(r"(?<=[;.]) ", note)
    kept = " ".join(clause for clause in clauses if not re.search(r"(^|[\s(])--[a-z]", clause))
    return re.sub(r";( [A-Z])", r".\1", kept).rstrip(";.") + "." if kept else ""
