"""What all commands share: consoles, progress, JSON output and JAX's set-up."""

import inspect
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in the output folder.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with the run in the output folder.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seed of every random draw.")]


def offering(
    wrapper: Callable[..., None], command: Callable[..., None], parameters: Sequence[inspect.Parameter]
) -> Callable[..., None]:
    """`wrapper` under the name and help of `command`, with these parameters as its flags."""
    flags = [one.replace(kind=one.KEYWORD_ONLY) for one in parameters]
    wrapper = wraps(command)(wrapper)
    wrapper.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {one.name: one.annotation for one in flags}
    return wrapper


def console(*, stderr: bool = False) -> Console:
    """A console that leaves users' text alone, and does not squeeze tables when its output is a file."""
    screen = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not screen.is_terminal:
        screen.width = 200
    return screen


def note(message: str) -> None:
    """Say something on standard error, which keeps standard output for results."""
    console(stderr=True).print(message, soft_wrap=True)


def set_up_jax() -> None:
    """Keep compiled code between commands, in the user's cache folder unless JAX already has one."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxsched"
        jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only profilers read them, and they slow down lowering


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield `report(done, total)`: a bar on a terminal, and elsewhere a line every ten seconds."""
    from rich.progress import Progress

    screen = console(stderr=True)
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
    print(json.dumps(_plain({"results": results, **more}), allow_nan=False))


def show(result: Any, as_json: bool, **more: Any) -> None:
    """Print a result that has `rows` and `notes`. Beside JSON, the notes also go to standard error."""
    if not as_json:
        print(result)
        return
    print_json(result.rows, notes=result.notes, **more)
    for line in result.notes:
        note(line)
