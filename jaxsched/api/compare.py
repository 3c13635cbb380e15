"""Comparing policies on the same jobs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxsched.api.cautions import cautions, oversized, unfilled, warn
from jaxsched.api.long_run import Plan, Queues, Signs, is_long_run, run_to_settle, without_limit
from jaxsched.api.policies import PolicyLike
from jaxsched.api.setting import (
    add_grid_point,
    describe,
    how_they_pick,
    identify,
    named_policies,
    run_config,
    shared_width,
)
from jaxsched.dispatch.analysis.bound import SuccessBound, success_bound
from jaxsched.dispatch.analysis.load import arrival_span, check_suited, offered_load, with_defaults
from jaxsched.dispatch.analysis.totals import Totals
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.checks import MAX_RECORDS, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.policies.policy import Policy
from jaxsched.dispatch.simulate import Progress, simulate
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.jobs import power_of_two
from jaxsched.dispatch.workloads.trace import Resampled, Trace
from jaxsched.errors import InputError
from jaxsched.report.ranking import rank
from jaxsched.report.results import ComparisonData, Row
from jaxsched.report.summary import Metrics, mean_metrics, metrics_of
from jaxsched.report.tables import comparison_text
from jaxsched.report.unset_deadline import deadline_notes, shown_comparison
from jaxsched.report.words import listed
from jaxsched.runtime import devices

if TYPE_CHECKING:
    import pandas as pd

# A long generated stream records every nth job. A prime n does not fall in step with a round-robin policy.
RECORDED_JOBS, STRIDES = 1_000_000, (1, 3, 11, 31, 101)
FIRST_TASKS = 1024  # of the first stream, which are kept for the Gantt chart
OUTCOMES_AT_ONCE = 4_000_000
SAMPLES = 480  # of a fleet that changes, so that an outage of minutes shows in a day
PADDED_JOBS = 2**17  # a run this short compiles for longer than it runs, so its fleet is padded to share code


class Comparison(ComparisonData):
    """What `compare` found. `rows` has a dict for each policy, with the keys of `jaxsched compare --json`."""

    def __repr__(self) -> str:
        return comparison_text(shown_comparison(self))

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the tables as CSV, the settings and versions, plots and an HTML report."""
        from jaxsched.report.output import save_comparison

        save_comparison(self, folder, overwrite)


class _Measured(NamedTuple):
    """The results of one plan. `seeds` and `histograms` are keyed by the policy's name."""

    seeds: dict[str, list[Metrics]]
    histograms: dict[str, np.ndarray]
    frames: dict[str, list["pd.DataFrame"]]  # by the table's name
    ceiling: SuccessBound | None


