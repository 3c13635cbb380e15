"""`jaxsched train selector`."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsched.cli.device import on_device
from jaxsched.cli.flags import Json, Overwrite, Resume, Seed
from jaxsched.cli.hosts import on_hosts
from jaxsched.cli.output import note, print_json, progress
from jaxsched.errors import InputError

POOL_DEFAULTS = {"instances": 22_000, "nodes": "2-20", "tasks": "100", "triangular": False, "work_unit": 1.0}


def _option(help: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(help=help, metavar=metavar, **more)


def _ranges(flag: str, text: str) -> list[tuple[int | None, int]]:
    """`2-20,30-70` is an equal mixture of two ranges. A lone number is exact for nodes, and the most for tasks."""
    ranges: list[tuple[int | None, int]] = []
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(?:(\d{1,9})\s*-\s*)?(\d{1,9})\s*", part)):
            raise InputError(f"{flag} takes a range such as 2-20, or several with commas between them, not {text!r}")
        low = match[1] or (match[2] if flag == "--nodes" else None)
        ranges.append((None if low is None else int(low), int(match[2])))
    return ranges


@on_hosts
@on_device
def train_selector(
    out: Annotated[Path, _option("The run folder.", "DIR")],
    model: Annotated[str, _option("dn1, dn2, dn3, or model1 to model5.")] = "dn3",
    aslib: Annotated[Path | None, _option("Learn from this ASlib scenario.", "DIR")] = None,
    features: Annotated[Path | None, _option("Learn from this table of features, with --costs.", "CSV")] = None,
    costs: Annotated[Path | None, _option("Each algorithm's cost on each instance; lower is better.", "CSV")] = None,
    maximize: Annotated[bool, typer.Option("--maximize", help="--costs holds scores; higher is better.")] = False,
    labels: Annotated[
        Path | None, _option("Keep and reuse the pool's labels here. [default: OUT/labels]", "DIR")
    ] = None,
    instances: Annotated[int | None, _option("Instances to label. [default: 22000]", min=11)] = None,
    nodes: Annotated[str | None, _option("Their nodes, or a mixture: 2-20,30-70. [default: 2-20]", "LOW-HIGH")] = None,
    tasks: Annotated[str | None, _option("Their tasks; LOW is else the nodes. [default: 100]", "[LOW-]HIGH")] = None,
    triangular: Annotated[bool, typer.Option("--triangular", help="Draw both counts triangularly.")] = False,
    work_unit: Annotated[float | None, _option("The price of a unit of counted work. [default: 1]")] = None,
    epochs: Annotated[int, _option("Passes over the examples, for dn1 to dn3 and pre-training.", min=1)] = 12,
    loss: Annotated[str, _option("Their loss. The paper's is classification.", "regret|classification")] = "regret",
    partitions: Annotated[int, _option("Time partitions, for model1 to model5.", min=1)] = 100,
    subsystems: Annotated[int, _option("Decisions in a time partition.", min=1)] = 200,
    pretrained: Annotated[Path | None, _option("The run folder that model3 or model5 starts from.", "DIR")] = None,
    seeds: Annotated[int, _option("Networks to train; they vote.", min=1)] = 5,
    seed: Seed = 0,
    resume: Resume = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Train an algorithm selector on the batch pool or on your own outcomes, and score it on unseen instances."""
    flags = {"instances": instances, "nodes": nodes, "tasks": tasks, "triangular": triangular or None}
    given = {name: x for name, x in (flags | {"work_unit": work_unit, "labels": labels}).items() if x is not None}
    if aslib and (features or costs):
        raise InputError("--aslib and --features with --costs are two sources of outcomes; pass one")
    if (features is None) != (costs is None):
        raise InputError("--features and --costs go together; pass both")
    if maximize and not costs:
        raise InputError("--maximize is for the table of --costs; leave it out")
    if (aslib or features) and (given or pretrained):
        flag = "--" + next(iter(given), "pretrained").replace("_", "-")
        raise InputError(f"{flag} is for the batch pool, not for your own outcomes; leave it out")
    from jaxsched.report.selector_files import FILES, write_report
    from jaxsched.report.selectors import selector_grid
    from jaxsched.runtime import hosts
    from jaxsched.runtime.files import refuse_inputs
    from jaxsched.selection.training import SelectorConfig, training_folder

    config = SelectorConfig(model, seeds, seed, epochs, partitions, subsystems, loss)
    refuse_inputs(out / name for name in FILES)
    with ExitStack() as locks:

        def open_folder(*identity: Any) -> Path:
            return locks.enter_context(training_folder(out, config, *identity, resume=resume, overwrite=overwrite))

        if aslib or features:
            selector, report, title = _on_table(open_folder, config, aslib or features, costs, maximize)
        else:
            data = {"labels": out / "labels"} | POOL_DEFAULTS | given
            selector, report, title = _on_pool(open_folder, config, data, pretrained)
        if hosts.leads():
            write_report(out, selector, report)
    if json:
        print_json(report.rows())
    else:
        print(selector_grid(report, title))
    note(f"The selector, its tables and report.png are in {out}")


