"""The `jaxsched` command."""

import gc
import os
import sys
import warnings
from typing import Any

import typer

from jaxsched.cli.calibrate import calibrate
from jaxsched.cli.command import Command
from jaxsched.cli.compare import compare
from jaxsched.cli.device import DAMAGED_ENTRY, heal_cache, on_device
from jaxsched.cli.export import export
from jaxsched.cli.output import note
from jaxsched.cli.size import size
from jaxsched.cli.solve import solve
from jaxsched.cli.sweep import sweep
from jaxsched.cli.train_dispatch import train_dispatch
from jaxsched.cli.train_selector import train_selector
from jaxsched.errors import InputError, InputWarning

INTERRUPTED = 130  # the exit status after Ctrl-C

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
train = typer.Typer(no_args_is_help=True, help="Train a dispatch policy or an algorithm selector.")


@app.callback()
def jaxsched() -> None:
    """Simulate, compare and learn cloud scheduling policies."""


for command in (compare, on_device(size), on_device(sweep), on_device(calibrate), on_device(solve), export):
    app.command(cls=Command)(command)
train.command("dispatch", cls=Command)(train_dispatch)
train.command("selector", cls=Command)(train_selector)
app.add_typer(train, name="train")


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    if not heal_cache(str(message)):
        note(f"warning: {message}")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake exits with status 2 and one line."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", InputWarning)
        warnings.filterwarnings("always", DAMAGED_ENTRY)
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="jaxsched")
        except (InputError, OSError) as error:
            note(f"error: {' '.join(str(error).splitlines())}")
            sys.exit(2)


def program() -> None:
    """`main` in a process of its own. Importing and tracing make many objects and little garbage."""
    gc.set_threshold(50_000)
    try:
        main()
    except SystemExit as end:
        if end.code == INTERRUPTED:  # Python would wait for any kernel that is still running
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(INTERRUPTED)
        raise
    finally:
        gc.freeze()
