"""Replaying a log on the fleet that made it, as a check of what was inferred from it."""

import warnings
from dataclasses import replace

import numpy as np

from jaxsched.api.compare import compare
from jaxsched.dispatch.workloads.trace import Trace
from jaxsched.errors import InputError, InputWarning, counted
from jaxsched.report.words import duration

MOST_JOBS = 500_000
PERCENTILES = (50, 95, 99)
CLOSE = 0.1
# For each kind of balancer, the policy by the log's format; None is for any other format.
POLICIES: dict[str, dict[str | None, str]] = {
    "least connections": {"haproxy": "haproxy-leastconn", None: "nginx-least-conn"},
    "two choices": {"haproxy": "haproxy-random", "nginx": "nginx-random-two", None: "envoy-least-request"},
    "round robin": {None: "weighted-round-robin"},
    "random": {None: "random"},
}


def replay_log(trace: Trace) -> Trace:
    """Simulate `trace.served_by` under the balancer that the log suggests.

    Returns the trace with a note that sets the percentiles beside the logged ones, which `origin["replay"]` has too.
    The servers are chosen by the policy and not as logged, since that would give back the logged times by construction.
    """
    if trace.served_by is None or trace.measured_response is None:
        raise InputError("this trace has no fleet to replay; it needs a log with response times and servers")
    policies = POLICIES[trace.origin["balancer"]]
    policy, part = policies.get(trace.origin["format"], policies[None]), trace.part(0, MOST_JOBS)
    part = replace(part, length=part.length * trace.origin["speedup"])
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        (row,) = compare(policy, part, trace.served_by, breakdown=False).rows
    logged = np.percentile(trace.measured_response[:MOST_JOBS], PERCENTILES).tolist()
    pairs = {f"p{p}": (time, row[f"p{p}_response"] or 0) for p, time in zip(PERCENTILES, logged, strict=True)}
    shown = ", ".join(f"{name} {duration(ours)} (logged {duration(theirs)})" for name, (theirs, ours) in pairs.items())
    note = f"Replayed on the log's {counted(trace.served_by.machines, 'server')} under {policy}: {shown}."
    if any(abs(ours - theirs) > CLOSE * theirs + 0.001 for theirs, ours in pairs.values()):
        note += f" Some differ by over {CLOSE:.0%}, so expect the other figures to be as far off."
    found = {name: {"logged": theirs, "replayed": ours} for name, (theirs, ours) in pairs.items()}
    return replace(trace, notes=[*trace.notes, note], origin={**trace.origin, "replay": found | {"policy": policy}})
