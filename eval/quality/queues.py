"""Queue policies: `critical-path` beside SAGA's HEFT, and the trained policy beside tuned rules on unseen jobs.

The part `heft` needs anrg-saga, of the extra `bench`. Both need the public data that JAXSCHED_SHARED names.
"""

import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxsched
from eval.measuring import Rows, run_parts
from jaxsched.dispatch.workloads.graphs import Graphs

DATA = Path(os.environ.get("JAXSCHED_SHARED", ".")) / "data"
SPEEDS = (0.7, 1.0, 1.9, 3.1)
RULES = ("fcfs", "easy", "shortest-first", "critical-path", "least-work", "fair-share")
SEEDS, PARTS, LOAD = 3, 8, 0.8
SEEN = 0.6  # of a log
WORKFLOW_JOBS = 200  # in a part
KEYS = {"slowdown": "bounded_slowdown", "response": "mean_response"}
GRID = list(itertools.product((0, -1), (-1, 0, 1), (0, 0.5, 1), (0, 0.1, 0.5), (0, -1), [0]))  # for `product_of_powers`


def saga_ends(graphs: Graphs) -> np.ndarray:
    """Each task's end under SAGA's HEFT, with no time for communication."""
    from saga import Network, TaskGraph
    from saga.schedulers.heft import HeftScheduler

    nodes = [(str(number), speed) for number, speed in enumerate(SPEEDS)]
    network = Network.create(nodes, [(a, b, 1e12) for (a, _), (b, _) in itertools.combinations(nodes, 2)])
    tasks = [(str(task), float(length)) for task, length in enumerate(graphs.length)]
    graph = TaskGraph.create(tasks, [(str(a), str(b), 0.0) for a, b in zip(*graphs.edges(), strict=True)])
    ends = {task.name: task.end for _, own in HeftScheduler().schedule(network, graph).items() for task in own}
    return np.array([ends[name] for name, _ in tasks])


def heft() -> Rows:
    """HEFT plans a whole graph ahead and a queue sees only ready tasks, so they must agree only on a fork-join."""
    fleet = jaxsched.Fleet([jaxsched.Group(1, speed=speed) for speed in SPEEDS])
    cases = {path.name.split("-")[0]: [jaxsched.read_trace(path)] for path in sorted(DATA.glob("workflows/*.json"))}
    for shape in "fork-join:30", "layered:5x6":
        one_job = jaxsched.Workload(jobs=1, lengths="exponential", graphs=jaxsched.read_graphs(shape))
        cases[shape] = [one_job.trace(seed) for seed in range(20)]
    rows: Rows = []
    for name, traces in cases.items():
        ours = [jaxsched.compare("critical-path", trace, fleet).table("tasks")["end"].to_numpy() for trace in traces]
        theirs = [saga_ends(trace.graphs) for trace in traces if trace.graphs]
        ratios = [a.max() / b.max() for a, b in zip(ours, theirs, strict=True)]
        same = np.isclose(np.concatenate(ours), np.concatenate(theirs), rtol=1e-5)
        rows.append({"graphs": name, "tasks": same.size, "same_end": same.sum(), "makespan_ratio": np.mean(ratios)})
    return rows


def product_of_powers(params: Any, task: Any) -> Any:
    """It covers WFP3, the smallest area first, and the orders of the built-in rules but `fair-share`.

    The last parameter sets the seconds that are added to every estimate, from 1 at 0 to 10 at a half.
    """
    short = 100 ** params[-1]
    estimate, path, work = task.estimate + short, task.critical_path + short, task.remaining_work + short
    return (params[:-1] * jnp.log(jnp.stack([estimate, task.width, 1 + task.wait / estimate, path, work]))).sum()


def _rule(params: Any) -> Any:
    if isinstance(params, str):
        return params
    return jaxsched.QueuePolicy(product_of_powers, params=np.array(params, np.float32), backfill=True)


def _tuned(figure: Callable[[Any], float]) -> Any:
    """The best of the built-in rules and the grid, after ever smaller steps along each parameter."""
    found: dict[Any, float] = {params: figure(_rule(params)) for params in GRID}
    for step in 0.5, 0.5, 0.25, 0.25, 0.1, 0.1:
        best, steps = min(found, key=found.__getitem__), step * np.eye(len(GRID[0]))
        nearby = {*map(tuple, np.vstack([best + steps, best - steps]).round(2).tolist())}
        found |= {params: figure(_rule(params)) for params in sorted(nearby - found.keys())}
    found |= {name: figure(name) for name in RULES}
    return min(found, key=found.__getitem__)


