"""Every command warns of a flag that is given twice, and protects the input files that its flags name."""

import os
from collections.abc import Iterator, Mapping
from copy import copy
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from jaxsched.cli.output import note
from jaxsched.runtime.files import protecting

OUTPUTS = ("out", "labels", "onnx")


def _inputs(values: Mapping[str, Any]) -> Iterator[Path]:
    """Every file that a flag may name: itself, as FILE.py:NAME, or as the models in a run folder."""
    for name, value in values.items():
        for each in value if isinstance(value, list | tuple) else [value]:
            if name not in OUTPUTS and isinstance(each, str | Path):
                yield from (Path(each), Path(str(each).rpartition(":")[0]))
                if os.path.isdir(each):
                    yield from Path(each).glob("*.safetensors")


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A second parser, in which every flag that takes one value collects them all.
        collecting: Any = copy(self)
        collecting.params = [copy(flag) for flag in self.params]
        single = [f for f in collecting.params if f.param_type_name == "option" and not (f.multiple or f.is_flag)]
        for flag in single:
            flag.multiple = True
        given = collecting.make_parser(ctx).parse_args(list(args))[0]
        for flag in single:
            if isinstance(values := given.get(flag.name), list) and len(set(values)) > 1:
                note(f"warning: {flag.opts[0]} is given as {' and '.join(values)}; only {values[-1]} is used")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with protecting(_inputs(ctx.params)):
            return super().invoke(ctx)
