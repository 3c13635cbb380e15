"""The speed and memory of a central queue and of task graphs. The part `easy` needs the data in JAXSCHED_SHARED."""

import os
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

import jaxsched
from eval.measuring import Rows, command, fastest, run_parts, seconds
from eval.peers.easy import easy_starts
from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.engine import blocks
from jaxsched.dispatch.policies.queue import QUEUED
from jaxsched.dispatch.simulate import simulate
from jaxsched.dispatch.workloads.trace import BY_JOB

REPLAYED_JOBS = 2**18


def run(policy: str, jobs: Any, machines: int, recorded: int = 0) -> Any:
    return simulate([QUEUED[policy]], jobs, jaxsched.Fleet.of(machines), RunConfig(recorded=recorded))[0]


def engine_seconds(log: jaxsched.Trace, machines: int) -> float:
    """In compiled code, for each of many replays in one run. The queue empties between them."""
    times = REPLAYED_JOBS // log.jobs
    starts = (log.arrival[-1] + log.length.sum()) * np.arange(times)
    columns: Any = {name: np.tile(one, times) for name in BY_JOB if (one := getattr(log, name)) is not None}
    replays, advance = replace(log, arrival=(starts[:, None] + log.arrival).ravel(), **columns), blocks.advance
    totals: list[float] = []

    def timed(*arguments: Any) -> Any:
        results: list[Any] = []
        totals[-1] += seconds(lambda: results.append(jax.block_until_ready(advance(*arguments))))
        return results[0]

    with mock.patch.object(blocks, "advance", timed):
        for _ in range(3):
            totals.append(0)
            run("easy", replays, machines)
    return min(totals) / times


def easy() -> Rows:
    """EASY once compiled, alone and as a whole call with its setup, beside a plain loop that is given lists."""
    rows: Rows = []
    for file, machines in ("NASA-iPSC-1993-3.1-cln.swf.gz", 128), ("hpc2n.swf", 240):
        for load in 1, 2, 4:
            log = jaxsched.read_trace(Path(os.environ["JAXSCHED_SHARED"]) / "data/traces" / file).scaled(load)
            assert log.graphs
            estimate = log.graphs.length if log.graphs.estimate is None else log.graphs.estimate
            columns = log.arrival, log.length, log.graphs.width[log.graph], estimate[log.graph]
            arrival, length, width, estimates = (column.tolist() for column in columns)
            plain = partial(easy_starts, arrival, length, width, estimates, machines)
            same = np.isclose(run("easy", log, machines, 1).outcomes.wait[:, 0], plain() - log.arrival)
            run("easy", log, machines)
            times = fastest({"plain": plain, "call": partial(run, "easy", log, machines)}, rounds=3)
            times["engine"] = engine_seconds(log, machines)
            row = {"log": file, "load_scale": load, "jobs": log.jobs, "same_start": same.sum(), **times}
            rows.append(row | {f"{name}_times_as_fast": times["plain"] / times[name] for name in ("call", "engine")})
    return rows


def million() -> Rows:
    """Whole commands on a million tasks at a load of 80%, with nothing compiled before."""
    rows: Rows = []
    flags = ["--graph=layered:5x4", "--lengths=exponential", "--jobs=50000", "--rate=12.8", "--fleet=64", "--streams=1"]
    for policy in "critical-path", "least-request":
        with tempfile.TemporaryDirectory() as cache:
            taken, peak = command("compare", *flags, "--policy", policy, cache=Path(cache))
        rows.append({"policy": policy, "seconds": taken, "gigabytes": peak})
    return rows


def _wide_jobs(jobs: int, load: float) -> jaxsched.Trace:
    """For 128 slots. At an infinite load all arrive at once."""
    rng = np.random.default_rng(0)
    length, width = rng.exponential(100, jobs), 2 ** rng.integers(7, size=jobs)
    arrival = rng.exponential((length * width).mean() / 128 / load, jobs).cumsum()
    estimate = length * rng.uniform(1, 3, jobs)
    return jaxsched.trace_of_tasks(arrival, length, width=width, estimate=estimate, user=rng.integers(50, size=jobs))


def growth() -> Rows:
    """Ten times the tasks: at a load of 80%, and all in the queue at once."""
    graphs = partial(jaxsched.Workload, 25.6, lengths="exponential", graphs=jaxsched.read_graphs("layered:5x4"))
    cases: dict[tuple[str, str], list[Any]] = {
        ("easy", "load 80%"): [_wide_jobs(jobs, 0.8) for jobs in (100_000, 1_000_000)],
        ("least-work", "load 80%, graphs"): [graphs(jobs) for jobs in (5000, 50_000)],
        ("easy", "all at once"): [_wide_jobs(jobs, np.inf) for jobs in (5000, 50_000)],
        ("fair-share", "all at once"): [_wide_jobs(jobs, np.inf) for jobs in (1000, 10_000)],
        ("fcfs", "all at once"): [_wide_jobs(jobs, np.inf) for jobs in (5000, 50_000)],
    }
    rows: Rows = []
    for (policy, jobs), (few, many) in cases.items():
        times = fastest({"few": partial(run, policy, few, 128), "many": partial(run, policy, many, 128)}, rounds=2)
        rows.append(
            {"policy": policy, "jobs": jobs, "few_jobs": few.jobs, **times, "ratio": times["many"] / times["few"]}
        )
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore", jaxsched.InputWarning)
    run_parts("workflows", {part.__name__: part for part in (easy, million, growth)}, __doc__)
