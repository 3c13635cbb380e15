"""What may make a run's results mean something other than its author expects."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxsched.dispatch.analysis.load import bounds_waits, offered_load
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.machines import per_machine, slowdowns, unmatched
from jaxsched.dispatch.model.fleet import Fleet, type_key
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.policies.registry import FIXED
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputWarning, counted
from jaxsched.report.results import Row
from jaxsched.report.words import duration, listed

FAVOUR_FIRST_MACHINES = ("least-request", "least-request-2")
SETTLING = 5  # an autoscaled run is short if it lasts under this many of the autoscaler's reaction times
FILLING = 10  # a run on an llm fleet is short if it lasts under this many mean responses


def _machines_differ(source: Workload | Trace, fleet: Fleet) -> bool:
    """Whether some machines have more slots than others, or serve the average job over 5% faster."""
    if fleet.is_llm:
        return len({(group.slots, group.server.step) for group in fleet.groups if group.count}) > 1
    work = np.bincount(source.type, source.length, len(source.types)) if isinstance(source, Trace) else source.demand()
    pace = work @ slowdowns(fleet, source.types) / per_machine(fleet, "speed")
    return bool(pace.max() > 1.05 * pace.min() or np.ptp(per_machine(fleet, "slots")))


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + (", ..." if len(names) > 5 else "")


def _span(source: Workload | Trace) -> float:
    """The seconds for which jobs arrive."""
    return float(source.arrival[-1]) if isinstance(source, Trace) else source.jobs / source.rate


def _idle_operations(source: Workload | Trace, fleet: Fleet) -> Iterator[str]:
    """Settings of the fleet that these jobs give no chance to matter."""
    span = _span(source)
    if absent := [name for name in fleet.priority if type_key(name) not in map(type_key, source.types)]:
        yield f"no job has the type {_some(absent)}, so that priority does nothing"
    if all(group.starts_at_once for group in fleet.groups):
        unqueued = "shared machines start every job at once unless they have max_jobs"
        if fleet.timeout is not None:
            yield f"{unqueued}, so the timeout on waiting does nothing; a timeout under [client] limits a response"
        if any(fleet.priority.values()):
            yield f"{unqueued}, so priorities do nothing"
    if rules := fleet.autoscale:
        least = max(rules.min_machines, min((count for _, count in rules.schedule), default=1))
        if spared := [outage.machine for outage in fleet.outages if outage.machine >= least]:
            yield (
                f"the autoscaler may run only its first {counted(least, 'machine')}, so the outage of machine "
                f"{spared[0]} may hit one that is not running; machine 0 is the first to run"
            )
    if late := sum(outage.start >= span for outage in fleet.outages):
        yield f"jobs arrive for only {duration(span)}, which is over before the start of {counted(late, 'outage')}"
    failures = sum(group.count * span / group.mtbf for group in fleet.groups if group.mtbf)
    if 0 < failures < 1:
        yield f"a run this short has {failures:.2g} random outages on average, so the figures may not show one"
    if (autoscale := fleet.autoscale) and autoscale.target is not None:
        if autoscale.target * (1 + autoscale.tolerance) >= 1:
            yield "the autoscaler's target is within its tolerance of 100%, so load can never make it add a machine"
        reaction = autoscale.stabilization + autoscale.period + autoscale.startup
        if span < SETTLING * reaction:
            yield (
                f"jobs arrive for only {duration(span)}, and the autoscaler can take {duration(reaction)} to react, "
                "so the figures depend on how many machines run at the start"
            )


def _llm_defaults(source: Workload | Trace, fleet: Fleet) -> Iterator[str]:
    """Defaults that suit other jobs, and seldom a language model."""
    if fleet.is_llm and any(group.slots == 1 for group in fleet.groups):
        yield "a replica with one slot batches nothing; set slots to the server's max_num_seqs"
    if source.sharing and any(group.kv_tokens is None and not group.model for group in fleet.groups):
        yield "a replica without kv_tokens never evicts a prefix, which overstates cache hits; set it to the server's"


def cautions(named: Mapping[str, list[Policy]], source: Workload | Trace, fleet: Fleet, config: RunConfig) -> list[str]:
    """What can be told before the run."""
    found = []
    arriving = [name for name, demand in zip(source.types, source.demand(), strict=True) if demand > 0]
    if strangers := unmatched(fleet, arriving):
        found.append(f"no machine has the job type {_some(strangers)}, so those jobs are slow everywhere")
    biased = [name for name in FAVOUR_FIRST_MACHINES if any(FIXED[name] in seeds for seeds in named.values())]
    if biased and not config.random_ties and _machines_differ(source, fleet):
        found.append(
            f"{listed(biased)} send{'s' * (len(biased) == 1)} ties to the first machine, and these machines are "
            "unlike, so the order of the fleet can decide the result; nginx-least-conn and haproxy-leastconn rotate "
            "ties, as real balancers do; --random-ties also removes the effect"
        )
    return [*found, *_idle_operations(source, fleet), *_llm_defaults(source, fleet)]


def oversized(rows: Sequence[Row]) -> list[str]:
    """A caution if some requests could not fit a replica."""
    if not (most := max((row.get("too_large") or 0 for row in rows), default=0)):
        return []
    requests = counted(max(round(most), 1), "request")
    return [f"a replica rejected {requests} whose input and output together can never fit its KV cache (kv_tokens)"]


def unfilled(rows: Sequence[Row], source: Workload | Trace, fleet: Fleet) -> list[str]:
    """A caution if the requests end before the replicas fill. Until its batch is full, an overloaded one looks well."""
    untold = [row for row in rows if not row.get("queues_grow") and (row["mean_response"] or 0) > 0]
    span, response = _span(source), min((row["mean_response"] for row in untold), default=0)
    if not fleet.is_llm or source.jobs < 100 or not 0 < span < FILLING * response:
        return []
    mend = "use a longer log" if isinstance(source, Trace) else "raise --jobs"
    return [
        f"requests arrive for only {duration(span)}, a response takes {duration(response)}, and replicas start empty, "
        f"so lasting traffic at this rate may fare far worse; {mend} until the figures stop changing"
    ]


def unsustainable(rows: Sequence[Row], source: Workload | Trace, like: Fleet, spare: int) -> list[str]:
    """A caution if `size` found a number of replicas that meets the SLOs only because the generated requests end."""
    sizes = [row["machines"] for row in rows if row["machines"] and not row.get("too_large")]
    if not sizes or not like.is_llm or isinstance(source, Trace) or source.sharing or bounds_waits(like):
        return []
    working = min(sizes) - spare
    if (load := offered_load(source, like.resized(working))) < 1:
        return []
    return [
        f"{counted(working, 'replica')} cannot keep up with this rate (offered load {load:.0%}), so the answer holds "
        "only for a run this short; raise --jobs"
    ]


def warn(messages: Sequence[str]) -> list[str]:
    """Raise each message as a warning of the public function that calls this, and return them as sentences."""
    for message in messages:
        warnings.warn(message, InputWarning, stacklevel=3)
    return [
        f"{message if message.startswith(FAVOUR_FIRST_MACHINES) else message[0].upper() + message[1:]}."
        for message in messages
    ]
