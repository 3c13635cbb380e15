"""HCCMS's selectors: their training (Figure 4), EX1, EX2 and EX3, and which algorithms they choose."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pandas as pd

import jaxsched
from eval.papers.methods import Method
from eval.papers.run import Experiment, Run, margin
from train.papers import NETWORKS, train_network

MODELS = tuple(f"model{number}" for number in range(1, 6))
BASELINES = ("rs", "rrs", "gs", "sbs", "vbs", "sfs", "single-best", "oracle")
PROBLEMS = 5
SLICES = 20  # of the instances, over which a total's interval is taken

# The arguments of `label_pool`. Only `training` is ever trained on, and `usual` has the same distribution.
SHIFTED = {f"nodes-{low}-{low + 20}": {"nodes": (low, low + 20), "seed": low} for low in (10, 20, 30, 40, 50)}
VARIED: dict[str, dict[str, Any]] = {
    "nodes-2-40": {"nodes": (2, 40), "seed": 102},
    "tasks-200": {"tasks": (None, 200), "seed": 103},
    "mixture": {"nodes": [(2, 20), (20, 40), (30, 70), (50, 90)], "seed": 104},
    "triangular": {"triangular": True, "seed": 105},
}
SCENARIOS: dict[str, dict[str, Any]] = {
    "training": {"seed": 0},
    "usual": {"seed": 101},
    "larger": {"nodes": (2, 50), "tasks": (None, 200), "seed": 106},
    **SHIFTED,
    **VARIED,
}


@lru_cache(maxsize=2)
def labels(run: Run, scenario: str, count: int) -> Any:
    pool = [*run.size.pool, *(method.value for method in run.algorithms)]
    return jaxsched.label_pool(count, run.folder / "labels" / scenario, algorithms=pool, **SCENARIOS[scenario])


@lru_cache(maxsize=1)
def training_and_test(run: Run, unit: float) -> Any:
    return labels(run, "training", run.size.labelled).split(unit)


@lru_cache(maxsize=8)
def network(run: Run, name: str, unit: float) -> Any:
    train, test = training_and_test(run, unit)
    return train_network(name, train, test, run.size.selector_seeds, run.folder / "models" / f"unit-{unit:g}" / name)


@lru_cache(maxsize=8)
def fitted(run: Run, name: str, unit: float) -> Any:
    """A user's selector, which learns from the networks' training examples first if it has a `fit`."""
    own = next(method.value for method in run.selectors if method.name == name)
    return own.fit(training_and_test(run, unit)[0]) if hasattr(own, "fit") else own


def contest(
    run: Run, examples: jaxsched.Examples, unit: float, subsystems: int, name: str, past: bool
) -> tuple[Any, dict[str, str]]:
    """The report of one selector or of the `baselines`, and the rows of it that they go by."""
    compare = partial(jaxsched.compare_selectors, examples, subsystems=subsystems, seeds=run.size.selector_seeds)
    if name == "baselines":
        return compare(past=training_and_test(run, unit)[0] if past else None), {each: each for each in BASELINES}
    if name in MODELS:
        report = compare({name: name}, pretrained=network(run, "dn3", unit) if name in ("model3", "model5") else None)
    else:
        report = compare({name: (network if name in NETWORKS else fitted)(run, name, unit)})
    # A trained selector's seeds are scored one by one, and not as a vote.
    return report, {name: f"{name}-seeds" if f"{name}-seeds" in report.summary().index else name}


def totals(name: str, paid: np.ndarray, least: np.ndarray, instances: np.ndarray) -> Iterator[pd.DataFrame]:
    """Totals for each seed, and as each slice of the instances estimates them. `paid` is [seeds, rows].

    The problems take turns, so dealing out five instances at a time gives every slice each problem and each time.
    """
    rows = paid.shape[1]
    late = np.arange(rows) >= rows // 2
    by_row = {
        "total_cost": paid,
        "regret": paid - least,
        "late_regret": (paid - least) * late,
        "accuracy": (paid == least) / rows,
    }
    yield margin(name, "seed", range(len(paid)), {metric: x.sum(axis=1) for metric, x in by_row.items()})
    slices = pd.factorize(instances)[0] // PROBLEMS % SLICES
    count = slices.max() + 1
    yield margin(
        name, "workload", range(count), {key: count * np.bincount(slices, x.mean(axis=0)) for key, x in by_row.items()}
    )


def measure(run: Run, scenario: str, shape: tuple[int, int], past: bool, unit: float, name: str) -> pd.DataFrame:
    partitions, subsystems = shape
    examples = labels(run, scenario, partitions * subsystems).examples(unit, draws=1)
    report, rows = contest(run, examples, unit, subsystems, name, past)
    runs = report.summary()["runs_per_decision"]
    parts: list[pd.DataFrame] = []
    for method, row in rows.items():
        paid = report.paid(row)
        parts += totals(method, paid, report.paid("oracle"), examples.instances)
        parts.append(margin(method, "seed", [0], {"runs_per_decision": runs[row]}))
        for index, costs in enumerate(paid.reshape(len(paid), partitions, subsystems).sum(axis=2).T, 1):
            parts.append(margin(method, "seed", range(len(paid)), {"cost": costs}).assign(partition=index))
    return pd.concat(parts)


def entrants(run: Run, names: Sequence[str]) -> list[Method]:
    return [*(Method(name, None) for name in ("baselines", *names)), *run.selectors]


def stream(run: Run, scenario: str, shape: tuple[int, int], names: Sequence[str], past: bool) -> Iterator[pd.DataFrame]:
    """Selectors through the same time partitions. With `past`, the baselines know the networks' training examples."""
    for unit in run.size.work_units:
        for method in entrants(run, names):
            part = f"{scenario}-{shape[0]}x{shape[1]}{'-past' * past}/unit-{unit:g}"
            samples = run.part(part, method, partial(measure, run, scenario, shape, past, unit, method.name))
            yield samples.assign(scenario=scenario, partitions=shape[0], subsystems=shape[1], work_unit=unit)


