"""Every primitive in the tables against XLA, on edge values."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxsched.runtime.kernels import flatten
from jaxsched.runtime.kernels.analysis import KNOWN
from jaxsched.runtime.kernels.call import kernel
from jaxsched.runtime.kernels.rewrites import IN_JAX
from tests.kernels.checks import assert_as_xla

pytestmark = pytest.mark.optimised

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float32", "float64"]
RANDOM = np.random.default_rng(0)


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        sizes = [
            0,
            1e-30,
            0.3,
            0.5,
            1,
            1.5,
            2,
            2.5,
            3,
            7.25,
            127.9,
            256,
            70000,
            2**31,
            2**32,
            2**63,
            2**64,
            1e30,
            np.inf,
        ]
        return np.array([np.nan, *sizes, *np.negative(sizes)], dtype)
    limits = np.iinfo(dtype)
    some = [
        0,
        1,
        2,
        3,
        7,
        limits.bits - 1,
        limits.bits,
        limits.bits + 1,
        100,
        limits.max // 2 + 1,
        limits.max - 1,
        limits.max,
    ]
    return np.array(some + [-1, -2, -7, limits.min + 1, limits.min] * (limits.min < 0), dtype)


def exact_operations(a, b):
    names = ["eq", "ne", "lt", "le", "gt", "ge", "min", "max"]
    results = {f"to {name}": lax.convert_element_type(a, name) for name in ["bool", *INTEGERS, *FLOATS]}
    results |= {"select": lax.select(a < b, a, b), "with 1": jnp.maximum(a, a.dtype.type(1))}
    if a.dtype.kind != "f":
        names += ["bitwise_and", "bitwise_or", "bitwise_xor"]
        results["not"] = ~a
    if a.dtype.kind != "b":
        names += ["add", "sub", "mul", "div", "rem"]
        results |= {"neg": -a, "sign": lax.sign(a), "square": lax.square(a), "clamp": lax.clamp(b, a, a.dtype.type(3))}
        results["bits"] = lax.bitcast_convert_type(a, f"uint{8 * a.itemsize}")
    if a.dtype.kind in "iu":
        names += ["shift_left", "shift_right_logical", "shift_right_arithmetic"]
        results |= {
            "count": lax.population_count(a),
            "clz": lax.clz(a),
            "cube": a**3,
            "floor": (a // b, a % b, a // 7, a % 7),
        }
        results["fixed shifts"] = a << 3, a >> 3, lax.shift_left(a, a.dtype.type(99))
    if a.dtype.kind in "if":
        results["abs"] = lax.abs(a)
    if a.dtype.kind == "f":
        names += ["nextafter"]
        results |= {name: getattr(lax, name)(a) for name in ("floor", "ceil", "round", "sqrt", "is_finite")}
        results["even"] = jnp.round(a)
    return results | {name: getattr(lax, name)(a, b) for name in names}


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, *FLOATS])
def test_exact_operations_on_all_pairs_of_edge_values(dtype):
    a, b = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype).T
    with jax.enable_x64(True):
        assert_as_xla(exact_operations, a, b)


def smooth_functions(x, y):
    names = ["log", "log1p", "exp", "exp2", "expm1", "tanh", "logistic", "rsqrt"]
    names += ["atan", "asin", "acos", "atanh", "cbrt"]
    names += ["sin", "cos", "tan", "erf", "erfc"] * (x.dtype == np.float32)
    return {name: getattr(lax, name)(x) for name in names} | {
        "pow": x**y,
        "atan2": lax.atan2(x, y),
        "hyperbolic": (lax.sinh(x / 4), lax.cosh(x / 4)),
        "whole": (x**-2, x**0, x**5),
        "log2": jnp.log2(x),
    }


@pytest.mark.short
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-12)])
def test_functions_agree_with_xla(dtype, rtol):
    pairs = np.array(list(itertools.product(edges(dtype), repeat=2)), dtype)
    drawn = RANDOM.normal(size=(4000, 2)) * 10 ** RANDOM.uniform([-6, -2], [2, 1], (4000, 2))
    with jax.enable_x64(True):
        assert_as_xla(smooth_functions, *np.concatenate([pairs, drawn], dtype=dtype).T, rtol=rtol, atol=1e-37)


def test_float32_functions_are_within_a_few_units_in_the_last_place():
    from scipy import special

    x = (RANDOM.choice([-1, 1], 20_000) * 10 ** RANDOM.uniform(-8, 1.9, 20_000)).astype(np.float32)
    unit, angle = np.tanh(x) * np.float32(0.999), x * np.float32(1e30) ** RANDOM.random(len(x), np.float32)
    cases = [(jnp.log, np.log, abs(angle)), (jnp.log1p, np.log1p, unit), (jnp.exp, np.exp, x), (jnp.expm1, np.expm1, x)]
    cases += [(jnp.tanh, np.tanh, x), (jnp.sin, np.sin, angle), (jnp.cos, np.cos, angle), (lax.erf, special.erf, x)]
    cases += [(lax.erfc, special.erfc, x / 10), (lambda x: x**1.7, lambda x: x ** float(np.float32(1.7)), abs(x))]
    every = kernel(lambda *xs: [ours(x) for (ours, _, _), x in zip(cases, xs, strict=True)])
    for (ours, exact, x), got in zip(cases, jax.jit(every)(*(x for _, _, x in cases)), strict=True):
        np.testing.assert_allclose(got, exact(x.astype(float)), rtol=4e-7, err_msg=str(ours))
    assert_as_xla(lambda p: (jax.scipy.special.ndtri(p), jax.grad(jnp.tanh)(p)), abs(unit), rtol=1e-4, atol=1e-6)
    assert_as_xla(lax.erf_inv, np.float32([*unit, 0, 1, -1, 2, np.nan, 1 - 2**-23]), rtol=2e-5)


def indexing(table, long, i, j, some):
    results = {}
    for name, x in {"table": table, "long": long, "flags": long > 0}.items():
        value = x.ravel()[5]
        for mode in ("fill", "clip"):
            at = x.at[i], x.at[some], *((x.at[i, j], x.at[:, j], x.at[some, some[::-1]]) if x.ndim == 2 else ())
            results[name, mode] = [
                (one.get(mode=mode), one.set(value, mode=mode), one.max(value, mode=mode)) for one in at
            ]
        results[name, "plain"] = x[i], x[some], x.at[i].min(value), x.at[some].min(value)
    start = [i.astype(np.int8), i.astype(np.uint32), i.astype(np.int64) << 32]
    results["", "slices"] = [lax.dynamic_slice(long, [at], [4], allow_negative_indices=False) for at in start]
    results["", "updates"] = [lax.dynamic_update_slice(table, table[:2, :3] + 1, (i, j)), long.at[j].subtract(2)]
    results["", "sums"] = long.at[some].add(2), table.at[i].multiply(2)
    results["", "batched"] = jax.vmap(lambda row, at: (row[at], row.at[at].add(1)))(table, some)
    return results


@pytest.mark.short
def test_indices_that_are_negative_or_out_of_range():
    places = [0, 1, 2, 3, 4, 39, 40, -1, -3, -5, -40, -41, 2**31 - 1, -(2**31)]
    i, j = np.array(list(itertools.product(places, repeat=2)), np.int32).T
    table, long = (RANDOM.integers(-9, 9, (len(i), *shape)).astype(np.float32) for shape in ((3, 4), (40,)))
    with jax.enable_x64(True):
        assert_as_xla(indexing, table, long, i, j, RANDOM.choice(places, (len(i), 3)).astype(np.int32))


def moving(x, y):
    return {
        "views": (x.T, x[::2, 1:], x[::-1], x.reshape(2, 6), (x + 1).reshape(6, 2), x[:, None] * x[None, :2]),
        "turned": (
            lax.reshape(x, (12,), (1, 0)),
            jnp.roll(y, 3),
            jnp.tile(x, (2, 3)),
            jnp.repeat(y[:3], 2),
            jnp.eye(3) * y[0],
        ),
        "joined": (
            jnp.concatenate([x, x[:, :0], x * 2], 1),
            jnp.stack([y[0], y[1]]) * 2,
            jnp.stack([x, -x], 1),
            *jnp.split(y, [3]),
        ),
        "padded": (
            jnp.pad(x, 1),
            lax.pad(x, y[0], [(-1, 2, 1), (2, -2, 0)]),
            *jnp.unstack(x),
            jnp.empty(0),
            y[:0].sum(),
        ),
        "constant": jnp.asarray(np.arange(5.0))[y[0].astype(int)],
    }


def reducing(x, y):
    results = {}
    for name, array in {"x": x, "y": y, "whole": jnp.nan_to_num(y).astype(np.int32)}.items():
        for axis in [*range(array.ndim), None]:
            names = ("sum", "min", "max", "argmin", "argmax", "any", "all", "cumsum", "sort", "argsort")
            results[name, str(axis)] = [getattr(jnp, one)(array, axis=axis) for one in names]
    whole = jnp.nan_to_num(x).astype(np.int32)
    results["", "running"] = lax.cummin(x, 1, reverse=True), lax.cummax(y), lax.cumprod(x), x.prod(0), (x > 0).argmax()
    results["", "ordered"] = lax.top_k(y, 5), lax.top_k(whole, 2), lax.sort((whole, x, -whole), 1, num_keys=2)
    results["", "searched"] = [jnp.searchsorted(jnp.sort(y), x, side=side) for side in ("left", "right")]
    results["", "xor"] = lax.reduce_xor(whole, [0])
    return results


@pytest.mark.short
@pytest.mark.parametrize("function", [moving, reducing])
def test_moving_and_reducing_with_ties_and_nans(function):
    x, y = (RANDOM.integers(-3, 4, (21, *shape)).astype(np.float32) for shape in ((3, 4), (37,)))
    x[0, 1, 1], x[1, 0], x[2], y[3, [5, 9]], y[4], y[5, 7] = np.nan, np.inf, -np.inf, np.nan, np.inf, -np.inf
    assert_as_xla(function, x, y)


def test_products_of_matrices_and_a_gradient():
    def function(x, weights):
        loss = lambda w: jax.nn.log_softmax(jax.nn.relu(x @ w))[:, 0].sum()  # noqa: E731
        products = x @ weights, x[0] @ weights, x @ x[0], x[0] @ x[1], jnp.einsum("ij,ik->ijk", x, x), x.T @ x
        shared = lax.cond(x[0, 0] > 0, lambda: weights.T @ weights, lambda: jnp.eye(34))
        return (
            shared,
            jnp.einsum("bij,bkj->bik", weights.reshape(2, 17, 5), weights.reshape(2, 17, 5)),
            products,
            x.astype(int) @ weights.astype(int),
            jax.grad(loss)(weights),
            jax.checkpoint(jnp.sin)(x),
        )

    x, weights = RANDOM.normal(size=(9, 3, 5)).astype(np.float32), RANDOM.normal(size=(5, 34)).astype(np.float32)
    assert_as_xla(function, x, weights, in_axes=(0, None), rtol=1e-5, atol=1e-5)


@pytest.mark.short
def test_random_numbers_are_those_of_jax():
    def function(key, number):
        keys = jax.random.split(jax.random.fold_in(key, number), 3)
        bits = jax.random.bits(keys[number % 3], (2, 3)), jax.random.bits(key, (3,), np.uint8)
        choices = (
            jax.random.randint(key, (), 0, 10),
            jax.random.permutation(key, 5),
            jax.random.categorical(key, bits[1] / 99),
        )
        real = jax.random.uniform(jax.random.key(number)), jax.random.normal(key, (4,)), jax.random.exponential(key)
        return keys, bits, choices, real, jax.vmap(jax.random.split)(keys), jax.random.split(jax.random.PRNGKey(number))

    assert_as_xla(function, jax.random.split(jax.random.key(1), 11), np.arange(11), rtol=1e-5)


def test_these_tests_reach_every_primitive(monkeypatch):
    seen, rewritten = set(), flatten.rewritten
    monkeypatch.setattr(flatten, "rewritten", lambda equation: seen.add(equation.primitive.name) or rewritten(equation))
    real, whole, table, long = (
        jnp.zeros((1, *shape), dtype) for shape, dtype in (((), float), ((), int), ((3, 4), float), ((40,), float))
    )
    cases = [(exact_operations, real, real), (exact_operations, whole, whole), (smooth_functions, real, real)]
    cases += [
        (indexing, table, long, whole, whole, whole[:, None].repeat(3, 1)),
        (moving, table, long),
        (reducing, table, long),
    ]
    with jax.enable_x64(True):
        for function, *arguments in cases:
            jax.eval_shape(kernel(function), *arguments)
    elsewhere = {"cond", "while", "copy", "kernel", "dot_general", "add_any", "erf_inv", "platform_index", "empty"}
    missed = {name for name in KNOWN | set(IN_JAX) if not name.startswith(("random", "threefry", "iota_2x32"))}
    in_newer_jax = {"unstack", "log2", "fma", "fmuladd", "one_minus_square", "polynomial"}
    assert missed - seen - elsewhere - in_newer_jax == set()
