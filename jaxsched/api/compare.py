"""Comparing policies on the same jobs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxsched.api.cautions import cautions, oversized, unfilled, warn
from jaxsched.api.policies import PolicyLike
from jaxsched.api.setting import add_grid_point, describe, identify, named_policies, run_config, shared_width
from jaxsched.dispatch.analysis.bound import success_bound
from jaxsched.dispatch.analysis.load import bounds_waits, check_suited, offered_load, with_defaults
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.metrics import Totals
from jaxsched.dispatch.model.checks import MAX_RECORDS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.simulate import Progress, simulate
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Resampled, Trace
from jaxsched.errors import InputError
from jaxsched.report.ranking import rank
from jaxsched.report.results import ComparisonData, Row
from jaxsched.report.summary import Figures, figures, mean_figures, queues_grow
from jaxsched.report.tables import comparison_text
from jaxsched.report.words import listed
from jaxsched.runtime import devices

if TYPE_CHECKING:
    import pandas as pd

DETAILED_JOBS = 1_000_000  # a longer generated stream is not broken down, so that memory stays flat
OUTCOMES_AT_ONCE = 4_000_000
SAMPLES = 480  # of a fleet that changes, so that an outage of minutes shows in a day
PADDED_JOBS = 2**17  # up to this many, compiling the event engine takes longer than running it


class Comparison(ComparisonData):
    """What `compare` found. `rows` has a dict for each policy, with the keys of `jaxsched compare --json`."""

    def __repr__(self) -> str:
        return comparison_text(self)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the tables as CSV, the settings and versions, plots and an HTML report."""
        from jaxsched.report.output import save_comparison

        save_comparison(self, folder, overwrite)


class _Measured(NamedTuple):
    rows: list[Row]
    samples: dict[str, Figures]
    histograms: dict[str, np.ndarray]
    frames: dict[str, list["pd.DataFrame"]]


