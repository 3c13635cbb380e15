"""Running algorithms on many instances of any problems and sizes, on all cores or accelerators."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxsched.batch.blocks import Block, assemble, blocks_of
from jaxsched.batch.evaluate import Evaluation, Solution, evaluate
from jaxsched.batch.instance import Instance
from jaxsched.batch.registry import ALGORITHMS, Algorithm, find_algorithm
from jaxsched.batch.stage import Stage
from jaxsched.errors import InputError
from jaxsched.runtime import devices, hosts
from jaxsched.runtime.kernels.call import kernel

Algorithms = str | Algorithm | Iterable[str | Algorithm] | None
Progress = Callable[[int], None] | None

# A GPU's thread is far slower than a core, so a GPU pays only with many more instances than there are cores.
INSTANCES_PER_CORE = 256


@dataclass(frozen=True)
class Outcomes:
    """A row for each instance and a column for each algorithm. Numbers are NaN where an algorithm does not apply."""

    algorithms: tuple[str, ...]
    applicable: np.ndarray
    objective: np.ndarray
    total: np.ndarray  # the sum of the loads
    work: np.ndarray
    feasible: np.ndarray
    capped: np.ndarray  # whether a search ran into its limit of steps
    assignment: np.ndarray | None  # [instances, algorithms, tasks], with -1 for padding
    device: str = ""  # where the work ran, in words

    def __repr__(self) -> str:
        return f"Outcomes({len(self.work):,} instances x {len(self.algorithms)} algorithms, on {self.device})"

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}


@partial(jax.jit, static_argnums=0)
def _run_stage(
    lanes: int | None, stage: Stage, count: Array, batch: Instance, keys: Array, starts: Solution | None
) -> Solution:
    """Solve the first `count` instances of a batch."""

    def solve(stage: Stage, real: Array, instance: Instance, key: Array, start: Solution | None) -> Solution:
        nothing = Solution(jnp.zeros(instance.max_tasks, jnp.int32), jnp.zeros(()), jnp.array(False))
        key = jax.random.wrap_key_data(key, impl="threefry2x32")
        return lax.cond(real, lambda: stage(instance, key, start), lambda: nothing)

    return kernel(solve, (None, 0, 0, 0, 0), lanes=lanes)(stage, jnp.arange(len(keys)) < count, batch, keys, starts)


@jax.jit
def _evaluate(count: Array, batch: Instance, assignments: Array) -> Evaluation:
    def score(real: Array, instance: Instance, assignment: Array) -> Evaluation:
        nothing = Evaluation(jnp.zeros(()), jnp.zeros(()), jnp.array(False), jnp.array(False))
        return lax.cond(real, lambda: evaluate(instance, assignment), lambda: nothing)

    return kernel(score, lanes=1)(jnp.arange(len(batch)) < count, batch, assignments)


def _solve_block(algorithms: Sequence[Algorithm], keys: np.ndarray, outcomes: Outcomes, block: Block) -> int:
    """Fill in a block's rows of `outcomes`. An algorithm that starts others runs only once."""
    whole, scale = assemble(block)
    count, rows = len(block.rows), block.rows
    batch, own_keys = jax.device_put(whole), np.pad(keys[rows], ((0, len(whole) - count), (0, 0)))
    solutions: dict[Algorithm, Solution] = {}

    def solve(algorithm: Algorithm) -> Solution:
        if algorithm not in solutions:
            starts = solve(algorithm.start) if algorithm.start else None
            lanes = None if algorithm.in_lanes and block.shape.fills_lanes else 1
            solutions[algorithm] = _run_stage(lanes, algorithm.stage, count, batch, own_keys, starts)
        return solutions[algorithm]

    for column, algorithm in enumerate(algorithms):
        if whole.problem not in algorithm.problems:
            continue
        devices.raise_if_cancelled()
        assignment, work, capped = solve(algorithm)
        results = _evaluate(count, batch, assignment), work, capped
        scores, work, capped = jax.tree.map(lambda x: np.asarray(x)[:count], results)
        if not scores.placed.all():
            row = rows[np.argmin(scores.placed)]
            raise InputError(f"{algorithm.name} put a task of instance {row} on a node that does not exist")
        outcomes.applicable[rows, column] = True
        outcomes.objective[rows, column] = scores.objective / whole.kind.objective_scale(scale)
        outcomes.total[rows, column] = scores.total / scale
        outcomes.feasible[rows, column] = scores.feasible
        outcomes.work[rows, column], outcomes.capped[rows, column] = work, capped
        if outcomes.assignment is not None:
            width = min(whole.max_tasks, outcomes.assignment.shape[2])
            real = np.arange(width) < whole.tasks[:count, None]
            outcomes.assignment[rows, column, :width] = np.where(real, np.asarray(assignment)[:count, :width], -1)
    return count


def past_limits(algorithm: Algorithm, tasks: int, nodes: int) -> str | None:
    """Why an instance is too large for an algorithm, if it is."""
    if tasks <= algorithm.limits[0] and nodes <= algorithm.limits[1]:
        return past_limits(algorithm.start, tasks, nodes) if algorithm.start else None
    most = f"{algorithm.limits[0]:,} tasks and {algorithm.limits[1]:,} nodes"
    return f"{algorithm.name} takes at most {most}, not {tasks:,} and {nodes:,}"


