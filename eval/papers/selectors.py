"""The labelled instances of HCCMS's experiments, the selectors trained on them, and what a selector pays."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxsched
from eval.papers import capacities
from eval.papers.run import Run, margin
from train.lookup_selector import lookup
from train.papers import train_network

BASELINES = ("rs", "rrs", "gs", "sbs", "vbs", "sfs", "single-best", "oracle")
LOOKUP = "lookup"
PLAIN = "-plain"  # after a model's name: it sees only the inputs that the paper names, and has the paper's loss
PROBLEMS = 5
SLICES = 20  # at most: equal parts of the instances, over which a total's interval is taken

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
CAPPED = "capacities"  # the scenario with Table 7's capacities, which has training instances of its own


@cache
def with_more_generations(algorithm: jaxsched.Algorithm, factor: int) -> jaxsched.Algorithm:
    """Every metaheuristic stage runs `factor` times as long. The cache keeps a start that hybrids share one object."""
    if "generations" not in algorithm.settings:
        return algorithm
    longer = algorithm.with_budget(generations=factor * algorithm.settings["generations"])
    return replace(longer, start=algorithm.start and with_more_generations(algorithm.start, factor))


def pool_of(run: Run, budget: int = 1) -> list[jaxsched.Algorithm]:
    pool = [jaxsched.ALGORITHMS[name] for name in run.size.pool]
    if budget > 1:
        pool = [with_more_generations(each, budget) for each in pool]
    return pool + [method.value for method in run.algorithms]


@lru_cache(maxsize=1)
def capped(run: Run) -> capacities.Capped:
    """The instances to train on, and then those of EX1."""
    return capacities.label(run.size.labelled + run.size.ex1[0] * run.size.ex1[1], pool_of(run))


@lru_cache(maxsize=2)
def labels(run: Run, scenario: str, count: int, budget: int = 1) -> Any:
    if scenario == CAPPED:
        return capped(run).labels[-count:]
    folder = Path(run.folder, "labels", scenario if budget == 1 else f"{scenario}-budget-{budget}")
    return jaxsched.label_pool(count, folder, algorithms=pool_of(run, budget), **SCENARIOS[scenario])


@lru_cache(maxsize=2)
def training_and_test(run: Run, unit: float, with_capacities: bool) -> Any:
    count = run.size.labelled
    return (capped(run).labels[:count] if with_capacities else labels(run, "training", count)).split(unit)


def seen_by(name: str, examples: Any) -> Any:
    """The examples with this selector's inputs. The paper names the problem, the two counts and the two weights."""
    if not name.endswith(PLAIN):
        return examples
    features = dict(zip(examples.feature_names, examples.features.T, strict=True))
    plain = {each: features[each] for each in (*examples.problem_names, "log_tasks")}
    plain["log_nodes"] = features["log_nodes"] * (1 - features["bin-packing"])  # there it comes from the sizes
    plain["quality_weight"], plain["work_weight"] = examples.weights.T
    return replace(examples, features=np.column_stack([*plain.values()]), feature_names=tuple(plain))


@lru_cache(maxsize=16)
def trained(run: Run, name: str, unit: float, with_capacities: bool) -> Any:
    """A network, the lookup table or a user's selector, which first learns from the same examples if it has a `fit`."""
    train, test = (seen_by(name, each) for each in training_and_test(run, unit, with_capacities))
    if (own := ({LOOKUP: lookup} | {method.name: method.value for method in run.selectors}).get(name)) is not None:
        return own.fit(train) if hasattr(own, "fit") else own
    folder = run.folder / "models" / f"unit-{unit:g}{'-capacities' * with_capacities}" / name
    loss = "classification" if name.endswith(PLAIN) else "regret"
    return train_network(name.removesuffix(PLAIN), loss, train, test, run.size.selector_seeds, folder)


def contest(
    run: Run,
    examples: jaxsched.Examples,
    unit: float,
    subsystems: int,
    name: str,
    past: jaxsched.Examples | None,
    with_capacities: bool = False,
) -> tuple[Any, dict[str, str]]:
    """The report of one selector or of the `baselines`, and the row of that report for each method in it."""
    seeds, model = run.size.selector_seeds, name.removesuffix(PLAIN)
    compare = partial(jaxsched.compare_selectors, seen_by(name, examples), subsystems=subsystems, seeds=seeds)
    if name == "baselines":
        return compare(past=past), {each: each for each in BASELINES}
    if model in ("model1", "model2", "model4"):
        report = compare({name: model})
    elif model in ("model3", "model5"):
        report = compare({name: model}, pretrained=trained(run, name.replace(model, "dn3"), unit, with_capacities))
    else:
        report = compare({name: trained(run, name, unit, with_capacities)})
    # A trained selector's seeds are scored one by one, and not as a vote.
    return report, {name: f"{name}-seeds" if f"{name}-seeds" in report.records else name}


def price_of_looking(examples: Any, unit: float) -> np.ndarray:
    """What one pass over each instance's sizes adds to U. No selector that reads them can do with less."""
    features = dict(zip(examples.feature_names, examples.features.T, strict=True))
    unrelated = features["unrelated-makespan"] + features["unrelated-balance"]
    return examples.weights[:, 1] * unit * np.exp(features["log_tasks"] + unrelated * features["log_nodes"])


def totals(
    name: str, paid: np.ndarray, least: np.ndarray, instances: np.ndarray, charge: np.ndarray | float = 0.0
) -> Iterator[pd.DataFrame]:
    """Totals for each seed, and as each slice of the instances estimates them. `paid` is [seeds, rows] of log costs.

    The problems take turns, so dealing out five instances at a time gives every slice each problem and each time.
    """
    rows = paid.shape[1]
    late = np.arange(rows) >= rows // 2
    by_row = {
        "total_cost": paid,
        "mean_cost": paid / rows,
        "plain_cost": np.expm1(paid),
        "charged_cost": np.log(np.exp(paid) + charge),
        "regret": paid - least,
        "late_regret": (paid - least) * late,
        "accuracy": (paid == least) / rows,
    }
    yield margin(name, "seed", range(len(paid)), {metric: x.sum(axis=1) for metric, x in by_row.items()})
    hands = pd.factorize(instances)[0] // PROBLEMS
    count = max(equal for equal in range(1, SLICES + 1) if (hands.max() + 1) % equal == 0)
    slices = hands % count
    yield margin(
        name, "workload", range(count), {key: count * np.bincount(slices, x.mean(axis=0)) for key, x in by_row.items()}
    )


def scored(report: Any, rows: dict[str, str], unit: float) -> Iterator[pd.DataFrame]:
    """The totals of these rows of a report. Those who read the sizes, as the oracle must, are charged for looking."""
    examples = report.examples
    for method, row in rows.items():
        looks = method == "oracle" or not (method in (*BASELINES, LOOKUP) or method.endswith(PLAIN))
        charge = price_of_looking(examples, unit) * looks
        yield from totals(method, report.paid(row), report.paid("oracle"), examples.instances, charge)
