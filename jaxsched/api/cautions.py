"""Warnings about settings that may not do what the user expects."""

import warnings
from collections.abc import Iterator, Sequence

from jaxsched.dispatch.analysis.load import arrival_span
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.fleet import Fleet, type_key
from jaxsched.dispatch.model.machines import unmatched
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputWarning, counted
from jaxsched.report.results import Row
from jaxsched.report.words import duration

FILLING = 10  # a run on an llm fleet is short if it lasts under this many mean responses


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")


def _idle_operations(source: Workload | Trace, fleet: Fleet) -> Iterator[str]:
    """Warnings about fleet settings that have no effect on these jobs."""
    if absent := [name for name in fleet.priority if type_key(name) not in map(type_key, source.types)]:
        yield f"no job has the type {_some(absent)}, so that priority does nothing"
    if all(group.starts_at_once for group in fleet.groups):
        unqueued = "shared machines start every job at once unless they have max_jobs"
        if fleet.timeout is not None:
            yield f"{unqueued}, so the timeout on waiting does nothing; a timeout under [client] limits a response"
        if any(fleet.priority.values()):
            yield f"{unqueued}, so priorities do nothing"
    if fleet.client and fleet.client.eject_after and fleet.client.max_ejected_percent * fleet.machines < 100:
        yield f"on {counted(fleet.machines, 'machine')}, max_ejected_percent allows no ejection, as in Envoy; raise it"
    if rules := fleet.autoscale:
        least = max(rules.min_machines, min((count for _, count in rules.schedule), default=1))
        if spared := [outage.machine for outage in fleet.outages if outage.machine >= least]:
            yield (
                f"the autoscaler may run only its first {counted(least, 'machine')}, so the outage of machine "
                f"{spared[0]} may hit one that is not running; machine 0 is the first to run"
            )
        counts_queues = fleet.is_llm and rules.metric in ("demand", "waiting")
        if rules.target and rules.target * (1 + rules.tolerance) >= fleet.full_utilization and not counts_queues:
            yield "the autoscaler's target is within its tolerance of full machines, so load never makes it add one"


def _short_run(source: Workload | Trace, fleet: Fleet, streams: int) -> Iterator[str]:
    """Warnings about outages that a run of a given length is too short to include."""
    span = arrival_span(source, fleet)
    if late := sum(outage.start >= span for outage in fleet.outages):
        yield f"jobs arrive for only {duration(span)}, which is over before the start of {counted(late, 'outage')}"
    failures = streams * sum(group.count * span / group.mtbf for group in fleet.groups if group.mtbf)
    if 0 < failures < 1:
        yield f"a run this short has {failures:.2g} random outages on average, so the figures may not show one"


def _llm_defaults(source: Workload | Trace, fleet: Fleet) -> Iterator[str]:
    """Warnings about a fleet's defaults that seldom suit a language model."""
    if fleet.is_llm and any(group.slots == 1 for group in fleet.groups):
        yield "a replica with one slot batches nothing; set slots to the server's max_num_seqs"
    if source.sharing and any(group.kv_tokens is None and not group.model for group in fleet.groups):
        yield "a replica without kv_tokens never evicts a prefix, which overstates cache hits; set it to the server's"


def cautions(source: Workload | Trace, fleet: Fleet, config: RunConfig, is_long: bool) -> list[str]:
    """The warnings that need no simulation."""
    found = [] if is_long else [*_short_run(source, fleet, config.streams)]
    arriving = [name for name, demand in zip(source.types, source.demand(), strict=True) if demand > 0]
    if strangers := unmatched(fleet, arriving):
        found.append(f"no machine has the job type {_some(strangers)}, so those jobs are slow everywhere")
    return [*found, *_idle_operations(source, fleet), *_llm_defaults(source, fleet)]


def oversized(rows: Sequence[Row]) -> list[str]:
    """A caution if some requests could not fit a replica, or some tasks the fleet."""
    if not (most := max((row.get("too_large") or 0 for row in rows), default=0)):
        return []
    if "bounded_slowdown" in rows[0]:
        return [
            f"the queue rejected {counted(max(round(most), 1), 'task')} that needed more slots than the fleet has up"
        ]
    requests = counted(max(round(most), 1), "request")
    return [f"a replica rejected {requests} whose input and output together can never fit its KV cache or its context"]


def unfilled(rows: Sequence[Row], source: Workload | Trace, fleet: Fleet) -> list[str]:
    """A caution if the requests end before the replicas fill. Until its batch is full, an overloaded one looks well."""
    untold = [row for row in rows if not row.get("queues_grow") and (row["mean_response"] or 0) > 0]
    span, response = arrival_span(source, fleet), min((row["mean_response"] for row in untold), default=0)
    if not fleet.is_llm or source.jobs < 100 or not 0 < span < FILLING * response:
        return []
    mend = "use a longer log" if isinstance(source, Trace) else "raise --jobs"
    return [
        f"requests arrive for only {duration(span)}, a response takes {duration(response)}, and replicas start empty, "
        f"so lasting traffic at this rate may fare far worse; {mend} until the figures stop changing"
    ]


def warn(messages: Sequence[str]) -> list[str]:
    """Raise each message as a warning of the public function that calls this, and return them as sentences."""
    for message in messages:
        warnings.warn(message, InputWarning, stacklevel=3)
    return [f"{message[0].upper()}{message[1:]}." for message in messages]
