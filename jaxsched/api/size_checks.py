"""What `size` can tell before it runs: which questions have no answer, and why."""

import math
from collections.abc import Sequence

from jaxsched.api.judge import outage_windows
from jaxsched.api.size_search import ZONE, Spare
from jaxsched.dispatch.analysis.load import (
    arrival_span,
    check_suited,
)
from jaxsched.dispatch.analysis.run_length import is_open
from jaxsched.dispatch.analysis.size_bounds import Bound
from jaxsched.dispatch.model.checks import check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.slo import ENERGY_UNITS, SLACK, TOKEN_TIMES, Slo
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError
from jaxsched.report.words import duration, percent

MAX_REMNANTS = 1000  # ways to lose the spare machines
MAX_WINDOWS = 100  # scheduled outages, each of which takes a run
FEW_TIMEOUTS = 0.01  # of a log's jobs


def check_request(slos: Sequence[Slo], source: Workload | Trace, like: Fleet, spare: Spare, most: int) -> None:
    """Refuse SLOs and spares that do not suit the jobs or the fleet."""
    check_suited(source, like)
    if spare != ZONE:
        check_number("spare", spare, 0, most - 1, whole=True)
    elif like.zones == 1:
        raise InputError("--spare zone needs a --fleet file with the number of zones, such as zones = 3")
    if spare != ZONE and math.comb(spare + len(like.groups), spare) > MAX_REMNANTS:
        raise InputError(f"--spare {spare} leaves this fleet in over {MAX_REMNANTS:,} different states; ask for fewer")
    if len(outage_windows(like)) > MAX_WINDOWS:
        raise InputError(f"size checks each scheduled outage apart, and takes at most {MAX_WINDOWS}; keep the worst")
    span = math.inf if is_open(source) or source.concurrency else arrival_span(source, like)
    if late := [outage for outage in like.outages if outage.start > span]:
        raise InputError(
            f"jobs arrive for only {duration(span)}, so the outage at start = {late[0].start:g} would not be tested; "
            "move it, or run more jobs"
        )
    if spare and like.autoscale:
        raise InputError(
            "--spare takes machines away for the whole run, and an autoscaler would start others; "
            "to lose a machine or a zone, add an [[outage]] at the busiest time to the fleet file"
        )
    if all(slo.measure in ENERGY_UNITS for slo in slos):
        raise InputError("a limit on energy says nothing of how jobs fare; add an SLO such as --slo p99=2")
    for slo in slos:
        if slo.measure == "success" and not source.has_deadline:
            raise InputError("a success rate needs a deadline; pass --deadline, or give a quantile such as --slo p99=2")
        if slo.measure in ENERGY_UNITS and not like.has_watts:
            raise InputError(f"--slo {slo} needs a --fleet file with idle_watts and busy_watts in every group")
        if slo.measure in TOKEN_TIMES and not like.is_llm:
            raise InputError(f'--slo {slo} is about tokens, so it needs a --fleet file with discipline = "llm"')


def empty_slos(slos: Sequence[Slo], like: Fleet) -> list[str]:
    """A caution for each SLO that says little about this fleet."""
    unqueued = any(group.starts_at_once for group in like.groups)
    return [
        f"a shared machine starts every job at once, however slowly it then runs, so {slo} does not limit its load"
        for slo in slos
        if slo.measure == "wait" and unqueued
    ]


def why_hopeless(bounds: dict[Slo, Bound]) -> str | None:
    for slo, bound in bounds.items():
        if bound.fitting_share < slo.share and bound.hopeless:
            share = percent(bound.fitting_share)
            return f"no size can pass: only {share} of requests fit a replica's KV cache and context"
        if bound.hopeless:
            limit = "their deadline" if slo.measure == "success" else f"{slo.limit:g} s"
            verb = {"ttft": "get a first token", "tpot": "get each token"}.get(slo.measure, "execute")
            share = percent(bound.short_share)
            return f"no size can pass: even with no waiting, only {share} of jobs {verb} within {limit}"
    return None


def check_timeouts(slos: Sequence[Slo], source: Workload | Trace, like: Fleet) -> None:
    """Refuse a log in which too many requests ran until they timed out, unless the fleet would end them as soon."""
    if not isinstance(source, Trace) or not (timeouts := source.origin.get("timeouts")):
        return
    length, client = timeouts["length"], like.client
    if client and client.cancels and (client.timeout or math.inf) <= length:
        return
    share = min(timeouts["jobs"], (source.length >= 0.99 * length).sum()) / source.jobs
    if share > min(FEW_TIMEOUTS, *(1 - slo.share + SLACK for slo in slos if slo.measure != "wait"), 1):
        raise InputError(
            f"{percent(share)} of the requests timed out after running for {duration(length)}, so their work is "
            "unknown; if servers then drop them, give the fleet a [client] with a timeout just under that and "
            "cancels = true, or else choose a period without them with --window"
        )
