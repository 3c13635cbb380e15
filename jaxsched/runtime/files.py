"""Writing files so that nothing is lost: not to a failure, to a second run, or to `--overwrite`.

An output folder keeps a manifest of what jaxsched wrote in it: a line for each write, with the file's SHA-256 and its
name. Only a file that still matches one of its lines is ever removed or replaced. The manifest is also the lock.
"""

import hashlib
import json
import os
import platform
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from jaxsched import __version__
from jaxsched.errors import InputError, InputWarning

PARTIAL = ".partial-"
MANIFEST = ".jaxsched-files"

_inputs: set[tuple[int, int, int]] = set()


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_mtime_ns


def protect(path: str | Path) -> None:
    """Mark a file as an input, which this process will then neither remove nor replace."""
    if os.path.isfile(path):
        _inputs.add(_identity(Path(path)))


@contextmanager
def protecting(paths: Iterable[str | Path]) -> Iterator[None]:
    """Protect these files for one command. What is protected inside the block is released with them."""
    before = set(_inputs)
    for path in paths:
        protect(path)
    try:
        yield
    finally:
        _inputs.intersection_update(before)


def refuse_inputs(paths: Iterable[Path]) -> None:
    """Refuse to go on if writing these files would replace an input. Call it before the work, not after."""
    for path in paths:
        if path.exists() and _identity(path) in _inputs:
            raise InputError(f"{path} is an input, and a result would replace it; write the results somewhere else")


class _Manifest:
    """The manifest of an output folder that one thread of this process holds open."""

    def __init__(self, folder: Path, file: TextIO) -> None:
        file.seek(0)
        self.folder, self.file, self.lines = folder, file, set(file.read().splitlines())
        self.thread = threading.get_ident()
        self.held_back: set[Path] | None = None  # in `one_result`: the files whose new content is still a scratch file

    def _line(self, path: Path, content: Path) -> str:
        with content.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return json.dumps([digest, (path.parent.resolve() / path.name).relative_to(self.folder).as_posix()])

    def lists(self, path: Path) -> bool:
        return path.is_file() and self._line(path, path) in self.lines

    def files(self) -> list[Path]:
        """The files that are still as they were written."""
        paths = set()
        for line in self.lines:
            with suppress(ValueError, LookupError, TypeError):  # a full disk may have cut a line short
                if self.lists(path := self.folder / json.loads(line)[1]):
                    paths.add(path)
        return sorted(paths)

    def add(self, path: Path, content: Path) -> None:
        if (line := self._line(path, content)) not in self.lines:
            self.lines.add(line)
            print(line, file=self.file, flush=True)


_open_folders: dict[Path, _Manifest] = {}


def _manifest_of(path: Path) -> _Manifest | None:
    folder = path.parent.resolve()
    return next((_open_folders[above] for above in (folder, *folder.parents) if above in _open_folders), None)


def _locked(file: TextIO) -> bool:
    """Try to take the lock, which the system releases however the process ends."""
    try:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some cluster file systems have no locks, and must still be usable
        return not isinstance(error, BlockingIOError)
    return True


@contextmanager
def results_folder(path: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """Make and lock a folder for results. One that holds files is refused without `overwrite`.

    Open it before the work, not after. The thread that holds it may open it again.
    """
    path = Path(path)
    folder = path.resolve()
    if folder in _open_folders and _open_folders[folder].thread == threading.get_ident():
        yield path
        return
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file; name a folder for the results")
    if not overwrite and any(not entry.name.startswith((PARTIAL, MANIFEST)) for entry in path.glob("*")):
        raise InputError(f"{path} already holds files; name another folder, or pass --overwrite")
    path.mkdir(parents=True, exist_ok=True)
    with (folder / MANIFEST).open("a+", encoding="ascii", errors="replace") as file:
        if not _locked(file):
            raise InputError(f"another run is writing to {path}; wait for it to end, or name another folder")
        _open_folders[folder] = _Manifest(folder, file)
        try:
            yield path
        finally:
            del _open_folders[folder]


def adopt(path: Path) -> None:
    """Add a file to its open folder's manifest. The caller has other proof that jaxsched wrote it."""
    if manifest := _manifest_of(path):
        manifest.add(path, path)


def discard(path: Path) -> None:
    """Remove a file of an open folder if jaxsched wrote it, it is unchanged, and it is no input.

    While `one_result` holds files back this does nothing, since the earlier result stays whole until then.
    """
    manifest = _manifest_of(path)
    if manifest and manifest.held_back is None and manifest.lists(path) and _identity(path) not in _inputs:
        path.unlink()


def set_aside(path: Path) -> None:
    """Rename a file that its open folder's manifest does not list to NAME.kept-N, with a warning."""
    manifest = _manifest_of(path)
    if manifest and path.is_file() and not manifest.lists(path):
        names = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
        kept = path.rename(next(name for name in names if not name.exists()))
        message = f"{path} is not on record as a result, or has changed since; it is kept as {kept.name}"
        warnings.warn(message, InputWarning, stacklevel=2)


def _scratch(path: Path) -> Path:
    return path.with_name(PARTIAL + path.name)


def _put_in_place(path: Path) -> None:
    set_aside(path)
    _scratch(path).replace(path)


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path with the same suffix, which takes the place of `path` only once it is whole."""
    path = Path(path)
    refuse_inputs([path])
    scratch, manifest = _scratch(path), _manifest_of(path)
    try:
        if path.is_dir():
            raise IsADirectoryError("a folder has that name")
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if manifest:
            manifest.add(path, scratch)
        if manifest and manifest.held_back is not None:
            manifest.held_back.add(path.parent.resolve() / path.name)
        else:
            _put_in_place(path)
    except BaseException as error:
        with suppress(OSError):
            scratch.unlink()
        if isinstance(error, OSError):
            raise type(error)(f"could not write {path}: {error.strerror or error}") from error
        raise


@contextmanager
def one_result(path: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """Like `results_folder`, but the new files replace an earlier result together, so the two are never mixed.

    If the folder holds an earlier result, the new files are held back until the block ends. They then replace all of
    it but trained weights, and after a failure it stays whole. In any other folder, each file appears when written.
    """
    with results_folder(path, overwrite) as folder:
        manifest = _open_folders[folder.resolve()]
        earlier = [file for file in manifest.files() if file.suffix != ".safetensors"]
        written: set[Path] = set()
        manifest.held_back = written if earlier else None
        try:
            yield folder
            manifest.held_back = None
            for file in earlier:
                discard(file)
            for file in written:
                _put_in_place(file)
        finally:
            manifest.held_back = None
            for file in written:
                _scratch(file).unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: str | Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def versions() -> dict[str, str]:
    """The versions that a result depends on."""
    packages = ("jax", "jaxlib", "flax", "optax", "numpy")
    return {"python": platform.python_version(), "jaxsched": __version__} | {name: version(name) for name in packages}
