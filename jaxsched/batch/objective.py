"""The objective of a user's own assignment, as JAX code that is as exact as the pool."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxsched.batch.evaluate import Evaluation, evaluate
from jaxsched.batch.float64 import in_float64
from jaxsched.batch.instance import Instance
from jaxsched.batch.stage import with_exact_sums, with_zero_padding
from jaxsched.errors import InputError


def power_of_ten(decimals: Array) -> Array:
    """10 ** `decimals`, from a table because `pow` may round. Call it where 64 bits are on."""
    return jnp.asarray(10.0 ** np.arange(19))[decimals]


def _evaluate_exactly(instance: Instance, assignment: Array) -> Evaluation:
    whole, largest = with_exact_sums(instance), with_zero_padding(instance.widened()).sizes.max()
    scale = power_of_ten(jnp.rint(jnp.log10(jnp.where(largest > 0, whole.sizes.max() / largest, 1))).astype(int))
    objective, total, feasible, placed = evaluate(whole, assignment)
    objective = objective / instance.kind.objective_scale(scale)
    return Evaluation(jnp.where(placed, objective, jnp.inf), total / scale, feasible, placed)


@jax.jit
def _compiled(instance: Instance, assignment: Array) -> Evaluation:
    return in_float64(jax.vmap(_evaluate_exactly) if instance.batched else _evaluate_exactly, instance, assignment)


def evaluate_assignment(instance: Instance, assignment: ArrayLike) -> Evaluation:
    """Score an assignment as `run_pool` does. It works under `jit`, `vmap` and `scan`.

    Loads are summed in float64, and short decimals as whole numbers, so 0.1 and 0.2 fill a bin of 0.3. Without
    `jax_enable_x64`, only the results are rounded to float32.

    Args:
        instance: One instance, or a batch.
        assignment: An integer node for each task, as [max_tasks] or [instances, max_tasks]. Padding is ignored.

    Returns:
        `objective`, in the unit of the sizes or in bins; `total`, the sum of the loads; `placed`, whether every task
        is on a node that exists (if not, the objective is infinite); and `feasible`, whether the capacity is kept too.
    """
    nodes, shape = jnp.asarray(assignment), (*np.shape(instance.tasks), instance.max_tasks)
    if nodes.shape != shape or not jnp.issubdtype(nodes.dtype, jnp.integer):
        raise InputError(f"the assignment must be integers of shape {shape}, not {nodes.dtype} of shape {nodes.shape}")
    return _compiled(instance, nodes)