class Case(NamedTuple):
    name: str
    seen: jaxsched.Trace  # to train and tune on
    unseen: list[jaxsched.Trace]  # parts of one size, each of which starts on an idle fleet
    slots: int
    objective: str
    episode_jobs: int


def _cases() -> Iterator[Case]:
    for name, file, slots in ("NASA", "NASA-iPSC-1993-3.1-cln.swf.gz", 128), ("HPC2N", "hpc2n.swf", 240):
        log = jaxsched.read_trace(DATA / "traces" / file)
        log, cut = log.scaled(LOAD * slots / log.demand().sum()), int(SEEN * log.jobs)
        size = (log.jobs - cut) // PARTS
        parts = [log.part(first, first + size) for first in range(cut, cut + size * PARTS, size)]
        yield Case(name, log.part(0, cut), parts, slots, "slowdown", size)
    files = sorted(DATA.glob("workflows/*.json"))
    for halves in itertools.permutations([files[:2], files[2:]]):
        seen, unseen = (
            partial(jaxsched.Workload, LOAD * 16 / graphs.work.mean(), mix={"": 1}, graphs=graphs)
            for graphs in (jaxsched.read_graphs(*half) for half in halves)
        )
        parts = [unseen(WORKFLOW_JOBS).trace(seed) for seed in range(1, PARTS + 1)]
        name = ", ".join(file.name.split("-")[0] for file in halves[1])
        yield Case(name, seen(3 * WORKFLOW_JOBS).trace(), parts, 16, "response", 48)


def _figure(case: Case, jobs: jaxsched.Trace, policy: Any) -> float:
    row = jaxsched.compare(policy, jobs, jaxsched.Fleet.of(case.slots), streams=1, breakdown=False).rows[0]
    return row[KEYS[case.objective]]  # type: ignore[no-any-return]


def _judged(case: Case) -> dict[str, Any]:
    """The ratio is a geometric mean of paired runs. Its 95% interval covers the unseen parts and the training seeds."""
    pauses = 1e7 * (np.arange(case.seen.jobs) // case.unseen[0].jobs)  # so that rules are tuned on parts of that size
    on_seen = partial(_figure, case, replace(case.seen, arrival=case.seen.arrival + pauses))
    best, chosen = _tuned(on_seen), {"objective": case.objective, "episode_jobs": case.episode_jobs}
    run = jaxsched.train_dispatch(
        "queue", case.seen, jaxsched.Fleet.of(case.slots), seeds=SEEDS, hyperparameters=chosen
    )
    tuned, built_in, trained = (
        np.array([[_figure(case, part, policy) for policy in some] for part in case.unseen])
        for some in ([_rule(best)], RULES, run.policies)
    )
    row = {"unseen": case.name, "figure": KEYS[case.objective], "easy": built_in[:, 1].mean()}
    hindsight = np.log(built_in).mean(axis=0).argmin()
    row |= {"best_built_in": RULES[hindsight], "built_in": built_in[:, hindsight].mean()}
    row |= {"tuned_rule": str(best), "tuned": tuned.mean(), "trained": trained.mean()}
    row["over_tuned_on_seen"] = np.mean([*map(on_seen, run.policies)]) / on_seen(_rule(best))
    for name, rival in ("tuned", tuned), ("built_in", built_in[:, [hindsight]]):
        logs = np.log(trained / rival)
        half = np.hypot(*(stats.t.ppf(0.975, len(x) - 1) * stats.sem(x) for x in (logs.mean(0), logs.mean(1))))
        ratio, low, high = np.exp(logs.mean() + np.array([0, -half, half]))
        row |= {f"over_{name}": ratio, f"over_{name}_low": low, f"over_{name}_high": high}
    return row


def learned() -> Rows:
    """The trained policy beside the rule that was tuned on the same jobs, and the best built-in one in hindsight."""
    return [_judged(case) for case in _cases()]


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxsched.InputWarning)
    run_parts("queues", {part.__name__: part for part in (heft, learned)}, __doc__)
