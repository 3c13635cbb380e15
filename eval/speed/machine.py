"""This machine's CPU and GPU: do they agree, and how fast do they simulate, train and run the pool?

It needs only the core dependencies, and starts nothing that it expects to end after five minutes.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

import jaxsched
from eval.measuring import Rows, peak_gigabytes, run_parts, seconds
from eval.quality.agreement import agreement

JOBS, LEARNING_STEPS = 8000, 6 * 8000
PROBLEMS = jaxsched.ALGORITHMS["greedy"].problems
LIMIT, STARTED = 5 * 60, time.monotonic()
MODELS: dict[str, tuple[Any, ...]] = {
    "earliest-finish": ("earliest-finish", jaxsched.Workload(jobs=JOBS), None),
    "shared cores": (
        "least-request",
        jaxsched.Workload(rate=35, jobs=JOBS, mix={"job": 1}, lengths="exponential"),
        jaxsched.Fleet([jaxsched.Group(10, discipline="shared")]),
    ),
}


def seconds_left() -> float:
    return LIMIT - (time.monotonic() - STARTED)


def cpu_and_accelerator() -> tuple[Any, Any | None]:
    return jax.devices("cpu")[0], None if jax.default_backend() == "cpu" else jax.devices()[0]


def cold_and_warm(device: Any, work: Callable[[], object]) -> dict[str, Any]:
    with jax.default_device(device):
        cold, warm = seconds(work), seconds(work)
    on_device = (device.memory_stats() or {}).get("peak_bytes_in_use")
    peak = peak_gigabytes() if on_device is None else on_device / 2**30
    return {"device": device.device_kind, "seconds": warm, "first_run_s": cold, "peak_gb_so_far": peak}


def simulate(model: str, streams: int) -> None:
    jaxsched.compare(*MODELS[model], streams=streams, breakdown=False)


def train(seeds: int) -> None:
    jaxsched.train_dispatch("airl", seeds=seeds)


def label(instances: int) -> None:
    jaxsched.run_pool([jaxsched.generate_instances(problem, instances // len(PROBLEMS)) for problem in PROBLEMS])


def _widening(model: str) -> Rows:
    """At four times the streams, until a run takes a second."""
    cpu, accelerator = cpu_and_accelerator()
    rows: Rows = []
    cpu_rates: dict[int, float] = {}
    for device in filter(None, (cpu, accelerator)):
        for streams in (4**power for power in range(4, 9)):
            row = cold_and_warm(device, partial(simulate, model, streams))
            rate = streams * JOBS / row["seconds"]
            if device is cpu:
                cpu_rates[streams] = rate
            row |= {"million_jobs_a_second": rate / 1e6, "times_cpu": rate / cpu_rates[min(streams, max(cpu_rates))]}
            rows.append({"model": model, "streams": streams, **row})
            if row["seconds"] > 1 or seconds_left() < 60:
                break
    if accelerator:
        ahead = [f"from {row['streams']:,} streams" for row in rows if row["times_cpu"] > 1] or ["at no size here"]
        print(f"\n{model}: {accelerator.device_kind} is faster than the CPU {ahead[0]}.")
    return rows


def simulation() -> Rows:
    """All of `compare`, drawing and counting included."""
    return [row for model in MODELS for row in _widening(model)]


def training() -> Rows:
    """AIRL at the paper's length, with the drawing of jobs and the expert's pre-training."""
    cpu, accelerator = cpu_and_accelerator()
    rows: Rows = []
    for device, seeds in ((cpu, 16 * (os.cpu_count() or 1)), (accelerator, 1024)):
        if device and seconds_left() > 100:
            row = cold_and_warm(device, partial(train, seeds))
            rows.append({"seeds": seeds, **row, "steps_a_second": seeds * LEARNING_STEPS / row["seconds"]})
            rows[-1]["times_cpu"] = rows[-1]["steps_a_second"] / rows[0]["steps_a_second"]
    return rows


def pool() -> Rows:
    """All 25 algorithms, on the GPU if there is one, and on ten times the instances while there is time."""
    cpu, accelerator = cpu_and_accelerator()
    rows: Rows = []
    for instances in (1100, 11_000, 110_000):
        if seconds_left() < (20 * rows[-1]["seconds"] if rows and not accelerator else 60):
            break
        row = cold_and_warm(accelerator or cpu, partial(label, instances))
        rows.append({"instances": instances, **row, "instances_a_second": instances / row["seconds"]})
    return rows


if __name__ == "__main__":
    parts = {"agreement": lambda: agreement(*cpu_and_accelerator())}
    tables = run_parts("machine", parts | {part.__name__: part for part in (simulation, training, pool)}, __doc__)
    if cpu_and_accelerator()[1] is None:
        print("\nJAX finds no GPU here, so none was measured or checked.")
    if "agreement" in tables and not tables["agreement"]["agrees"].all():
        sys.exit("error: the results disagree; see the table of agreement")
