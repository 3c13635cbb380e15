"""Whether a fleet meets some SLOs under one policy. A run stops as soon as so many jobs have missed that it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Event
from typing import Any, NamedTuple

import numpy as np

from jaxsched.api.long_run import Plan, Queues, Signs, run_to_settle, without_limit
from jaxsched.api.setting import shared_width
from jaxsched.dispatch.analysis.load import bounds_waits, is_overloaded, widest_task
from jaxsched.dispatch.analysis.run_length import is_open, is_steady, steady_part
from jaxsched.dispatch.analysis.totals import Counts, Totals
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.checks import TooManyJobs
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.operations import CAUSES
from jaxsched.dispatch.model.slo import ENERGY_UNITS, Slo
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.simulate import simulate
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.report.results import Row
from jaxsched.report.summary import HOUR, KILOWATT_HOUR, mean_metrics, time_quantile

MEASURES = ("response", "wait", "ttft", "tpot")
CHECKING_STREAMS = 16  # at most, in a run that only confirms that a fleet keeps up, or measures its headroom


class _CannotPass(Exception):
    """Ends a run early."""


class Verdict(NamedTuple):
    """On one SLO, for all of a run's jobs or for those that arrive during one outage."""

    is_met: bool
    value: float  # the SLO's own figure


def _worst(slo: Slo, verdicts: Sequence[Verdict]) -> float:
    return float((np.fmin if slo.measure == "success" else np.fmax).reduce([one.value for one in verdicts]))


def counting(config: RunConfig, slos: Sequence[Slo]) -> RunConfig:
    """The same run, which also counts the jobs that are within each SLO's time."""
    targets: dict[str, Any] = {
        f"{measure}_targets": tuple(slo.limit for slo in slos if slo.measure == measure) for measure in MEASURES
    }
    return replace(config, **targets, wait_histogram=bool(targets["wait_targets"]))


def _with_faster_clock(fleet: Fleet, load: float) -> Fleet:
    """Divide the times of outages and of the schedule by `load`, so that faster arrivals meet the same events."""
    outages = [
        replace(one, start=one.start / load, duration=one.duration and max(one.duration / load, 1e-6))
        for one in fleet.outages
    ]
    if autoscale := fleet.autoscale:
        schedule = [(seconds / load, machines) for seconds, machines in autoscale.schedule]
        autoscale = replace(autoscale, schedule=schedule, repeat=autoscale.repeat and autoscale.repeat / load)
    return replace(fleet, outages=outages, autoscale=autoscale)


def outage_windows(fleet: Fleet) -> list[tuple[float, float]]:
    """The start and end of each scheduled outage that is not simply the whole run."""
    return sorted({(outage.start, outage.end) for outage in fleet.outages if outage.start or outage.duration})


