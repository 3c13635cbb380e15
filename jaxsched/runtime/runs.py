"""Run folders: versioned JSON settings beside pytrees in safetensors files."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxsched.errors import InputError
from jaxsched.runtime import hosts, migrations
from jaxsched.runtime.files import (
    discard,
    refuse_inputs,
    replacing,
    results_folder,
    set_aside,
    versions,
    write_json,
)
from jaxsched.runtime.migrations import FORMAT

SETTINGS = "run.json"
STATE_FILES = re.compile(r"((weights|checkpoint)(-\d+)?|selector|pretraining|fold-\d+|chunk-\d+-\d+)\.safetensors")

Tree = TypeVar("Tree")


def _named_leaves(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in jax.tree.leaves_with_path(tree)}


def _digest(arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()


def save_tree(path: str | Path, tree: Any) -> None:
    """Store a pytree of arrays atomically, with a checksum. Pass `jax.random.key_data`, not typed keys."""
    if not hosts.leads():
        return
    arrays = {name: np.asarray(leaf, order="C") for name, leaf in _named_leaves(tree).items()}
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata={"sha256": _digest(arrays), "format": str(FORMAT)}))


def load_arrays(path: str | Path) -> dict[str, np.ndarray]:
    """The arrays of a stored pytree, by their paths such as `params/Dense_0/kernel`."""
    if not Path(path).is_file():
        raise InputError(f"{path} is missing; restore it, or train again")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}); restore it, or train again") from error
    if metadata.get("sha256") != _digest(arrays):
        raise InputError(f"{path} is damaged (its checksum does not match); restore it, or train again")
    return migrations.upgrade_arrays(arrays, metadata)


def load_tree(path: str | Path, like: Tree) -> Tree:
    """Load a pytree with the structure and shapes of `like`, which may come from `jax.eval_shape`."""
    return restore_tree(path, load_arrays(path), like)


def restore_tree(path: str | Path, arrays: Mapping[str, np.ndarray], like: Tree) -> Tree:
    """`load_tree` from the file's `arrays`, which the caller has loaded."""
    wanted = _named_leaves(like)
    for name, leaf in wanted.items():
        if name not in arrays or arrays[name].shape != np.shape(leaf):
            raise InputError(f"{path} does not belong with its settings: it has no {name} of shape {np.shape(leaf)}")
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in wanted])


def read_settings(folder: str | Path, kind: str) -> dict[str, Any]:
    """The settings of a run folder that holds a `kind`, such as "dispatch policy"."""
    path = Path(folder) / SETTINGS
    if not path.is_file():
        raise InputError(f"{folder} is not a run folder: it has no {SETTINGS}")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise InputError(
                f"{folder} has format {stored['format']} and this version reads {FORMAT}; upgrade jaxsched"
            )
        if stored["kind"] != kind:
            raise InputError(f"{folder} holds a {stored['kind']}, not a {kind}")
        return migrations.upgrade_settings(dict(stored["settings"]), kind, stored["format"])
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}); restore it, or train again") from error


def state_files(folder: Path) -> list[Path]:
    """The files of a run folder that a run would load. Users may keep others beside them."""
    return sorted(path for path in folder.iterdir() if STATE_FILES.fullmatch(path.name))


def _require_same(folder: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    for key in sorted(stored.keys() | settings.keys()):
        old, new = stored.get(key), settings.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            key = next((name for name in old | new if old.get(name) != new.get(name)), key)
            old, new = old.get(key), new.get(key)
        if old != new:
            raise InputError(f"{folder} was started with {key} = {old}, not {new}; resume with the same settings")


def _is_intact(path: Path) -> bool:
    try:
        load_arrays(path)
    except InputError:
        return False
    return True


@contextmanager
def run_folder(
    folder: str | Path,
    kind: str,
    settings: Mapping[str, Any],
    *,
    resume: bool = False,
    overwrite: bool = False,
    comparable: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> Iterator[Path]:
    """Start and lock a run folder or, with `resume`, check that the one there has the same settings.

    Inside the block, any `state_files` in the folder belong to these settings, so the caller can load them to resume.
    `comparable` brings the stored settings into the form in which they are compared.
    """
    folder, settings = Path(folder), json.loads(json.dumps(settings))
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other; pass one")
    started = (folder / SETTINGS).exists()
    if started and not (resume or overwrite):
        raise InputError(f"{folder} already holds a run; pass --resume or --overwrite, or name another folder")
    with results_folder(folder, overwrite or started):
        states = state_files(folder)
        if started:
            migrations.adopt_unlisted_run(folder / SETTINGS, states, _is_intact)
        if started and resume:
            stored = json.loads(json.dumps(comparable(read_settings(folder, kind))))
            migrations.adopt_prefix_digests(folder, stored, settings)
            _require_same(folder, stored, settings)
        else:
            refuse_inputs([folder / SETTINGS, *states])
            for path in states:
                discard(path)
                set_aside(path)
            record = {"format": FORMAT, "kind": kind, "versions": versions(), "settings": settings}
            write_json(folder / SETTINGS, record)
        yield folder
