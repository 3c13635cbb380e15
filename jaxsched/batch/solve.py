"""One instance solved, with its bound, and with its objective recomputed in exact arithmetic."""

import math
import time
from dataclasses import dataclass, replace
from decimal import Decimal
from fractions import Fraction

import numpy as np

from jaxsched.batch.best.search import best
from jaxsched.batch.evaluate import sizes_taken
from jaxsched.batch.instance import Instance
from jaxsched.batch.pool import compile_pool, run_pool
from jaxsched.batch.problems.problem import Bound
from jaxsched.batch.problems.registry import find_problem
from jaxsched.batch.registry import ALGORITHMS, MIN_MIN, VECTOR_RULES, Algorithm, find_algorithm
from jaxsched.batch.subsystems import join, split
from jaxsched.batch.units import in_units
from jaxsched.errors import InputError
from jaxsched.runtime import devices

LEAST_BOUND_SECONDS = 0.5  # enough for the LP, so that a short time limit does not weaken the bound


@dataclass(frozen=True)
class Answer:
    """A solution of one instance. Objectives and loads are in the unit of the sizes, or a count of nodes."""

    algorithm: str
    objective: float
    lower_bound: float
    feasible: bool
    work: float
    seconds: float  # without compilation; for `best`, with the bound
    assignment: np.ndarray  # a node for each task
    loads: np.ndarray  # [nodes], or [nodes, resources]; in the packing problems, of the nodes in use
    capped: bool = False  # whether a search ran into its limit of steps
    device: str = ""  # where the work ran, in words
    # In vector packing only:
    stranded: np.ndarray | None = None  # [resources]: the capacity of the nodes in use that no task takes
    stranded_share: np.ndarray | None = None  # [resources]: that, as a share of their capacity
    binding: int | None = None  # the resource whose requests would fill the most nodes

    @property
    def gap(self) -> float:
        """How far above the bound the objective is, as a share of it. NaN if infeasible, or above a bound of 0."""
        if self.feasible and self.objective == self.lower_bound:
            return 0.0
        return self.objective / self.lower_bound - 1 if self.feasible and self.lower_bound else math.nan

    def __repr__(self) -> str:
        numbers = f"objective={self.objective:.10g}, lower_bound={self.lower_bound:.10g}, feasible={self.feasible}"
        return f"Answer({self.algorithm!r}, {numbers}, {len(self.assignment):,} tasks on {len(self.loads):,} nodes)"


def algorithms_for(problem: str) -> list[Algorithm]:
    """Those of the pool that apply to a problem, or the problem's own rules."""
    return [each for each in (*ALGORITHMS.values(), *VECTOR_RULES.values()) if problem in each.problems]


def applicable_algorithm(name: str | Algorithm, problem: str) -> Algorithm:
    others = ", ".join(["best", *(other.name for other in algorithms_for(problem))])
    name = "vector-ffd" if name == "ffd" and find_problem(problem).vector else name
    if isinstance(name, str) and name not in (*ALGORITHMS, *VECTOR_RULES, MIN_MIN.name):
        raise InputError(f"there is no algorithm {name!r}; for {problem}, choose from {others}")
    algorithm = find_algorithm(name)
    if problem not in algorithm.problems:
        raise InputError(f"{algorithm.name} does not apply to {problem}; choose from {others}")
    return algorithm


