"""An unfinished run as a file."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsched.runtime.runs import load_arrays, restore_tree

CHECKPOINT = "checkpoint.safetensors"

History = dict[str, np.ndarray]  # [members, chunks, ...] for each logged figure


class Checkpoint(NamedTuple):
    states: Any  # [members, ...]
    history: History
    chunks: int  # how many are done


def load_members(path: Path, field: str, one: Any, members: int) -> tuple[Any, History, dict[str, np.ndarray]]:
    """A file's `field` for all the members, given the shapes of `one` member's; its history; and all its arrays."""
    arrays = load_arrays(path)
    like = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((members, *leaf.shape), leaf.dtype), one)
    stored = restore_tree(path, arrays, {field: like})[field]
    history = {name.removeprefix("history/"): x.copy() for name, x in arrays.items() if name.startswith("history/")}
    return jax.tree.map(lambda leaf, wanted: leaf.astype(wanted.dtype, copy=False), stored, like), history, arrays


def load_checkpoint(path: Path, state: Any, members: int) -> Checkpoint:
    states, history, arrays = load_members(path, "states", state, members)
    return Checkpoint(states, history, int(arrays["chunks"]))