def _on_table(
    open_folder: Callable[..., Path], config: Any, source: Any, costs: Path | None, maximize: bool
) -> tuple[Any, Any, str]:
    from jaxsched.api.selectors import read_examples
    from jaxsched.formats.outcomes import describe_examples
    from jaxsched.report.selectors import SelectorReport
    from jaxsched.selection.training import fit
    from jaxsched.selection.trials import cross_validate, fold_of_each_row

    examples = read_examples(source, costs, maximize=maximize)
    note(describe_examples(examples, source, costs))
    folds = fold_of_each_row(examples).max() + 1
    names = examples.algorithms, examples.feature_names, examples.problem_names
    folder = open_folder(names, {"fingerprint": examples.digest()})
    with progress("Cross-validating") as advance:
        report = SelectorReport(examples, cross_validate(examples, config, folder, advance), len(examples))
    with progress("Training on all folds") as advance:
        selector = fit(examples, config, folder=folder, progress=advance)
    counts = f"{len(examples):,} instances, {len(names[0])} algorithms, {len(names[1])} features"
    return selector, report, f"{counts}; cross-validated on {folds} folds"


def _on_pool(
    open_folder: Callable[..., Path], config: Any, data: dict[str, Any], start: Path | None
) -> tuple[Any, Any, str]:
    from jaxsched.api.selectors import compare_selectors
    from jaxsched.batch.problems.registry import PAPER_PROBLEMS
    from jaxsched.selection.auto import load_selector
    from jaxsched.selection.features import FEATURES
    from jaxsched.selection.labelling import check_work_unit
    from jaxsched.selection.labels import check_labelling, label_pool
    from jaxsched.selection.training import fit

    store = data.pop("labels")
    data |= {name: _ranges(f"--{name}", data[name]) for name in ("nodes", "tasks")}
    drawing = {name: data[name] for name in ("nodes", "tasks", "triangular")}
    check_work_unit(data["work_unit"])
    _, labelling = check_labelling(data["instances"], store, **drawing)
    pretrained = load_selector(start) if start else None
    folder = open_folder((tuple(labelling["algorithms"]), FEATURES, PAPER_PROBLEMS), data, pretrained)
    if pretrained:
        note(f"Read {start}: {pretrained.model} with {len(pretrained)} seeds, to start from.")
    note(f"Labelling {data['instances']:,} generated instances in {store}; labels that are there already are read.")
    with progress("Labelling") as advance:
        train, test = label_pool(data["instances"], store, **drawing, progress=advance).split(data["work_unit"])
    with progress("Training") as advance:
        selector = fit(train, config, pretrained=pretrained, test=test, folder=folder, progress=advance)
    report = compare_selectors(
        test, {config.model: selector}, past=train, subsystems=config.subsystems, seeds=config.seeds, seed=config.seed
    )
    return selector, report, f"Trained on {len(train):,} examples; scored on {len(test):,} of unseen instances"
