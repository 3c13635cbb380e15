"""From the stock log of one real fleet, predict other sizes and balancers, and set them beside their own logs.

`python -m eval.proxies.measure` makes the logs. The table goes to eval/results/proxies.csv.
"""

import argparse
import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxsched as js
from eval.measuring import RESULTS, Rows
from eval.proxies.measure import LOGS
from eval.proxies.setups import CHECK_SECONDS, FAILED_CHECKS, SETUPS, Setup, outages, requests

PERCENTILES = (50, 99)
REPLAYS = 15  # of a random balancer; the prediction is their median
AIM = 0.1
# HAProxy's first failed check comes half a period after a death, on average. nginx notices at the first failed request.
DETECTION_DELAY = {"haproxy": (FAILED_CHECKS - 0.5) * CHECK_SECONDS, "nginx": 0.0}


def measured(setup: Setup, logs: Path) -> np.ndarray:
    """The percentiles of the whole times of the requests that succeeded."""
    column = {"response": "total_time" if setup.proxy == "haproxy" else "request_time"}
    log = js.read_trace(logs / setup.name / "proxy.log", column, where=["status=200"], served_by="none")
    return np.percentile(log.length, PERCENTILES)


def fleet_for(target: Setup, like: js.Fleet, logs: Path) -> js.Fleet:
    """The inferred fleet at the target's size, with the outages that the benchmark scheduled for it."""
    fleet = like.resized(target.machines)
    if not target.killed:
        return fleet
    run = json.loads((logs / target.name / "run.json").read_text())
    first = requests(target.service, run["seconds"], run["seed"])[0][0]
    return replace(
        fleet,
        outages=[js.Outage(start=down - first, duration=up - down) for down, up in outages(run["seconds"])],
        detection_delay=DETECTION_DELAY[target.proxy],
        client=js.Client(retries=target.retries) if target.retries else None,
    )


def simulated(policy: str, trace: js.Trace, fleet: js.Fleet) -> np.ndarray:
    """[replays, percentiles] of the jobs that completed."""
    replays = []
    for seed in range(REPLAYS if "random" in policy else 1):
        jobs = js.compare(policy, trace, fleet, seed=seed, records=True).table("jobs")
        replays.append(np.percentile(jobs["response"][jobs["status"] == "completed"], PERCENTILES))
    return np.array(replays)


def predictions(source: Setup, targets: list[Setup], logs: Path) -> Iterator[dict[str, Any]]:
    """A row for each target and percentile, with the errors of two simpler rules beside the prediction's."""
    path = logs / source.name / "proxy.log"
    trace, unrecovered, logged = js.read_trace(path), js.read_trace(path, served_by="none"), measured(source, logs)
    assert trace.served_by is not None
    print(f"{source.name}: {trace.notes[0]}", flush=True)
    for target in targets:
        fleet, truth = fleet_for(target, trace.served_by, logs), measured(target, logs)
        replays, naive = (simulated(target.policy, jobs, fleet) for jobs in (trace, unrecovered))
        for i, percentile in enumerate(PERCENTILES):
            yield {
                "service": source.service.name,
                "log_of": source.label,
                "predicts": target.label,
                "figure": f"p{percentile}",
                "measured": truth[i],
                "predicted": np.median(replays[:, i]),
                "least": replays[:, i].min(),
                "greatest": replays[:, i].max(),
                "error": np.median(replays[:, i]) / truth[i] - 1,
                "error_with_responses_as_work": np.median(naive[:, i]) / truth[i] - 1,
                "error_if_nothing_changed": logged[i] / truth[i] - 1,
                "version": json.loads((logs / target.name / "run.json").read_text())["version"],
            }


def summary(table: pd.DataFrame) -> str:
    """A Markdown table: for each service and rule, the percentiles within the aim and the worst error."""
    lines = ["| Backends | From recovered work | With responses as work | If nothing changed |", "|---|---|---|---|"]
    for service, rows in table.groupby("service", sort=False):
        errors = (rows[name] for name in table if name.startswith("error"))
        cells = (f"{(e.abs() <= AIM).sum()} of {len(e)}; worst {e[e.abs().idxmax()]:+,.0%}" for e in errors)
        lines.append(f"| {service} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=Path, default=LOGS)
    parser.add_argument("--out", type=Path, default=RESULTS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", js.InputWarning)
    done = [one for one in SETUPS if (arguments.logs / one.name / "run.json").exists()]
    rows: Rows = []
    for source in (one for one in done if one.source):
        targets = [one for one in done if one.service == source.service and one != source]
        rows += predictions(source, targets, arguments.logs)
    if not rows:
        parser.error(f"{arguments.logs} has too few logs; run `python -m eval.proxies.measure` first")
    arguments.out.mkdir(parents=True, exist_ok=True)
    (table := pd.DataFrame(rows)).to_csv(arguments.out / "proxies.csv", index=False, float_format="%.4g")
    print(
        table.drop(columns="version").to_string(index=False, float_format="{:.3f}".format), summary(table), sep="\n\n"
    )


if __name__ == "__main__":
    main()
