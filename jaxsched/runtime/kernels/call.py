"""`kernel`: a function of one stream, applied to many."""

from collections.abc import Callable
from typing import Any

import jax


def kernel(function: Callable[..., Any], in_axes: Any = 0, *, lanes: int | None = None) -> Callable[..., Any]:
    """`jax.vmap(function, in_axes)`, in which each stream takes only its own branches. Every axis is 0 or None."""

    def over_streams(*arguments: Any) -> Any:
        leaves, layout = jax.tree.flatten(arguments)
        axes = layout.flatten_up_to(jax.tree.broadcast(in_axes, arguments, is_leaf=lambda x: x is None))  # type: ignore[attr-defined]

        def one(own: list[Any]) -> Any:
            merged = [shared if mine is None else mine for mine, shared in zip(own, leaves, strict=True)]
            return function(*jax.tree.unflatten(layout, merged))

        return jax.lax.map(one, [None if axis is None else leaf for leaf, axis in zip(leaves, axes, strict=True)])

    return over_streams
