"""A policy's memory, which is any pytree, as the few named arrays that an exported file has."""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsched.dispatch.policies.policy import Policy

SAMPLE_SIZES = (3, 4)  # of fleets, one machine apart

Axes = list[int | None]  # for each leaf of a memory, the axis that has an entry for each machine, if there is one


def first_memory(policy: Policy, machines: Any) -> Any:
    """What `init` gives. NumPy takes no symbolic size, so an array of one repeated value is inferred from two sizes."""
    if isinstance(machines, int):
        return jax.tree.map(jnp.asarray, policy.init(policy.params, machines))
    with jax.ensure_compile_time_eval():
        smaller, larger = (jax.tree.map(np.asarray, policy.init(policy.params, size)) for size in SAMPLE_SIZES)
    pairs = zip(jax.tree.leaves(smaller), jax.tree.leaves(larger), strict=True)
    if any(len(np.union1d(*pair)) != 1 for pair in pairs):
        return jax.tree.map(jnp.asarray, policy.init(policy.params, machines))

    def resized(one: np.ndarray, other: np.ndarray) -> Array:
        growth = (np.array(other.shape) - one.shape).tolist()
        shape = [size + more * (machines - SAMPLE_SIZES[0]) for size, more in zip(one.shape, growth, strict=True)]
        return jnp.full(shape, one.flat[0], jnp.result_type(one))

    return jax.tree.map(resized, smaller, larger)


def machine_axes(leaves: list[Any], machines: Any) -> Axes:
    """Where `machines` is a number, another size may equal it by chance, so only vectors count."""

    def is_per_machine(shape: tuple[Any, ...]) -> bool:
        return shape == (machines,) if isinstance(machines, int) else shape.count(machines) == 1

    return [leaf.shape.index(machines) if is_per_machine(leaf.shape) else None for leaf in leaves]


def _name(leaf: Any, axis: int | None) -> str:
    """The array that holds this leaf: a table with a column for each machine, or a vector."""
    kind = "" if jnp.issubdtype(leaf.dtype, jnp.floating) else "integer_"
    return f"{kind}memory" if axis is None else f"{kind}machine_memory"


def packed(leaves: list[Array], axes: Axes, machines: Any) -> dict[str, Any]:
    """A policy with any memory has both `memory` and `machine_memory`, though one may be empty."""
    groups: dict[str, list[Array]] = {}
    for leaf, axis in zip(leaves, axes, strict=True):
        rows = leaf.ravel() if axis is None else jnp.moveaxis(leaf, axis, -1).reshape(-1, machines)
        groups.setdefault(_name(leaf, axis), []).append(rows)
    empty = {"memory": np.zeros(0, np.float32), "machine_memory": jnp.zeros((0, machines), np.float32)}
    return (empty if leaves else {}) | {
        name: jnp.concatenate(parts, dtype=np.int32 if "integer" in name else np.float32)
        for name, parts in groups.items()
    }


def unpacked(arrays: dict[str, Any], like: list[Array], axes: Axes) -> list[Array]:
    leaves, used = [], dict.fromkeys(arrays, 0)
    for leaf, axis in zip(like, axes, strict=True):
        name, other_sizes = _name(leaf, axis), [size for number, size in enumerate(leaf.shape) if number != axis]
        first, used[name] = used[name], used[name] + prod(other_sizes)
        rows = jax.lax.slice_in_dim(arrays[name], first, used[name]).astype(leaf.dtype)
        rows = rows.reshape((*other_sizes, *rows.shape[1:]))
        leaves.append(rows if axis is None else jnp.moveaxis(rows, -1, axis))
    return leaves
