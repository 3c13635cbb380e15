"""The smallest fleet that meets some SLOs, and the cheapest way to autoscale it, for each policy."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from jaxsched.api.cautions import cautions, oversized, unfilled, warn
from jaxsched.api.compare import Comparison, compare
from jaxsched.api.judge import Judge, counting, outage_windows
from jaxsched.api.policies import Loaded, PolicyLike
from jaxsched.api.setting import describe, identify, named_policies, run_config, shared_width
from jaxsched.api.size_checks import check_request, check_timeouts, empty_slos, why_hopeless
from jaxsched.api.size_search import Search, Spare, probes, with_spares
from jaxsched.api.target_search import TargetSearch, with_target
from jaxsched.dispatch.analysis.load import (
    DEFAULT_LOAD,
    bounds_waits,
    is_overloaded,
    offered_load,
    widest_task,
)
from jaxsched.dispatch.analysis.run_length import is_open
from jaxsched.dispatch.analysis.size_bounds import size_bound
from jaxsched.dispatch.model.checks import MAX_MACHINES, MAX_SLOT_TABLE, TooManyJobs, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.model.slo import ENERGY_UNITS, parse_slos
from jaxsched.dispatch.simulate import STREAMS_PER_CORE, Progress
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError, counted
from jaxsched.report.results import Row, SizingData
from jaxsched.report.sizing_tables import sizing_text
from jaxsched.report.summary import CACHE_FIGURES, COUNTS, METRICS, RESOURCES, TOKEN_METRICS, TOKEN_RATES, task_metrics
from jaxsched.report.unset_deadline import deadline_notes
from jaxsched.report.words import listed
from jaxsched.runtime import devices

DEFAULT_MOST = 1024
SCAN_BUDGET = 4e9  # jobs x machines, summed over the sizes, that a policy gets before the search may give up on it
SMALL_FLEET = 64  # beyond this size, one more machine hardly changes the proportions of a fleet's groups
EVENT_COST = 100  # a job on the event engine takes about this many times its share of that budget


class Sizing(SizingData):
    """What `size` found. `rows` has a dict for each policy, with the keys of `jaxsched size --json`."""

    def __repr__(self) -> str:
        return sizing_text(self)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the answer and every size tried as CSV, the settings and versions, plots and an HTML report."""
        from jaxsched.report.output import save_sizing

        save_sizing(self, folder, overwrite)


def _fewest_that_keep_up(source: Workload | Trace, like: Fleet, most: int) -> int:
    """Every smaller fleet is overloaded. One that sheds load may pass all the same."""
    if isinstance(source, Trace) or bounds_waits(like):
        return 1
    fixed = replace(like, autoscale=None)
    return 1 + bisect_left(range(1, most + 1), True, key=lambda size: not is_overloaded(source, fixed.resized(size)))


def _figure_names(fleet: Fleet, source: Workload | Trace) -> list[str]:
    """The figures that a run on this fleet gives."""
    resources = [name for name in RESOURCES if name != "energy_kwh" or fleet.has_watts]
    of_tokens = [*TOKEN_METRICS, *TOKEN_RATES, *CACHE_FIGURES] if fleet.is_llm else []
    return [
        "slo_value",
        "slo_values",
        "working_fleet",
        "queues_grow",
        *METRICS,
        *COUNTS,
        *resources,
        *of_tokens,
        *task_metrics(source),
    ]


@dataclass(frozen=True)
class _Range:
    """The sizes that a search may try."""

    first: int
    most: int
    every_size: bool
    jobs: int  # in a run, over all streams
    is_long: bool  # Long runs are dear, and even out the chance by which more machines of one kind could do worse.

    def _last_scanned(self, search: Search) -> int:
        """The size up to which the search tries every one: as far as the budget goes, and at least 4 x `first`."""
        budget = SCAN_BUDGET / (EVENT_COST if search.like.needs_events else 1)
        compiles_once = shared_width(search.judge.seeds, search.like) is not None
        affordable = math.isqrt(int(2 * budget / self.jobs / len(search.judge.seeds))) if compiles_once else 0
        return self.most if self.every_size else min(max(affordable, 4 * self.first, SMALL_FLEET), self.most)

    def smallest(self, search: Search) -> Row:
        """The smallest fleet that passes and its figures, or a note on the sizes that were tried."""
        if self.is_long and not self.every_size:
            last = self.most
            machines = search.bisected(self.first, SMALL_FLEET if len(search.like.groups) > 1 else 0, self.most)
        else:
            last = self._last_scanned(search)
            machines = search.smallest(self.first, last, self.most)
        if machines is None:
            note = f"no fleet of up to {last:,} machines passes"
            larger = listed([f"{size:,}" for size in probes(last, self.most)], "or")
            return {"note": f"{note}, nor does one of {larger}" if larger else note}
        fleet, figures = search.like.resized(machines), search.figures(machines)
        below = search.figures(machines - 1) if machines > search.least else {}
        return {
            **{"machines": machines, "fleet": str(fleet), "price": fleet.price, "headroom": search.headroom(machines)},
            **{name: figures[name] for name in _figure_names(fleet, search.judge.source)},
            "one_below": below if "slo_value" in below else None,
        }


