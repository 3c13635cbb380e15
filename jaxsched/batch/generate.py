"""Random instances, by default those of HCCMS's Table 7: on the host from a seed, or on a device from a key."""

import math
from collections.abc import Callable, Sequence
from itertools import count as counter
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsched.batch.draws import draw, stream_of
from jaxsched.batch.instance import Instance, check_counts, check_sizes
from jaxsched.batch.problems.problem import Problem
from jaxsched.batch.problems.registry import PROBLEMS, find_problem
from jaxsched.errors import InputError

Span = tuple[int | None, int]
Counts = int | Span | list[Span]
Sizes = tuple[int, int] | Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
Integers = Callable[[Any, Any, tuple[int, ...]], Any]  # (low, high, shape), with both ends included

MAX_ENTRIES = 2**28


def _spans(what: str, spans: Counts) -> list[Span]:
    choices = spans if isinstance(spans, list) else [spans if isinstance(spans, tuple) else (spans, spans)]
    if not choices or not all(isinstance(span, tuple) and len(span) == 2 for span in choices):
        raise InputError(f"{what} must be a count, a (low, high) tuple or a list of such tuples, not {spans!r}")
    return choices


def _check_range(what: str, low: Any, high: Any) -> None:
    if (bad := np.atleast_1d((low > high) | (low < 1))).any():
        low, high = np.atleast_1d(low)[bad][0], np.atleast_1d(high)[bad][0]
        raise InputError(f"{what} cannot range from {low} to {high}; a range needs 1 <= low <= high")


