"""Reproduce the AIRL and HCCMS papers: train, measure, and draw every figure and table.

Finished parts stay in the output folder, so the same command goes on after a kill, and adding a method runs
only that. Two processes may fill one folder, one with `airl` and one with `hccms`.
docs/hccms.md describes the output folder and the intervals.
"""

import argparse
import sys
import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jaxsched
from eval.papers import airl, hccms, methods, subsystems, summary
from eval.papers.run import Run, write
from eval.papers.sizes import FULL, QUICK, TINY
from figures.draw_papers import draw
from figures.drawing.results import read_csv
from figures.drawing.style import LOOKS

EXPERIMENTS = airl.EXPERIMENTS | hccms.EXPERIMENTS | subsystems.EXPERIMENTS
PAPERS = ("airl", "hccms")
TAKEN = (*jaxsched.POLICIES, *jaxsched.ALGORITHMS, *LOOKS, "baselines", "imitators")
STAMP = ["size", "jaxsched", "jax", "run"]


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("experiments", nargs="*", metavar="experiment", help=f"{', '.join((*PAPERS, *EXPERIMENTS))}; by default all")
    sizes = parser.add_mutually_exclusive_group()
    sizes.add_argument("--quick", dest="size", action="store_const", const=QUICK, help="few seeds, short training")
    sizes.add_argument("--tiny", dest="size", action="store_const", const=TINY, help="only to see that it all runs")
    add("--out", type=Path, metavar="DIR", help="by default results/papers-full, -quick or -tiny")
    add("--policy", action="append", default=[], help="add a built-in policy, a run folder or FILE.py:NAME")
    add("--learner", action="append", default=[], help="add FILE.py:NAME, to be trained at each setting and seed")
    add("--algorithm", action="append", default=[], help="add FILE.py:NAME to EX0 and to the selectors' pool")
    add("--selector", action="append", default=[], help="add a run folder or FILE.py:NAME")
    add("--summarize", action="store_true", help="measure nothing: summarize and draw the samples in the folder")
    parser.set_defaults(size=FULL)
    return parser


def chosen_experiments(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in (*PAPERS, *EXPERIMENTS)]:
        raise jaxsched.InputError(
            f"there is no experiment {unknown[0]!r}; choose from {', '.join(EXPERIMENTS)}, or a paper: airl, hccms"
        )
    return [name for name in EXPERIMENTS if not names or name in names or name.partition("-")[0] in names]


def measure(run: Run, name: str) -> None:
    """Run what is missing of an experiment, and write its samples."""
    samples = pd.concat(EXPERIMENTS[name](run), ignore_index=True)
    last = ["method", "metric", *summary.SAMPLE]
    samples = samples[[*samples.columns.drop(last), *last]]
    write(run.folder / "samples" / f"{name}.csv", samples.assign(**run.stamp).to_csv(index=False))
    write(run.folder / "usage.csv", run.usage().to_csv(float_format="%.2f"))


def summarize(folder: Path, name: str) -> None:
    samples = read_csv(folder / "samples" / f"{name}.csv")
    stamp = dict(samples[STAMP].iloc[0])
    for file, table in summary.summarize(name, samples.drop(columns=STAMP)).items():
        write(folder / "summary" / f"{file}.csv", table.assign(**stamp).to_csv(index=False, float_format="%.7g"))


def opened(folder: Path, flags: argparse.Namespace) -> Run:
    """The folder, once the user's methods have been loaded and checked."""
    added = (
        [methods.policy(text) for text in flags.policy],
        [methods.learner(text) for text in flags.learner],
        [methods.algorithm(text) for text in flags.algorithm],
        [methods.selector(text) for text in flags.selector],
    )
    methods.check_names(chain(*added), TAKEN)
    run = Run(folder, flags.size, *added)
    run.open()
    return run


def reproduce(flags: argparse.Namespace) -> None:
    names = chosen_experiments(flags.experiments)
    folder = flags.out or Path("results") / f"papers-{flags.size.name}"
    if flags.summarize:
        if not (names := [name for name in names if (folder / "samples" / f"{name}.csv").exists()]):
            raise jaxsched.InputError(f"{folder} has no samples of these experiments; run them without --summarize")
    else:
        run = opened(folder, flags)
        for name in names:
            measure(run, name)
    for name in names:
        summarize(folder, name)
    draw(folder / "summary", folder / "figures", names)
    print(f"Pictures and tables are in {folder / 'figures'}, and their CSV in {folder / 'summary'}")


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
