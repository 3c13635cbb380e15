"""Policies that are trained on what a real balancer sees, against real balancers and against simple rules.

`outages` is a fleet of unlike machines that fail. `routers` trains on generated LLM traffic and scores on traces.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import product, starmap
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from scipy import stats

import jaxsched
from eval.measuring import Rows, run_parts

STRETCHES = 20
BALANCERS = (
    *("weighted-round-robin", "least-request", "peak-ewma", "nginx-least-conn", "nginx-random-two"),
    *("haproxy-leastconn", "haproxy-random", "envoy-least-request"),
)
ROUTERS = ("least-request", "least-kv", "least-prefill", "prefix-affinity", "earliest-finish")
# Each file's columns of arrival and of input and output tokens, and the replicas that serve it.
TRACES = {
    "AzureLLMInferenceTrace_code.csv": (("TIMESTAMP", "ContextTokens", "GeneratedTokens"), 4),
    "synthetic_trace.jsonl": (("timestamp", "input_length", "output_length"), 8),
}


def least_delay(floor: float, power: float, shun_seconds: float) -> jaxsched.Policy:
    """The least max(`floor`, (unfinished + 1) / slots) / speed ** `power`, on a machine that has lost no job lately.

    (1, 1, 0) is the rule that training starts from. A floor of 0 is least connections, with weights that the power
    tilts toward the fast machines. Shunning is a passive check like nginx's `fail_timeout`.
    """
    name = f"least delay: floor {floor:g}, power {power:g}, shunning {shun_seconds:g} s"
    params = np.array([floor, power, shun_seconds], np.float32)
    return jaxsched.Policy(_least_delay, _no_losses, params, name=name, tracks_jobs=True)


def _no_losses(params: Any, machines: int) -> tuple[Array, Array]:
    return jnp.zeros(machines, jnp.int32), jnp.zeros(machines, jnp.float32)


def _least_delay(params: Array, memory: tuple[Array, Array], seen: Any, key: Array) -> tuple[Any, Array]:
    (floor, power, shun_seconds), (sent, shunned) = params, memory
    shunned = jnp.where(sent - seen.finished > seen.unfinished, shun_seconds, shunned - seen.gap)
    occupancy = (seen.unfinished + 1) / seen.slots
    machine = seen.lowest((jnp.maximum(occupancy, floor) + 0.01 * occupancy) / seen.speed**power + 1e3 * (shunned > 0))
    return (seen.unfinished + (jnp.arange(len(sent)) == machine), shunned), machine


def _prefill_times_batch(params: None, memory: None, seen: Any, key: Array) -> tuple[None, Array]:
    """The rule that a router's training starts from: seconds of prefill, times the requests that they hold up."""
    return None, seen.lowest(seen.response * (seen.unfinished + 1))


def half_width(table: pd.DataFrame) -> float:
    """Of a 95% interval for the mean of `table` [seeds, streams], with Welch and Satterthwaite's degrees of freedom."""
    means = [each for each in (table.mean(axis=0), table.mean(axis=1)) if len(each) > 1]
    variances, degrees = np.array([(each.var() / len(each), len(each) - 1) for each in means]).T
    total = variances.sum()
    return float(stats.t.ppf(0.975, total**2 / (variances**2 / degrees).sum()) * np.sqrt(total)) if total else 0.0


def scored(policies: Sequence[Any], source: Any, fleet: jaxsched.Fleet, figures: Sequence[str]) -> Rows:
    """A row for each policy, with its lead over the first on the same jobs. A trace is cut into stretches for those."""
    rows: Rows = []
    trained: dict[str, pd.DataFrame] = {}
    for policy in policies:
        result = jaxsched.compare(policy, source, fleet, records=True)
        (found,), jobs = result.rows, result.table("jobs")
        parts = jobs["job"] * STRETCHES // source.jobs if isinstance(source, jaxsched.Trace) else jobs["stream"]
        groups, row = (
            jobs.groupby([jobs["training_seed"].fillna(0), parts]),
            {"policy": found["policy"] if rows else "trained"},
        )
        for figure in figures:
            table = groups[figure].mean().astype(float).unstack()
            over = table.iloc[0] - trained.setdefault(figure, table) if rows else 0 * trained.setdefault(figure, table)
            row |= {figure: table.mean(axis=None), f"{figure}_ci": half_width(table)}
            row |= {f"{figure}_over_trained": over.mean(axis=None), f"{figure}_over_trained_ci": half_width(over)}
        others = "p99_response", "p99_ttft", "failed", "timed_out", "rejected", "cache_hit_rate"
        rows.append(row | {name: found[name] for name in others if name in found})
    return rows


def outages() -> Rows:
    """One policy is trained for both kinds of outage. Balancers get speed x slots as their weights."""
    workload = jaxsched.Workload(21, 4096, {"": 1}, deadline=5, lengths="lognormal", mean_length=1, length_cv=1)
    groups = [
        jaxsched.Group(count, speed=speed, slots=slots, discipline="shared", mtbf=300, mttr=15)
        for count, speed, slots in ((2, 2.0, 2), (3, 1.0, 6), (3, 0.5, 4))
    ]
    crashing = jaxsched.Fleet(groups, detection_delay=4, client=jaxsched.Client(timeout=30, retries=1))
    fleets = {"crash": crashing, "hang": replace(crashing, silent_outages=True)}
    training = jaxsched.train_dispatch("balancer", [(workload, fleet) for fleet in fleets.values()], seeds=4)
    rules = [(1, 1, 0), (1, 1, 1), (1, 0.5, 0), (1, 2, 0), *product([0], (0.5, 1, 1.5, 2), (0, 1))]
    policies = [training, *starmap(least_delay, rules), *BALANCERS]
    return [
        {"outages": name} | row
        for name, fleet in fleets.items()
        for row in scored(policies, workload, fleet, ("success", "response"))
    ]


def replicas(count: int) -> jaxsched.Fleet:
    group = jaxsched.Group(count, slots=64, discipline="llm", kv_tokens=400_000, step="llama-2-70b-4xh100")
    return jaxsched.Fleet([group])


def routers() -> Rows:
    """The traffic for training is in round numbers, and is fitted to no trace. A prefix of 1 token saves nothing."""
    common: dict[str, Any] = {"deadline": None, "prefixes": 64, "burstiness": 4, "burst_jobs": 50}
    kinds = [(20, 1000, 200, 1), (15, 3000, 50, 1), (15, 4000, 100, 2000), (8, 12_000, 100, 10_000)]
    traffic = [
        (
            jaxsched.Workload(rate, input_tokens=inputs, output_tokens=outputs, prefix_tokens=shared, **common),
            replicas(8),
        )
        for rate, inputs, outputs, shared in kinds
    ]
    search = {"epochs": 4, "generations": 4, "episode_jobs": 256}
    training = jaxsched.train_dispatch("balancer", traffic, seeds=3, hyperparameters=search)
    policies = [training, jaxsched.Policy(_prefill_times_batch, name="prefill x batch", tracks_jobs=True), *ROUTERS]
    rows = []
    for name, (columns, count) in TRACES.items():
        roles = dict(zip(("arrival", "input_tokens", "output_tokens"), columns, strict=True))
        trace = jaxsched.read_trace(Path(os.environ["JAXSCHED_SHARED"]) / "data/traces" / name, columns=roles)
        rows += [{"trace": name} | row for row in scored(policies, trace, replicas(count), ("ttft", "response"))]
    return rows


if __name__ == "__main__":
    parts = [outages, *([routers] if "JAXSCHED_SHARED" in os.environ else [])]
    run_parts("trained", {part.__name__: part for part in parts}, __doc__)