def _run(
    named: Mapping[str, list[Policy]],
    source: Workload | Trace | Resampled,
    fleet: Fleet,
    config: RunConfig,
    progress: Progress,
) -> Iterator[Totals]:
    """The totals of each policy's seeds in order, a few at a time so that few recorded jobs are held."""
    policies = [policy for seeds in named.values() for policy in seeds]
    at_once = min(max(OUTCOMES_AT_ONCE // max(config.recorded * source.jobs, 1), 2), 32)
    for first in range(0, len(policies), at_once):
        some = policies[first : first + at_once]

        def report(done: int, total: int, first: int = first, size: int = len(some)) -> None:
            progress(first * total + done * size, len(policies) * total)

        results = simulate(some, source, fleet, config, report)
        while results:
            yield results.pop(0)


def _measure(
    named: Mapping[str, list[Policy]],
    source: Workload | Trace,
    fleet: Fleet,
    config: RunConfig,
    progress: Progress,
    tables: Sequence[str],
) -> _Measured:
    """A row for each policy, still without intervals, and these `tables` of its recorded streams."""
    if tables:
        from jaxsched.report.breakdown import break_down  # it imports pandas, which is slow

        streams = [
            source if isinstance(source, Trace) else source.trace(config.seed, i) for i in range(config.recorded)
        ]
    found, runs = _Measured([], {}, {}, {}), _run(named, source, fleet, config, progress)
    load, bounded = offered_load(source, fleet), bounds_waits(fleet)
    overloaded = 1 <= load < np.inf and not source.sharing  # the load takes no account of a prefix cache
    for name, seeds in named.items():
        each, histogram, growing = [], np.zeros(1), False
        for policy in seeds:
            totals = next(runs)
            each.append(figures(totals, source, fleet))
            histogram = histogram + totals.histogram.sum(axis=0)
            # Waits must confirm an overload if the load is a log's estimate, or counts requests too large to serve.
            certain = overloaded and isinstance(source, Workload) and not each[-1].values.get("too_large")
            growing |= certain or queues_grow(totals, source.jobs, overloaded)
            for kind in tables:
                table = break_down(kind, streams, totals, fleet)
                table.insert(0, "training_seed", policy.seed)
                table.insert(0, "policy", name)
                found.frames.setdefault(kind, []).append(table)
        found.samples[name], found.histograms[name] = mean_figures(each), histogram
        row = identify(name, seeds) | {"machines": fleet.machines, "streams": config.streams, "jobs": source.jobs}
        row |= {"skipped": getattr(source, "skipped", 0), "offered_load": load}
        row |= found.samples[name].values | {"queues_grow": growing and not bounded}
        if seeds[0].seed is not None:
            row["per_seed"] = [{"seed": policy.seed} | one.values for policy, one in zip(seeds, each, strict=True)]
        found.rows.append(row)
    return found


def _check_resamples(resamples: int, source: Workload | Trace, fleet: Fleet) -> None:
    """Resampling shuffles stretches of a log and repeats some, which misleads a fleet that has a clock or a cache."""
    check_number("resamples", resamples, 2, 1000, whole=True)
    if not isinstance(source, Trace):
        raise InputError("--resamples is for a trace; a generated workload's intervals come from --streams")
    if fleet.autoscale or fleet.outages:
        raise InputError(
            "--resamples shuffles the log's hours, so it does not apply to autoscaling or scheduled outages; "
            "compare other days of the log with --window"
        )
    if source.sharing:
        raise InputError(
            "--resamples repeats requests, which a prefix cache would then hold, so it does not apply to a log with "
            "hash_ids; compare other parts of the log with --window"
        )


def _interval_notes(rows: Sequence[Row], is_trace: bool, fleet: Fleet, resamples: int) -> list[str]:
    """What the intervals cover, where that is not simply the chance in the jobs."""
    notes = []
    several, single = ([row["policy"] for row in rows if min(len(row.get("per_seed", ())), 2) == n] for n in (2, 1))
    if resamples:
        notes.append("Intervals come from resampling the log, and do not allow for days unlike those in it.")
    elif is_trace and rows[0]["streams"] > 1:
        drawn = any(group.mtbf for group in fleet.groups) or (fleet.client and fleet.client.jitter)
        chance = "the chance in outages, retries and policies" if drawn else "the policies' own randomness"
        notes.append(f"Every stream replays the same jobs, so intervals show only {chance}.")
    elif is_trace and len(rows) > 1:
        measure = "." if fleet.autoscale or fleet.outages or fleet.is_llm else "; --resamples 50 measures that."
        notes.append(f"The log was replayed once, so small differences may be chance{measure}")
    if several:
        notes.append(f"The intervals of {listed(several)} include the differences between training seeds.")
    if single:
        notes.append(
            f"With one training seed, the figures of {listed(single)} describe one network and not its method; "
            "train with --seeds 4 or more to compare methods."
        )
    return notes


def compare(
    policies: PolicyLike | Sequence[PolicyLike] | None = None,
    workload: Workload | Trace | None = None,
    fleet: Fleet | None = None,
    *,
    streams: int | None = None,
    seed: int = 0,
    random_ties: bool = False,
    estimate_error: float = 0.0,
    resamples: int = 0,
    bound: bool = False,
    records: bool = False,
    breakdown: bool = True,
    chunk: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Comparison:
    """Run policies on the same jobs. With no arguments: every built-in policy on the AIRL paper's setting.

    A policy is a built-in name, a run folder, `FILE.py:NAME`, a `Policy`, a training or a function of the observation.
    `fleet` defaults to one that suits the workload. `seed` fixes every random number, and `random_ties` breaks ties
    between machines at random instead of by their order. Times in the result are seconds.

    `streams` is 64 for a generated workload and 1 for a trace, whose intervals come from `resamples` block-resampled
    copies of it. `estimate_error` is the log deviation of the lengths that policies are told. `records` keeps every
    job, and `breakdown` the first stream's results by type and over time. `chunk`, the streams run at once, changes
    speed and memory only. `device` is `auto`, `cpu` or `gpu`, and `settings["device"]` says where the work ran.
    `bound` adds `success_bound` to each row: a success rate that not even a policy that knew the future could exceed.
    `progress(done, total)` is called as the work goes on.
    """
    source, fleet = with_defaults(workload, fleet)
    check_suited(source, fleet)
    named = named_policies(policies, fleet)
    config = run_config(source, streams, seed=seed, random_ties=random_ties, estimate_error=estimate_error, chunk=chunk)
    if resamples:
        _check_resamples(resamples, source, fleet)
    breakdown = records or (breakdown and (isinstance(source, Trace) or source.jobs <= DETAILED_JOBS))
    if records:
        recorded_jobs = sum(map(len, named.values())) * config.streams * source.jobs
        check_number("policies x streams x jobs to record", recorded_jobs, 1, MAX_RECORDS, whole=True)
    config = replace(config, recorded=config.streams if records else max(config.recorded, breakdown))
    if fleet.needs_events and config.streams * source.jobs <= PADDED_JOBS:
        config = replace(config, width=shared_width(chain(*named.values()), fleet))
    spans_time = source.arrival[-1] > 0 if isinstance(source, Trace) else source.jobs > 1
    changes = bool(spans_time and (fleet.autoscale or fleet.has_outages))
    if changes and breakdown:
        span = source.arrival[-1] if isinstance(source, Trace) else source.jobs / source.rate
        config = replace(config, sample_every=span / SAMPLES)
    tables = ["by_type", "over_time", *["fleet_over_time"] * changes] * breakdown + ["jobs"] * records
    settings, notes = describe(source, fleet, config)
    warned = warn(cautions(named, source, fleet, config))

    def phase(number: int) -> Progress:
        return lambda done, total: progress(done + number * total, total * (1 + bool(resamples))) if progress else None

    with devices.use(device) as placement:
        ceiling = success_bound(source, fleet, streams=config.streams, seed=seed) if bound else None
        found = _measure(named, source, fleet, config, phase(0), tables)
        spread = found.samples
        if resamples and isinstance(source, Trace):
            copies, each_apart = Resampled(source), replace(config, streams=resamples, sections=resamples, recorded=0)
            runs = _run(named, copies, fleet, each_apart, phase(1))
            spread = {name: mean_figures([figures(next(runs), copies, fleet) for _ in named[name]]) for name in named}
    rank(found.rows, spread, resampled=bool(resamples))
    if ceiling is not None:
        for row in found.rows:
            row["success_bound"] = float(ceiling.shares.mean())
            found.samples[row["policy"]].samples["success_bound"] = np.broadcast_to(ceiling.shares, config.streams)
        notes.append(ceiling.note)
        settings["bound_exact"] = ceiling.exact
    for row in found.rows:
        add_grid_point(row, named[row["policy"]])
    notes += _interval_notes(found.rows, isinstance(source, Trace), fleet, resamples)
    warned += warn([*oversized(found.rows), *unfilled(found.rows, source, fleet)])
    if growing := [row["policy"] for row in found.rows if row["queues_grow"]]:
        where = f"under {', '.join(growing)} (offered load {found.rows[0]['offered_load']:.0%})"
        warned += warn([f"queues grow without bound {where}, so response times depend on the length of the run"])
    settings |= {"resamples": resamples, "policies": list(named), "device": str(placement)}
    return Comparison(found.rows, settings, notes, warned, found.samples, found.histograms, found.frames)