def ex1(run: Run) -> Iterator[pd.DataFrame]:
    yield from stream(run, "usual", run.size.ex1, NETWORKS, past=True)
    for scenario in SHIFTED:
        for samples in stream(run, scenario, run.size.ex1, NETWORKS, past=True):
            yield samples[~(samples["partition"] > 5)]  # Figure 8 shows five partitions, and the total of all


def ex2(run: Run) -> Iterator[pd.DataFrame]:
    yield from stream(run, "usual", run.size.ex2, MODELS[:1], past=False)
    for scenario in VARIED:
        yield from stream(run, scenario, run.size.ex2_varied, MODELS[:1], past=False)


def ex3(run: Run) -> Iterator[pd.DataFrame]:
    for scenario in ("larger", "usual"):
        yield from stream(run, scenario, run.size.ex3, ("dn3", *MODELS), past=True)


def measure_training(run: Run, unit: float, name: str) -> pd.DataFrame:
    test = training_and_test(run, unit)[1]
    report, rows = contest(run, test, unit, run.size.ex2[1], name, past=True)
    parts: list[pd.DataFrame] = []
    for method, row in rows.items():
        parts += totals(method, report.paid(row), report.paid("oracle"), test.instances)
    if name in NETWORKS:
        history = network(run, name, unit).history
        for index, epoch in enumerate(history["epoch"][0]):
            curves = {metric: history[metric][:, index] for metric in ("loss", "train_accuracy", "test_accuracy")}
            parts.append(margin(name, "seed", range(len(history["epoch"])), curves).assign(epoch=epoch))
    return pd.concat(parts)


def training(run: Run) -> Iterator[pd.DataFrame]:
    """Learning curves, and then every selector on the whole of the test examples."""
    for unit in run.size.work_units:
        for method in entrants(run, NETWORKS):
            samples = run.part(f"training/unit-{unit:g}", method, partial(measure_training, run, unit, method.name))
            yield samples.assign(work_unit=unit)


def measure_choices(run: Run, unit: float, name: str) -> pd.DataFrame:
    report, rows = contest(run, training_and_test(run, unit)[1], unit, run.size.ex2[1], name, past=True)
    shares = report.chosen()
    return pd.concat(
        margin(method, "seed", [0], {"share": share}).assign(algorithm=algorithm)
        for method, row in rows.items()
        if method in (name, "oracle")
        for algorithm, share in shares[row].items()
    )


def choices(run: Run) -> Iterator[pd.DataFrame]:
    """Each algorithm's share of the choices on the test examples, over all seeds."""
    for unit in run.size.work_units:
        for method in entrants(run, ("dn3",)):
            samples = run.part(f"choices/unit-{unit:g}", method, partial(measure_choices, run, unit, method.name))
            yield samples.assign(work_unit=unit)


EXPERIMENTS = {
    "hccms-training": Experiment(training, ("dn3",)),
    "hccms-pool": Experiment(choices),
    "hccms-ex1": Experiment(ex1, ("dn3", "single-best")),
    "hccms-ex2": Experiment(ex2, ("model1", "single-best")),
    "hccms-ex3": Experiment(ex3, ("dn3", "model1", "model5")),
}
