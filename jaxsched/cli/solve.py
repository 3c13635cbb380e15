"""`jaxsched solve`: batch instances from files."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxsched.cli.flags import (
    FormatName,
    Json,
    NoHeader,
    Overwrite,
    Pattern,
    Seed,
    Where,
)
from jaxsched.cli.node_mix import NodeTypes, NodeWhere, Zones, is_node_mix, solve_node_mix
from jaxsched.cli.output import note, print_json, progress
from jaxsched.errors import InputError

if TYPE_CHECKING:
    from jaxsched.batch.registry import Algorithm
    from jaxsched.formats.instances import NamedInstance

FILES_HELP = "Tables of tasks, benchmark instances, or Kubernetes' objects as JSON or YAML."
PROBLEM_HELP = "makespan, unrelated-makespan, load-balance, bin-packing, unrelated-balance or vector-packing."
ALGORITHM_HELP = "best (the anytime solver), auto (a trained selector picks), all (the pool), or a name such as lpt."
CAPACITY_HELP = "The most that a node may hold. In vector packing, for each resource's column: cpu=96,memory=384Gi."
COLUMN_HELP = "The column of sizes, repeated for each unrelated node; or name=NAME, or count=NAME."
NAMES_HELP = (
    "The tasks to place, one on a line or from pytest --collect-only -q. One that FILE lacks gets the mean size."
)
OWN_HELP = "An Algorithm of your own, or a list of them, for --algorithm and --selector to choose from. Repeatable."
TIME_HELP = "For best on each instance. Without it best does a fixed amount of work, and always gives the same answer."
INFEASIBLE = 1  # the exit status


def solve(
    files: Annotated[list[Path], typer.Argument(help=FILES_HELP, metavar="FILE...")],
    problem: Annotated[str | None, typer.Option(help=PROBLEM_HELP)] = None,
    algorithm: Annotated[str, typer.Option(help=ALGORITHM_HELP)] = "best",
    time_limit: Annotated[float | None, typer.Option(metavar="SECONDS", help=TIME_HELP)] = None,
    nodes: Annotated[int | None, typer.Option(min=1, help="Number of nodes; in bin packing, the most bins.")] = None,
    capacity: Annotated[str | None, typer.Option(metavar="AMOUNT", help=CAPACITY_HELP)] = None,
    node_types: NodeTypes = None,
    node_where: NodeWhere = None,
    zones: Zones = None,
    column: Annotated[list[str] | None, typer.Option(metavar="NAME", help=COLUMN_HELP)] = None,
    names: Annotated[Path | None, typer.Option(metavar="FILE", help=NAMES_HELP)] = None,
    where: Where = None,
    no_header: NoHeader = False,
    format: FormatName = None,
    pattern: Pattern = None,
    subsystems: Annotated[int, typer.Option(min=1, help="Split tasks and nodes, and solve each part alone.")] = 1,
    weights: Annotated[
        str | None, typer.Option(metavar="QUALITY,WORK", help="Weights of objective and work in the cost [1,0.001].")
    ] = None,
    selector: Annotated[Path | None, typer.Option(help="A run folder to use for auto, not the shipped one.")] = None,
    own: Annotated[list[str] | None, typer.Option("--add-algorithm", metavar="FILE.py:NAME", help=OWN_HELP)] = None,
    seed: Seed = 0,
    out: Annotated[Path | None, typer.Option(help="Folder for assignments, lists of names and a report.")] = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Place tasks on nodes, and say how far from optimal the answer can be."""
    from jaxsched.formats.tables import TableOptions

    options = TableOptions(format, pattern, not no_header, where or ())
    if node_types or is_node_mix(files, problem):
        from jaxsched.formats.clusters import ClusterFiles

        if (problem or "vector-packing").lower() != "vector-packing" or algorithm.lower() != "best":
            raise InputError("pods are placed on nodes by best, as vector-packing; leave out --problem and --algorithm")
        if names or weights or selector or own or subsystems > 1:
            raise InputError("--names, --weights, --selector, --add-algorithm and --subsystems are not for a cluster")
        cluster = ClusterFiles(
            files, node_types, capacity, nodes, [zones or ""], node_where or (), column or (), options
        )
        raise typer.Exit(0 if solve_node_mix(cluster, time_limit, seed, out, overwrite, as_json) else INFEASIBLE)
    if problem is None:
        raise InputError(f"pass --node-types, or --problem with one of {PROBLEM_HELP[:-1]}")
    if zones or node_where:
        raise InputError("--zones and --node-where are for --node-types; pass that too")
    added = _own_algorithms(own) if own else {}
    problem, algorithm = problem.lower(), algorithm if algorithm in added else algorithm.lower()
    if selector and algorithm != "auto":
        raise InputError("--selector is for --algorithm auto; pass that too")
    if weights and algorithm not in ("auto", "all"):
        raise InputError("--weights is for --algorithm auto or all; pass one of them too")
    if subsystems > 1 and algorithm in ("best", "auto"):
        raise InputError("--subsystems needs an algorithm of the pool; pass --algorithm NAME or all")
    if added and algorithm == "best":
        raise InputError("--add-algorithm is for --algorithm auto, all or its name; pass one of them too")
    from jaxsched.batch.solve import Solver
    from jaxsched.formats.instances import describe_instances, read_named_instances
    from jaxsched.formats.opening import keeping_warnings
    from jaxsched.formats.task_names import with_names
    from jaxsched.report import batch as report
    from jaxsched.runtime.files import one_result, refuse_inputs

    instances = []
    with keeping_warnings() as notes:
        for path in files:
            found = read_named_instances(path, problem, nodes, capacity, column, options)
            descriptions = [describe_instances(found)]
            if names:
                found = [with_names(named, names, nodes) for named in found]
                descriptions += [named.description for named in found]
            note(description := " ".join(descriptions))
            notes.append(description)
            instances += found
    prices = None
    if weights or algorithm == "auto":
        from jaxsched.selection.auto import parse_weights

        prices = parse_weights(weights)
    plans = (
        _auto(instances, prices, selector, added)
        if algorithm == "auto"
        else [_choices(i, algorithm, subsystems, added) for i in instances]
    )
    stems = report.file_stems([named.name for named in instances])
    if out:
        own_files = (path for stem in stems for path in report.answer_files(out, stem))
        refuse_inputs([out / f"{report.SUMMARY}.csv", out / "report.html", *own_files])
    rows: list[dict[str, Any]] = []
    resources, infeasible = [], []
    try:
        with one_result(out, overwrite) if out else nullcontext() as folder, progress("solving") as advance:
            if folder:
                from jaxsched.report.batch_page import SolvePage

                page = SolvePage(folder)
            for named, stem, plan in zip(instances, stems, plans, strict=True):
                solver, answers = Solver(named.instance, named.written), []
                for name, more in plan.items():
                    advance(len(rows), sum(map(len, plans)))
                    answers.append(answer := solver.solve(added.get(name, name), time_limit, seed, subsystems))
                    if answer.capped:
                        notes.append(f"{name} reached its limit of steps on {named.name}, short of a local optimum")
                        note(f"warning: {notes[-1]}")
                    cost = {"cost": prices[0] * answer.objective + prices[1] * answer.work} if prices else {}
                    rows.append(report.answer_row(named, answer) | cost | more)
                best = min(answers, key=lambda answer: (not answer.feasible, answer.objective, answer.work))
                infeasible += [named.name] * (not best.feasible)
                if named.resources:
                    resources.append(report.resource_grid(named, report.answer_row(named, best)))
                if folder:
                    report.write_answer(folder, stem, named, best)
                    report.write_summary(folder, rows)
                    page.add(stem, named, best)
            if folder:
                given = {"files": [*map(str, files)], "problem": problem, "nodes": nodes, "capacity": capacity}
                method = {"algorithm": algorithm, "time_limit": time_limit, "subsystems": subsystems, "seed": seed}
                page.save(rows, notes, given | method | {"weights": prices})
    except KeyboardInterrupt:
        if rows:
            typer.echo(report.answer_grid(rows), err=True)
        raise
    if as_json:
        print_json(rows)
    else:
        print(report.answer_grid(rows), *resources, sep="\n\n")
    if infeasible:
        others = f" and {len(infeasible) - 1:,} more" * (len(infeasible) > 1)
        note(f"No placement within the capacity was found for {infeasible[0]}{others}.")
        raise typer.Exit(INFEASIBLE)


