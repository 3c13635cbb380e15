"""`jaxsched compare`."""

from typing import Annotated

import typer

from jaxsched.cli.device import on_device
from jaxsched.cli.flags import Json, Out, Overwrite, Policies, RandomTies, Seed, Streams, option
from jaxsched.cli.hosts import on_hosts
from jaxsched.cli.output import note, output_folder, progress, show
from jaxsched.cli.workload import WorkloadFlags, with_workload_flags
from jaxsched.errors import InputError

COMPARISON_TABLES = ("summary", "streams", "by_type", "over_time", "fleet_over_time", "tasks")
Resamples = Annotated[int, option("Trace: get intervals from this many block-resampled copies.", "N")]
Bound = Annotated[bool, typer.Option("--bound", help="Add the success rate that no policy can exceed.")]
Chunk = Annotated[int | None, option("Streams to run at once; it changes speed and memory only.", "N")]


@on_hosts
@on_device
@with_workload_flags
def compare(
    flags: WorkloadFlags,
    policy: Policies = None,
    streams: Streams = None,
    seed: Seed = 0,
    random_ties: RandomTies = False,
    resamples: Resamples = 0,
    bound: Bound = False,
    by_type: Annotated[bool, typer.Option("--by-type", help="Also show each job type's results.")] = False,
    chunk: Chunk = None,
    out: Out = None,
    records: Annotated[bool, typer.Option("--records", help="With --out, also write every job's outcome.")] = False,
    overwrite: Overwrite = False,
    json: Json = False,
) -> None:
    """Compare dispatch policies on the same jobs."""
    if records and not out:
        raise InputError("--records writes jobs.csv, so it needs --out DIR")
    from jaxsched.api import compare as comparison
    from jaxsched.report.tables import type_grid
    from jaxsched.report.unset_deadline import shown_comparison
    from jaxsched.runtime import hosts

    with output_folder(out, overwrite, [*COMPARISON_TABLES, *["jobs"] * records]):
        source, fleet = flags.setting()
        with progress("Simulating") as report:
            result = comparison.compare(
                policy or None,
                source,
                fleet,
                streams=streams,
                seed=seed,
                random_ties=random_ties,
                estimate_error=flags.estimate_error,
                resamples=resamples,
                bound=bound,
                records=records,
                breakdown=bool(out or by_type),
                chunk=chunk,
                progress=report,
            )
        if out and hosts.leads():
            result.save(out)
    show(result, json, **({"by_type": result.table("by_type").to_dict("records")} if by_type else {}))
    if by_type and not json:
        print(f"\n{type_grid(shown_comparison(result))}")
    if out:
        note(f"Wrote {out / 'report.html'} and the tables beside it.")
