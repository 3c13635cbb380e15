"""An accelerator's array code equals the CPU's kernels, `vmap` vectorizes it, and its sums are exact."""

from dataclasses import replace
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsched import ALGORITHMS, Instance, generate_instances, run_pool
from jaxsched.batch import arrays, vectorized
from jaxsched.batch.registry import RULES
from jaxsched.runtime.native import accelerator_form
from tests.batch import plain
from tests.batch.cases import ROUNDED, instances, outcomes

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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("problem", "names", "chunk"),
    [
        ("bin-packing", [*RULES, "bestbfds"], None),
        ("bin-packing", ["bfds", "ga-minmin"], None),
        ("makespan", [*RULES, "lpt-bfd-ns"], 1000),
        ("load-balance", ["bestbfds"], None),
        ("unrelated-makespan", ["min-min", "mlpts", "mlpt-ga", "drl"], None),
        ("unrelated-balance", ["spt", "lpt-ns"], None),
    ],
)
def test_the_accelerators_form_equals_the_cpus(problem, names, chunk, monkeypatch):
    """With few places for searches, most must wait for one; with a small chunk, pairs are examined a few at a time."""
    monkeypatch.setattr(vectorized, "SEARCH_WIDTH", 8)
    monkeypatch.setattr(arrays, "CHUNK_CELLS", chunk or arrays.CHUNK_CELLS)
    whole = slice(ROUNDED.start)
    expected = [outcomes(problem, name) for name in names]
    with accelerator_form():
        table = run_pool(instances(problem)[whole], names, assignments=True)
    for column, cpu in enumerate(expected):
        for field in ("assignment", "work", "capped", "feasible"):
            np.testing.assert_array_equal(
                getattr(table, field)[:, column], getattr(cpu, field)[whole, 0], names[column]
            )
        np.testing.assert_allclose(table.objective[:, column], cpu.objective[whole, 0], rtol=1e-14)
