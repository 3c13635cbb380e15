"""AIRL's Figures 4 to 6, an ablation, a check of the tuning, and success rate against response time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd

import jaxsched
from eval.papers.methods import Method
from eval.papers.run import Experiment, Run, margin
from train.papers import LEARNERS, train_learner

RULES = ("random", "round-robin", "earliest", "suitable", "sensible", "earliest-finish", "scorer")
METRICS = ("success_rate", "mean_response", "utilization")
MACHINES = 10
EVALUATION_SEED = 1000  # the default hyperparameters were chosen on the streams of seed 0
SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)


class Point(NamedTuple):
    rate: int = 25
    io_jobs: float = 0.5
    io_machines: float = 0.5

    @property
    def name(self) -> str:
        return f"rate-{self.rate}-jobs-{self.io_jobs}-machines-{self.io_machines}"


BALANCED, SKEWED_JOBS, SKEWED_MACHINES = Point(), Point(io_jobs=0.9), Point(io_machines=0.3)


def measure(run: Run, point: Point, method: Method, recipe: str | None = None) -> pd.DataFrame:
    """All seeds on the streams that every method meets. With a `recipe`, the method is a learner to train first."""
    size, io = run.size, round(MACHINES * point.io_machines)
    workload = jaxsched.Workload(point.rate, mix={"io": point.io_jobs, "compute": 1 - point.io_jobs}, jobs=size.jobs)
    fleet, policy, label = jaxsched.Fleet.of(io=io, compute=MACHINES - io), method.value, method.value
    if recipe:
        label = run.folder / "models" / point.name / f"{method.name}-{recipe}"
        policy = train_learner(method.name, recipe, workload, fleet, size.dispatch_seeds, size.training, label)
    found = jaxsched.compare(policy, workload, fleet, streams=size.streams, seed=EVALUATION_SEED, breakdown=False)
    parts, streams = [], found.table("streams")
    for row in found.rows:
        # A run folder with a grid has a row for each of its points, named after the folder.
        name = method.name + (row["policy"].removeprefix(str(label)) if len(found.rows) > 1 else "")
        own = streams[streams["policy"] == row["policy"]]
        parts.append(margin(name, "workload", own["stream"], {metric: own[metric] for metric in METRICS}))
        if "per_seed" in row:
            seeds = pd.DataFrame(row["per_seed"])
            parts.append(margin(name, "seed", seeds["seed"], {metric: seeds[metric] for metric in METRICS}))
    return pd.concat(parts)


def fixed(run: Run, point: Point, rules: Iterable[str]) -> Iterator[pd.DataFrame]:
    """Built-in policies and the user's."""
    for method in {each.name: each for each in (*(Method(rule, rule) for rule in rules), *run.policies)}.values():
        yield run.part(point.name, method, partial(measure, run, point, method)).assign(**point._asdict())


def learned(run: Run, point: Point, learners: Iterable[str], recipe: str = "default") -> Iterator[pd.DataFrame]:
    for method in (Method(name, None) for name in learners if recipe in run.size.recipes):
        samples = run.part(f"{point.name}/{recipe}", method, partial(measure, run, point, method, recipe))
        yield samples.assign(**point._asdict())


def sweep(points: Sequence[Point], run: Run) -> Iterator[pd.DataFrame]:
    """The learners are trained anew at each point, as in the paper."""
    for point in points:
        yield from fixed(run, point, RULES)
        yield from learned(run, point, ("dqn", "airl"))


def under_recipes(
    points: Sequence[Point], learners: Sequence[str], recipes: Sequence[str], run: Run
) -> Iterator[pd.DataFrame]:
    for recipe in recipes:
        for point in points:
            yield from (samples.assign(recipe=recipe) for samples in learned(run, point, learners, recipe))


def trade_off(run: Run) -> Iterator[pd.DataFrame]:
    for point in (BALANCED, SKEWED_JOBS, SKEWED_MACHINES):
        yield from fixed(run, point, run.size.rules)
        yield from learned(run, point, LEARNERS)


REWARDS = ("default", "deadline", "smooth", "printed-deadline", "printed-smooth")
NEIGHBOURS = ("default", "rate-0.001", "rate-0.005", "discount-0.5", "discount-0.9")
AGAINST = ("airl", "dqn", "suitable")
EXPERIMENTS = {
    "airl-rate": Experiment(partial(sweep, [Point(rate=rate) for rate in (10, 15, 20, 25, 30)]), AGAINST),
    "airl-jobs": Experiment(partial(sweep, [Point(io_jobs=share) for share in SHARES]), AGAINST),
    "airl-machines": Experiment(partial(sweep, [Point(io_machines=share) for share in SHARES]), AGAINST),
    "airl-ablation": Experiment(
        partial(under_recipes, (BALANCED, SKEWED_JOBS), tuple(LEARNERS), REWARDS), ("dqn", "dueling", "imitation")
    ),
    "airl-tuning": Experiment(
        partial(under_recipes, (SKEWED_JOBS,), ("dqn", "dueling", "airl"), NEIGHBOURS), ("dqn", "dueling")
    ),
    "airl-tradeoff": Experiment(trade_off, ("airl",)),
}
