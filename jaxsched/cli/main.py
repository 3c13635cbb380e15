"""The `jaxsched` command."""

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import typer

from jaxsched.cli.common import note
from jaxsched.errors import InputError, InputWarning

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
train = typer.Typer(no_args_is_help=True, help="Train a dispatch policy or an algorithm selector.")


@app.callback()
def jaxsched() -> None:
    """Simulate, compare and learn cloud scheduling policies."""


for _name in ("compare", "size", "solve", "export", "train_dispatch", "train_selector"):
    if find_spec(f"jaxsched.cli.{_name}"):
        _command = getattr(import_module(f"jaxsched.cli.{_name}"), _name)
        (train if "_" in _name else app).command(_name.removeprefix("train_"))(_command)
app.add_typer(train, name="train")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    note(f"warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2 and one line."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", InputWarning)
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="jaxsched")
        except (InputError, OSError) as error:
            note(f"error: {' '.join(str(error).splitlines())}")
            sys.exit(2)
