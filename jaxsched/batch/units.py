"""One instance in whole numbers, whose sums are exact."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxsched.batch.instance import Instance, in_whole_numbers


class Scaled(NamedTuple):
    instance: Instance
    unit: float  # what 1 in its objective is in the original's
    whole: bool  # whether its sizes are whole numbers, with sums below 2**53


def in_units(instance: Instance) -> Scaled:
    """An unpadded instance in the largest unit that keeps its sizes whole. Each resource gets a unit of its own."""
    sizes, capacity = instance.sizes, np.atleast_1d(instance.capacity)
    # As a batch with a row for each resource.
    rows = sizes.T if instance.kind.vector else sizes.reshape(1, -1)
    batch, scale = in_whole_numbers(replace(instance, sizes=rows, capacity=capacity, tasks=np.ones(len(rows))))
    rows, capacity, divisor = batch.sizes, batch.capacity, np.ones(len(rows))
    if whole := bool(rows.max() < 2**53 and np.array_equal(rows, np.rint(rows))):
        divisor = np.gcd.reduce(rows.astype(np.int64), 1).clip(1)
        rows, capacity = rows / divisor[:, None], np.floor(capacity / divisor)
        whole = bool(rows.reshape(len(rows), len(sizes), -1).max(2).sum(1).max() < 2**53)
    scaled = replace(
        instance, sizes=rows.T.reshape(sizes.shape), capacity=capacity.reshape(np.shape(instance.capacity))
    )
    return Scaled(scaled, float(instance.kind.objective_scale(divisor[0] / scale[0])), whole)
