"""Reproduce the AIRL and HCCMS papers: train, measure, and draw every figure and table.

Finished parts stay in the output folder, so the same command goes on after a kill, and adding a policy or a selector
runs only that. docs/reproduce.md is the manual.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jaxsched
from eval.papers import airl, hccms, methods, subsystems, summary
from eval.papers.run import Run, write
from eval.papers.sizes import FULL, QUICK, TINY
from figures.draw_papers import draw
from train.papers import LEARNERS, NETWORKS

EXPERIMENTS = airl.EXPERIMENTS | hccms.EXPERIMENTS | subsystems.EXPERIMENTS
PAPERS = ("airl", "hccms")
TAKEN = (*jaxsched.POLICIES, *jaxsched.ALGORITHMS, *LEARNERS, *NETWORKS, *hccms.MODELS, *hccms.BASELINES, "baselines")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("experiments", nargs="*", metavar="experiment", help=f"{', '.join((*PAPERS, *EXPERIMENTS))}; by default all")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--quick", dest="size", action="store_const", const=QUICK, help="few seeds, short training")
    sizes.add_argument("--tiny", dest="size", action="store_const", const=TINY, help="only to see that it all runs")
    add("--out", type=Path, metavar="DIR", help="by default results/papers-full, -quick or -tiny")
    add("--policy", action="append", default=[], help="add a built-in policy, a run folder or FILE.py:NAME")
    add("--algorithm", action="append", default=[], help="add FILE.py:NAME to EX0 and to the selectors' pool")
    add("--selector", action="append", default=[], help="add a run folder or FILE.py:NAME")
    parser.set_defaults(size=FULL)
    return parser


def chosen_experiments(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in (*PAPERS, *EXPERIMENTS)]:
        raise jaxsched.InputError(
            f"there is no experiment {unknown[0]!r}; choose from {', '.join(EXPERIMENTS)}, or a paper: airl, hccms"
        )
    return [name for name in EXPERIMENTS if not names or name in names or name.partition("-")[0] in names]


def record(run: Run, name: str) -> None:
    """Run what is missing of an experiment, and write its samples and their summary."""
    experiment = EXPERIMENTS[name]
    samples = pd.concat(experiment.samples(run), ignore_index=True)
    last = ["method", "metric", *summary.SAMPLE]
    samples = samples[[*samples.columns.drop(last), *last]]
    write(run.folder / "samples" / f"{name}.csv", samples.assign(**run.stamp).to_csv(index=False))
    tables = {name: summary.means(samples)}
    if experiment.against:
        tables[f"{name}-paired"] = summary.pairs(samples, experiment.column, experiment.against)
    for file, table in tables.items():
        write(
            run.folder / "summary" / f"{file}.csv", table.assign(**run.stamp).to_csv(index=False, float_format="%.7g")
        )


def reproduce(flags: argparse.Namespace) -> None:
    names = chosen_experiments(flags.experiments)
    policies = [methods.policy(text) for text in flags.policy]
    algorithms = [methods.algorithm(text) for text in flags.algorithm]
    selectors = [methods.selector(text) for text in flags.selector]
    methods.check_names([*policies, *algorithms, *selectors], TAKEN)
    run = Run(flags.out or Path("results") / f"papers-{flags.size.name}", flags.size, policies, algorithms, selectors)
    run.open()
    for name in names:
        record(run, name)
    write(run.folder / "usage.csv", run.usage().to_csv(float_format="%.2f"))
    draw(run.folder / "summary", run.folder / "figures")
    print(f"Pictures and tables are in {run.folder / 'figures'}, and their CSV in {run.folder / 'summary'}")


def main(arguments: Sequence[str] | None = None) -> None:
    flags = parser().parse_intermixed_args(arguments)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "queues grow")  # overload is part of the paper's sweeps
        try:
            reproduce(flags)
        except (jaxsched.InputError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main()
