"""The dispatch simulator's speed and memory, beside SimPy, Numba and C. It needs the `bench` extra and a C compiler."""

import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

import jaxsched
from eval.measuring import Rows, command, fastest, run_parts, seconds
from eval.peers.avx2 import with_avx2
from eval.peers.dispatch import numba_all_cores, numba_one_thread, with_simpy
from eval.quality.agreement import SLOWDOWN

JOBS, STREAMS = 8000, 1024
RULE = ("--policy", "earliest-finish")


def mean_response(policy: str, workload: jaxsched.Workload, fleet: jaxsched.Fleet | None, streams: int) -> float:
    return jaxsched.compare(policy, workload, fleet, streams=streams, breakdown=False).rows[0]["mean_response"]


def simpy_on(workload: jaxsched.Workload, **model: Any) -> Callable[[], float]:
    trace = workload.trace()
    return partial(with_simpy, np.diff(trace.arrival, prepend=0), trace.length[:, None] * SLOWDOWN[trace.type], **model)


def race(works: dict[str, Callable[[], float]]) -> Rows:
    """SimPy runs the first stream and the others all of them. Each one's first run, which compiles, is timed apart."""
    first = {name: seconds(work) for name, work in works.items()}
    best = fastest(works, rounds=9)
    rates = {name: JOBS * (1 if name == "SimPy" else STREAMS) / time for name, time in best.items()}
    return [
        {"simulator": name, "million_jobs_a_second": rate / 1e6, "times_simpy": rate / rates["SimPy"]}
        | {"first_run_extra_s": first[name] - best[name], "mean_response": works[name]()}
        for name, rate in rates.items()
    ]


def simulators() -> Rows:
    jobs = jaxsched.Workload().draw(0, np.arange(STREAMS, dtype=np.int32), 0, JOBS)
    arrays = [np.ascontiguousarray(np.asarray(field).T) for field in (jobs.gap, jobs.length, jobs.type)]
    return race(
        {
            "SimPy": simpy_on(jaxsched.Workload()),
            "Numba, one thread": partial(numba_one_thread, *arrays, SLOWDOWN),
            "Numba, all cores": partial(numba_all_cores, *arrays, SLOWDOWN),
            **({"C with AVX2, all cores": with_avx2(*arrays)} if platform.machine() == "x86_64" else {}),
            "jaxsched, generating the jobs too": partial(
                mean_response, "earliest-finish", jaxsched.Workload(), None, STREAMS
            ),
        }
    )


def slots() -> Rows:
    workload = jaxsched.Workload(rate=100, jobs=JOBS)
    fleet = jaxsched.Fleet([jaxsched.Group(5, kind, slots=4) for kind in workload.types])
    ours = partial(mean_response, "least-request", workload, fleet, STREAMS)
    return race({"SimPy": simpy_on(workload, slots=4, least_request=True), "jaxsched, generating the jobs too": ours})


def commands(cases: dict[str, tuple[int, tuple[object, ...]]]) -> Rows:
    """Each command with nothing compiled, and then again; by case, its jobs and its arguments."""
    rows = []
    for case, (jobs, arguments) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            (cold, cold_memory), (warm, memory) = (command(*arguments, cache=Path(folder)) for _ in range(2))
        simpy_rate = JOBS / fastest({"SimPy": simpy_on(jaxsched.Workload())})["SimPy"]
        rows.append({"case": case, "cold_s": cold, "warm_s": warm, "peak_gb": max(memory, cold_memory)})
        rows[-1] |= (
            {"cold_times_simpy": jobs / cold / simpy_rate, "warm_times_simpy": jobs / warm / simpy_rate} if jobs else {}
        )
    return rows


def whole() -> Rows:
    sizes = {
        "16,384 streams": (16_384, JOBS),
        "a tenth of the streams": (1638, JOBS),
        "a tenth of the jobs": (16_384, JOBS // 10),
    }
    cases: dict[str, Any] = {"no arguments": (0, ("compare",))}
    return commands(
        cases | {c: (s * j, ("compare", *RULE, "--streams", s, "--jobs", j)) for c, (s, j) in sizes.items()}
    )


def growth() -> Rows:
    """Without start-up, which would flatter the ratios."""
    sizes = {
        "1,024 streams": (1024, JOBS),
        "ten times the streams": (10_240, JOBS),
        "ten times the jobs": (1024, 10 * JOBS),
    }
    works = {
        c: partial(mean_response, "earliest-finish", jaxsched.Workload(jobs=j), None, s) for c, (s, j) in sizes.items()
    }
    best = fastest(works, rounds=4)
    return [{"case": case, "seconds": time, "ratio": time / best["1,024 streams"]} for case, time in best.items()]


def large_fleet(machines: int, jobs: int) -> tuple[object, ...]:
    setting = ("--fleet", machines, "--slots", 2, "--rate", 8 * machines, "--jobs", jobs, "--streams", 1)
    return "compare", "--policy", "least-request", *setting


def large() -> Rows:
    sizes = (1000, 10**6), (100, 10**6), (1000, 10**5)
    return commands({f"{m:,} machines, {j:,} jobs": (0, large_fleet(m, j)) for m, j in sizes})


@contextmanager
def ten_million_rows() -> Iterator[tuple[object, ...]]:
    """The arguments of `compare` on a CSV file with dates."""
    rng, rows = np.random.default_rng(0), 10**7
    stamps = (1.7e15 + rng.exponential(4e4, rows).cumsum()).astype("datetime64[us]")
    with tempfile.TemporaryDirectory() as folder:
        columns = {"arrival": stamps, "length": rng.lognormal(-2, 1, rows).round(4), "type": rng.integers(3, size=rows)}
        pyarrow.csv.write_csv(pa.table(columns), path := Path(folder) / "trace.csv")
        del columns, stamps
        yield "compare", path, *RULE, "--deadline", 1


def sizing_command() -> tuple[object, ...]:
    path = Path(os.environ["JAXSCHED_SHARED"]).resolve() / "data/traces/lora_request_trace.csv"
    five = [f"--policy={name}" for name in ("round-robin", "least-request", "peak-ewma", "earliest-finish", "scorer")]
    columns = "--column=arrival=gmt_create", "--column=length=exec_time_seconds", "--deadline=120"
    return "size", path, *columns, *five, "--slo", "p99=120"


if __name__ == "__main__":
    run_parts("dispatch", {part.__name__: part for part in (simulators, slots, whole, growth, large)}, __doc__)
