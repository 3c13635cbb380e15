"""What an algorithm is, and the 25 of HCCMS's Table 3."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from types import MappingProxyType
from typing import Any

import jax
from jax import Array
from jax.tree_util import Partial

from jaxsched.batch.algorithms import population, rules, vector
from jaxsched.batch.algorithms.routes import best_bfd, bfd, lpt, mlpt, move_or_swap
from jaxsched.batch.algorithms.rules import AS_GIVEN, LONGEST_FIRST, SHORTEST_FIRST, list_rule
from jaxsched.batch.algorithms.search import search_along
from jaxsched.batch.evaluate import Solution
from jaxsched.batch.float64 import in_float64
from jaxsched.batch.instance import MAX_NODES, MAX_TASKS, Instance
from jaxsched.batch.problems.registry import PAPER_PROBLEMS, find_problem
from jaxsched.batch.stage import Stage, with_exact_sums
from jaxsched.errors import InputError
from jaxsched.runtime.kernels.call import kernel

HEAVY_LIMITS = (20_000, 2_048)  # the most tasks and nodes for any method that is more than a rule


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A member of the pool.

    `method(instance, key)` is JAX code for one padded instance. It returns a node for each task, and its counted work.
    With a `start`, it is `method(instance, key, assignment)` and gets that algorithm's result to improve.
    """

    name: str
    problems: tuple[str, ...]
    method: Callable[..., Any]
    start: "Algorithm | None" = None
    # Further arguments of `method`: arrays, in this order, except `population`, which is a keyword and a Python int.
    settings: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    limits: tuple[int, int] = field(default=(MAX_TASKS, MAX_NODES), kw_only=True)
    # Whether instances of like size take the same branches, so that a CPU gains by running them in its vector lanes.
    in_lanes: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "problems", (self.problems,) if isinstance(self.problems, str) else self.problems)
        for problem in self.problems:
            find_problem(problem)
            if self.start and problem not in self.start.problems:
                raise InputError(f"{self.name} cannot start from {self.start.name}, which does not apply to {problem}")

    def with_budget(self, *, population: int | None = None, generations: int | None = None) -> "Algorithm":
        """A metaheuristic with another `population` or number of `generations`; in a hybrid, of its last stage."""
        if "population" not in self.settings:
            raise InputError(f"{self.name} has no population or generations to set")
        budget = {"population": population, "generations": generations}
        for name, value in budget.items():
            if value is not None and not (isinstance(value, Integral) and value >= 1):
                raise InputError(f"{name} must be a whole number of at least 1, not {value!r}")
        return replace(self, settings={name: value or self.settings[name] for name, value in budget.items()})

    def __repr__(self) -> str:
        return f"Algorithm({self.name!r}, for {', '.join(self.problems)})"

    @property
    def stage(self) -> Stage:
        """The algorithm without its start."""
        settings = tuple(value for name, value in self.settings.items() if name != "population")
        method = self.method if isinstance(self.method, Partial) else Partial(self.method)
        return Stage(method, settings, self.settings.get("population"))

    def solve(self, instance: Instance, key: Array) -> Solution:
        """The whole algorithm on one instance, as a pure function that `jit` compiles and `vmap` vectorizes.

        It computes in float64 whether or not JAX has 64 bits on. One call uses one core, and `run_pool` all.

        Args:
            instance: One instance, which may be padded.
            key: A JAX random key. Deterministic algorithms ignore it.

        Returns:
            `assignment` [max_tasks], a node for each task and 0 for padding; the counted `work`; and `capped`, which
            says whether a search ran into its limit of moves.
        """
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((instance, key))):
            return _solve(self, instance, key)
        with jax.enable_x64(True):  # so that no digit is lost on the way in
            solution = _solve(self, instance, key)
        return jax.device_put(jax.device_get(solution))  # in the caller's types


@partial(jax.jit, static_argnums=0)
def _solve(algorithm: Algorithm, instance: Instance, key: Array) -> Solution:
    def stages(algorithm: Algorithm, instance: Instance, key: Array) -> Solution:
        return algorithm.stage(instance, key, stages(algorithm.start, instance, key) if algorithm.start else None)

    def alone(instance: Instance, key: Array) -> Solution:
        """As a kernel with one instance, to which a `vmap` adds the others."""
        batch = jax.tree.map(lambda leaf: leaf[None], (with_exact_sums(instance), key))
        return jax.tree.map(lambda leaf: leaf[0], kernel(partial(stages, algorithm), lanes=1)(*batch))

    return in_float64(alone, instance, key)


