"""A selector's inputs for an instance and its weights.

The features take a few passes over the sizes: no sort, and no algorithm is run. None depends on the unit of the
sizes. Multiplying the sizes by 1,000 ranks the algorithms as multiplying the weight of quality by 1,000 does, so the
unit enters only through the `worth` features.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.problem import Problem
from jaxsched.batch.problems.registry import PAPER_PROBLEMS
from jaxsched.errors import InputError

SHAPE = (
    "log_tasks",
    "log_nodes",
    "log_tasks_per_node",
    "spare_places",
    "size_spread",
    "size_skew",
    "smallest_size",
    "log_largest_size",
    "log_largest_share",
    "size_trend",
    "node_spread",
    "log_choice_gain",
    "bin_fill",
    "large_items",
    "spare_bin",
)
# The counted work that costs as much as one unit of the objective: in all, and divided by the instance's counts.
WORTH = ("log_worth", "log_worth_per_task", "log_worth_per_choice", "log_worth_per_node")
FEATURES = (*PAPER_PROBLEMS, *SHAPE, *WORTH)
BLOCK_SIZES = 2**17  # how many task sizes are processed at once, so that they fit a core's cache
WORTH_LIMIT = 25.0  # stands in for the infinite logarithm of a zero weight


OwnFeatures = Callable[[Instance], Mapping[str, float]]


def _describe(problem: Problem, matrix: Any, tasks: Any, nodes: Any, capacity: Any) -> Any:
    """`describe` for a batch's arrays."""

    def ratio(top: Any, bottom: Any, otherwise: float = 0.0) -> Any:
        return np.where(bottom > 0, top / np.where(bottom > 0, bottom, 1), otherwise)

    places, zero = np.arange(matrix.shape[1])[None], np.zeros(len(matrix))
    real = places < tasks[:, None]
    sizes, node_spread, choice_gain = matrix, zero, zero
    if problem.unrelated:
        exists = np.arange(matrix.shape[2])[None] < nodes[:, None]
        sizes, node_totals = np.einsum("btn->bt", matrix) / nodes[:, None], np.einsum("btn->bn", matrix)
        node_spread = ratio(node_totals.std(axis=1, where=exists), node_totals.mean(axis=1, where=exists))
        least = matrix.min(axis=2, where=exists[:, None, :], initial=np.inf).sum(axis=1)
        choice_gain = -np.log(np.maximum(ratio(least, sizes.sum(axis=1), 1.0), 1e-6))
    mean = sizes.sum(axis=1) / tasks
    relative = ratio(sizes, mean[:, None], 1.0)
    centred = np.where(real, relative - 1, 0.0)
    squares = centred * centred
    spread = np.sqrt(squares.sum(axis=1) / tasks)
    spread = np.where(spread < 1e-9, 0, spread)  # equal sizes, up to rounding
    largest = relative.max(axis=1)
    unit, fill, large_items, spare_bin = mean, zero, zero, zero
    if problem.packing:
        bins = sizes.sum(axis=1) / capacity
        nodes = np.maximum(np.ceil(bins * (1 - 1e-12)), 1)
        unit, fill, spare_bin = zero + 1, mean / capacity, nodes - bins
        large_items = (2 * sizes > capacity[:, None]).sum(axis=1) / tasks
    # The correlation of size with place in the list, which decides how well the rules that keep the order do.
    trend = ratio((centred * places).sum(axis=1) / tasks, spread * np.sqrt((tasks**2 - 1) / 12))
    shape = {
        "log_tasks": np.log(tasks),
        "log_nodes": np.log(nodes),
        "log_tasks_per_node": np.log(tasks / nodes),
        "spare_places": -tasks % nodes / nodes,
        "size_spread": spread,
        "size_skew": np.arcsinh(ratio((squares * centred).sum(axis=1) / tasks, spread**3)),
        "smallest_size": relative.min(axis=1, where=real, initial=np.inf),
        "log_largest_size": np.log(largest),
        "log_largest_share": np.log(largest * nodes / tasks),
        "size_trend": trend,
        "node_spread": node_spread,
        "log_choice_gain": choice_gain,
        "bin_fill": fill,
        "large_items": large_items,
        "spare_bin": spare_bin,
    }
    flags = [zero + (problem.name == name) for name in PAPER_PROBLEMS]
    return np.column_stack([*flags, *(shape[name] for name in SHAPE), unit])


def describe(batches: Sequence[Instance]) -> np.ndarray:
    """A row for each instance: the features that need no weights, and last the objective's natural unit."""
    rows = []
    for batch in batches:
        arrays = [np.asarray(array, float) for array in (batch.sizes, batch.tasks, batch.nodes, batch.capacity)]
        step = max(BLOCK_SIZES // arrays[0][0].size, 1)
        rows += [_describe(batch.kind, *(x[at : at + step] for x in arrays)) for at in range(0, len(batch), step)]
    return np.concatenate(rows)


def describe_own(function: OwnFeatures | None, batches: Sequence[Instance]) -> tuple[tuple[str, ...], np.ndarray]:
    """The names and values [instances, names] of the features that the user's function gives an unpadded instance."""
    if function is None:
        return (), np.zeros((sum(map(len, batches)), 0))
    rows = [function(one.padded(int(one.tasks), int(one.nodes))) for batch in batches for one in batch]
    if not all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        raise InputError("`features` must return a dict of numbers, with the same names for every instance")
    if taken := set(rows[0]) & set(FEATURES):
        raise InputError(f"{min(taken)!r} is the name of a built-in feature; give yours another")
    try:
        values = np.array([[float(row[name]) for name in rows[0]] for row in rows])
    except (TypeError, ValueError) as error:
        raise InputError(f"`features` must give a number for each name, or NaN ({error})") from error
    return tuple(map(str, rows[0])), np.where(np.isinf(values), np.nan, values)


def feature_table(
    batches: Sequence[Instance], prices: np.ndarray, own: OwnFeatures | None, names: Sequence[str] | None
) -> np.ndarray:
    """[instances, names]: built-in features and the user's own, by name. The default is all of them, in that order."""
    own_names, values = describe_own(own, batches)
    table, known = np.column_stack([with_weights(describe(batches), prices), values]), (*FEATURES, *own_names)
    if absent := [name for name in names or () if name not in known]:
        raise InputError(f"the selector needs the feature {absent[0]!r}; pass the function that gives it as `features`")
    return table[:, [known.index(name) for name in names or known]]


def with_weights(described: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """All `FEATURES`, given [instances, 2] weights of one unit of the objective and of one unit of counted work."""
    with np.errstate(divide="ignore", invalid="ignore"):
        # How much work it is worth to improve the objective by one mean size, or by one bin.
        worth = np.log(weights[:, 0]) + np.log(described[:, -1]) - np.log(weights[:, 1])
    worth = np.clip(np.nan_to_num(worth, nan=-WORTH_LIMIT), -WORTH_LIMIT, WORTH_LIMIT)
    tasks, nodes = (described[:, FEATURES.index(name)] for name in ("log_tasks", "log_nodes"))
    return np.column_stack([described[:, :-1], worth, worth - tasks, worth - tasks - nodes, worth - nodes])


def problems_of(described: np.ndarray) -> np.ndarray:
    return described[:, : len(PAPER_PROBLEMS)].argmax(axis=1)
