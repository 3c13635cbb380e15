"""`jaxsched export`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxsched.cli.flags import option
from jaxsched.cli.output import note


def export(
    run: Annotated[str, typer.Argument(metavar="POLICY", help="A run folder, a built-in name, or FILE.py:NAME.")],
    onnx: Annotated[Path, option("The file to write.", "FILE")],
    index: Annotated[int, option("Which of the run's seeds, counting from 0. Default: the first.", "N")] = 0,
    machines: Annotated[int | None, option("Write it for this many machines only.", "N")] = None,
    tokens: Annotated[bool | None, typer.Option(help="Whether it is for an LLM fleet. Default: as trained.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a dispatch policy as ONNX, to run without JAX."""
    from jaxsched.api.export import export_onnx

    policy = export_onnx(run, onnx, index=index, machines=machines, tokens=tokens, overwrite=overwrite)
    seed = "" if policy.seed is None else f", seed {policy.seed}"
    note(f"Wrote {onnx}: {policy.name}{seed}, for {machines or policy.machines or 'any number of'} machines.")
