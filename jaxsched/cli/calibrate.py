"""`jaxsched calibrate`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from jaxsched.cli.flags import Json, option
from jaxsched.cli.output import note, progress, show
from jaxsched.cli.workload import TRACE_ONLY, WorkloadFlags, with_workload_flags


@partial(with_workload_flags, only=TRACE_ONLY)
def calibrate(
    flags: WorkloadFlags,
    log: Annotated[Path, typer.Argument(help="One server's log, or a result of vllm bench, AIPerf or GuideLLM.")],
    fleet: Annotated[str, option('A fleet file with discipline = "llm" and the limits of that server.', "IN.toml")],
    out: Annotated[Path, option("Write that fleet with its step here, and a plot beside it.", "OUT.toml")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace those two files, if they exist.")] = False,
    json: Json = False,
) -> None:
    """Fit an LLM server's step times to its request log, and check them on requests that were not fitted."""
    from jaxsched.api import calibrate as fitting
    from jaxsched.formats.fleets import read_fleet
    from jaxsched.formats.llm_summary import read_summary

    fitting.check_outputs(out, overwrite)
    given, summary = read_fleet(fleet), read_summary(log)
    requests = summary or replace(flags, trace=log).source()
    with progress("Fitting") as report:
        result = fitting.calibrate(requests, given, progress=report)  # type: ignore[arg-type]
    result.save(out, overwrite=overwrite)
    show(result, json, step=result.step, undetermined=result.undetermined, warnings=result.warnings)
    note(f"Wrote {out}." if summary else f"Wrote {out} and {fitting.picture_path(out)}.")