def _drl(instance: Instance, key: Array) -> Solution:
    from jaxsched.batch.algorithms.neural import drl  # Flax is slow to import, and only this algorithm needs it.

    return drl(instance, key)


def _problems(numbers: str) -> tuple[str, ...]:
    """Problems by their numbers in the paper."""
    return tuple(PAPER_PROBLEMS[int(number) - 1] for number in numbers)


def _search(name: str, problems: str, start: Algorithm, *routes: Callable[..., Any]) -> Algorithm:
    return Algorithm(name, _problems(problems), search_along(*routes), start, limits=HEAVY_LIMITS)


def _metaheuristic(name: str, method: Callable[..., Any], size: int, generations: int, start: Any = None) -> Algorithm:
    settings = {"population": size, "generations": generations}
    return Algorithm(name, PAPER_PROBLEMS, method, start, settings=settings, limits=HEAVY_LIMITS)


MIN_MIN = Algorithm("min-min", PAPER_PROBLEMS, rules.min_min, limits=HEAVY_LIMITS)
_RULES = (
    Algorithm("random", PAPER_PROBLEMS, list_rule(AS_GIVEN, rules.random_node)),
    _greedy := Algorithm("greedy", PAPER_PROBLEMS, list_rule(AS_GIVEN, rules.greedy)),
    Algorithm("rr", _problems("1235"), list_rule(AS_GIVEN, rules.round_robin)),
    Algorithm("lpt", _problems("13"), list_rule(LONGEST_FIRST, rules.greedy), in_lanes=True),
    _spt := Algorithm("spt", _problems("1235"), list_rule(SHORTEST_FIRST, rules.greedy)),
    Algorithm("bfd", _problems("134"), rules.best_fit_decreasing),
    Algorithm("ffd", _problems("4"), list_rule(LONGEST_FIRST, rules.first_fit)),
    Algorithm("ff", _problems("4"), list_rule(AS_GIVEN, rules.first_fit)),
)
_POOL = (
    *_RULES,
    _aco := replace(_metaheuristic("aco", population.colony, 8, 12), in_lanes=True),
    _pso := _metaheuristic("pso", population.swarm, 20, 40),
    _metaheuristic("ga-random", population.genetic, 20, 50),
    _search("lpts", "1235", _greedy, lpt),
    # On identical nodes the MLPT route is the LPT route, so its searches differ by their start as well.
    _search("mlpts", "1235", _spt, mlpt),
    _search("bfds", "134", _greedy, bfd),
    _search("ns", "134", _greedy, move_or_swap),
    _search("bestbfds", "12345", _greedy, best_bfd),
    _search("lpt-ns", "1235", _greedy, lpt, move_or_swap),
    _search("mlpt-ns", "1235", _spt, mlpt, move_or_swap),
    _search("bfd-ns", "134", _greedy, bfd, move_or_swap),
    _search("lpt-bfd-ns", "13", _greedy, lpt, bfd, move_or_swap),
    _metaheuristic("ga-minmin", population.seeded_genetic, 20, 50, MIN_MIN),
    _metaheuristic("aco-ga", population.seeded_genetic, 20, 50, _aco),
    _metaheuristic("pso-ga", population.seeded_genetic, 20, 50, _pso),
    _metaheuristic("mlpt-ga", population.memetic, 20, 50),
    Algorithm("drl", PAPER_PROBLEMS, _drl, limits=HEAVY_LIMITS, in_lanes=True),
)
ALGORITHMS: Mapping[str, Algorithm] = MappingProxyType({algorithm.name: algorithm for algorithm in _POOL})
RULES = tuple(algorithm.name for algorithm in _RULES)
_VECTOR = {
    "vector-ffd": vector.first_fit_decreasing,
    "dot-product": vector.dot_product,
    "norm-based": vector.norm_based,
}
# They are outside the pool, which is the paper's and which stored labels and selectors describe.
VECTOR_RULES: Mapping[str, Algorithm] = MappingProxyType(
    {name: Algorithm(name, ("vector-packing",), method, limits=(20_000, 20_000)) for name, method in _VECTOR.items()}
)


def find_algorithm(name: "str | Algorithm") -> Algorithm:
    """By name: an algorithm of the pool, a rule for vector packing, or Min-Min, which is GA-MinMin's start."""
    if isinstance(name, Algorithm):
        return name
    known = {**ALGORITHMS, **VECTOR_RULES, MIN_MIN.name: MIN_MIN}
    if name not in known:
        raise InputError(f"there is no algorithm {name!r}; choose from {', '.join(known)}")
    return known[name]
