"""Comparing policies at every combination of some settings."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from jaxsched.api.cautions import warn
from jaxsched.api.compare import compare
from jaxsched.api.long_run import is_long_run
from jaxsched.api.policies import Loaded, PolicyLike
from jaxsched.api.setting import describe, how_they_pick, named_policies, run_config
from jaxsched.api.variations import changed_fleet, changed_source, fleet_names, source_names
from jaxsched.dispatch.analysis.load import sized_for
from jaxsched.dispatch.model.checks import TooManyJobs, check_number
from jaxsched.dispatch.model.fleet import Fleet
from jaxsched.dispatch.simulate import Progress
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError, InputWarning
from jaxsched.report.ranking import ranked_without_deadline
from jaxsched.report.results import Row, SweepData
from jaxsched.report.tables import sweep_text
from jaxsched.report.unset_deadline import shown_sweep
from jaxsched.report.words import values_words
from jaxsched.runtime import devices

MAX_POINTS = 1000
RUN_NAMES = ("streams", "seed", "random_ties", "estimate_error")
TRAINING_SHARE = 0.7  # of a trace


class Sweep(SweepData):
    """What `sweep` found. `rows` has a dict for each combination and policy: the values, and then `compare`'s keys."""

    def __repr__(self) -> str:
        return sweep_text(shown_sweep(self))

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the table as CSV, the settings and versions, a plot and an HTML report."""
        from jaxsched.report.output import save_sweep

        save_sweep(self, folder, overwrite)


@dataclass(frozen=True)
class _Agent:
    """The agent to train at each setting. All points of its hyperparameter grid are trained and compared together."""

    name: str
    seeds: int
    hyperparameters: Mapping[str, Any]
    grid: Mapping[str, Sequence[Any]]

    def train(self, source: Workload | Trace, fleet: Fleet, values: Mapping[str, Any]) -> tuple[Any, Workload | Trace]:
        """The trained run, and jobs that it has not seen."""
        from jaxsched.api.train import train_dispatch

        unseen = source
        if isinstance(source, Trace):
            check_number("the number of jobs in a trace to train on", source.jobs, 2, math.inf)
            cut = int(TRAINING_SHARE * source.jobs)
            source, unseen = source.part(0, cut), source.part(cut, source.jobs)
        chosen = {**self.hyperparameters, **({"epochs": values["epochs"]} if "epochs" in values else {})}
        options = {"seed": values["seed"], "estimate_error": values["estimate_error"]}
        run = train_dispatch(
            self.name, source, fleet, seeds=self.seeds, hyperparameters=chosen, grid=self.grid, **options
        )
        return run, unseen


def _hyperparameter_names(agent: str | None, hyperparameters: Mapping[str, Any]) -> list[str]:
    if agent is None:
        return []
    from jaxsched.learn.registry import configure  # Flax and Optax are slow to import

    return list(asdict(configure(agent, "default", hyperparameters)))


def _checked(vary: Mapping[str, Sequence[Any]], known: Sequence[str]) -> dict[str, list[Any]]:
    for name, values in vary.items():
        if name not in known:
            table = name.partition(".")[0]
            choices = [other for other in known if other.startswith(f"{table}.")] or [
                re.sub(r"\..*", ".KEY", other) for other in known
            ]
            raise InputError(
                f"{name!r} cannot be varied here; choose from {', '.join(dict.fromkeys(choices))}, "
                "or with --agent one of its hyperparameters"
            )
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"give {name} a list of values, not {values!r}")
    if any(isinstance(value, str) for value in vary.get("random_ties", ())):
        raise InputError("the values of random_ties are true and false")
    if not vary or {"mix", "io_share"} <= vary.keys():
        raise InputError("vary at least one setting, and not both mix and io_share")
    check_number("the number of combinations", math.prod(map(len, vary.values())), 1, MAX_POINTS, whole=True)
    return {name: [x.item() if hasattr(x, "item") else x for x in values] for name, values in vary.items()}


def _cell(value: Any) -> Any:
    """A value as a table holds it: a fleet or a mix becomes the text of its flag."""
    if isinstance(value, Mapping):
        return values_words(value, ",")
    return value if isinstance(value, int | float | str | None) else str(value)


def _rows(compared: Sequence[Row], point: Mapping[str, Any], names: Sequence[str], agent: _Agent | None) -> list[Row]:
    """A comparison's rows, led by a column for each name. A hyperparameter is None for policies that lack it."""
    rows = [{name: _cell(point.get(name)) for name in names} | row for row in compared]
    for row in rows:
        if agent and agent.grid and row["policy"].startswith(f"{agent.name} {next(iter(agent.grid))}="):
            row["policy"] = agent.name
    return rows


