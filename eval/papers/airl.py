"""AIRL's Figures 4 to 6, and experiments on what its parts add and on where its lead over DQN comes from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import pandas as pd

import jaxsched
from eval.papers import airl_plain
from eval.papers.methods import Method
from eval.papers.run import Experiment, Run, margin
from train.papers import IMITATION_WEIGHTS, LEARNERS, SINGLE_CHANGES, train_imitators, train_learner

METRICS = ["success_rate", "mean_response", "utilization"]
MACHINES = 10
EVALUATION_SEED = 1000  # the default hyperparameters were chosen on the streams of seed 0
RUNAWAY = 1.0  # seconds; a seed whose mean response is longer has a queue that grows without end
SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)


class Point(NamedTuple):
    rate: int = 25
    io_jobs: float = 0.5
    io_machines: float = 0.5

    @property
    def name(self) -> str:
        return f"rate-{self.rate}-jobs-{self.io_jobs}-machines-{self.io_machines}"

    def setting(self, run: Run) -> tuple[jaxsched.Workload, jaxsched.Fleet]:
        io, mix = round(MACHINES * self.io_machines), {"io": self.io_jobs, "compute": 1 - self.io_jobs}
        return jaxsched.Workload(self.rate, run.size.jobs, mix), jaxsched.Fleet.of(io=io, compute=MACHINES - io)

    def model(self, run: Run, name: str) -> Path:
        return run.folder / "models" / self.name / name


BALANCED, SKEWED_JOBS, SKEWED_MACHINES = Point(), Point(io_jobs=0.9), Point(io_machines=0.3)
Measure = Callable[[Run, Point, Method], pd.DataFrame]


def divert(seen: jaxsched.Observation) -> Any:
    """The simplest rival of the learners: `triage`, but a late job goes to another type of machine even if it waits."""
    late = seen.response.min() > seen.deadline
    return seen.lowest(jnp.where(late & seen.match, jnp.inf, seen.response))


def compared(run: Run, point: Point, policies: Any, bound: bool = False) -> Any:
    """On the streams that every method meets."""
    streams = run.size.streams
    return jaxsched.compare(
        policies, *point.setting(run), streams=streams, seed=EVALUATION_SEED, breakdown=False, bound=bound
    )


def margins(name: str, found: Any, row: dict[str, Any]) -> pd.DataFrame:
    """The samples of one row of a comparison."""
    streams = found.table("streams")
    streams = streams[streams["policy"] == row["policy"]]
    parts = [margin(name, "workload", streams["stream"], dict(streams[METRICS]))]
    if "per_seed" in row:
        seeds = pd.DataFrame(row["per_seed"])
        parts.append(margin(name, "seed", seeds["seed"], dict(seeds[METRICS])))
    return pd.concat(parts)


def measure_policy(run: Run, point: Point, method: Method) -> pd.DataFrame:
    found = compared(run, point, method.value)
    # A run folder with a grid has a row for each of its points, named after the folder.
    suffixes = [row["policy"].removeprefix(str(method.value)) * (len(found.rows) > 1) for row in found.rows]
    return pd.concat(margins(method.name + end, found, row) for end, row in zip(suffixes, found.rows, strict=True))


def measure_bound(run: Run, point: Point, method: Method) -> pd.DataFrame:
    streams = compared(run, point, "triage", bound=True).table("streams")
    return margin(method.name, "workload", streams["stream"], {"success_rate": streams["success_bound"]})


def trained(recipe: str, run: Run, point: Point, learner: str) -> Any:
    size, out = run.size, point.model(run, f"{learner}-{recipe}")
    seeds = size.authors_seeds if recipe == "authors" else size.dispatch_seeds
    return train_learner(learner, recipe, *point.setting(run), seeds, size.training, out)


def measure_learner(recipe: str, run: Run, point: Point, method: Method) -> pd.DataFrame:
    return measure_policy(run, point, method._replace(value=trained(recipe, run, point, method.name)))


def measure_ppo(run: Run, point: Point, method: Method) -> pd.DataFrame:
    out = point.model(run, "ppo")
    training = jaxsched.train_dispatch("ppo", *point.setting(run), seeds=run.size.ppo_seeds, out=out, resume=True)
    return measure_policy(run, point, method._replace(value=training))


def measure_own_learner(run: Run, point: Point, method: Method) -> pd.DataFrame:
    """A user's function, called for each seed at this setting. Its seeds form one row."""
    seeds = range(run.size.dispatch_seeds)
    found = [compared(run, point, method.value(*point.setting(run), seed)) for seed in seeds]
    if any(len(each.rows) > 1 for each in found):
        raise jaxsched.InputError(f"{method.name} must return one policy for a seed, and not a list or a grid")
    by_stream = pd.concat(each.table("streams") for each in found).groupby("stream")[METRICS].mean()
    by_seed = pd.DataFrame(each.rows[0] for each in found)[METRICS]
    own = partial(margin, method.name)
    return pd.concat([own("workload", by_stream.index, dict(by_stream)), own("seed", seeds, dict(by_seed))])


