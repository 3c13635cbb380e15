"""Running a generated workload until its queues have settled, or have shown that they never will."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import zip_longest
from typing import NamedTuple, TypeVar

import numpy as np

from jaxsched.dispatch.analysis.growth import has_settled, may_hide_a_rise, mean_response, queues_grow
from jaxsched.dispatch.analysis.load import bounds_waits, is_overloaded
from jaxsched.dispatch.analysis.run_length import (
    Length,
    first_length,
    is_open,
    is_papers_setting,
    is_steady,
    with_settled_start,
)
from jaxsched.dispatch.analysis.totals import Totals
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.machines import per_machine
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.report.summary import HOUR, QUEUED_TIMES, Metrics, metrics_of

USUAL_WORK = 2**26  # streams x jobs x machines, beyond which a run gets fewer streams unless the user set them
TOKEN_COST = 16  # a request to a language model counts as this many jobs
OUTAGE_WORK = 4 * USUAL_WORK  # few random outages fit in a stream, so they need more streams
# A run is cut to each key's streams if its work is over the value x that. 8 are as slow as 16 in vector lanes.
FEWER_STREAMS = {32: 1, 16: 1, 4: 1, 2: 16}
LINEAR = 3.4  # a run four times as long has responses this many times as long, or more, only in a growing queue
LEVEL = 1.1  # a run four times as long has responses at most this many times as long, once they have settled
CRITICAL = 1.5  # at the longest run, a queue that still grows by this factor is too near its limit to count as stable

Found = TypeVar("Found")


class Queues(Enum):
    """The verdict on a policy's queues."""

    BOUNDED = auto()
    GROWING = auto()
    UNSETTLED = auto()  # the longest run was too short to tell


class Plan(NamedTuple):
    """What to simulate."""

    source: Workload | Trace  # a workload's `jobs` include the warm-up
    fleet: Fleet
    config: RunConfig
    is_long_run: bool = False

    @property
    def counted(self) -> int:
        return self.source.jobs - self.config.warm_up

    def metrics(self, totals: Totals) -> Metrics:
        """In the long run, usage is that of an average hour, without the time that the last jobs take to drain."""
        if not self.is_long_run:
            return metrics_of(totals, self.source, self.fleet)
        sums, fleet = dict(totals.sums), self.fleet
        paid = HOUR / (sums["duration"] + sums["drain"])
        if fleet.has_watts:
            idle = sums["machine_seconds"] * per_machine(fleet, "idle_watts").mean()
            sums["energy"] = idle * paid + (sums["energy"] - idle) * HOUR / sums["duration"]
        sums |= {name: sums[name] * paid for name in ("slot_seconds", "machine_seconds", "cost")}
        sums["busy"] = np.minimum(sums["busy"] * HOUR / sums["duration"], sums["slot_seconds"])
        if fleet.is_llm:
            sums["output_tokens"] = sums["output_tokens"] * HOUR / sums["duration"]
        sums |= {"duration": np.full_like(paid, HOUR), "drain": np.zeros_like(paid)}
        return metrics_of(totals._replace(sums=sums), self.source, fleet)


def without_limit(found: Metrics) -> Metrics:
    """The figures with infinite times, for a fleet that cannot keep up."""
    names = found.values.keys() & QUEUED_TIMES
    samples = {name: np.full_like(found.samples[name], np.nan) for name in names}
    return Metrics(found.values | dict.fromkeys(names, np.inf), found.samples | samples)


class Signs(NamedTuple):
    """What one policy's run shows about its queues."""

    response: float  # the mean
    has_settled: bool
    grows: bool
    may_hide_a_rise: bool

    @classmethod
    def of(cls, totals: Totals, plan: Plan) -> "Signs":
        source, fleet = plan.source, plan.fleet
        is_settled = plan.is_long_run and isinstance(source, Workload) and has_settled(source, totals, fleet)
        return cls(mean_response(totals), is_settled, queues_grow(source, totals, fleet), may_hide_a_rise(totals))

    @classmethod
    def worst(cls, seeds: Sequence["Signs"]) -> "Signs":
        responses, settled, growing, unsure = zip(*seeds, strict=True)
        return cls(max(responses), all(settled), any(growing), any(unsure))


def is_long_run(source: Workload | Trace, fleet: Fleet) -> bool:
    """Whether the run's length is chosen to reach the steady state, because the user gave none."""
    return is_open(source) and isinstance(source, Workload) and not is_papers_setting(source, fleet)


def _planned(workload: Workload, fleet: Fleet, length: Length, config: RunConfig, fewer_streams: bool) -> Plan:
    """A long run of this `length`. With `fewer_streams`, a costly one has fewer streams than `config`."""
    streams, work = config.streams, length.jobs * max(fleet.machines, 8) * (TOKEN_COST if fleet.is_llm else 1)
    allowed = OUTAGE_WORK if any(group.mtbf for group in fleet.groups) else USUAL_WORK
    for fewer, multiple in FEWER_STREAMS.items() if fewer_streams else ():
        streams = min(streams, fewer) if streams * work > multiple * allowed else streams
    config = replace(config, streams=streams, warm_up=length.warm_up)
    return Plan(replace(workload, jobs=length.jobs), fleet, config, is_long_run=True)


def _verdict(now: Signs, before: Signs | None, is_bounded: bool, is_longest: bool) -> Queues:
    """Judge a policy's queues from its last two runs."""
    is_level = before is not None and now.response <= LEVEL * before.response
    if now.has_settled and (is_level or is_longest or not now.may_hide_a_rise):
        return Queues.BOUNDED
    before = before or now
    if is_longest:
        grows = now.grows or now.response > CRITICAL * before.response
    else:
        grows = now.response > LINEAR * before.response and not is_bounded
    return Queues.GROWING if grows else Queues.UNSETTLED


def _of_one_run(signs: Sequence[Signs]) -> list[Queues]:
    """The verdicts where no longer run will be made."""
    return [Queues.GROWING if one.grows else Queues.BOUNDED for one in signs]


def run_to_settle(
    run: Callable[[Plan], tuple[Found, Sequence[Signs]]],
    source: Workload | Trace,
    fleet: Fleet,
    config: RunConfig,
    fewer_streams: bool,
    always: bool = False,
) -> tuple[Plan, Found, list[Queues]]:
    """Call `run` with ever longer plans, until each of its policies has settled or is known not to keep up.

    Returns the last plan, its result, and a verdict on each policy. A trace, a workload with `jobs` of
    its own and the paper's setting run once as they are, unless `always`. With `fewer_streams`, long runs have fewer
    streams than `config`.
    """
    is_long = always or is_long_run(source, fleet)
    fleet = with_settled_start(source, fleet)
    if isinstance(source, Trace) or not is_long:
        found, signs = run(plan := Plan(source, fleet, config))
        return plan, found, _of_one_run(signs)
    length, is_bounded = first_length(source, fleet), bounds_waits(fleet)
    before: Sequence[Signs] = ()
    while True:
        found, signs = run(plan := _planned(source, fleet, length, config, fewer_streams))
        if not is_steady(source, fleet) or (is_overloaded(source, fleet) and not is_bounded):
            return plan, found, _of_one_run(signs)
        longer = length.longer()
        verdicts = [_verdict(*pair, is_bounded, not longer) for pair in zip_longest(signs, before)]
        if not longer or Queues.UNSETTLED not in verdicts:
            return plan, found, verdicts
        length, before = longer, signs
