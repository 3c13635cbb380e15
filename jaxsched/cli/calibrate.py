"""`jaxsched calibrate`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsched.cli.common import Json, note, offering, progress, show
from jaxsched.cli.workload import TRACE_ONLY, WorkloadFlags, option


def _with_reading_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Offer the flags that say how to read a log, and pass their values as the command's first parameter."""
    shared = inspect.signature(WorkloadFlags).parameters
    own = list(inspect.signature(command).parameters.values())[1:]

    def with_flags(**values: Any) -> None:
        command({name: values.pop(name) for name in TRACE_ONLY}, **values)

    return offering(with_flags, command, [*own, *(shared[name] for name in TRACE_ONLY)])


@_with_reading_flags
def calibrate(
    reading: dict[str, Any],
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
    requests = summary or WorkloadFlags(trace=log, **reading).source()
    with progress("Fitting") as report:
        result = fitting.calibrate(requests, given, progress=report)  # type: ignore[arg-type]
    result.save(out, overwrite=overwrite)
    show(result, json, step=result.step, undetermined=result.undetermined, warnings=result.warnings)
    note(f"Wrote {out}." if summary else f"Wrote {out} and {fitting.picture_path(out)}.")
