"""Frozen dispatch policies on unseen jobs: AIRL, PPO and the scorer, beside the best rules."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxsched
from eval.measuring import Rows, run_parts

SETTINGS = ((0.9, 5), (0.5, 5), (0.5, 3), (0.5, 1))  # the share of I/O jobs, and I/O machines of 10
STREAMS = 512
RULES = [name for name in jaxsched.POLICIES if name != "scorer"]
TRACES: dict[str, dict[str, Any]] = {
    "lora_request_trace.csv": {"columns": {"arrival": "gmt_create", "length": "exec_time_seconds"}},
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


def paper(share: float, io: int, machines: int = 10) -> tuple[jaxsched.Workload, jaxsched.Fleet]:
    workload = jaxsched.Workload(2.5 * machines, 8000, mix={"io": share, "compute": 1 - share})
    return workload, jaxsched.Fleet.of(io=io, compute=10 - io).resized(machines)


def over_seeds(agent: str, count: int, settings: Sequence[tuple[float, int]], streams: int) -> Rows:
    rows = []
    for share, io in settings:
        training = jaxsched.train_dispatch(agent, *paper(share, io), seeds=count)
        seeds = jaxsched.compare(training, *paper(share, io), streams=streams, breakdown=False).rows[0]["per_seed"]
        success, response = ([seed[name] for seed in seeds] for name in ("success_rate", "mean_response"))
        rows.append({"io_share": share, "io_machines": io, "seeds": len(seeds), "median_success": np.median(success)})
        rows[-1] |= {
            "median_response": np.median(response),
            "least_success": min(success),
            "most_success": max(success),
        }
    return rows


def airl() -> Rows:
    return over_seeds("airl", 16, SETTINGS, streams=64)


def ppo() -> Rows:
    return over_seeds("ppo", 8, SETTINGS[:1], STREAMS)


def scored(share: float, io: int, policies: Mapping[str, Any]) -> Rows:
    found = jaxsched.compare(list(policies.values()), *paper(share, io), streams=STREAMS, breakdown=False)
    return [
        {"io_share": share, "io_machines": io, "policy": name}
        | {key: row[key] for key in ("success_rate", "success_rate_ci", "mean_response")}
        for name, row in zip(policies, found.rows, strict=True)
    ]


def rules() -> Rows:
    policies = {name: name for name in ("earliest-finish", "triage")}
    return [row for setting in SETTINGS for row in scored(*setting, policies)]


def scorer() -> Rows:
    rows = []
    for setting in SETTINGS:
        rows += scored(*setting, {"trained": jaxsched.train_dispatch("scorer", *paper(*setting)), "shipped": "scorer"})
    return rows


def against_rules(
    source: jaxsched.Workload | jaxsched.Trace, fleet: jaxsched.Fleet | None, streams: int
) -> dict[str, Any]:
    result = jaxsched.compare(None, source, fleet, streams=streams, breakdown=False)
    ours, rule = result["scorer"], max((result[name] for name in RULES), key=lambda row: row["success_rate"])
    return {
        "machines": ours["machines"],
        "success_rate": ours["success_rate"],
        "best_rule": rule["policy"],
        "its_success_rate": rule["success_rate"],
        "response_over_earliest_finish": ours["mean_response"] / result["earliest-finish"]["mean_response"],
    }


def fleets() -> Rows:
    return [
        {"io_share": share, "io_machines_of_10": io} | against_rules(*paper(share, io, machines), streams=16)
        for machines in (4, 10, 50, 200)
        for share, io in SETTINGS
    ]


def traces() -> Rows:
    """The logs have no deadlines, so each is run under three multiples of its mean length, at about 70% load."""
    rows = []
    for name, reading in TRACES.items():
        path = Path(os.environ["JAXSCHED_SHARED"]) / "data/traces" / name
        for multiple in (1, 3, 10):
            deadline = multiple * jaxsched.read_trace(path, **reading).mean_length
            trace = jaxsched.read_trace(path, deadline=deadline, **reading)
            rows.append({"trace": name, "deadline_in_mean_lengths": multiple} | against_rules(trace, None, streams=1))
    return rows


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "queues grow")
    parts = [rules, airl, ppo, scorer, fleets, *([traces] if "JAXSCHED_SHARED" in os.environ else [])]
    run_parts("quality", {part.__name__: part for part in parts}, __doc__)
