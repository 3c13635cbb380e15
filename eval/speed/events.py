"""The event engine's speed and memory, beside SimPy. It needs the `bench` extra."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxsched
from eval.measuring import Rows, command, fastest, run_parts, seconds
from eval.peers.shared_cores import with_callbacks, with_processes

MACHINES, STREAMS, DAY = 10, 1024, 86_400
FLEET = jaxsched.Fleet([jaxsched.Group(MACHINES, discipline="shared")])
WORKLOAD = jaxsched.Workload(rate=35, jobs=8000, mix={"job": 1}, lengths="exponential")  # a load of 70%
AUTOSCALED = """
[[group]]
count = 50
slots = 4
discipline = "shared"
{group}
[autoscale]
target = 0.6
startup = 30
"""
TROUBLED = AUTOSCALED.format(group="max_jobs = 16\nmtbf = 86400\nmttr = 120") + "[client]\ntimeout = 120\nretries = 2\n"


def mean_response(policy: str, workload: jaxsched.Workload, streams: int) -> float:
    return jaxsched.compare(policy, workload, FLEET, streams=streams, breakdown=False).rows[0]["mean_response"]


def shared() -> Rows:
    """SimPy runs the first stream, which it is given. We run all of them, and generate their jobs too."""
    rows: Rows = []
    for policy, rate in ("least-request", 35), ("round-robin", 35), ("least-request", 45), ("round-robin", 45):
        workload = replace(WORKLOAD, rate=rate)
        trace = workload.trace()
        model = np.diff(trace.arrival, prepend=0), trace.length, MACHINES, policy
        works = {"processes": partial(with_processes, *model), "callbacks": partial(with_callbacks, *model)}
        ours = partial(mean_response, policy, workload, STREAMS)
        first, best = seconds(ours), fastest(works | {"ours": ours}, rounds=5)
        expected = mean_response(policy, workload, 1)
        rows.append(
            {"policy": policy, "load": rate * workload.mean_length / MACHINES}
            | {"million_jobs_a_second": workload.jobs * STREAMS / best["ours"] / 1e6}
            | {f"times_simpy_{name}": STREAMS * best[name] / best["ours"] for name in works}
            | {"first_run_extra_s": first - best["ours"]}
            | {"relative_difference": max(abs(work() / expected - 1) for work in works.values())}
        )
    return rows


def write_trace(path: Path, requests: int) -> None:
    """A million a day, at a rate that swings by 60%. At the peak they keep 110 of the 200 slots busy."""
    rng, days = np.random.default_rng(0), requests / 10**6
    moments = np.sort(rng.uniform(0, days * DAY, 2 * requests))
    chance = (1 - 0.6 * np.cos(2 * np.pi * moments / DAY)) / 1.6
    arrival = np.sort(rng.choice(moments[rng.random(len(moments)) < chance], requests, replace=False))
    table = pd.DataFrame({"arrival": arrival, "length": rng.lognormal(1.3, 1, requests)})
    table.round(3).to_csv(path, index=False)


def day() -> Rows:
    """The whole command, from reading the file to printing the table: with nothing compiled, and then again."""
    cases = {
        "a day": (10**6, AUTOSCALED.format(group="")),
        "four days": (4 * 10**6, AUTOSCALED.format(group="")),
        "a day with outages, a cap, timeouts and retries": (10**6, TROUBLED),
    }
    rows: Rows = []
    for case, (requests, fleet) in cases.items():
        with tempfile.TemporaryDirectory() as name:
            trace, fleet_file = Path(name) / "trace.csv", Path(name) / "fleet.toml"
            write_trace(trace, requests)
            fleet_file.write_text(fleet)
            arguments = "compare", trace, "--fleet", fleet_file, "--policy", "least-request", "--streams", 1
            (cold, cold_memory), (warm, memory) = (command(*arguments, cache=Path(name) / "cache") for _ in range(2))
        rows.append({"case": case, "cold_s": cold, "warm_s": warm, "peak_gb": max(memory, cold_memory)})
    return rows


def growth() -> Rows:
    """Without start-up, which would flatter the ratios."""
    sizes = {"256 streams": (256, 8000), "ten times the streams": (2560, 8000), "ten times the jobs": (256, 80_000)}
    works = {c: partial(mean_response, "least-request", replace(WORKLOAD, jobs=j), s) for c, (s, j) in sizes.items()}
    best = fastest(works, rounds=4)
    return [{"case": case, "seconds": time, "ratio": time / best["256 streams"]} for case, time in best.items()]


def overload() -> Rows:
    """At a load of 150%, where the jobs in flight grow with the run."""
    rows: Rows = []
    for streams in 1, 64:
        runs = {jobs: replace(WORKLOAD, rate=75, jobs=jobs) for jobs in (20_000, 200_000)}
        works = {str(jobs): partial(mean_response, "round-robin", workload, streams) for jobs, workload in runs.items()}
        short, long = fastest(works, rounds=3).values()
        rows.append({"streams": streams, "seconds": short, "with_ten_times_the_jobs": long, "ratio": long / short})
    return rows


if __name__ == "__main__":
    run_parts("events", {part.__name__: part for part in (shared, day, growth, overload)}, __doc__)
