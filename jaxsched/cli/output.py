"""What all commands print and write: notes, progress, results as text or JSON, and the output folder."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console

from jaxsched.errors import printable
from jaxsched.runtime.files import refuse_inputs, results_folder


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A reader that has gone, such as `head`, must not stop work whose files are still to be written."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _console() -> Console:
    """Standard error, with none of rich's markup, which would change users' text."""
    return _Console(stderr=True, markup=False, emoji=False, highlight=False)


def note(message: str) -> None:
    """Say something on standard error, which keeps standard output for results."""
    _console().print(printable(message), soft_wrap=True)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `report(done, total)`: a bar on a terminal, and elsewhere a line every ten seconds."""
    from rich.progress import Progress

    screen = _console()
    with Progress(console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        last = bar.get_time()

        def report(done: int, total: int) -> None:
            nonlocal last
            bar.update(task, completed=done, total=total)
            if not screen.is_terminal and bar.get_time() - last > 10:
                last = bar.get_time()
                note(f"{label}: {done / total:.0%}")

        yield report


@contextmanager
def output_folder(out: Path | None, overwrite: bool, tables: Sequence[str], *files: str) -> Iterator[None]:
    """Lock `--out`, if it is given, and refuse before any work if these CSV tables or files would replace an input."""
    with results_folder(out, overwrite) if out else nullcontext():
        if out:
            refuse_inputs(out / name for name in (*(f"{table}.csv" for table in tables), *files))
        yield


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(results: Sequence[Mapping[str, Any]], **more: Any) -> None:
    """Print `{"results": [...]}` as strict JSON: arrays become lists, and NaN becomes null."""
    from jaxsched.runtime import devices

    print(json.dumps(_plain({"results": results, "device": devices.where(), **more}), allow_nan=False))


def show(result: Any, as_json: bool, **more: Any) -> None:
    """Print a result that has `rows` and `notes`. Beside JSON, the notes also go to standard error."""
    if not as_json:
        print(printable(str(result)))
        return
    print_json(result.rows, notes=result.notes, **more)
    for line in result.notes:
        note(line)
