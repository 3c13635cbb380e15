"""`jaxsched size`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsched.cli.compare import COMPARISON_TABLES
from jaxsched.cli.flags import (
    Json,
    Out,
    Overwrite,
    Policies,
    RandomTies,
    Seed,
    Streams,
    option,
    parse_numbers,
    parse_value,
)
from jaxsched.cli.output import note, output_folder, progress, show
from jaxsched.cli.workload import WorkloadFlags, with_workload_flags
from jaxsched.dispatch.model.slo import parse_slos
from jaxsched.errors import InputError


def _deploy(
    flags: WorkloadFlags,
    slo: list[str],
    model: str,
    gpu: str | None,
    policies: list[str],
    keys: dict[str, Any],
    out: Path | None,
    overwrite: bool,
    json: bool,
) -> None:
    if gpu is None:
        raise InputError("--model needs --gpu with the price of an hour, such as --gpu h100=2.5,h200=3.2")
    flags.refuse(("fleet", "slots", "queue_limit", "timeout"), "describes a fleet, which --model finds")
    if len(policies) > 1:
        raise InputError("--model takes one --policy; compare routers afterwards, on the fleet file that it writes")
    prices = parse_numbers("--gpu", gpu, "NAME=PRICE")
    from jaxsched.api.deployments import deploy

    with output_folder(out, overwrite, ["deployments", "sizes_tried"]):
        source = flags.source()
        with progress("Sizing") as report:
            result = deploy(slo, model, prices, source, policy=next(iter(policies), None), progress=report, **keys)
        if out:
            result.save(out)
    show(result, json, replica_range=result.replica_range)
    if out:
        note(f"Wrote {out / 'report.html'}, with the fleet file and the tables beside it.")


@with_workload_flags
def size(
    flags: WorkloadFlags,
    slo: Annotated[
        list[str],
        option("success=0.99; p99, wait.p99, ttft.p99 or tpot.p99=SECONDS; energy=2kWh. All must hold.", "SLO"),
    ],
    policy: Policies = None,
    model: Annotated[
        str | None, option("Find the cheapest deployment of this LLM: a known name or a config.json.", "NAME")
    ] = None,
    gpu: Annotated[str | None, option("With --model: GPUs and the price of an hour.", "h100=2.5,h200=3.2")] = None,
    precision: Annotated[str | None, option("With --model: of the weights. Default: its own.", "bf16|fp8|fp4")] = None,
    kv_precision: Annotated[str | None, option("With --model: of the KV cache. Default: bf16.", "bf16|fp8")] = None,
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
    if model is not None:
        if every_size or random_ties or flags.estimate_error:
            raise InputError("--every-size, --random-ties and --estimate-error do not apply with --model")
        keys = {"precision": precision, "kv_precision": kv_precision or "bf16", "spare": parse_value(spare)}
        keys |= {"max_machines": max_machines, "streams": streams, "seed": seed}
        return _deploy(flags, slo, model, gpu, policy or [], keys, out, overwrite, json)
    if gpu or precision or kv_precision:
        raise InputError("--gpu, --precision and --kv-precision need --model")
    from jaxsched.api import size as sizing

    tables = ("sizing", "sizes_tried", "autoscaling", "targets_tried", *COMPARISON_TABLES)
    with output_folder(out, overwrite, tables, "sized-fleet.toml"):
        fleet, source = flags.given_fleet(), flags.source()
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