def _own_algorithms(sources: list[str]) -> dict[str, "Algorithm"]:
    """The algorithms that `--add-algorithm` gives, by their own names."""
    from jaxsched.api.policies import defined_in
    from jaxsched.batch.registry import Algorithm

    added: dict[str, Algorithm] = {}
    for source in sources:
        path, _, name = source.rpartition(":")
        found = defined_in(path or source, name)
        listed = found if isinstance(found, list | tuple) else [found]
        if not all(isinstance(each, Algorithm) for each in listed):
            raise InputError(f"--add-algorithm {source}: {name!r} is no jaxsched.Algorithm, nor a list of them")
        added |= {each.name: each for each in listed}
    return added


Choices = dict[str, dict[str, Any]]  # the algorithms to run on an instance, and what else their rows say


def _choices(named: "NamedInstance", name: str, subsystems: int, added: Mapping[str, "Algorithm"]) -> Choices:
    from jaxsched.batch.pool import past_limits
    from jaxsched.batch.solve import algorithms_for, applicable_algorithm
    from jaxsched.batch.subsystems import split

    if name == "best":
        return {name: {}}
    problem, parts = named.instance.problem, split(named.instance, subsystems)
    largest = max(int(part.tasks) for part in parts), max(int(part.nodes) for part in parts)
    if name != "all":
        if reason := past_limits(applicable_algorithm(added.get(name, name), problem), *largest):
            raise InputError(f"{named.name}: {reason}; use best or --subsystems")
        return {name: {}}
    reasons = {
        a.name: past_limits(a, *largest) for a in (*algorithms_for(problem), *added.values()) if problem in a.problems
    }
    if all(reasons.values()):
        raise InputError(f"{named.name}: {next(iter(reasons.values()))}; use best or --subsystems")
    if left_out := [name for name, reason in reasons.items() if reason]:
        note(f"warning: {named.name} is too large for {', '.join(left_out)}: {reasons[left_out[0]]}")
    return {name: {} for name, reason in reasons.items() if not reason}


def _auto(
    instances: list["NamedInstance"], prices: Any, folder: Path | None, added: Mapping[str, "Algorithm"]
) -> list[Choices]:
    from jaxsched.selection.auto import load_selector, select_algorithms

    selector = load_selector(folder)
    if unknown := [name for name in added if name not in selector.algorithms]:
        raise InputError(f"the selector was not trained with {unknown[0]!r}, so it cannot pick it; train one that is")
    picks = select_algorithms([named.instance for named in instances], prices, selector, algorithms=added.values())
    for named, pick in zip(instances, picks, strict=True):
        for sentence in pick.outside:
            note(f"warning: {named.name}: {sentence}")
    return [{pick.algorithm: {"selected_by": "auto", "outside": list(pick.outside)}} for pick in picks]
