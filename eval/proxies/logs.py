"""What a run of `eval.proxies.measure` left, as requests and as a fleet."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import jaxsched as js
from eval.proxies.configuration import LOGGED, TICKS_PER_SECOND
from eval.proxies.setups import CHECK_SECONDS, FAILED_CHECKS, Setup
from jaxsched.dispatch.model.fleet import Discipline

# HAProxy's first failed check comes half a period after a death, on average. nginx notices at the first failed request.
DETECTION_DELAY = {"haproxy": (FAILED_CHECKS - 0.5) * CHECK_SECONDS, "nginx": 0.0}


class Run(NamedTuple):
    """A proxy's log, in order of arrival. Times are seconds."""

    arrival: np.ndarray  # after the first
    length: np.ndarray  # the work that the backend reported or, for a lost request, the work that was asked for
    response: np.ndarray  # NaN for a lost request
    machine: np.ndarray  # the last one tried, or -1
    fleet: js.Fleet
    lost: float  # the share of all requests that were sent, logged or not
    version: str


def _fleet(setup: Setup, down: np.ndarray, up: np.ndarray) -> js.Fleet:
    """The set-up as its configuration describes it. Nothing here is fitted to the measured responses."""
    backends = setup.backends
    discipline: Discipline = "shared" if backends.cpu_bound else "fifo"
    return js.Fleet(
        [js.Group(1, slots=n, discipline=discipline, max_jobs=n if backends.maxconn else None) for n in backends.slots],
        outages=[js.Outage(start=start, duration=end - start) for start, end in zip(down, up, strict=True)],
        detection_delay=DETECTION_DELAY[setup.proxy] * backends.killed,
        client=js.Client(retries=backends.retries) if backends.retries else None,
    )


def read_run(setup: Setup, logs: Path) -> Run:
    folder = logs / setup.name
    facts = json.loads((folder / "run.json").read_text())
    lines = pd.Series((folder / "proxy.log").read_text().splitlines())
    log = lines.str.extract(rf'"GET /(?P<asked>\S+) .*{LOGGED}').apply(pd.to_numeric, errors="coerce")
    log[["end", "took"]] /= TICKS_PER_SECOND[setup.proxy]
    log = log.assign(arrival=log["end"] - log["took"]).dropna(subset="arrival").sort_values("arrival", kind="stable")
    # When a backend dies under a request that may not be retried, HAProxy hangs up on the client and logs nothing.
    unanswered = pd.read_csv(folder / "client.csv")["status"] == 0
    if not 0 <= len(unanswered) - len(log) <= unanswered.sum():
        raise SystemExit(f"{folder} has {len(log):,} of the {len(unanswered):,} requests that were sent")
    first = log["arrival"].iloc[0]
    return Run(
        arrival=log["arrival"].to_numpy() - first,
        length=log["work"].fillna(log["asked"]).to_numpy(),
        response=log["took"].where(log["work"].notna()).to_numpy(),
        machine=pd.Index(facts["ports"]).get_indexer(log["port"]),
        fleet=_fleet(setup, np.array(facts["kills"]) - first, np.array(facts["restarts"]) - first),
        lost=1 - log["work"].count() / len(unanswered),
        version=facts["version"],
    )


def delivered_speeds(run: Run) -> list[float]:
    """For each machine of one core, the CPU time that its requests got over the time for which it held any."""
    speeds = []
    for machine in range(run.fleet.machines):
        own = run.machine == machine
        arrival, latest_end = run.arrival[own], np.maximum.accumulate((run.arrival + run.response)[own])
        idle = np.maximum(arrival[1:] - latest_end[:-1], 0).sum()
        speeds.append(float(run.length[own].sum() / (latest_end[-1] - arrival[0] - idle)))
    return speeds