def _draw_counts(integers: Integers, what: str, spans: Counts, least: Any, peaked: bool) -> Any:
    """One count for each entry of `least`, which stands in for a range's missing low end."""
    choices, xp, shape = _spans(what, spans), least.__array_namespace__(), least.shape
    lows = xp.stack([least if low is None else xp.full(shape, low) for low, _ in choices])
    chosen = integers(0, len(choices) - 1, shape)
    low, high = lows[chosen, xp.arange(len(least))], xp.asarray([high for _, high in choices])[chosen]
    if xp is np:
        _check_range(what, low, high)
    flat = integers(low, high, shape)
    if not peaked:
        return flat
    # Eq. 18 is the sum of two uniform draws. It never gives the ends, so a range with nothing else stays uniform.
    inner = xp.maximum(high - low - 2, 0)
    peak = low + 1 + integers(0, inner // 2, shape) + integers(0, (inner + 1) // 2, shape)
    return xp.where(high - low >= 2, peak, flat)


def _settings(problem: str, count: int, capacity: Any) -> tuple[Problem, np.ndarray]:
    """The problem, and the capacity of each instance."""
    kind = find_problem(problem)
    if count < 1:
        raise InputError(f"the number of instances must be at least 1, not {count}")
    limit = kind.checked_capacity(kind.default_capacity if capacity is None else capacity)
    return kind, np.broadcast_to(limit, (count, *limit.shape))


def _real_entries(kind: Problem, tasks: Any, nodes: Any, max_tasks: int, max_nodes: int, resources: int) -> Any:
    """Which of a batch's sizes are no padding."""
    check_counts(kind.name, max_tasks, max_nodes)
    xp, shape = tasks.__array_namespace__(), (len(tasks), *kind.size_shape(max_tasks, max_nodes, resources))
    if xp is np and np.prod(shape) > MAX_ENTRIES:
        raise InputError(f"a batch holds at most {MAX_ENTRIES:,} sizes; generate {shape[0]:,} in several calls")
    real = (xp.arange(max_tasks)[None] < tasks[:, None]).reshape(shape[:2] + (1,) * (len(shape) - 2))
    if kind.unrelated:
        real = real & (xp.arange(max_nodes)[None] < nodes[:, None])[:, None, :]
    return xp.broadcast_to(real, shape)


def generate_instances(
    problem: str,
    count: int,
    seed: int | Sequence[int] = 0,
    *,
    nodes: Counts = (2, 20),
    tasks: Counts = (None, 100),
    triangular: bool = False,
    sizes: Sizes | None = None,
    capacity: float | Sequence[float] | None = None,
) -> Instance:
    """A padded batch of random instances, as NumPy arrays. A seed gives the same instances in every version.

    Args:
        problem: The problem's name.
        count: How many instances.
        seed: A whole number, or several.
        nodes: A count, a range with both ends included, or a list of equally likely ranges. The packing problems
            have as many nodes as it takes.
        tasks: Likewise. A low end of None means the instance's count of nodes.
        triangular: Whether both counts are likeliest in the middle of their range (HCCMS, Eq. 18).
        sizes: A range of integers, or a function of a NumPy generator and a shape.
        capacity: Of every node; in vector packing, one for each resource. Only the packing problems have a default.
    """
    kind, limits = _settings(problem, count, capacity)
    random = np.random.default_rng([*np.atleast_1d(seed), list(PROBLEMS).index(problem)])

    def integers(low: Any, high: Any, shape: tuple[int, ...]) -> np.ndarray:
        return random.integers(low, high, shape, endpoint=True)

    node_counts = _draw_counts(integers, "nodes", nodes, np.ones(count, int), triangular)
    task_counts = _draw_counts(integers, "tasks", tasks, node_counts, triangular)
    real = _real_entries(kind, task_counts, node_counts, task_counts.max(), node_counts.max(), limits[0].size)
    sizes = sizes or kind.size_range
    values = np.where(real, sizes(random, real.shape) if callable(sizes) else integers(*sizes, real.shape), 0.0)
    check_sizes(values)
    if (most := kind.most_nodes(values, task_counts, limits)) is not None:
        node_counts = most
    return Instance(values, task_counts, node_counts, limits.copy(), problem, int(node_counts.max()))


def draw_instances(
    problem: str,
    count: int,
    key: Array,
    *,
    nodes: Counts = (2, 20),
    tasks: Counts = (None, 100),
    triangular: bool = False,
    sizes: tuple[int, int] | None = None,
    capacity: float | Sequence[float] | None = None,
) -> Instance:
    """`generate_instances` as JAX code for `jit`, which draws on the device from a JAX `key`.

    The distribution is the same, but the instances are not. All arguments but `key` are static, `sizes` is a range of
    integers up to 2**24, and the batch is padded to the high ends of the ranges.
    """
    kind, limits = _settings(problem, count, capacity)
    sizes = sizes or kind.size_range
    if callable(sizes) or not 0 <= sizes[0] <= sizes[1] <= 2**24:
        raise InputError(f"sizes must be a range within 0 to {2**24:,}; generate_instances takes any other")
    highest = 1
    for what, spans in (("nodes", _spans("nodes", nodes)), ("tasks", _spans("tasks", tasks))):
        for low, high in spans:
            _check_range(what, highest if low is None else low, high)
        max_nodes, highest = highest, max(high for _, high in spans)
    max_tasks, draws = highest, counter()

    def integers(low: Any, high: Any, shape: tuple[int, ...]) -> Array:
        rows = draw(stream_of(key, next(draws)), jnp.arange(count))
        bits = draw(rows[:, None], jnp.arange(math.prod(shape[1:]))[None]).reshape(shape)
        return low + (bits % jnp.asarray(high - low + 1, jnp.uint32)).astype(int)

    node_counts = _draw_counts(integers, "nodes", nodes, jnp.ones(count, int), triangular)
    task_counts = _draw_counts(integers, "tasks", tasks, node_counts, triangular)
    real = _real_entries(kind, task_counts, node_counts, max_tasks, max_nodes, limits[0].size)
    values = jnp.where(real, integers(*sizes, real.shape), 0).astype(float)
    if (most := kind.most_nodes(values, task_counts, jnp.asarray(limits))) is not None:
        max_nodes = int(kind.most_nodes(np.full(real.shape[1:], float(sizes[1])), max_tasks, limits[0]))
        node_counts = jnp.minimum(most, max_nodes)
    return Instance(values, task_counts, node_counts, jnp.asarray(limits), problem, max_nodes)
