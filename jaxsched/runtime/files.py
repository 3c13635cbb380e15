"""Writing files so that a failure loses nothing already written."""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jaxsched import __version__
from jaxsched.errors import InputError

PARTIAL = ".partial-"


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which takes the place of `path` only once it is whole."""
    path = Path(path)
    scratch = path.with_name(PARTIAL + path.name)
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: str | Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def output_folder(path: str | Path, overwrite: bool = False) -> Path:
    """Make a folder for results, refusing one that holds files. Call it before the work, not after."""
    path = Path(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; name a folder for the results")
    if not overwrite and any(not entry.name.startswith(PARTIAL) for entry in path.glob("*")):
        raise InputError(f"{path} already holds files; name another folder, or pass --overwrite")
    path.mkdir(parents=True, exist_ok=True)
    return path


def versions() -> dict[str, str]:
    """The versions that a result depends on."""
    packages = ("jax", "jaxlib", "flax", "optax", "numpy")
    return {"python": platform.python_version(), "jaxsched": __version__} | {name: version(name) for name in packages}
