"""The algorithms under `jit` and `vmap`: they equal the kernels, and their sums are exact."""

from dataclasses import replace
from fractions import Fraction
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsched import ALGORITHMS, Instance, generate_instances, run_pool
from jaxsched.batch.evaluate import Solution
from jaxsched.batch.registry import find_algorithm
from jaxsched.runtime.kernels.analysis import analysed
from jaxsched.runtime.kernels.module import build
from tests.batch import plain
from tests.kernels.checks import UNOPTIMISED

KEY = jax.random.key(0)
FIRST_FIT = jax.jit(ALGORITHMS["ff"].solve)


def keys_of_the_pool(count):
    return jax.random.wrap_key_data(np.column_stack([np.zeros(count), np.arange(count)]).astype(np.uint32))


@pytest.mark.parametrize(
    ("problem", "name"),
    [("unrelated-makespan", "drl"), pytest.param("bin-packing", "bfd-ns", marks=[pytest.mark.short, pytest.mark.slow])],
)
def test_solve_under_jit_and_vmap_gives_what_the_pool_gives(problem, name):
    # Whether five of these tasks fit in a bin depends on digits that float32 lacks.
    tight = {"sizes": (10**9, 10**9 + 50), "capacity": 5e9 + 125} if problem == "bin-packing" else {}
    batch = generate_instances(problem, 6, nodes=(2, 5), tasks=(None, 19), **tight)
    direct = jax.jit(jax.vmap(ALGORITHMS[name].solve))(batch, keys_of_the_pool(6))
    pooled = run_pool(batch, name, assignments=True)
    np.testing.assert_array_equal(direct.assignment, pooled.assignment[:, 0].clip(0))
    np.testing.assert_array_equal(direct.work, pooled.work[:, 0])


@pytest.mark.parametrize("x64", [False, True])
def test_sums_are_exact_however_solve_is_called(x64):
    cases = [([333333333, 333333333, 333333336], 1000000001), ([333333333, 333333333, 333333335], 1000000001)]
    cases += [([0.1, 0.2, 0.3], 0.3)]
    batch = Instance.stack([Instance.of("bin-packing", sizes, capacity=capacity) for sizes, capacity in cases])
    solve, keys, expected = ALGORITHMS["ff"].solve, jax.random.split(KEY, 3), [[0, 0, 1], [0, 0, 0], [0, 0, 1]]
    with jax.enable_x64(x64):
        for one in solve, FIRST_FIT:
            assert [one(instance, KEY).assignment.tolist() for instance in batch] == expected
        for many in jax.vmap(solve), jax.jit(jax.vmap(solve)):
            assert many(batch, keys).assignment.tolist() == expected


@given(st.lists(st.integers(1, 10**12), min_size=8, max_size=8), st.integers(-1, 1), st.integers(0, 6))
def test_first_fit_under_a_32_bit_jit_agrees_with_exact_fractions(units, spare, decimals):
    room = max(sum(units[:3]) + spare, *units)
    sizes, capacity = [Fraction(unit, 10**decimals) for unit in units], Fraction(room, 10**decimals)
    instance = Instance.of("bin-packing", sizes, capacity=float(capacity)).padded(8, 8)
    expected = plain.place([[size] * 8 for size in sizes], range(8), plain.first_fit(capacity))
    assert FIRST_FIT(instance, KEY).assignment.tolist() == expected


def test_sizes_that_the_caller_rounded_to_float32_overfill_no_bin():
    # As float32 these three fit.
    exact = Instance.of("bin-packing", [2**25 + 1, 2**25 + 1, 2**25 + 1], capacity=3 * 2**25 + 2)
    rounded = replace(exact, sizes=jnp.asarray(exact.sizes, jnp.float32), capacity=jnp.float32(exact.capacity))
    assert FIRST_FIT(rounded, KEY).assignment.tolist() == [0, 0, 1]


@partial(jax.jit, compiler_options=UNOPTIMISED)
def through_xla(stage, batch, keys, starts):
    return jax.vmap(stage.__call__)(batch, keys, starts)


@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "names"),
    [
        ("makespan", "random greedy rr lpt spt bfd lpts mlpts bfds ns bestbfds lpt-ns mlpt-ns bfd-ns lpt-bfd-ns"),
        ("load-balance", "pso pso-ga"),
        ("bin-packing", "random ff ffd bfds bestbfds bfd-ns aco ga-random"),
        ("unrelated-makespan", "ga-minmin mlpt-ga drl"),
        ("unrelated-balance", "mlpt-ns aco-ga"),
        ("vector-packing", "vector-ffd dot-product norm-based"),
    ],
)
def test_every_algorithm_gives_the_same_through_the_kernel_and_through_vmap(problem, names):
    # Shares of a power of two are exact, so that ties among them do not depend on the order of a sum.
    capacity = {"bin-packing": 250, "vector-packing": (1024, 2048, 512)}.get(problem)
    batch = generate_instances(problem, 40, nodes=(1, 5), tasks=(None, 14), capacity=capacity)
    pool = list(map(find_algorithm, names.split()))
    pool = [each.with_budget(generations=8) if each.settings else each for each in pool]

    def solved(algorithm):
        return algorithm and through_xla(algorithm.stage, batch, keys_of_the_pool(40), solved(algorithm.start))

    table = run_pool(batch, pool, assignments=True)
    with jax.enable_x64(True):
        for column, algorithm in enumerate(pool):
            assignment, work, _ = solved(algorithm)
            np.testing.assert_array_equal(assignment, table.assignment[:, column].clip(0), algorithm.name)
            np.testing.assert_array_equal(work, table.work[:, column], algorithm.name)


@pytest.mark.parametrize("name", ["spt", "min-min", "mlpt-ns"])
def test_no_loop_of_a_rule_or_a_search_copies_an_array(name):
    instance, algorithm = generate_instances("unrelated-balance", 1)[0].padded(512, 128), find_algorithm(name)
    with jax.enable_x64(True):
        start = Solution(jnp.zeros(512, jnp.int32), 0.0) if algorithm.start else None
        program = analysed(
            jax.make_jaxpr(lambda stage, *more: stage(*more))(algorithm.stage, instance, KEY, start).jaxpr
        )
    assert [array.shape for array, _ in build(program, (True,) * len(program.inputs), 1).copies] == []