def _run(
    named: Mapping[str, list[Policy]],
    source: Workload | Trace | Resampled,
    fleet: Fleet,
    config: RunConfig,
    progress: Progress,
) -> Iterator[Totals]:
    """The totals of each policy's seeds in order, a few at a time so that few recorded jobs are held."""
    policies = [policy for seeds in named.values() for policy in seeds]
    at_once = min(max(OUTCOMES_AT_ONCE // max(config.recorded * source.jobs // config.record_every, 1), 2), 32)
    for first in range(0, len(policies), at_once):
        some = policies[first : first + at_once]

        def report(done: int, total: int, first: int = first, size: int = len(some)) -> None:
            progress(first * total + done * size, len(policies) * total)

        results = simulate(some, source, fleet, config, report)
        while results:
            yield results.pop(0)


def _with_tables(plan: Plan, policies: Sequence[Policy], records: bool, breakdown: bool) -> tuple[Plan, list[str]]:
    """The plan that records what the tables need, and their names."""
    source, fleet, config, _ = plan
    if records:
        recorded_jobs = len(policies) * config.streams * source.jobs
        check_number("policies x streams x jobs to record", recorded_jobs, 1, MAX_RECORDS, whole=True)
        config = replace(config, recorded=config.streams)
    elif breakdown and isinstance(source, Workload):
        tasks_each = source.graphs.sizes.max() / 8 + 1 if source.graphs else 1
        stride = next(stride for stride in STRIDES if source.jobs * tasks_each <= stride * RECORDED_JOBS)
        config = replace(config, recorded=1, record_every=stride)
    if fleet.needs_events and config.streams * source.jobs <= PADDED_JOBS:
        config = replace(config, width=shared_width(policies, fleet))
    tables = ["by_type", "over_time"] * (records or breakdown)
    changes = fleet.autoscale or fleet.has_outages or (fleet.client and fleet.client.retries)
    if tables and changes and source.jobs > 1 and (span := arrival_span(source, fleet)) > 0:
        config, tables = replace(config, sample_every=span / SAMPLES), [*tables, "fleet_over_time"]
    if tables and (graphs := source.graphs):
        jobs = graphs.sizes[source.graph].sum() if isinstance(source, Trace) else graphs.sizes.max() * source.jobs
        tasks = min(jobs, MAX_RECORDS) if records else max(graphs.sizes.max(), FIRST_TASKS)
        config, tables = replace(config, recorded_tasks=power_of_two(tasks)), [*tables, "tasks"]
    return plan._replace(config=config), tables + ["jobs"] * records


def _measure(
    named: Mapping[str, list[Policy]], plan: Plan, progress: Progress, tables: Sequence[str], bound: bool
) -> tuple[_Measured, list[Signs]]:
    """Run a plan, and make these `tables` of its recorded streams."""
    source, fleet, config, _ = plan
    ceiling = success_bound(source, fleet, config.streams, config.seed, config.warm_up) if bound else None
    if tables:
        from jaxsched.report.breakdown import break_down  # it imports pandas, which is slow
        from jaxsched.report.task_table import task_table

        streams = [
            source if isinstance(source, Trace) else source.trace(config.seed, stream, every=config.record_every)
            for stream in range(config.recorded)
        ]
    found, signs, runs = _Measured({}, {}, {}, ceiling), [], _run(named, source, fleet, config, progress)
    for name, seeds in named.items():
        own_signs = []
        for policy in seeds:
            totals = next(runs)
            found.seeds.setdefault(name, []).append(plan.metrics(totals))
            found.histograms[name] = found.histograms.get(name, 0.0) + totals.histogram.sum(axis=0)
            own_signs.append(Signs.of(totals, plan))
            for kind in tables:
                table = (
                    task_table(source, totals, config)
                    if kind == "tasks"
                    else break_down(kind, streams, totals, fleet, config)
                )
                table.insert(0, "training_seed", policy.seed)
                table.insert(0, "policy", name)
                found.frames.setdefault(kind, []).append(table)
        signs.append(Signs.worst(own_signs))
    return found, signs


def _row(name: str, seeds: Sequence[Policy], each: Sequence[Metrics], plan: Plan, grows: bool) -> Row:
    """A policy's row, still without intervals. `each` has the figures of its seeds."""
    source, fleet, config, _ = plan
    row = identify(name, seeds) | {"machines": fleet.machines, "streams": config.streams, "jobs": plan.counted}
    row |= {"warm_up": config.warm_up, "skipped": getattr(source, "skipped", 0)}
    row |= {"offered_load": offered_load(source, fleet), **mean_metrics(each).values, "queues_grow": grows}
    if seeds[0].seed is not None:
        row["per_seed"] = [{"seed": policy.seed} | one.values for policy, one in zip(seeds, each, strict=True)]
    return row


def _overloads(rows: Sequence[Row], verdicts: Sequence[Queues], is_long: bool) -> Iterator[str]:
    def where(kind: Queues) -> str:
        names = [row["policy"] for row, queues in zip(rows, verdicts, strict=True) if queues is kind]
        return f"under {', '.join(names)} (offered load {rows[0]['offered_load']:.0%})"

    if Queues.GROWING in verdicts:
        so = "" if is_long else ", and its response times hold only for a run of this length"
        yield f"queues grow without bound {where(Queues.GROWING)}: the fleet cannot keep up{so}"
    if Queues.UNSETTLED in verdicts:
        yield (
            f"the fleet is so near its limit {where(Queues.UNSETTLED)} that queues had not settled in the longest run; "
            "those response times are lower limits"
        )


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

    A workload with no `jobs` of its own runs until it has settled, and its warm-up is left out.
    `streams` is 64 for a generated workload, or fewer for a long one. A trace has 1, and its intervals come from
    `resamples` block-resampled copies of it.
    `estimate_error` is the log deviation of the lengths that policies are told. `records` keeps every
    job, and `breakdown` the first stream's results by type and over time. `chunk`, the streams run at once, changes
    speed and memory only. `device` is `auto`, `cpu` or `gpu`, and `settings["device"]` says where the work ran.
    `bound` adds `success_bound` to each row: a success rate that not even a policy that knew the future could exceed.
    `progress(done, total)` is called as the work goes on.
    """
    source, fleet = with_defaults(workload, fleet)
    check_suited(source, fleet)
    named = named_policies(policies, fleet, source.graphs)
    options: dict[str, Any] = {
        "seed": seed,
        "random_ties": random_ties,
        "estimate_error": estimate_error,
        "chunk": chunk,
    }
    config, is_long = run_config(source, streams, fleet, **options), is_long_run(source, fleet)
    if bound and source.graphs:
        raise InputError("--bound is for jobs of one task and one slot; leave it out, or pass --no-widths")
    if resamples:
        _check_resamples(resamples, source, fleet)
    settings, notes = describe(source, fleet, config, is_long)
    warned = warn(cautions(source, fleet, config, is_long))

    def phase(number: int) -> Progress:
        return lambda done, total: progress(done + number * total, total * (1 + bool(resamples))) if progress else None

    def run(plan: Plan) -> tuple[_Measured, list[Signs]]:
        plan, tables = _with_tables(plan, [*chain(*named.values())], records, breakdown)
        return _measure(named, plan, phase(0), tables, bound)

    with devices.use(device) as placement:
        plan, found, verdicts = run_to_settle(run, source, fleet, config, fewer_streams=streams is None)
        rows, samples = [], {}
        for (name, seeds), queues in zip(named.items(), verdicts, strict=True):
            grows = queues is Queues.GROWING
            each = [without_limit(one) if grows and is_long else one for one in found.seeds[name]]
            rows.append(_row(name, seeds, each, plan, grows))
            samples[name] = mean_metrics(each)
        spread = samples
        if resamples and isinstance(source, Trace):
            copies, each_apart = Resampled(source), replace(config, streams=resamples, sections=resamples, recorded=0)
            runs = _run(named, copies, fleet, each_apart, phase(1))
            spread = {
                name: mean_metrics([metrics_of(next(runs), copies, fleet) for _ in named[name]]) for name in named
            }
    rank(rows, spread, resampled=bool(resamples))
    if ceiling := found.ceiling:
        for row in rows:
            row["success_bound"] = float(ceiling.shares.mean())
            samples[row["policy"]].samples["success_bound"] = np.broadcast_to(ceiling.shares, plan.config.streams)
        notes.append(ceiling.note)
        settings["bound_exact"] = ceiling.exact
    for row in rows:
        add_grid_point(row, named[row["policy"]])
    notes += _interval_notes(rows, isinstance(source, Trace), fleet, resamples)
    notes += deadline_notes(settings)
    warned += warn([*oversized(rows), *(() if is_long else unfilled(rows, source, fleet))])
    warned += warn([*_overloads(rows, verdicts, is_long)])
    settings |= {"streams": plan.config.streams, "resamples": resamples}
    settings |= {"policies": list(named), "picks": how_they_pick(named), "device": str(placement)}
    return Comparison(rows, settings, notes, warned, samples, found.histograms, found.frames)
