"""Whether a fleet meets some SLOs under one policy. A run stops as soon as so many jobs have missed that it cannot."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from threading import Event
from typing import Any

import numpy as np

from jaxsched.api.setting import shared_width
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.metrics import Counts, Totals
from jaxsched.dispatch.model.checks import TooManyJobs
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.operations import CAUSES
from jaxsched.dispatch.model.slo import ENERGY_UNITS, Slo
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.simulate import simulate
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.report.results import Row
from jaxsched.report.summary import KILOWATT_HOUR, figures, mean_figures, time_quantile

MEASURES = ("response", "wait", "ttft", "tpot")


class _CannotPass(Exception):
    """Ends a run early."""


def counting(config: RunConfig, slos: Sequence[Slo]) -> RunConfig:
    """The same run, which also counts the jobs that are within each SLO's time."""
    targets: dict[str, Any] = {
        f"{measure}_targets": tuple(slo.limit for slo in slos if slo.measure == measure) for measure in MEASURES
    }
    return replace(config, **targets, wait_histogram=bool(targets["wait_targets"]))


def _hastened(fleet: Fleet, load: float) -> Fleet:
    """For jobs that arrive `load` times as fast: the fleet whose outages and schedule still meet the same jobs."""
    outages = [
        replace(one, start=one.start / load, duration=one.duration and max(one.duration / load, 1e-6))
        for one in fleet.outages
    ]
    if autoscale := fleet.autoscale:
        schedule = [(seconds / load, machines) for seconds, machines in autoscale.schedule]
        autoscale = replace(autoscale, schedule=schedule, repeat=autoscale.repeat and autoscale.repeat / load)
    return replace(fleet, outages=outages, autoscale=autoscale)


@dataclass
class Judge:
    """Runs fleets under one policy, whose `seeds` are pooled, and remembers the results."""

    seeds: list[Policy]
    source: Workload | Trace
    slos: Sequence[Slo]
    config: RunConfig  # from `counting`
    stop: Event | None
    _runs: dict[tuple[str, float], Row | None] = field(default_factory=dict)  # None for a run that was cut short

    @property
    def jobs(self) -> int:
        """In a whole run, over all seeds and streams."""
        return len(self.seeds) * self.config.streams * self.source.jobs

    @property
    def _of_jobs(self) -> list[Slo]:
        """The SLOs that are judged by counting jobs."""
        return [slo for slo in self.slos if slo.measure not in ENERGY_UNITS]

    def _within(self, slo: Slo, successes: Any, counts: Counts | Totals) -> float:
        """The jobs that are in time for this SLO."""
        if slo.measure == "success":
            return float(np.sum(successes))
        target = getattr(self.config, f"{slo.measure}_targets").index(slo.limit)
        return float(np.asarray(getattr(counts, f"{slo.measure}s_within"))[target].sum())

    def _give_up_if_lost(self, counts: Counts) -> None:
        """Raise if an SLO would fail even with every remaining job in time."""
        remaining, completing = self.jobs - int(counts.ended), self.jobs - int(counts.lost)
        for slo in self._of_jobs:
            measured = int(counts.tpot_jobs or 0) + remaining if slo.measure == "tpot" else completing
            if not slo.is_met(self._within(slo, counts.successes, counts) + remaining, measured, completing, self.jobs):
                raise _CannotPass

    def _verdict(self, runs: list[Totals], fleet: Fleet) -> Row:
        """The figures that `compare` gives, each SLO's own figure, and whether the counts of jobs meet them all."""
        values = mean_figures([figures(totals, self.source, fleet) for totals in runs]).values
        completed = self.jobs - sum(totals.sums[cause].sum() for totals in runs for cause in CAUSES)
        met, shown = [], {}
        for slo in self.slos:
            if slo.measure in ENERGY_UNITS:
                for_a_job = KILOWATT_HOUR / self.source.jobs if slo.measure == "job_energy" else 1
                shown[str(slo)] = values["energy_kwh"] * for_a_job
                met.append(shown[str(slo)] <= slo.limit)
                continue
            within = sum(self._within(slo, totals.sums["successes"], totals) for totals in runs)
            measured = sum(totals.sums["tpot_jobs"].sum() for totals in runs) if slo.measure == "tpot" else completed
            met.append(slo.is_met(within, measured, completed, self.jobs))
            if slo.measure == "success":
                shown[str(slo)] = values["success_rate"]
            else:
                # A histogram's estimate can lie just over a target that the exact count meets.
                estimate = float(np.mean([time_quantile(totals, slo.share, slo.measure) for totals in runs]))
                shown[str(slo)] = min(estimate, slo.limit) if met[-1] else estimate
        judged = {"passes": all(met), "slo_value": shown[str(self.slos[0])], "slo_values": shown}
        return {**judged, "working_fleet": str(fleet), **values}

    def run(self, fleet: Fleet, load: float = 1.0, *, to_the_end: bool = False) -> Row | None:
        """The result on exactly this fleet, with jobs arriving `load` times as fast.

        It is None for a run that held too many jobs to simulate or, unless `to_the_end`, that stopped early.
        """
        key = repr(fleet), load
        if key not in self._runs or (to_the_end and self._runs[key] is None):
            width = shared_width(self.seeds, fleet)
            source, fleet = (self.source, fleet) if load == 1 else (self.source.scaled(load), _hastened(fleet, load))
            watch = None if to_the_end else self._give_up_if_lost
            try:
                runs = simulate(self.seeds, source, fleet, replace(self.config, width=width), None, self.stop, watch)
                self._runs[key] = self._verdict(runs, fleet)
            except (_CannotPass, TooManyJobs):
                self._runs[key] = None
        return self._runs[key]

    def passes(self, fleet: Fleet, load: float = 1.0) -> bool:
        return bool((self.run(fleet, load) or {}).get("passes"))