@dataclass
class Judge:
    """Runs fleets under one policy, whose `seeds` are pooled, and remembers the results."""

    seeds: list[Policy]
    source: Workload | Trace
    slos: Sequence[Slo]
    config: RunConfig  # from `counting`
    stop: Event | None
    fewer_streams: bool = False  # whether a long run may have fewer streams than `config`
    _runs: dict[tuple[str, float], Row | None] = field(default_factory=dict)  # None for a run that was cut short

    @property
    def _counted_slos(self) -> list[Slo]:
        """The SLOs that are judged by counting jobs."""
        return [slo for slo in self.slos if slo.measure not in ENERGY_UNITS]

    def _within(self, slo: Slo, successes: Any, counts: Counts | Totals) -> float:
        """The jobs that are in time for this SLO."""
        if slo.measure == "success":
            return float(np.sum(successes))
        target = getattr(self.config, f"{slo.measure}_targets").index(slo.limit)
        return float(np.asarray(getattr(counts, f"{slo.measure}s_within"))[target].sum())

    def _stop_if_hopeless(self, jobs: int, counts: Counts) -> None:
        """Raise if an SLO would fail even if all the remaining ones of the run's `jobs` were in time."""
        remaining, completing = jobs - int(counts.ended), jobs - int(counts.lost)
        for slo in self._counted_slos:
            measured = int(counts.tpot_jobs or 0) + remaining if slo.measure == "tpot" else completing
            if not slo.is_met(self._within(slo, counts.successes, counts) + remaining, measured, completing, jobs):
                raise _CannotPass

    def _simulate(self, plan: Plan, may_stop: bool = False) -> list[Totals]:
        config = replace(plan.config, width=shared_width(self.seeds, plan.fleet, plan.is_long_run))
        watch = partial(self._stop_if_hopeless, len(self.seeds) * config.streams * plan.counted) if may_stop else None
        return simulate(self.seeds, plan.source, plan.fleet, config, None, self.stop, watch)

    def _run(self, may_stop: bool, plan: Plan) -> tuple[list[Totals], list[Signs]]:
        runs = self._simulate(plan, may_stop)
        return runs, [Signs.worst([Signs.of(totals, plan) for totals in runs])]

    def _judged(self, slo: Slo, runs: list[Totals]) -> Verdict:
        def total(*names: str) -> float:
            return float(sum(totals.sums[name].sum() for totals in runs for name in names))

        jobs, completed = total("jobs"), total("jobs") - total(*CAUSES)
        within = sum(self._within(slo, totals.sums["successes"], totals) for totals in runs)
        is_met = slo.is_met(within, total("tpot_jobs") if slo.measure == "tpot" else completed, completed, jobs)
        if slo.measure == "success":
            return Verdict(is_met, within / jobs)
        # A histogram's estimate can lie just over a target that the exact count meets.
        estimate = float(np.mean([time_quantile(totals, slo.share, slo.measure) for totals in runs]))
        return Verdict(is_met, min(estimate, slo.limit) if is_met else estimate)

    def _keeps_up(self, workload: Workload, fleet: Fleet) -> bool:
        """Whether a fleet also keeps up in the long run, when its own run had a given length or followed a clock.

        If the load ever exceeds its capacity, it must also meet the SLOs in that long run.
        """
        is_long, config = is_open(workload), replace(self.config, streams=CHECKING_STREAMS)
        if workload.generator or (is_long and is_steady(workload, fleet)):
            return True
        checks = [steady_part(workload, fleet)]
        misses_peak = not is_long and workload.jobs < workload.rate * workload.cycle_seconds
        if workload.cycle_amplitude and misses_peak and is_overloaded(workload, fleet, at_peak=True):
            checks.append((workload, fleet))
        for jobs, machines in checks:
            must_pass = is_long or is_overloaded(jobs, machines, at_peak=True)
            run = partial(self._run, must_pass)
            _, runs, (queues,) = run_to_settle(run, jobs, machines, config, fewer_streams=True, always=True)
            misses = must_pass and not all(self._judged(slo, runs).is_met for slo in self._counted_slos)
            if misses or queues is not Queues.BOUNDED:
                return False
        return True

    def _result(self, source: Workload | Trace, fleet: Fleet, config: RunConfig, may_stop: bool) -> Row:
        """The figures that `compare` gives, each SLO's worst figure, and whether the fleet passes."""
        if may_stop and isinstance(source, Workload) and is_overloaded(source, fleet) and not bounds_waits(fleet):
            raise _CannotPass
        run, is_long = partial(self._run, may_stop), is_open(source)
        plan, runs, (queues,) = run_to_settle(run, source, fleet, config, self.fewer_streams, is_long)
        found = mean_metrics([*map(plan.metrics, runs)])
        values = (without_limit(found) if queues is Queues.GROWING and is_long else found).values
        verdicts = {slo: [self._judged(slo, runs)] for slo in self._counted_slos}
        for slo in {*self.slos} - {*self._counted_slos}:
            jobs = plan.counted * (HOUR / runs[0].sums["duration"].mean() if is_long else 1)
            used = values["energy_kwh"] * (KILOWATT_HOUR / jobs if slo.measure == "job_energy" else 1)
            verdicts[slo] = [Verdict(used <= slo.limit, used)]

        def passes() -> bool:
            fits = widest_task(source) <= fleet.slots
            return fits and queues is Queues.BOUNDED and all(one.is_met for some in verdicts.values() for one in some)

        for window in outage_windows(fleet):
            if may_stop and not passes():
                raise _CannotPass
            during = self._simulate(plan._replace(config=replace(plan.config, window=window, recorded=0)))
            for slo in self._counted_slos if during[0].sums["jobs"].any() else ():
                verdicts[slo].append(self._judged(slo, during))
        if passes() and isinstance(source, Workload) and not self._keeps_up(source, fleet):
            queues = Queues.GROWING
        shown = {str(slo): _worst(slo, verdicts[slo]) for slo in self.slos}
        judged = {"passes": passes(), "slo_value": shown[str(self.slos[0])], "slo_values": shown}
        return {**judged, "working_fleet": str(fleet), **values, "queues_grow": queues is Queues.GROWING}

    def run(self, fleet: Fleet, load: float = 1.0, *, to_the_end: bool = False) -> Row | None:
        """The result on exactly this fleet, with jobs arriving `load` times as fast.

        It is None for a run that held too many jobs to simulate or, unless `to_the_end`, that stopped early.
        """
        key = repr(fleet), load
        if key not in self._runs or (to_the_end and self._runs[key] is None):
            source, config = self.source, self.config
            if load != 1:
                source, fleet = source.scaled(load), _with_faster_clock(fleet, load)
                if self.fewer_streams and isinstance(source, Workload) and not is_open(source):
                    config = replace(config, streams=CHECKING_STREAMS)
            try:
                has_failed = {"passes": False} if key in self._runs else {}  # an early stop was final
                self._runs[key] = self._result(source, fleet, config, may_stop=not to_the_end) | has_failed
            except (_CannotPass, TooManyJobs):
                self._runs[key] = None
        return self._runs[key]

    def passes(self, fleet: Fleet, load: float = 1.0) -> bool:
        return bool((self.run(fleet, load) or {}).get("passes"))