def _cheapest_target(search: TargetSearch, every_target: bool) -> Row:
    fleet, target = search.fleet, search.cheapest(every_target)
    if target is None:
        return {"note": f"no target passes with at most {counted(fleet.machines, 'machine')}"}
    figures, above = search.figures(target), [*map(search.figures, search.above(target)[:1])]
    return {
        **{"target": target, "machines": fleet.machines, "fleet": str(fleet)},
        **{name: figures[name] for name in _figure_names(fleet, search.judge.source)},
        "one_above": above[0] if above and "slo_value" in above[0] else None,
    }


def _fleet_of(row: Row, like: Fleet) -> Fleet:
    """The fleet of a policy's row, or of its `autoscaled` part."""
    if "target" not in row:
        return replace(like, autoscale=None).resized(row["machines"])
    return with_target(like, row["target"]) if row["target"] else like.resized(row["machines"])


def size(
    slo: str | Sequence[str],
    policies: PolicyLike | Sequence[PolicyLike] | None = None,
    workload: Workload | Trace | None = None,
    fleet: Fleet | None = None,
    *,
    spare: Spare = 0,
    max_machines: int = DEFAULT_MOST,
    every_size: bool = False,
    streams: int | None = None,
    seed: int = 0,
    random_ties: bool = False,
    estimate_error: float = 0.0,
    device: str = "auto",
    progress: Progress | None = None,
) -> Sizing:
    """For each policy, the fewest machines in the proportions of `fleet` that meet every SLO.

    `slo` is one text or a list: `success=0.99`, a quantile of response in seconds such as `p99=2.5`, or one of waiting
    such as `wait.p95=0.1`. They must hold with any `spare` machines down, or any one zone with `spare="zone"`, and
    also for the jobs that arrive during each scheduled outage. The fleet must keep up, however few jobs are run.
    With `every_size`, all sizes are tried in turn. Without it the long run is bisected (on unlike machines, past 64),
    and a policy that fails on large fleets is tried only at doubling sizes up to `max_machines`, as its row's `note`
    then says. The other arguments are those of `compare`, which gives the same figures.
    On an llm fleet, `ttft.p99=0.5` limits the time to the first token and `tpot.p99=50ms` that for each later one.

    If `fleet` has an autoscaler, each row is of the smallest fixed fleet, and its key `autoscaled` has the cheapest
    target that meets the SLOs on `fleet` itself. A schedule without a target is scaled to its smallest size instead.
    """
    slos, source = parse_slos(slo), workload or Workload()
    like = fleet or (source.served_by or Fleet.of(1) if isinstance(source, Trace) else Fleet.of(io=5, compute=5))
    named = named_policies(policies, like, source.graphs)
    check_number("max_machines", max_machines, 1, MAX_MACHINES, whole=True)
    most = max_machines if like.is_llm else min(max_machines, MAX_SLOT_TABLE // like.most_slots)
    check_request(slos, source, like, spare, most)
    for name, seeds in named.items():
        if seeds[0].machines is not None:
            raise InputError(
                f"{name} is a network for exactly {seeds[0].machines} machines, so it cannot size a fleet; a scorer can"
            )
    options: dict[str, Any] = {"seed": seed, "random_ties": random_ties, "estimate_error": estimate_error}
    config, stop = counting(run_config(source, streams, like, **options), slos), Event()
    is_long = is_open(source)
    settings, notes = describe(source, like, config, is_long)
    warned = warn([*cautions(source, like, config, is_long), *empty_slos(slos, like)])
    judges = {name: Judge(seeds, source, slos, config, stop, streams is None) for name, seeds in named.items()}
    searches = {name: Search(judge, replace(like, autoscale=None), spare) for name, judge in judges.items()}
    follows_target = bool(like.autoscale and like.autoscale.target)
    target_searches = {name: TargetSearch(judge, like) for name, judge in judges.items() if follows_target}

    rows: list[Row] = []
    blank = dict.fromkeys(("machines", "fleet", "price", "headroom", *_figure_names(like, source), "one_below", "note"))
    blank_autoscaled = dict.fromkeys(("target", "machines", "fleet", *_figure_names(like, source), "note"))
    with devices.use(device) as placement, devices.cpu_if_narrow(config.streams, STREAMS_PER_CORE):
        of_jobs = [one for one in slos if one.measure not in ENERGY_UNITS]
        bounds = {one: size_bound(source, like, one, config, most, is_long) for one in of_jobs}
        fitting = bisect_left(range(1, most + 1), widest_task(source), key=lambda size: like.resized(size).slots) + 1
        working = max(
            fitting, _fewest_that_keep_up(source, like, most), *(bound.fewest_machines for bound in bounds.values())
        )
        sizes = _Range(with_spares(working, like, spare), most, every_size, config.streams * source.jobs, is_long)
        if not (hopeless := why_hopeless(bounds)):
            check_timeouts(slos, source, like)
        if fitting > most:
            hopeless = f"no fleet of up to {most:,} machines has the {widest_task(source):,} slots of the widest task"
        elif fitting > 1:
            notes.append(f"The widest task needs {counted(fitting, 'machine')}, so no smaller fleet counts as passing.")

        def autoscaled(name: str) -> Row:
            if follows_target:
                return _cheapest_target(target_searches[name], every_size)
            return sizes.smallest(Search(judges[name], like, spare))

        def answer(name: str) -> Row:
            row = blank | ({"note": hopeless} if hopeless else sizes.smallest(searches[name]))
            if like.autoscale:
                row["autoscaled"] = blank_autoscaled | ({"note": hopeless} if hopeless else autoscaled(name))
            return row

        for name, found in zip(named, devices.map_blocks(answer, named, stop), strict=True):
            rows.append(identify(name, named[name]) | found)
            if progress:
                progress(len(rows), len(named))
    for judge in judges.values():
        judge.stop = None  # the searches have set it, and saving runs more
    warned += warn([*oversized(rows), *(unfilled(rows, source, like) if isinstance(source, Trace) else ())])
    if any("nor does" in (row["note"] or "") for row in rows):
        notes.append("Where no fleet passes, not every large size was tried; --every-size tries them all.")
    if outage_windows(like):
        notes.append("Each SLO is also judged on the jobs that arrive during an outage; its worst figure is shown.")
    if spare and like.needs_events:
        notes.append("The machines that are down are missing from the start, so no job fails with them.")

    def tried(in_full: list[str]) -> dict[str, list[Row]]:
        found: dict[str, list[Row]] = {"sizes_tried": []} | ({"targets_tried": []} if follows_target else {})
        with devices.use(device):
            for row in rows:
                name, whole = row["policy"], row["policy"] in in_full
                own = {"sizes_tried": searches[name].sizes_tried(row["machines"] if whole else None, most)}
                if follows_target:
                    answer = row["autoscaled"]["target"] if whole else None
                    own["targets_tried"] = target_searches[name].targets_tried(answer)
                for table, more in own.items():
                    found[table] += [{"policy": name, **one} for one in more]
        return found

    def comparison_on(chosen: Row) -> Comparison:
        usual = int(min(offered_load(source, like) * like.machines / DEFAULT_LOAD + 1, most))
        shown = _fleet_of(chosen, like) if chosen["machines"] else like if like.autoscale else like.resized(usual)
        run = partial(compare, workload=source, fleet=shown, streams=streams, device=device, **options)
        with warnings.catch_warnings(action="ignore"):  # the page repeats them
            try:
                return run(policies=[*map(Loaded, named.values())])
            except TooManyJobs:  # under a policy that needs a larger fleet
                return run(policies=Loaded(named[chosen["policy"]]))

    settings |= {"slo": ", ".join(map(str, slos)), "spare": spare, "max_machines": max_machines}
    settings |= {"every_size": every_size, "policies": list(named), "device": str(placement)}
    notes += deadline_notes(settings)
    return Sizing(rows, settings, notes, warned, partial(_fleet_of, like=like), tried, comparison_on)
