"""Instances of the batch problems, and their limits."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsched.batch.problems.problem import Problem
from jaxsched.batch.problems.registry import find_problem
from jaxsched.errors import InputError

MAX_TASKS = 100_000
MAX_NODES = 100_000
MAX_CELLS = 5_000_000  # of a matrix with a size for each task and node
MAX_SIZE = 1e18


def check_counts(problem: str, tasks: int, nodes: int) -> None:
    """Refuse an instance that is empty or past the stated limits."""
    if not 1 <= tasks <= MAX_TASKS:
        raise InputError(f"an instance has from 1 to {MAX_TASKS:,} tasks, not {tasks:,}")
    if not 1 <= nodes <= MAX_NODES:
        raise InputError(f"an instance has from 1 to {MAX_NODES:,} nodes, not {nodes:,}")
    if find_problem(problem).unrelated and tasks * nodes > MAX_CELLS:
        raise InputError(f"{tasks:,} tasks on {nodes:,} unrelated nodes is past the limit of {MAX_CELLS:,} sizes")


def check_sizes(sizes: np.ndarray) -> None:
    bad = ~((sizes >= 0) & (sizes <= MAX_SIZE))
    if bad.any():
        where = np.argwhere(bad)[0]
        raise InputError(f"sizes{where.tolist()} is {sizes[tuple(where)]}; a size is a number from 0 to {MAX_SIZE:g}")


def _lost_in_float32(values: Any) -> np.ndarray:
    finite = np.minimum(values, 2.0**127)
    return np.asarray(finite - finite.astype(np.float32), np.float32)


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Instance:
    """Tasks to place on nodes: one instance, or a batch of one problem along a leading axis.

    Make one with `Instance.of`, `Instance.stack` or `generate_instances`. Entries of `sizes` past `tasks` and
    `nodes` are padding, and are zero.
    """

    sizes: Any  # [..., max_tasks], then [max_nodes] on unrelated nodes or [resources] in vector packing
    tasks: Any  # [...]
    nodes: Any  # [...]; in bin packing, the bins on offer
    capacity: Any  # [...], then [resources] in vector packing: the most that a node may hold, or infinity
    problem: str
    max_nodes: int
    # JAX rounds sizes and capacity to float32 on the way into `jit`. This carries what the rounding dropped.
    _dropped: Any = field(default=None, init=False, repr=False)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[str, int]]:
        dropped = self._dropped
        if isinstance(self.sizes, np.ndarray) and self.sizes.dtype == np.float64:
            dropped = None if jax.enable_x64.value else (_lost_in_float32(self.sizes), _lost_in_float32(self.capacity))
        return (self.sizes, self.tasks, self.nodes, self.capacity, dropped), (self.problem, self.max_nodes)

    @classmethod
    def tree_unflatten(cls, static: tuple[str, int], leaves: Sequence[Any]) -> "Instance":
        sizes, tasks, nodes, capacity, dropped = leaves
        instance = cls(sizes, tasks, nodes, capacity, *static)
        object.__setattr__(instance, "_dropped", dropped)
        return instance

    def widened(self) -> "Instance":
        """The same in 64-bit JAX arrays, with whole numbers up to 2**48 restored. Call it where 64 bits are on."""
        sizes, capacity = jnp.asarray(self.sizes, float), jnp.asarray(self.capacity, float)
        if self._dropped is not None and self.sizes.dtype == np.float32:
            sizes, capacity = sizes + self._dropped[0], capacity + self._dropped[1]
        tasks, nodes = jnp.asarray(self.tasks, int), jnp.asarray(self.nodes, int)
        return Instance(sizes, tasks, nodes, capacity, self.problem, self.max_nodes)

    @property
    def exact_bits(self) -> int:
        """How many binary digits of each size survive in `widened`."""
        return 53 if self.sizes.dtype != np.float32 else 24 if self._dropped is None else 48

    @property
    def kind(self) -> Problem:
        """The problem that `problem` names."""
        return find_problem(self.problem)

    @property
    def unrelated(self) -> bool:
        """Whether a task's size depends on its node."""
        return self.kind.unrelated

    @property
    def max_tasks(self) -> int:
        """The length of the axis of tasks, padding included."""
        return self.sizes.shape[-2 if self.unrelated or self.kind.vector else -1]

    @property
    def batched(self) -> bool:
        return np.ndim(self.tasks) > 0

    def __len__(self) -> int:
        return len(self.tasks)

    def __iter__(self) -> Iterator["Instance"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> "Instance":
        with jax.enable_x64(True) if isinstance(self.sizes, np.ndarray) else nullcontext():
            return jax.tree.map(lambda leaf: leaf[index], self)

    def __repr__(self) -> str:
        what = f"{len(self)} instances" if getattr(self.tasks, "ndim", 0) else "one instance"
        return f"Instance({what} of {self.problem}, sizes of shape {getattr(self.sizes, 'shape', '?')})"

    @classmethod
    def of(cls, problem: str, sizes: Any, nodes: int | None = None, capacity: Any = None) -> "Instance":
        """One instance.

        Args:
            problem: The problem's name.
            sizes: [tasks]; on unrelated nodes [tasks, nodes]; in vector packing [tasks, resources]. In any unit.
            nodes: How many there are. A packing problem has as many as it takes unless this limits them.
            capacity: The most that a node may hold, in the unit of the sizes; in vector packing [resources].
                The packing problems need it.
        """
        kind = find_problem(problem)
        try:
            sizes = np.array(sizes, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"sizes must be numbers, in rows of equal length ({error})") from error
        columns = "nodes" if kind.unrelated else "resources" if kind.vector else None
        if sizes.ndim != 1 + bool(columns):
            wanted = f"a tasks-by-{columns} matrix of sizes" if columns else "one size for each task"
            raise InputError(f"{problem} takes {wanted}, not an array of shape {sizes.shape}")
        if nodes is not None and not isinstance(nodes, Integral):
            raise InputError(f"the number of nodes must be a whole number, not {nodes!r}")
        limit = kind.checked_capacity(capacity)
        if kind.vector and len(limit) != sizes.shape[1]:
            raise InputError(f"the sizes are of {sizes.shape[1]} resources, and the capacity of {len(limit)}")
        if kind.unrelated:
            if nodes not in (None, sizes.shape[1]):
                raise InputError(f"there are sizes for {sizes.shape[1]} nodes, not {nodes}; leave out --nodes")
            nodes = sizes.shape[1]
        check_counts(problem, len(sizes), 1 if nodes is None else nodes)
        check_sizes(sizes)
        if (most := kind.most_nodes(sizes, len(sizes), limit)) is not None:
            nodes = min(nodes or len(sizes), int(most))
        if nodes is None:
            raise InputError(f"{problem} needs the number of nodes; pass --nodes")
        return cls(sizes, np.int64(len(sizes)), np.int64(nodes), limit[()], problem, int(nodes))

    @classmethod
    def stack(cls, instances: Sequence["Instance"]) -> "Instance":
        """A batch from single instances of one problem, padded to the largest."""
        kinds = {(each.problem, np.shape(each.capacity)) for each in instances}
        if len(kinds) != 1 or any(each.batched for each in instances):
            raise InputError("a batch is made of one or more single instances of one problem, with the same resources")
        shape = max(each.max_tasks for each in instances), max(each.max_nodes for each in instances)
        with jax.enable_x64(True):
            return jax.tree.map(lambda *leaves: np.stack(leaves), *(each.padded(*shape) for each in instances))

    def with_sizes(self, sizes: np.ndarray, most_nodes: int | None) -> "Instance":
        """One instance with other tasks, on the same nodes. In packing it has as many as it takes, or `most_nodes`."""
        nodes = most_nodes if self.kind.packing else int(self.nodes)
        return Instance.of(self.problem, sizes, nodes, self.capacity.tolist())

    def oversized(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each resource of one instance: the tasks that need more of it than any node has, and what they need."""
        needs = self.sizes.min(1) if self.unrelated else self.sizes
        columns = zip(needs.reshape(len(needs), -1).T, np.atleast_1d(self.capacity), strict=True)
        return [(np.flatnonzero(column > most), column[column > most]) for column, most in columns]

    def padded(self, max_tasks: int, max_nodes: int) -> "Instance":
        """The same in NumPy arrays, padded with zeros or cut to `max_tasks` and `max_nodes`."""
        shape = self.kind.size_shape(max_tasks, max_nodes, self.sizes.shape[-1])
        common: Any = (..., *map(slice, np.minimum(shape, self.sizes.shape[-len(shape) :])))
        sizes = np.zeros(np.shape(self.tasks) + shape)
        sizes[common] = self.sizes[common]
        return replace(self, sizes=sizes, max_nodes=max_nodes)


def in_whole_numbers(batch: Instance) -> tuple[Instance, np.ndarray]:
    """Scale each instance by the least power of ten that makes its numbers whole, and return those powers too.

    Sums of whole numbers are exact, so 0.1 and 0.2 fill a bin of 0.3. Numbers that are no short decimals stay.
    """
    scale = np.ones(len(batch))
    if np.array_equal(batch.sizes, np.rint(batch.sizes)) and np.array_equal(batch.capacity, np.rint(batch.capacity)):
        return batch, scale
    numbers = np.column_stack([batch.sizes.reshape(len(batch), -1), batch.capacity])
    largest = np.max(numbers, 1, where=np.isfinite(numbers), initial=0)
    waiting = np.arange(len(batch))
    for power in 10.0 ** np.arange(19):
        waiting = waiting[largest[waiting] * power < 2**50]
        whole = np.rint(numbers[waiting] * power)
        found = (whole / power == numbers[waiting]).all(1)
        numbers[waiting[found]], scale[waiting[found]] = whole[found], power
        waiting = waiting[~found]
    sizes, capacity = np.split(numbers, [batch.sizes[0].size], 1)
    scaled = replace(batch, sizes=sizes.reshape(batch.sizes.shape), capacity=capacity.reshape(batch.capacity.shape))
    return scaled, scale
