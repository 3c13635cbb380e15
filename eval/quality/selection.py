"""How well the selectors choose, on unseen instances.

    python -m eval.quality.selection --cache runs/selector-eval [experiment ...]

Each experiment writes eval/results/selector-NAME.csv, from which figures/draw_papers.py makes the manual's tables.
Labels and trained selectors stay in the cache, so a killed run goes on. The random forest needs the `bench` extra, and
the scenarios the `aslib` extra. For `aslib` and `auto`, JAXSCHED_SHARED must name the folder with data/ and reference/.
"""

import argparse
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxsched
from eval.measuring import RESULTS
from eval.papers.summary import half_width
from train.lookup_selector import lookup

PROBLEMS = ("makespan", "unrelated-makespan", "load-balance", "bin-packing", "unrelated-balance")
WORK_UNITS = (1.0, 0.001)


def forest(train: jaxsched.Examples) -> Callable[[Any], np.ndarray]:
    """For each problem, a random forest that predicts each algorithm's regret from the selector's features."""
    from sklearn.ensemble import RandomForestRegressor

    models = {}
    for problem in np.unique(train.problems):
        rows = train[train.problems == problem]
        columns = np.flatnonzero(rows.applicable[0])
        costs = rows.costs[:, columns]
        model = RandomForestRegressor(min_samples_leaf=10, max_features=0.5, max_samples=0.5, n_jobs=-1, random_state=0)
        # Without the cap, the splits would go to telling ruinous algorithms apart.
        model.fit(rows.features, np.minimum(costs - costs.min(axis=1, keepdims=True), 2))
        models[problem] = model, columns

    def choose(requests: Any) -> np.ndarray:
        choices = np.zeros(len(requests.features), int)
        for problem in np.unique(requests.problems):
            (model, columns), rows = models[problem], requests.problems == problem
            predicted = model.predict(requests.features[rows])
            choices[rows] = columns[predicted.argmin(axis=1)]
        return choices

    return choose


def supervised(flags: argparse.Namespace) -> Iterator[pd.DataFrame]:
    """DN3 against a random forest and a lookup table: 100,000 training and 10,000 test examples."""
    for unit in WORK_UNITS:
        train, test = jaxsched.label_pool(22_000, flags.cache / "paper").split(unit)
        dn3 = jaxsched.train_selector(train, "dn3", test=test, out=flags.cache / f"dn3-{unit:g}", resume=True)
        entries = {"dn3": dn3, "forest": forest(train), "lookup": lookup.fit(train)}
        report = jaxsched.compare_selectors(test, entries, past=train, subsystems=len(test), seeds=1)
        least, balance = report.paid("oracle"), test.problems == PROBLEMS.index("load-balance")
        gap, own = (report.paid("single-best") - least).mean(), report.paid("dn3-seeds")
        instances = pd.factorize(test.instances)[0]
        for name in ("dn3-seeds", "forest", "lookup", "vbs"):
            paid = report.paid(name)
            behind = (paid - own) / gap
            by_instance = np.bincount(instances, behind.mean(axis=0)) / np.bincount(instances)
            row = {"selector": name, "work_unit": unit, "gap_closed": 1 - (paid - least).mean() / gap}
            row |= {"behind_dn3": behind.mean(), "behind_dn3_ci": half_width([behind.mean(axis=1), by_instance])}
            row["load_balance_share_of_regret"] = (paid - least)[:, balance].sum() / (paid - least).sum()
            yield pd.DataFrame([row | {"accuracy": (paid == least).mean()}])


def aslib(flags: argparse.Namespace) -> Iterator[pd.DataFrame]:
    """DN3 with its default settings on each scenario's own folds, beside the published random forest."""
    shared = Path(os.environ["JAXSCHED_SHARED"])
    for row in pd.read_csv(shared / "reference/aslib.csv").itertuples():
        examples = jaxsched.read_examples(shared / "data/aslib" / row.scenario)
        summary = jaxsched.cross_validate_selector(examples, "dn3").summary()
        summary = summary.loc[
            ["dn3", "dn3-seeds", "single-best", "oracle"], ["mean_cost", "gap_closed", "gap_closed_ci"]
        ]
        published, worst = row.random_forest_regression_par10, row.single_best_par10
        summary.loc["published-forest"] = published, (worst - published) / (worst - row.virtual_best_par10), np.nan
        yield summary.reset_index().assign(scenario=row.scenario)


def auto(flags: argparse.Namespace) -> Iterator[pd.DataFrame]:
    """The shipped selector on the public instances, with 100 draws of weights for each, against fixed algorithms."""
    shipped, every = jaxsched.load_selector(), []
    for problem in ("makespan", "unrelated-makespan", "bin-packing"):
        files = sorted(Path(os.environ["JAXSCHED_SHARED"], "data", problem).iterdir())
        every += [each for file in files for each in jaxsched.read_instances(file, problem).values()]
    labels = jaxsched.label_pool(len(every), flags.cache / "public", generate=lambda _: every)
    outside = sum(bool(pick.outside) for pick in jaxsched.select_algorithms(every))
    for unit in (*WORK_UNITS, 1e-6):  # at the last, the metaheuristics are affordable
        examples = labels.examples(unit, draws=100)
        sets = {PROBLEMS[i]: examples[examples.problems == i] for i in np.unique(examples.problems)} | {"all": examples}
        for name, rows in sets.items():
            choices = shipped.choose(rows.features, rows.applicable)
            for measure, costs in (("ln(1 + U)", rows.costs), ("U", np.expm1(rows.costs))):
                fixed = pd.Series(costs.sum(axis=0), rows.algorithms).dropna()
                each = sum(np.nanmin(costs[rows.problems == i].sum(axis=0)) for i in np.unique(rows.problems))
                row = {"set": name, "measure": measure, "auto": costs[np.arange(len(rows)), choices].sum()}
                row |= {"best_fixed": fixed.min(), "best_fixed_name": fixed.idxmin(), "best_fixed_per_problem": each}
                row |= {"oracle": np.nanmin(costs, axis=1).sum(), "work_unit": unit, "instances_outside": outside}
                yield pd.DataFrame([row])


EXPERIMENTS = {each.__name__: each for each in (supervised, aslib, auto)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiments", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}; by default all")
    parser.add_argument("--cache", type=Path, default=Path("runs/selector-eval"))
    parser.add_argument("--out", type=Path, default=RESULTS)
    flags = parser.parse_args()
    if unknown := set(flags.experiments) - set(EXPERIMENTS):
        parser.error(f"there is no experiment {min(unknown)!r}; choose from {', '.join(EXPERIMENTS)}")
    flags.out.mkdir(parents=True, exist_ok=True)
    for name in flags.experiments or EXPERIMENTS:
        table = pd.concat(EXPERIMENTS[name](flags), ignore_index=True)
        table.to_csv(flags.out / f"selector-{name}.csv", index=False, float_format="%.8g")
        print(name, table.to_string(index=False), sep="\n", flush=True)


if __name__ == "__main__":
    main()
