"""One call of an algorithm's method. A hybrid is several stages, each of which starts from the one before."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial, register_dataclass

from jaxsched.batch.evaluate import Solution
from jaxsched.batch.instance import Instance
from jaxsched.errors import InputError


@register_dataclass
@dataclass(frozen=True)
class Stage:
    """A method and its further arguments. Stages that differ only in traced arguments share their compiled code."""

    method: Partial
    settings: tuple[Any, ...]
    population: int | None = field(metadata={"static": True})

    def __call__(self, instance: Instance, key: Array, start: Solution | None) -> Solution:
        """Call the method, and add its start's work to its own."""
        given = [*([start.assignment] if start else []), *map(jnp.asarray, self.settings)]
        keywords = {"population": self.population} if self.population else {}
        assignment, work, capped = Solution(*self.method(instance, key, *given, **keywords))
        if jnp.shape(assignment) != (instance.max_tasks,) or not jnp.issubdtype(assignment.dtype, jnp.integer):
            raise InputError(
                f"an algorithm must return an integer node for each of instance.max_tasks = {instance.max_tasks} "
                f"tasks, not {assignment.dtype} of shape {jnp.shape(assignment)}"
            )
        assignment = jnp.where(jnp.arange(instance.max_tasks) < instance.tasks, assignment, 0).astype(jnp.int32)
        work, capped = jnp.asarray(work, float), jnp.asarray(capped, bool)
        if start:
            work, capped = work + start.work, capped | start.capped
        return Solution(assignment, work, capped)


def with_zero_padding(instance: Instance) -> Instance:
    """One instance whose padding is zero even if its maker left something there. The methods rely on that."""
    real = lax.broadcasted_iota(int, instance.sizes.shape, 0) < instance.tasks
    if instance.unrelated:
        real &= jnp.arange(instance.max_nodes)[None] < instance.nodes
    return replace(instance, sizes=jnp.where(real, instance.sizes, 0))


def with_exact_sums(instance: Instance) -> Instance:
    """One instance in float64, with short decimals scaled to whole numbers, as `in_whole_numbers` does on the host.

    Numbers that reached the device with fewer digits than they need get a margin under the capacity instead, so that
    what fits here also fits as they were written.
    """
    bits, instance = instance.exact_bits, with_zero_padding(instance.widened())
    # Two float32s hold a decimal only nearly. A single one has too few digits to tell a short decimal from a long one.
    tolerance, limit, margin = {53: (0, 2**50, 0), 48: (2**-47, 2**46, 2**-46), 24: (0, 2**24, 2**-23)}[bits]
    numbers = jnp.append(instance.sizes, jnp.where(jnp.isinf(instance.capacity), 0, instance.capacity))[None]
    powers = jnp.asarray(10.0 ** np.arange(19))
    whole = jnp.rint(numbers * powers[:, None])
    divisors = powers[:, None] + 0 * numbers  # XLA would turn division by a broadcast into a rounded multiplication
    found = jnp.all((jnp.abs(whole / divisors - numbers) <= tolerance * numbers) & (whole < limit), 1)
    power = powers[jnp.argmax(found)]
    sizes = jnp.where(found.any(), jnp.rint(instance.sizes * power), instance.sizes)
    capacity = jnp.where(found.any(), jnp.rint(instance.capacity * power), instance.capacity * (1 - margin))
    return replace(instance, sizes=sizes, capacity=capacity)
