"""The shipped policies, `shadow-price` and `scorer`, on jobs that they were not fitted to, beside simpler rules."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from scipy import stats

import jaxsched
from eval.measuring import Rows, run_parts

SEED = 2024  # the recipes use 0
FIGURES = ["success_rate", "mean_response", "p99_response"]
MIXES = ((0.9, 5), (0.5, 5), (0.5, 3), (0.5, 1))  # the share of I/O jobs, and I/O machines in 10
LOADS = ((0.9, 5, 2.5), (0.9, 5, 3.2), (0.5, 1, 2.5), (0.5, 5, 4.5), (0.5, 5, 4.85))  # and jobs a second a machine
TRACES: dict[str, dict[str, Any]] = {
    "AzureLLMInferenceTrace_code.csv": {"columns": {"arrival": "TIMESTAMP", "length": "GeneratedTokens"}, "speed": 20},
    "synthetic_trace.jsonl": {
        "columns": {"arrival": "timestamp", "length": "output_length"},
        "speed": 50,
        "time_unit": "ms",
    },
    "NASA-iPSC-1993-3.1-cln.swf.gz": {"widths": False},
    "hpc2n.swf": {"widths": False},
    "easy_mediumWL_smallPF.swf": {"widths": False},
}


def _pile(params: Any, memory: None, seen: jaxsched.Observation, key: Any) -> tuple[None, Any]:
    """Earliest-finish, but a late job joins the longest queue under so many deadlines, of its type or another."""
    deadlines, own_type = params
    late = seen.response.min() > seen.deadline
    allowed = late & (seen.match == own_type) & (seen.wait <= deadlines * seen.deadline)
    return None, seen.lowest(jnp.where(allowed, -seen.wait, seen.response))


SHIPPED: dict[str, Any] = {name: name for name in ("triage", "scorer", "shadow-price")}
PILES = {
    f"pile {deadlines:g} {'own' if own_type else 'other'}": jaxsched.Policy(
        _pile, params=(np.float32(deadlines), np.bool_(own_type))
    )
    for deadlines, own_type in ((2, False), (2, True), (8, True))
}


def paper(share: float, io: int, rate: float = 2.5, machines: int = 10) -> tuple[jaxsched.Workload, jaxsched.Fleet]:
    workload = jaxsched.Workload(rate * machines, max(8000, 200 * machines), {"io": share, "compute": 1 - share})
    return workload, jaxsched.Fleet.of(io=io, compute=10 - io).resized(machines)


def half_width(samples: pd.Series) -> float:
    """Of a 95% interval for their mean."""
    return float(stats.t.ppf(0.975, len(samples) - 1) * samples.sem())


def scored(policies: Mapping[str, Any], setting: tuple[Any, Any], streams: int, bound: bool = False) -> Rows:
    """A row for each policy, with its lead over the first on the same streams, and the share of the gap that it is."""
    rows: Rows = []
    for name, policy in policies.items():
        found = jaxsched.compare(
            policy, *setting, streams=streams, seed=SEED, breakdown=False, bound=bound and not rows
        )
        table = found.table("streams")
        if not rows:
            first = table
        lead = table["success_rate"] - first["success_rate"]
        row = {"policy": name} | {key: found.rows[0][key] for key in (*FIGURES, "success_rate_ci", "mean_response_ci")}
        row |= {"lead": lead.mean(), "lead_ci": half_width(lead)}
        if bound:
            gap = first["success_bound"] - first["success_rate"]
            closed = lead.mean() / gap.mean()
            row |= {"bound": first["success_bound"].mean(), "closed": closed}
            row["closed_ci"] = half_width(lead - closed * gap) / gap.mean()  # by the delta method
        rows.append(row)
    return rows


def mixes() -> Rows:
    """The AIRL paper's ten machines."""
    return [
        {"io_share": share, "io_machines": io} | row
        for share, io in MIXES
        for row in scored(SHIPPED | PILES, paper(share, io), streams=256)
    ]


def large() -> Rows:
    return [
        dict(zip(("machines", "io_share", "io_machines_in_10", "rate"), (machines, *load), strict=True)) | row
        for machines in (50, 200)
        for load in LOADS
        for row in scored(SHIPPED | PILES, paper(*load, machines), streams=16, bound=True)
    ]


def one_run(policies: Mapping[str, Any], trace: jaxsched.Trace, fleet: jaxsched.Fleet | None) -> pd.DataFrame:
    rows = jaxsched.compare(list(policies.values()), trace, fleet, breakdown=False).rows
    return pd.DataFrame(rows, index=list(policies))[FIGURES]


def traces() -> Rows:
    """The logs have no deadlines, so each is run under three multiples of its mean length, at about 70% load."""
    rows, policies = [], SHIPPED | {"earliest": "earliest", "round-robin": "round-robin"}
    for name, reading in TRACES.items():
        path = Path(os.environ["JAXSCHED_SHARED"]) / "data/traces" / name
        mean_length = jaxsched.read_trace(path, **reading).mean_length
        for multiple in (1, 3, 10):
            run = one_run(policies, jaxsched.read_trace(path, deadline=multiple * mean_length, **reading), None)
            rows += run.reset_index(names="policy").assign(trace=name, deadline=multiple).to_dict("records")
    return rows


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "queues grow")
    parts = [mixes, large, *([traces] if "JAXSCHED_SHARED" in os.environ else [])]
    run_parts("policies", {part.__name__: part for part in parts}, __doc__)