def sweep(
    vary: Mapping[str, Sequence[Any]],
    policies: PolicyLike | Sequence[PolicyLike] | None = None,
    workload: Workload | Trace | None = None,
    fleet: Fleet | None = None,
    *,
    agent: str | None = None,
    seeds: int = 1,
    hyperparameters: Mapping[str, Any] | None = None,
    streams: int | None = None,
    seed: int = 0,
    random_ties: bool = False,
    estimate_error: float = 0.0,
    resamples: int = 0,
    bound: bool = False,
    chunk: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Sweep:
    """Run `compare` at every combination of the values in `vary`, such as `{"rate": [20, 30], "machines": [8, 12]}`.

    The names are those of `compare`'s flags, and a fleet file's keys such as `max_jobs` or `autoscale.target`.
    With an `agent`, `seeds` seeds of it are trained at each combination, its
    `hyperparameters` may be varied too, and the only other policy is `earliest-finish` unless `policies` says more.
    The other arguments are those of `compare`.
    """
    source = workload or Workload()
    of_setting = [*source_names(source), *fleet_names(source), *RUN_NAMES]
    varied = _checked(vary, [*of_setting, *_hyperparameter_names(agent, hyperparameters or {})])
    if agent is None and (seeds != 1 or hyperparameters):
        raise InputError("--seeds and --set are for training, so they need --agent")
    grid = {name: values for name, values in varied.items() if name not in (*of_setting, "epochs")}
    outer = [name for name in varied if name not in grid]
    points = [dict(zip(outer, values, strict=True)) for values in product(*(varied[name] for name in outer))]
    run: dict[str, Any] = dict(zip(RUN_NAMES, (streams, seed, random_ties, estimate_error), strict=True))

    unvaried: dict[str, Any] = {"resamples": resamples, "bound": bound, "chunk": chunk}
    notes: list[str] = []
    fleet = fleet or (source.served_by if isinstance(source, Trace) else None)
    if fleet is None and isinstance(first := changed_source(source, points[0]), Trace):
        fleet = Fleet.of(1)
        if not {"fleet", "machines"} & varied.keys():
            noted, sized = sized_for(first, changed_fleet(fleet, points[0]))
            fleet, notes = Fleet.of(sized.machines), [noted.notes[-1]]
    fleet = fleet or Fleet.of(io=5, compute=5)
    fleets = [changed_fleet(fleet, point) for point in points]  # a bad value is refused before any work
    for point in points:
        run_config(changed_source(source, point), **{name: point.get(name, run[name]) for name in run})

    trainee = _Agent(agent, seeds, hyperparameters or {}, grid) if agent else None
    slowest = max(fleets, key=lambda one: one.needs_events)  # it decides the default policies
    named = named_policies("earliest-finish" if agent and policies is None else policies, slowest, source.graphs)
    loaded = [*map(Loaded, named.values())]
    if trainee and isinstance(source, Trace):
        notes.append(
            f"The agent trains on the first {TRAINING_SHARE:.0%} of the jobs, and all figures are of the rest."
        )
    rows: list[Row] = []
    rows_without_deadline: list[Row] = []
    has_unset_deadline = False  # at any point
    raised: dict[str, list[str]] = {}  # the points at which each warning came
    with devices.use(device) as placement:
        for done, (point, machines) in enumerate(zip(points, fleets, strict=True), 1):
            jobs, at = changed_source(source, point), values_words({name: _cell(x) for name, x in point.items()})
            options = {name: point.get(name, run[name]) for name in run}
            with warnings.catch_warnings(record=True, action="always", category=InputWarning) as caught:
                trained, jobs = trainee.train(jobs, machines, point | options) if trainee else (None, jobs)
                rivals = [trained, *loaded] if trained else loaded
                try:
                    result = compare(rivals, jobs, machines, breakdown=False, **options, **unvaried)
                except TooManyJobs as error:
                    raise TooManyJobs(f"at {at}: {error}") from error
            for one in caught:
                raised.setdefault(str(one.message), []).append(at)
            rows += _rows(result.rows, point, list(varied), trainee)
            rows_without_deadline += _rows(
                ranked_without_deadline(result.rows, result._samples), point, list(varied), trainee
            )
            notes += result.notes
            has_unset_deadline |= "default_deadline" in result.settings["workload"]
            if progress:
                progress(done, len(points))
    warned = warn([text if len(at) >= len(points) else f"at {'; '.join(at)}: {text}" for text, at in raised.items()])
    is_long = "jobs" not in varied and any(is_long_run(source, one) for one in fleets)
    settings = describe(source, fleet, run_config(source, fleet=fleet, **run), is_long)[0] | unvaried
    settings["workload"].pop("default_deadline", None)
    settings["workload"] |= {"default_deadline": True} if has_unset_deadline else {}
    settings |= {"vary": {name: list(map(_cell, values)) for name, values in varied.items()}, "device": str(placement)}
    settings |= {"autoscaled": True} if any(one.autoscale for one in fleets) else {}
    settings |= {"picks": how_they_pick(named)}
    settings |= {"policies": list(dict.fromkeys(row["policy"] for row in rows))}
    settings |= {"agent": agent, "seeds": seeds, "hyperparameters": dict(hyperparameters or {})} if agent else {}
    return Sweep(rows, settings, list(dict.fromkeys(notes)), warned, rows_without_deadline)
