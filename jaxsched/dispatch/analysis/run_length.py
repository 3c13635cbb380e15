"""How long a generated workload must run to show its long run, as far as that can be told before running it."""

import math
from dataclasses import replace
from typing import NamedTuple

from jaxsched.dispatch.analysis.load import at_a_rate, filling_seconds, fleet_seconds, least_load, usual_seconds
from jaxsched.dispatch.model.checks import MAX_JOBS
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.workloads.generated import LENGTHS, DefaultJobs, Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError

LEAST_WARM_UP = 2000  # jobs
COUNTED = 4  # jobs are counted for each one of the warm-up,
AMPLE = 2**17  # but no more than this many, or than the warm-up has, unless machines fail at random
MEMORY = 5  # the warm-up lasts this many of the slowest thing that the fleet remembers: a job, a burst, a repair
FILLINGS = 3  # and this many of the time in which batches of requests approach their size
OUTAGES_SEEN = 20  # in a stream, on average
LONGEST = 2**22  # jobs in a stream, unless a cycle or a schedule needs more
PAPERS_MOST_RATE = 40


class Length(NamedTuple):
    """The jobs of a stream."""

    warm_up: int  # the first ones, which are not counted
    counted: int

    @property
    def jobs(self) -> int:
        return self.warm_up + self.counted

    def longer(self) -> "Length | None":
        """The next length to try, or None after the longest."""
        return Length(4 * self.warm_up, 4 * self.counted) if 2 * self.jobs <= LONGEST else None


def is_papers_setting(workload: Workload, fleet: Fleet) -> bool:
    """Whether these are the AIRL paper's jobs and its ten machines, at any of the rates and mixes near its own."""
    io = fleet.groups[0].count
    jobs = Workload(workload.rate, workload.jobs, workload.mix, workload.deadline)
    is_like = workload == jobs and workload.types == ["io", "compute"] and workload.rate <= PAPERS_MOST_RATE
    return is_like and io <= 10 and fleet == Fleet.of(io=io, compute=10 - io)


def is_open(source: Workload | Trace) -> bool:
    """Whether the jobs are generated, and their number was not given."""
    return isinstance(source.jobs, DefaultJobs)


def is_steady(workload: Workload, fleet: Fleet) -> bool:
    """Whether nothing in the run follows a clock."""
    has_changes = any(outage.start or outage.duration for outage in fleet.outages)
    return not (workload.cycle_amplitude or has_changes or (fleet.autoscale and fleet.autoscale.schedule))


def at_mean_rate(workload: Workload) -> Workload:
    return replace(workload, cycle_amplitude=0.0, cycle_seconds=Workload.cycle_seconds)


def steady_part(workload: Workload, fleet: Fleet) -> tuple[Workload, Fleet]:
    """The mean rate, on the fleet as it is once all outages have come."""
    lasting = [replace(outage, start=0) for outage in fleet.outages if not outage.duration]
    rules = fleet.autoscale
    rules = replace(rules, schedule=(), repeat=None) if rules and rules.target else None
    return at_mean_rate(workload), replace(fleet, outages=lasting, autoscale=rules)


def _memory_seconds(workload: Workload, fleet: Fleet) -> float:
    """The longest time for which the fleet feels something that has happened to it, queues aside."""
    cv = LENGTHS[workload.lengths].cv if workload.length_cv is None else workload.length_cv
    # A request's usual time is that in a full batch, which already errs on the long side.
    seconds = [usual_seconds(workload, fleet) * (0.5 if workload.has_tokens else 2 + cv**2)]
    seconds += [(workload.burst_jobs or 0) / workload.rate, workload.prefixes / workload.rate]
    seconds += [min(group.mtbf, group.mttr) for group in fleet.groups if group.mtbf and group.mttr]
    if (rules := fleet.autoscale) and rules.target:
        seconds.append(rules.stabilization + rules.period + rules.startup)
    return max(seconds)


def _whole_rounds(jobs: int, seconds: float | None, rate: float) -> int:
    """The fewest jobs, from `jobs` up, that fill whole rounds of this many `seconds`."""
    one = max(round(seconds * rate), 1) if seconds else 1
    return one * math.ceil(jobs / one)


def first_length(workload: Workload, fleet: Fleet) -> Length:
    """Long enough for all but queues near their limit to settle. It has whole cycles, and all that is scheduled."""
    least = max(LEAST_WARM_UP, MEMORY * (workload.concurrency or 0))
    filling = filling_seconds(workload, fleet) if workload.has_tokens and not workload.concurrency else 0
    workload = at_a_rate(workload, fleet)
    rate, rules = workload.rate, fleet.autoscale
    settling = max(MEMORY * _memory_seconds(workload, fleet), FILLINGS * filling)
    failures = sum(group.count / (group.mtbf + group.mttr) for group in fleet.groups if group.mtbf and group.mttr)
    wanted = max(least, rate * settling, rate * OUTAGES_SEEN / failures / COUNTED if failures else 0)
    warm_up = math.ceil(min(wanted, max(LONGEST / (1 + COUNTED), rate * usual_seconds(workload, fleet) * MEMORY)))
    counted = COUNTED * warm_up if failures else min(COUNTED * warm_up, max(warm_up, AMPLE))

    moments = [moment for one in fleet.outages for moment in (one.start, one.end) if moment < math.inf]
    moments += [moment for moment, _ in rules.schedule[1:]] if rules and not rules.repeat else []
    if any(moments):  # the counted jobs begin well before the first change, and go on after the last
        first = 0 if any(not one.start and one.duration for one in fleet.outages) else min(filter(None, moments))
        warm_up, counted = min(warm_up, int(rate * first / 2)), counted + math.ceil(1.25 * rate * max(moments))
    rounds = [workload.cycle_seconds * bool(workload.cycle_amplitude), rules and rules.repeat or 0]
    length = Length(warm_up, _whole_rounds(counted, max(rounds), rate))
    if length.jobs > MAX_JOBS:
        raise InputError(
            f"the long run of this workload takes {length.jobs:,} jobs, over the limit of {MAX_JOBS:,} in a stream; "
            "shorten its cycle or the fleet's schedule, or run a part of it with --jobs"
        )
    return length


def with_settled_start(source: Workload | Trace, fleet: Fleet) -> Fleet:
    """The fleet whose autoscaler starts with the machines that its target asks for, unless `initial` is given.

    For a log, that is by the load of its first minutes: as long as the autoscaler remembers.
    """
    if not (rules := fleet.autoscale) or not rules.target or rules.initial is not None:
        return fleet
    whole = replace(fleet, autoscale=None, outages=())
    if isinstance(source, Trace):
        seconds = max(min(rules.stabilization, source.arrival[-1]), rules.period)
        load = float(fleet_seconds(source.window(0, seconds), whole).sum() / seconds)
    else:
        load = least_load(at_a_rate(source, fleet), whole)
    needed = math.ceil(load * fleet.machines * fleet.full_utilization / rules.target - 1e-9)
    initial = min(max(needed, rules.min_machines, 1), fleet.machines)
    return replace(fleet, autoscale=replace(rules, initial=initial))
