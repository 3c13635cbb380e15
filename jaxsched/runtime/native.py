"""Loops that a CPU runs as one function."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxsched.runtime.devices import on_cpu

Result = TypeVar("Result")

# For the outermost `jit`. Library kernels cannot be part of a native call, and reductions split into windows are
# several times slower there and would make a sum depend on its padding.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}
# Also for tiny matrix products: one thread, and transposes left as they are, select XLA's inline kernel.
SMALL_MATRICES = COMPILER_OPTIONS | {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "tree_reduction_rewriter,transpose-folding",
}


@partial(jax.jit, inline=True)
def _first_is_set(array: jax.Array) -> jax.Array:
    return array.ravel()[:1] != 0


def call_native(function: Callable[..., Result], *arguments: Any, carried: int = 0) -> Result:
    """Call `function`, having XLA's CPU backend emit it whole instead of dispatching each operation of each step.

    XLA does so by itself only for tiny loops. It aborts on a sort, a scatter or a library call, so code from users
    never goes through here. Pass every array as an argument; the first `carried` of them are a loop's state,
    which is updated in place. On an accelerator this is a plain call.
    """
    if not on_cpu():
        return function(*arguments)

    # XLA also aborts on an argument that it has optimized away, so each one gives an element to the result.
    def reading_all(*arguments: Any) -> tuple[Result, list[jax.Array]]:
        return function(*arguments), [_first_is_set(leaf) for leaf in jax.tree.leaves(arguments[carried:])]

    tag = partial(set_xla_metadata, xla_cpu_small_call="true", inlineable="false")
    return jax.lax.optimization_barrier(jax.tree.map(tag, jax.jit(reading_all)(*arguments)))[0]