def _exactly(numbers: np.ndarray) -> tuple[np.ndarray, int]:
    """Floats or decimal text as Python integers over one denominator. A float counts as its shortest decimal."""
    distinct, positions = np.unique(numbers, return_inverse=True)
    ratios = [Decimal(str(number)).as_integer_ratio() for number in distinct.tolist()]
    denominator = math.lcm(*{below for _, below in ratios})
    whole = np.array([above * (denominator // below) for above, below in ratios], object)
    return whole[positions.reshape(numbers.shape)], denominator


class Solver:
    """Runs algorithms on one instance. `written` holds its sizes as a file spells them, if they came from one."""

    def __init__(self, instance: Instance, written: np.ndarray | None = None) -> None:
        if instance.batched:
            raise InputError("this takes one instance; index the batch, or use run_pool")
        tasks, nodes, capacity = int(instance.tasks), int(instance.nodes), np.asarray(instance.capacity, float)
        unpadded = instance.padded(tasks, nodes)
        self.instance = replace(unpadded, tasks=np.int64(tasks), nodes=np.int64(nodes), capacity=capacity)
        self.written = self.instance.sizes if written is None else written
        self.scaled = in_units(self.instance)
        self.bound: Bound | None = None
        if instance.unrelated and instance.kind.peak:
            import scipy.optimize  # noqa: F401 (now, so that the import for the LP does not count as solving time)

    def solve(self, algorithm: str | Algorithm, time_limit: float | None, seed: int, subsystems: int = 1) -> Answer:
        if time_limit is not None and not 0 < time_limit < math.inf:
            raise InputError(f"--time-limit must be a positive number of seconds, not {time_limit}")
        if algorithm == "best" and subsystems != 1:
            raise InputError("best solves an instance whole; name an algorithm of the pool to use subsystems")

        def attempt(share: float, seconds: float) -> Answer:
            if algorithm == "best":
                return self._best(share, seconds, seed)
            return self._from_pool(applicable_algorithm(algorithm, self.instance.problem), share, seed, subsystems)

        with devices.use() as placement:
            answer = attempt(1, seconds := time_limit or math.inf)
            # Sizes with more digits than a float holds may overfill a node by a hair; then leave that much room.
            if not answer.feasible and np.all(answer.loads.max(0) <= self.instance.capacity * (1 + 1e-12)):
                again = attempt(1 - 1e-11, seconds - answer.seconds)
                answer = again if again.feasible else answer
        return replace(answer, device=str(placement))

    def _best(self, share: float, seconds: float, seed: int) -> Answer:
        began, scaled = time.perf_counter(), self.scaled.instance
        bound = self._bound(max(seconds / 2, LEAST_BOUND_SECONDS))
        found = best(replace(scaled, capacity=scaled.capacity * share), self.scaled.whole, bound, began + seconds, seed)
        return self._score("best", found.assignment, found.work, time.perf_counter() - began - found.compile_seconds)

    def _from_pool(self, algorithm: Algorithm, share: float, seed: int, subsystems: int) -> Answer:
        # One scale for all resources might not make them all whole.
        instance = self.scaled.instance if self.instance.kind.vector else self.instance
        instance = replace(instance, capacity=np.where(instance.capacity > 0, instance.capacity, 0.5))
        parts = [replace(part, capacity=part.capacity * share) for part in split(instance, subsystems)]
        compile_pool(parts, [algorithm])
        began = time.perf_counter()
        outcomes = run_pool(parts, algorithm, seed=seed, assignments=True)
        seconds = time.perf_counter() - began
        assert outcomes.assignment is not None
        answer = self._score(algorithm.name, join(parts, outcomes.assignment[:, 0]), outcomes.work.sum(), seconds)
        return replace(answer, capped=bool(outcomes.capped.any()))

    def _bound(self, seconds: float = math.inf) -> Bound:
        self.bound = self.bound or self.instance.kind.bound(self.scaled.instance, self.scaled.whole, seconds)
        return self.bound

    def _score(self, name: str, assignment: np.ndarray, work: float, seconds: float) -> Answer:
        """The answer for an assignment, from the decimal numbers as written, rounded once at the end."""
        instance, kind, whole = self.instance, self.instance.kind, self.scaled.whole
        assignment, nodes = kind.as_reported(instance, assignment)
        sizes, denominator = _exactly(sizes_taken(instance, self.written, assignment))
        loads = np.zeros((nodes, *sizes.shape[1:]), object)
        np.add.at(loads, assignment, sizes)
        limits = [Fraction(str(each)) if each < math.inf else each for each in instance.capacity.ravel().tolist()]
        peaks, totals = loads.reshape(nodes, -1).max(0), loads.reshape(nodes, -1).sum(0)
        feasible = all(Fraction(peak, denominator) <= limit for peak, limit in zip(peaks, limits, strict=True))
        objective = kind.exact_objective(instance, loads, denominator)
        bound = float(self._bound().value * self.scaled.unit)
        if whole and kind.peak and self._bound().value < 1e14:
            bound = float(f"{bound:.15g}")  # a short decimal, without the rounding of the product above
        rounding = 0 if whole or kind.packing else 1e-14 * (totals[0] / denominator)
        bound = objective if math.isclose(bound, objective, rel_tol=1e-14, abs_tol=rounding) else bound
        sums = (loads / denominator).astype(float)
        answer = Answer(name, objective, bound, feasible, float(work), seconds, assignment.astype(int), sums)
        if not kind.vector:
            return answer
        capacities = np.array([limit * denominator for limit in limits], object)
        held = totals if feasible else np.minimum(loads, capacities[None]).sum(0)  # without what overfills a node
        stranded, binding = ((nodes * capacities - held) / denominator).astype(float), np.argmax(totals / capacities)
        share = stranded / (nodes * instance.capacity)
        return replace(answer, stranded=stranded, stranded_share=share, binding=int(binding))


def solve_instance(
    instance: Instance,
    algorithm: str | Algorithm = "best",
    *,
    time_limit: float | None = None,
    subsystems: int = 1,
    seed: int = 0,
    device: str = "auto",
) -> Answer:
    """Solve one instance, and bound how far from optimal the answer can be.

    Args:
        instance: One instance, not a batch.
        algorithm: "best", the anytime solver; or another algorithm, or its name.
        time_limit: Seconds that `best` may take, apart from compilation. Without it `best` does a fixed amount of work,
            about two seconds' worth, and the same instance and seed give the same answer on any number of cores.
        subsystems: Share the tasks and nodes out evenly by index, and solve each part alone. The answer is still that
            of the whole system, and its work is the sum of theirs.
        seed: Fixes the random draws. Under a time limit, `best` also follows the clock, so its runs may differ.
        device: "cpu", "gpu", or "auto", with which `best` uses the cores, and under a time limit the GPUs too.

    Returns:
        The `objective`, its `lower_bound` and their `gap`; an `assignment` [tasks] of nodes counted from 0; the nodes'
        `loads`; and in `device` where the work ran.
    """
    with devices.use(device):
        return Solver(instance).solve(algorithm, time_limit, seed, subsystems)
