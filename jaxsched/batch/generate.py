"""Random instances, by default those of HCCMS's Table 7."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxsched.batch.instance import UNRELATED, Instance, check_counts, check_problem, check_sizes, enough_bins
from jaxsched.errors import InputError

Span = tuple[int | None, int]
Counts = int | Span | list[Span]
Sizes = tuple[int, int] | Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

SIZES = {
    "makespan": (30, 120),
    "unrelated-makespan": (30, 120),
    "load-balance": (1_000, 50_000),
    "bin-packing": (10, 100),
    "unrelated-balance": (10, 100),
}
BIN_CAPACITY = 1_000
MAX_ENTRIES = 2**28


def _draw_counts(random: np.random.Generator, what: str, spans: Counts, least: np.ndarray, peaked: bool) -> np.ndarray:
    """One count for each entry of `least`, which stands in for a range's missing low end."""
    choices = spans if isinstance(spans, list) else [spans if isinstance(spans, tuple) else (spans, spans)]
    if not choices or not all(isinstance(span, tuple) and len(span) == 2 for span in choices):
        raise InputError(f"{what} must be a count, a (low, high) tuple or a list of such tuples, not {spans!r}")
    lows = np.array([least if low is None else np.full(len(least), low) for low, _ in choices])
    chosen = random.integers(len(choices), size=len(least))
    low, high = lows[chosen, np.arange(len(least))], np.array([high for _, high in choices])[chosen]
    if (low > high).any() or (low < 1).any():
        first = np.argmax((low > high) | (low < 1))
        raise InputError(f"{what} cannot range from {low[first]} to {high[first]}; a range needs 1 <= low <= high")
    flat = random.integers(low, high, endpoint=True)
    if not peaked:
        return flat
    # Eq. 18 is the sum of two uniform draws. It never gives the ends, so a range with nothing else stays uniform.
    inner = np.maximum(high - low - 2, 0)
    peak = low + 1 + random.integers(inner // 2, endpoint=True) + random.integers((inner + 1) // 2, endpoint=True)
    return np.where(high - low >= 2, peak, flat)


def generate_instances(
    problem: str,
    count: int,
    seed: int | Sequence[int] = 0,
    *,
    nodes: Counts = (2, 20),
    tasks: Counts = (None, 100),
    triangular: bool = False,
    sizes: Sizes | None = None,
    capacity: float | None = None,
) -> Instance:
    """A padded batch of `count` random instances.

    `nodes` and `tasks` are each a count, a range with both ends included, or a list of equally likely ranges; a low
    end of None for tasks means the instance's node count. `triangular` draws both by Eq. 18. `sizes` is a range of
    integers or a function of a NumPy generator and a shape. Only bin packing has a capacity unless you give one,
    and it has as many bins as it takes.
    """
    check_problem(problem)
    if count < 1:
        raise InputError(f"the number of instances must be at least 1, not {count}")
    if capacity is None:
        capacity = BIN_CAPACITY if problem == "bin-packing" else np.inf
    if not capacity > 0:
        raise InputError(f"the capacity must be a positive number, not {capacity!r}")
    random = np.random.default_rng([*np.atleast_1d(seed), list(SIZES).index(problem)])
    node_counts = _draw_counts(random, "nodes", nodes, np.ones(count, int), triangular)
    task_counts = _draw_counts(random, "tasks", tasks, node_counts, triangular)
    max_tasks, max_nodes = int(task_counts.max()), int(node_counts.max())
    check_counts(problem, max_tasks, max_nodes)
    if count * max_tasks * (max_nodes if problem in UNRELATED else 1) > MAX_ENTRIES:
        raise InputError(f"a batch holds at most {MAX_ENTRIES:,} sizes; generate {count:,} instances in several calls")
    real = np.arange(max_tasks) < task_counts[:, None]
    if problem in UNRELATED:
        real = real[:, :, None] & (np.arange(max_nodes) < node_counts[:, None])[:, None, :]
    sizes = sizes or SIZES[problem]
    drawn = sizes(random, real.shape) if callable(sizes) else random.integers(*sizes, real.shape, endpoint=True)
    values = np.where(real, drawn, 0.0)
    check_sizes(values)
    limits = np.full(count, capacity, float)
    if problem == "bin-packing":
        node_counts = enough_bins(values, task_counts, limits)
    return Instance(values, task_counts, node_counts, limits, problem, int(node_counts.max()))
