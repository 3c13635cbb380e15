"""Scaling a replica's predicted step times to the summary of one benchmark."""

from dataclasses import replace

from jaxsched.dispatch.config import RunConfig
from jaxsched.dispatch.model.fleet import Fleet, Group
from jaxsched.dispatch.policies.registry import FIXED
from jaxsched.dispatch.simulate import simulate
from jaxsched.dispatch.workloads.generated import Workload
from jaxsched.errors import InputError
from jaxsched.formats.llm_summary import Summary
from jaxsched.report.results import Row
from jaxsched.report.summary import metrics_of

ROUNDS, CLOSE = 12, 0.002
STREAMS = 4
TOKENS_CV = 0.05  # a summary gives only mean lengths, and a load generator's are nearly equal
FARTHEST = 3  # times faster or slower than predicted; beyond that, the fleet file describes another server


def _predicted(summary: Summary, replica: Group) -> dict[str, float]:
    tokens = {"input_tokens": summary.input_tokens, "output_tokens": summary.output_tokens, "tokens_cv": TOKENS_CV}
    load = {"rate": summary.rate} if summary.rate else {"concurrency": summary.concurrency}
    workload, fleet = Workload(jobs=summary.requests, **tokens, **load), Fleet([replica])  # type: ignore[arg-type]
    (totals,) = simulate([FIXED["round-robin"]], workload, fleet, RunConfig(streams=STREAMS))
    values = metrics_of(totals, workload, fleet).values
    if values["too_large"]:
        raise InputError("the benchmark's requests do not fit this replica's cache or context; check its keys")
    return values


def scaled_speed(summary: Summary, replica: Group) -> tuple[float, list[Row]]:
    """The speed at which the time per token is the measured one, and the rows of `calibrate` at that speed."""
    slowest, fastest, speed = replica.speed / FARTHEST, replica.speed * FARTHEST, replica.speed
    for _ in range(ROUNDS):
        values = _predicted(summary, replica := replace(replica, speed=speed))
        if abs((ratio := values["mean_tpot"] / summary.tpot) - 1) < CLOSE:
            break
        # Under an open loop a faster server also has smaller batches, so the plain correction can overshoot.
        slowest, fastest = (speed, fastest) if ratio > 1 else (slowest, speed)
        speed = round(speed * ratio if slowest < speed * ratio < fastest else (slowest * fastest) ** 0.5, 4)
    if abs(ratio - 1) > 0.05:
        raise InputError(
            f"the benchmark is over {FARTHEST} times {'faster' if ratio > 1 else 'slower'} than this replica; check "
            "the fleet file's model, gpu, tensor_parallel and precision, and that one replica served it"
        )
    pairs = (("mean_tpot", summary.tpot), ("mean_ttft", summary.ttft))
    rows = [
        {"figure": name, "requests": summary.requests, "measured": x, "predicted": values[name]} for name, x in pairs
    ]
    return replica.speed, [row | {"error": row["predicted"] / row["measured"] - 1} for row in rows]  # type: ignore[operator]