def measure_while_exploring(run: Run, point: Point, method: Method) -> pd.DataFrame:
    """DQN as the authors' code scores it: from the second epoch on, while it learns and a tenth of its moves is random.

    Each seed has its own jobs, so the seeds' spread covers both sources of chance.
    """
    curves = pd.DataFrame(trained("exploring", run, point, "dqn").curves)
    by_seed = curves[curves["epoch"] > 1].groupby("seed")[METRICS[:2]].mean()
    return margin(method.name, "seed", by_seed.index, dict(by_seed))


def measure_imitators(epoch_steps: int, run: Run, point: Point, method: Method) -> pd.DataFrame:
    """Whole runs of this length, each with its own falling rates, and scored frozen."""
    length, out = run.size.training | {"epoch_steps": epoch_steps}, point.model(run, f"imitators-{epoch_steps}")
    training = train_imitators(*point.setting(run), run.size.dispatch_seeds, length, out)
    found, steps = compared(run, point, training), epoch_steps * training.curves[-1]["epoch"]
    rows = zip(IMITATION_WEIGHTS, found.rows, strict=True)
    return pd.concat(margins(f"weight-{weight:g}", found, row) for weight, row in rows).assign(steps=steps)


def measure_plain(recipe: str, seeds: int, run: Run, point: Point, method: Method) -> pd.DataFrame:
    """The second implementation, frozen. Each seed has its own jobs, so their spread covers both sources of chance."""
    load = point.rate, point.io_jobs, round(MACHINES * point.io_machines), run.size.jobs
    responses = airl_plain.frozen_responses(airl_plain.RECIPES[recipe], *load, seeds)
    metrics = {"success_rate": (responses <= airl_plain.DEADLINE).mean(axis=1), "mean_response": responses.mean(axis=1)}
    return margin(method.name, "seed", range(seeds), metrics)


def with_runaways(samples: pd.DataFrame) -> pd.DataFrame:
    """Adds whether each seed ran away, and the figures of the other seeds, which one such seed would swamp."""
    seeds = samples[samples["margin"] == "seed"]
    responses = seeds[seeds["metric"] == "mean_response"]
    ran_away = responses["value"] > RUNAWAY
    steady = seeds[seeds["index"].isin(responses["index"][~ran_away])]
    flags = responses.assign(metric="runaway", value=ran_away.astype(float))
    return pd.concat([samples, flags, steady.assign(metric="steady_" + steady["metric"])])


def part(run: Run, point: Point, method: Method, measure: Measure, *variant: str) -> pd.DataFrame:
    samples = run.part("/".join([point.name, *variant]), method, partial(measure, run, point, method))
    return samples.assign(**point._asdict())


def references(run: Run, point: Point, rules: Iterable[str]) -> Iterator[pd.DataFrame]:
    """The bound, built-in policies, and the user's policies and learners."""
    yield part(run, point, Method("bound", None), measure_bound)
    for method in {each.name: each for each in (*(Method(rule, rule) for rule in rules), *run.policies)}.values():
        yield part(run, point, method, measure_policy)
    for method in run.learners:
        yield part(run, point, method, measure_own_learner)


def learned(run: Run, point: Point, learners: Iterable[str], recipe: str = "default") -> Iterator[pd.DataFrame]:
    for name in learners if recipe in run.size.recipes else ():
        yield part(run, point, Method(name, None), partial(measure_learner, recipe), recipe)


def sweep(points: Sequence[Point], run: Run) -> Iterator[pd.DataFrame]:
    """The learners are trained anew at each point, as in the paper."""
    for point in points:
        yield from references(run, point, run.size.swept_rules)
        yield from learned(run, point, ("dqn", "airl"))


def under_recipes(points: Sequence[Point], learners: dict[str, Sequence[str]], run: Run) -> Iterator[pd.DataFrame]:
    """`learners` are those to train with each recipe."""
    for recipe, point in product(learners, points):
        yield from (samples.assign(recipe=recipe) for samples in learned(run, point, learners[recipe], recipe))
    for point in points:
        yield part(run, point, Method("bound", None), measure_bound).assign(recipe="default")
        yield part(run, point, Method("triage", "triage"), measure_policy).assign(recipe="default")


