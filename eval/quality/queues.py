"""Queue policies: `critical-path` beside SAGA's HEFT, and the trained policy beside tuned rules on unseen jobs.

The part `heft` needs the package anrg-saga, and both need the public data that JAXSCHED_SHARED names.
"""

import itertools
import os
import warnings
from pathlib import Path
from typing import Any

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
# The powers of the tuned rule: of a task's estimate, width, wait over estimate, critical path and job's remaining work.
POWERS = [
    np.array(powers, np.float32)
    for powers in itertools.product((0, -1), (-1, 0, 1), (0, 0.5, 1), (0, 0.1, 0.5), (0, -1))
]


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


def product_of_powers(powers: Any, task: Any) -> Any:
    """It covers WFP3, the smallest area first, and the rules that are built in but `fair-share`."""
    waited = 1 + task.wait / (task.estimate + 1)
    factors = jnp.stack([task.estimate + 1, task.width, waited, task.critical_path + 1, task.remaining_work + 1])
    return (powers * jnp.log(factors)).sum()


def _settings() -> dict[str, tuple[Any, list[Any], jaxsched.Fleet, str]]:
    """Jobs to train and tune on, unseen parts to judge on, the fleet and the objective."""
    found: dict[str, Any] = {}
    for name, file, machines in ("NASA", "NASA-iPSC-1993-3.1-cln.swf.gz", 128), ("HPC2N", "hpc2n.swf", 240):
        log = jaxsched.read_trace(DATA / "traces" / file)
        log = log.scaled(LOAD * machines / log.demand().sum())
        cuts = np.linspace(0.6 * log.jobs, log.jobs, PARTS + 1).astype(int)
        parts = [log.part(*pair) for pair in itertools.pairwise(cuts)]
        found[name] = log.part(0, cuts[0]), parts, jaxsched.Fleet.of(machines), "slowdown"
    files, streams = sorted(DATA.glob("workflows/*.json")), []
    for graphs in (jaxsched.read_graphs(*files[:2]), jaxsched.read_graphs(*files[2:])):
        streams.append(jaxsched.Workload(LOAD * 16 / graphs.work.mean(), 1000, {"": 1}, graphs=graphs))
    unseen = [streams[1].trace(seed) for seed in range(PARTS)]
    return found | {"other workflows": (streams[0].trace(), unseen, jaxsched.Fleet.of(16), "response")}


def learned() -> Rows:
    """The interval of the difference is paired, and covers the unseen parts and the training seeds."""
    rows: Rows = []
    for name, (seen, parts, fleet, objective) in _settings().items():
        key = "bounded_slowdown" if objective == "slowdown" else "mean_response"

        def figures(policies: list[Any], jobs: Any, key: str = key, fleet: Any = fleet) -> list[float]:
            return [row[key] for row in jaxsched.compare(policies, jobs, fleet, breakdown=False).rows]

        tunable = [jaxsched.QueuePolicy(product_of_powers, params=powers, backfill=True) for powers in POWERS]
        rules: list[Any] = [*RULES, *tunable]
        best = rules[int(np.argmin(figures(rules, seen)))]
        chosen = {"objective": objective, "episode_jobs": 512 if objective == "slowdown" else 48}
        run = jaxsched.train_dispatch("queue", seen, fleet, seeds=SEEDS, hyperparameters=chosen)
        nets = [jaxsched.QueuePolicy(policy.act, params=policy.params, backfill=True) for policy in run.policies]
        found = np.array([figures([best, *nets, *RULES], part) for part in parts])
        gaps, built_in = found[:, 1 : 1 + SEEDS] - found[:, :1], found[:, 1 + SEEDS :].mean(axis=0)
        halves = [stats.t.ppf(0.975, len(x) - 1) * stats.sem(x) for x in (gaps.mean(axis=0), gaps.mean(axis=1))]
        row = {"jobs": name, "figure": key, "easy": built_in[1], "best_built_in": RULES[built_in.argmin()]}
        row |= {
            "its_figure": built_in.min(),
            "tuned_rule": str(getattr(best, "params", best)),
            "tuned": found[:, 0].mean(),
        }
        rows.append(row | {"trained": found[:, 0].mean() + gaps.mean(), "difference_ci": np.hypot(*halves)})
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxsched.InputWarning)
    run_parts("queues", {part.__name__: part for part in (heft, learned)}, __doc__)
