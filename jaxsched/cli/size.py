"""`jaxsched size`."""

from contextlib import nullcontext
from typing import Annotated

import typer

from jaxsched.cli.common import Json, Overwrite, Seed, note, progress, show
from jaxsched.cli.compare import COMPARISON_TABLES
from jaxsched.cli.workload import (
    Out,
    Policies,
    RandomTies,
    Streams,
    WorkloadFlags,
    option,
    parse_value,
    with_workload_flags,
)
from jaxsched.dispatch.model.slo import parse_slos
from jaxsched.errors import InputError
from jaxsched.runtime.files import refuse_inputs, results_folder


@with_workload_flags
def size(
    flags: WorkloadFlags,
    slo: Annotated[
        list[str],
        option("success=0.99; p99, wait.p99, ttft.p99 or tpot.p99=SECONDS; energy=2kWh. All must hold.", "SLO"),
    ],
    policy: Policies = None,
    spare: Annotated[str, option("The SLOs must hold with any K machines down, or any zone.", "K|zone")] = "0",
    max_machines: Annotated[int, option("Give up past this size. Default: 1024.", "N")] = 1024,
    every_size: Annotated[
        bool, typer.Option("--every-size", help="Try every large size, and every autoscaling target.")
    ] = False,
    streams: Streams = None,
    seed: Seed = 0,
    random_ties: RandomTies = False,
    out: Out = None,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Find each policy's smallest fleet, or cheapest autoscaling, for an SLO. --fleet gives the proportions."""
    parse_slos(slo)  # a mistake in one is refused before a long log is read
    if flags.machines is not None:
        raise InputError("--machines is what size finds; to bound the search, pass --max-machines")
    from jaxsched.api import size as sizing

    with results_folder(out, overwrite) if out else nullcontext():
        fleet, source = flags.given_fleet(), flags.source()
        if out:
            tables = ("sizing", "sizes_tried", "autoscaling", "targets_tried", *COMPARISON_TABLES)
            refuse_inputs([*(out / f"{name}.csv" for name in tables), out / "sized-fleet.toml"])
        with progress("Sizing") as report:
            result = sizing.size(
                slo,
                policy or None,
                source,
                fleet,
                spare=parse_value(spare),
                max_machines=max_machines,
                every_size=every_size,
                streams=streams,
                seed=seed,
                random_ties=random_ties,
                estimate_error=flags.estimate_error,
                progress=report,
            )
        if out:
            result.save(out)
    show(result, json)
    if out:
        note(f"Wrote {out / 'report.html'} and the tables beside it.")
