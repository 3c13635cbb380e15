"""Choosing one of the pool's algorithms for an instance: `solve --algorithm auto`."""

from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsched.batch.instance import Instance
from jaxsched.batch.problems.registry import PAPER_PROBLEMS
from jaxsched.batch.registry import Algorithm
from jaxsched.errors import InputError
from jaxsched.runtime import devices
from jaxsched.selection.features import FEATURES, OwnFeatures, feature_table
from jaxsched.selection.labelling import as_batches, check_weights, pool_of, problem_numbers, usable
from jaxsched.selection.selector import Selector, read_selector

SHIPPED = Path(__file__).parent / "shipped"
DEFAULT_WEIGHTS = (1.0, 0.001)
# The features whose training range is checked, with the words for a warning.
RANGE_CHECKED = {
    "log_tasks": "the number of tasks",
    "log_nodes": "the number of nodes",
    "log_tasks_per_node": "the number of tasks per node",
    "size_spread": "the sizes' standard deviation over their mean",
    "log_largest_size": "the largest size over the mean",
    "node_spread": "the standard deviation of the nodes' mean sizes over their mean",
    "bin_fill": "the mean size over the capacity",
}


class Selection(NamedTuple):
    algorithm: str
    outside: tuple[str, ...]  # a sentence for each way in which the instance is unlike all of the training data


def parse_weights(text: str | None) -> tuple[float, float]:
    """The value of `--weights QUALITY,WORK`."""
    if text is None:
        return DEFAULT_WEIGHTS
    try:
        quality, work = map(float, text.split(","))
    except ValueError as error:
        raise InputError(f"--weights takes two numbers, QUALITY,WORK such as 1,0.001, not {text!r}") from error
    try:
        check_weights((quality, work), 1)
    except InputError as error:
        raise InputError(f"--weights {text}: {error}") from error
    return quality, work


@cache
def _shipped() -> Selector:
    return read_selector(SHIPPED)


def load_selector(folder: str | Path | None = None) -> Selector:
    """The selector of a run folder, or the shipped one."""
    return _shipped() if folder is None else read_selector(folder)


def _range_warnings(selector: Selector, features: np.ndarray, batches: Sequence[Instance]) -> list[tuple[str, ...]]:
    problems, names = problem_numbers(batches), selector.feature_names
    # A selector of the user's own table has one range for all problems.
    low, high = selector.ranges[problems * (selector.problem_names == PAPER_PROBLEMS)].transpose(1, 0, 2)
    notes: list[tuple[str, ...]] = [()] * len(features)
    for row in np.flatnonzero(np.isnan(low).all(axis=1)):
        notes[row] += (f"the selector was trained on no {PAPER_PROBLEMS[problems[row]]} instance",)
    for row in np.flatnonzero(np.concatenate([np.isfinite(b.capacity) & (not b.kind.packing) for b in batches])):
        notes[row] += ("the selector was trained without capacities on this problem, so its choice ignores this one",)
    for column, name in enumerate(names):
        if words := RANGE_CHECKED.get(name, None if name in FEATURES else name):
            values = np.array([each[:, column] for each in (features, low, high)])
            for row in np.flatnonzero((values[0] < values[1] - 1e-9) | (values[0] > values[2] + 1e-9)):
                logarithm = name in RANGE_CHECKED and name.startswith("log_")
                value, least, most = np.exp(values[:, row]) if logarithm else values[:, row]
                span = f"{least:.4g} to {most:.4g}"
                notes[row] += (f"{words} is {value:.6g}, outside the selector's training range, {span}",)
    return notes


def select_algorithms(
    instances: Instance | Iterable[Instance],
    weights: Any = DEFAULT_WEIGHTS,
    selector: Selector | None = None,
    *,
    algorithms: Iterable[str | Algorithm] | None = None,
    features: OwnFeatures | None = None,
    device: str = "auto",
) -> list[Selection]:
    """For each instance, the algorithm expected to have the least quality x objective + work x counted work.

    `weights` is the pair (quality, work), or [instances, 2]. `selector` defaults to the shipped one, and chooses among
    the algorithms that it was trained on. If it was trained with `algorithms` or `features` of your own, pass them as
    you did to `label_pool`. `device`, which is auto, cpu or gpu, runs the selector; no algorithm is run.
    """
    selector, batches = selector or _shipped(), as_batches(instances)
    pool, prices = pool_of(selector.algorithms, algorithms), check_weights(weights, sum(map(len, batches)))
    with devices.use(device):
        table = feature_table(batches, prices, features, selector.feature_names)
        choices = selector.choose(table, np.concatenate([usable(batch, pool) for batch in batches]))
    notes = _range_warnings(selector, table, batches)
    return [Selection(selector.algorithms[i], note) for i, note in zip(choices.tolist(), notes, strict=True)]
