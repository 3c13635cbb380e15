"""HCCMS's selectors: their training (Figure 4), EX1 to EX3, their choices, capacities and larger budgets."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

import jaxsched
from eval.papers.methods import Method
from eval.papers.run import Experiment, Run, margin
from eval.papers.selectors import (
    CAPPED,
    LOOKUP,
    SHIFTED,
    VARIED,
    capped,
    contest,
    labels,
    scored,
    trained,
    training_and_test,
)

NETWORKS = ("dn1", "dn2", "dn3", "dn1-plain", "dn3-plain")
MODELS = ("model1", "model2", "model3", "model4", "model5", "model5-plain")
BUDGETS = (1, 10)  # multiples of the metaheuristics' generations


def measure(run: Run, scenario: str, shape: tuple[int, int], past: bool, unit: float, name: str) -> pd.DataFrame:
    (partitions, subsystems), with_capacities = shape, scenario == CAPPED
    examples = labels(run, scenario, partitions * subsystems).examples(unit, draws=1)
    known = training_and_test(run, unit, with_capacities)[0] if past else None
    report, rows = contest(run, examples, unit, subsystems, name, known, with_capacities)
    parts = list(scored(report, rows, unit))
    for method, row in rows.items():
        record, seeds = report.records[row], np.arange(len(report.paid(row)))
        parts.append(margin(method, "seed", [0], {"runs_per_decision": record.runs}))
        costs = report.paid(row).reshape(len(seeds), partitions, subsystems).sum(axis=2)
        curve = margin(method, "seed", seeds.repeat(partitions), {"cost": costs.ravel()})
        parts.append(curve.assign(partition=np.tile(np.arange(1, partitions + 1), len(seeds))))
        if with_capacities:
            broken = capped(run).broken[np.arange(-len(examples), 0), record.choices]
            parts.append(margin(method, "seed", seeds, {"broken_share": broken.mean(axis=1)}))
    if with_capacities and name == "baselines":
        replaced = {f"replaced_{problem}": share for problem, share in capped(run).replaced.items()}
        parts.append(margin("oracle", "seed", [0], replaced))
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
    yield from stream(run, "usual", run.size.ex1, (*NETWORKS, LOOKUP), past=True)
    for scenario in SHIFTED:
        for samples in stream(run, scenario, run.size.ex1, (*NETWORKS, LOOKUP), past=True):
            yield samples[~(samples["partition"] > 5)]  # Figure 8 shows five partitions, and the total of all


def ex2(run: Run) -> Iterator[pd.DataFrame]:
    yield from stream(run, "usual", run.size.ex2, MODELS[:1], past=False)
    for scenario in VARIED:
        yield from stream(run, scenario, run.size.ex2_varied, MODELS[:1], past=False)


def ex3(run: Run) -> Iterator[pd.DataFrame]:
    frozen = [name for name in NETWORKS if name.startswith("dn3")]
    for scenario in ("larger", "usual"):
        yield from stream(run, scenario, run.size.ex3, (*frozen, *MODELS), past=True)


def under_capacities(run: Run) -> Iterator[pd.DataFrame]:
    """Tables 8 and 9 again, with all of Table 7's capacities. `table` says which."""
    for table, shape, names in ((8, run.size.ex1, ("dn3", LOOKUP)), (9, run.size.ex2, MODELS[:1])):
        for samples in stream(run, CAPPED, shape, names, past=table == 8):
            yield samples[samples["partition"].isna()].drop(columns="partition").assign(table=table)


def measure_training(run: Run, unit: float, name: str) -> pd.DataFrame:
    train, test = training_and_test(run, unit, False)
    parts = list(scored(*contest(run, test, unit, run.size.ex2[1], name, train), unit))
    if name in NETWORKS:
        history = trained(run, name, unit, False).history
        for index, epoch in enumerate(history["epoch"][0]):
            curves = {metric: history[metric][:, index] for metric in ("loss", "train_accuracy", "test_accuracy")}
            parts.append(margin(name, "seed", range(len(history["epoch"])), curves).assign(epoch=epoch))
    return pd.concat(parts)


def training(run: Run) -> Iterator[pd.DataFrame]:
    """Learning curves, and then every selector on the whole of the test examples."""
    for unit in run.size.work_units:
        for method in entrants(run, (*NETWORKS, LOOKUP)):
            samples = run.part(f"training/unit-{unit:g}", method, partial(measure_training, run, unit, method.name))
            yield samples.assign(work_unit=unit)


def measure_choices(run: Run, unit: float, name: str) -> pd.DataFrame:
    train, test = training_and_test(run, unit, False)
    report, rows = contest(run, test, unit, run.size.ex2[1], name, train)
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


def measure_budget(run: Run, budget: int, unit: float, name: str) -> pd.DataFrame:
    """DN3 is not trained again for the larger budget, while the baselines know these very outcomes."""
    examples = labels(run, "usual", run.size.budget_instances, budget).examples(unit)
    report, rows = contest(run, examples, unit, run.size.ex2[1], name, examples)
    searches = [each for each in run.size.pool if "generations" in jaxsched.ALGORITHMS[each].settings]
    shares = report.chosen().loc[searches].sum()
    chosen = [margin(method, "seed", [0], {"metaheuristic_share": shares[row]}) for method, row in rows.items()]
    return pd.concat([*scored(report, rows, unit), *chosen])


def budgets(run: Run) -> Iterator[pd.DataFrame]:
    """The same instances, with the metaheuristics' usual budget and with ten times as many generations."""
    for budget, unit, method in product(BUDGETS, run.size.work_units, entrants(run, ("dn3",))):
        measured = partial(measure_budget, run, budget, unit, method.name)
        yield run.part(f"budget-{budget}/unit-{unit:g}", method, measured).assign(budget=budget, work_unit=unit)


EXPERIMENTS: dict[str, Experiment] = {
    "hccms-training": training,
    "hccms-pool": choices,
    "hccms-ex1": ex1,
    "hccms-ex2": ex2,
    "hccms-ex3": ex3,
    "hccms-capacities": under_capacities,
    "hccms-budget": budgets,
}