def trade_off(run: Run) -> Iterator[pd.DataFrame]:
    for point in (BALANCED, SKEWED_JOBS, SKEWED_MACHINES):
        yield from references(run, point, run.size.rules)
        yield part(run, point, Method("divert", divert), measure_policy)
        yield from learned(run, point, ("dqn", "airl") if point == SKEWED_MACHINES else tuple(LEARNERS))
        if point == SKEWED_JOBS and run.size.ppo_seeds:
            yield part(run, point, Method("ppo", None), measure_ppo)


def imitation(run: Run) -> Iterator[pd.DataFrame]:
    """Learning curves for each weight of imitation, with the bound and two rules at no steps."""
    for point in (BALANCED, SKEWED_JOBS):
        for steps in run.size.epoch_steps:
            yield part(run, point, Method("imitators", None), partial(measure_imitators, steps), f"steps-{steps}")
        yield part(run, point, Method("bound", None), measure_bound).assign(steps=0)
        for rule in ("triage", "suitable"):
            yield part(run, point, Method(rule, rule), measure_policy).assign(steps=0)


def gap(run: Run) -> Iterator[pd.DataFrame]:
    """At the three settings where the authors' code was measured, the same DQN is scored frozen and while exploring."""
    for point in (BALANCED, SKEWED_JOBS, SKEWED_MACHINES):
        yield from learned(run, point, ["airl"])
        yield from learned(run, point, ["dqn"], "exploring")
        yield part(run, point, Method("dqn-exploring", None), measure_while_exploring)


def plain(run: Run, recipe: str, seeds: int) -> Iterator[pd.DataFrame]:
    if recipe in run.size.recipes:
        yield part(run, SKEWED_JOBS, Method("plain", None), partial(measure_plain, recipe, seeds), recipe)


def authors(run: Run) -> Iterator[pd.DataFrame]:
    """The settings of the authors' code, where that was measured, with and without the dueling head."""
    for point in (BALANCED, SKEWED_JOBS, SKEWED_MACHINES):
        yield from map(with_runaways, learned(run, point, ("airl", "dqn"), "authors"))
        yield from (part(run, point, Method(rule, rule), measure_policy) for rule in ("triage", "suitable"))
    yield from map(with_runaways, plain(run, "authors", run.size.authors_seeds))


def causes(run: Run) -> Iterator[pd.DataFrame]:
    """Why the printed AIRL fails on the skewed load, where its authors' code does not: one difference at a time."""
    for recipe in SINGLE_CHANGES:
        preset, _, change = recipe.partition("-but-")
        for samples in learned(run, SKEWED_JOBS, ["airl"], recipe):
            yield with_runaways(samples).assign(preset=preset, change=change)
    for samples in plain(run, "printed-smooth", run.size.dispatch_seeds):
        yield with_runaways(samples).assign(preset="paper", change="nothing")


BOTH = ("dqn", "airl")
REWARDS: dict[str, Sequence[str]] = {"default": tuple(LEARNERS), "deadline": BOTH, "smooth": BOTH}
PRINTED: dict[str, Sequence[str]] = dict.fromkeys(("printed-deadline", "printed-smooth"), BOTH)
PARTLY_PRINTED: dict[str, Sequence[str]] = dict.fromkeys(("raw-inputs", "printed-tuning"), ("airl",))
NEIGHBOURS = ("default", "rate-0.001", "rate-0.005", "discount-0.5", "discount-0.9")
EXPERIMENTS: dict[str, Experiment] = {
    "airl-rate": partial(sweep, [Point(rate=rate) for rate in (10, 15, 20, 25, 30)]),
    "airl-jobs": partial(sweep, [Point(io_jobs=share) for share in SHARES]),
    "airl-machines": partial(sweep, [Point(io_machines=share) for share in SHARES]),
    "airl-tradeoff": trade_off,
    "airl-imitation": imitation,
    "airl-gap": gap,
    "airl-authors": authors,
    "airl-causes": causes,
    "airl-ablation": partial(under_recipes, (BALANCED, SKEWED_JOBS), REWARDS | PARTLY_PRINTED | PRINTED),
    "airl-tuning": partial(under_recipes, (SKEWED_JOBS,), dict.fromkeys(NEIGHBOURS, BOTH)),
}