def _check_limits(batches: Sequence[Instance], algorithms: Sequence[Algorithm]) -> None:
    for batch in batches:
        tasks, nodes = int(np.max(batch.tasks, initial=0)), int(np.max(batch.nodes, initial=0))
        for algorithm in algorithms:
            if batch.problem in algorithm.problems and (reason := past_limits(algorithm, tasks, nodes)):
                raise InputError(reason)


def _no_outcomes(count: int, algorithms: Sequence[Algorithm], tasks: int | None) -> Outcomes:
    shape = count, len(algorithms)
    return Outcomes(
        algorithms=tuple(algorithm.name for algorithm in algorithms),
        applicable=np.zeros(shape, bool),
        objective=np.full(shape, np.nan),
        total=np.full(shape, np.nan),
        work=np.full(shape, np.nan),
        feasible=np.zeros(shape, bool),
        capped=np.zeros(shape, bool),
        assignment=None if tasks is None else np.full((*shape, tasks), -1, np.int32),
    )


def _batches(instances: Instance | Iterable[Instance]) -> list[Instance]:
    given = [instances] if isinstance(instances, Instance) else list(instances)
    with jax.enable_x64(True):
        return [jax.tree.map(np.asarray, each if each.batched else each[None]) for each in given]


def _blocks(batches: Sequence[Instance], algorithms: Sequence[Algorithm]) -> list[Block]:
    return blocks_of(batches, max(each.settings.get("population", 1) for each in (*algorithms, *ALGORITHMS.values())))


def compile_pool(instances: Instance | Iterable[Instance], algorithms: Sequence[Algorithm]) -> None:
    """Compile what `run_pool` needs for these arguments, by running it on blocks with nothing in them."""
    batches = _batches(instances)
    _check_limits(batches, algorithms)
    with jax.enable_x64(True), devices.cpu_if_narrow(sum(map(len, batches)), INSTANCES_PER_CORE):
        empty = [block._replace(parts=[], rows=block.rows[:0]) for block in _blocks(batches, algorithms)]
        solve = partial(_solve_block, algorithms, np.zeros((0, 2), np.uint32), _no_outcomes(0, algorithms, None))
        list(devices.map_blocks(solve, empty, abandon=True))


def run_pools(
    groups: Sequence[Instance | Iterable[Instance]],
    algorithms: Algorithms,
    seeds: Sequence[int],
    progress: Progress = None,
    *,
    assignments: bool = False,
) -> list[Outcomes]:
    """`run_pool` on each group with its seed, with all groups sharing the blocks."""
    names = [algorithms] if isinstance(algorithms, str | Algorithm) else algorithms
    chosen = [find_algorithm(name) for name in (ALGORITHMS if names is None else names)]
    for seed in seeds:
        if not 0 <= seed < 2**32:
            raise InputError(f"the seed must be from 0 to {2**32 - 1}, not {seed}")
    grouped = [_batches(group) for group in groups]
    batches, counts = [batch for group in grouped for batch in group], [sum(map(len, group)) for group in grouped]
    _check_limits(batches, chosen)
    firsts = np.cumsum([0, *counts])
    rows = np.arange(firsts[-1]) - np.repeat(firsts[:-1], counts)
    keys = np.column_stack([np.repeat(seeds, counts), rows]).astype(np.uint32)
    longest = max((batch.max_tasks for batch in batches), default=0)
    outcomes = _no_outcomes(len(keys), chosen, longest if assignments else None)
    with devices.use() as placement, devices.cpu_if_narrow(len(keys), INSTANCES_PER_CORE), jax.enable_x64(True):
        blocks = _blocks(batches, chosen)
        for count in devices.map_blocks(partial(_solve_block, chosen, keys, outcomes), blocks, abandon=True):
            if progress:
                progress(count)
    own = np.concatenate([np.zeros(0, int), *(block.rows for block in blocks)])
    hosts.fill_in(outcomes.arrays(), own)
    if progress and hosts.count() > 1:
        progress(len(keys) - len(own))
    parts = [{name: array[first:end] for name, array in outcomes.arrays().items()} for first, end in pairwise(firsts)]
    return [replace(outcomes, device=str(placement), **part) for part in parts]  # type: ignore[arg-type]


def run_pool(
    instances: Instance | Iterable[Instance],
    algorithms: Algorithms = None,
    *,
    seed: int = 0,
    assignments: bool = False,
    progress: Progress = None,
    device: str = "auto",
) -> Outcomes:
    """Run algorithms on instances or batches of any problems and sizes.

    Args:
        instances: One instance or batch, or several. The rows of the result follow their order.
        algorithms: Names or `Algorithm`s; by default the pool's 25.
        seed: From 0 to 2**32 - 1. Random draws depend only on it and the row.
        assignments: Whether to keep each algorithm's node for each task.
        progress: Is told, again and again, how many more instances have finished.
        device: "cpu", "gpu", or "auto" for the GPUs when there are enough instances for them.

    Returns:
        Arrays of [instances, algorithms], and in `device` where the work ran. Objectives are in the unit of the sizes,
        or in bins.
    """
    with devices.use(device):
        return run_pools([instances], algorithms, [seed], progress, assignments=assignments)[0]
