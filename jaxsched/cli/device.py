"""The `--device` flag, and how a command sets JAX up."""

import inspect
import os
import re
import zlib
from collections.abc import Callable
from itertools import filterfalse
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxsched.cli.flags import (
    with_flags,
)
from jaxsched.cli.output import note

DAMAGED_ENTRY = r"Error reading persistent compilation cache entry for '([\w.-]+)'"
Device = Annotated[
    str,
    typer.Option(metavar="auto|cpu|gpu", help="Where to compute. auto takes the GPUs for work that is large enough."),
]


def _set_up_jax() -> None:
    """Keep compiled code between commands, in the user's cache folder unless JAX already has one."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxsched"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    jax.config.update("jax_traceback_in_locations_limit", 0)  # only profilers read them, and they slow down lowering


def _is_whole(entry: Path) -> bool:
    """Whether a cache entry is intact. JAX's warning names only a function, which may have several entries."""
    try:
        return bool(zlib.decompress(entry.read_bytes()))
    except (zlib.error, FileNotFoundError):
        return False


def heal_cache(warning: str) -> bool:
    """If this is JAX's warning of a damaged entry in its compile cache, remove it: JAX never writes over an entry."""
    if not (found := re.match(DAMAGED_ENTRY, warning)):
        return False
    import jax

    entries = list(Path(jax.config.values["jax_compilation_cache_dir"]).glob(f"{found[1]}-*-cache"))
    for entry in filterfalse(_is_whole, entries):
        entry.unlink(missing_ok=True)
    return bool(entries)


def on_device(command: Callable[..., None]) -> Callable[..., None]:
    """Offer `--device`, and say afterwards where the work ran."""

    def run(*, device: str, **values: Any) -> None:
        _set_up_jax()
        from jaxsched.runtime import devices

        with devices.use(device) as placement:
            command(**values)
        hint = " Work too small to gain from a GPU stays on the CPU; --device gpu moves it." * placement.kept_on_cpu
        note(f"Ran on {placement}.{hint}")

    flag = inspect.Parameter("device", inspect.Parameter.KEYWORD_ONLY, default="auto", annotation=Device)
    return with_flags(run, command, [*inspect.signature(command).parameters.values(), flag])
