"""The table of primitives that are written in JAX, in terms of simpler ones."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl

from jaxsched.runtime import draws
from jaxsched.runtime.kernels import functions
from jaxsched.runtime.kernels.functions import bits
from jaxsched.runtime.kernels.program import Unsupported


def _along(axis: int, function: Callable[..., Any], *arrays: Array) -> Any:
    """Apply a function of vectors along one axis."""
    if arrays[0].ndim == 1:
        return function(*arrays)
    rows = [jnp.moveaxis(array, axis, -1) for array in arrays]
    others = rows[0].shape[:-1]
    results = lax.map(lambda row: function(*row), [row.reshape(math.prod(others), row.shape[-1]) for row in rows])
    return jax.tree.map(lambda result: jnp.moveaxis(result.reshape(*others, result.shape[-1]), -1, axis), results)


def _total_order(x: Array) -> Array:
    """Integers in the order of these numbers, with -0 before 0 and NaNs at the ends."""
    if x.dtype.kind != "f":
        return x
    return jnp.where(bits(x) < 0, bits(x) ^ np.iinfo(bits(x).dtype).max, bits(x))


def _sort_order(x: Array) -> Array:
    """Integers in the order of `jnp.sort`, in which zeros are equal and NaNs last."""
    return _total_order(jnp.where(x == 0, 0, jnp.where(x != x, np.nan, x))) if x.dtype.kind == "f" else x


def _at(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def _merge_sort(*keys: Array) -> Array:
    """The positions of the keys in stable, lexicographic order."""
    places = jnp.arange(count := len(keys[0]), dtype=np.int32)

    def merge_runs(order: Array, width: Array) -> tuple[Array, None]:
        def take(heads: tuple[Array, Array], place: Array) -> tuple[tuple[Array, Array], Array]:
            start = place & -(2 * width)
            left, right = jnp.where(place == start, start, heads[0]), jnp.where(place == start, start + width, heads[1])
            a, b, before = _at(order, left), _at(order, right), jnp.array(False)
            for key in reversed(keys):
                before = (_at(key, b) < _at(key, a)) | ((_at(key, b) == _at(key, a)) & before)
            from_right = (right < jnp.minimum(start + 2 * width, count)) & (before | (left >= start + width))
            return (left + ~from_right, right + from_right), jnp.where(from_right, b, a)

        return lax.scan(take, (places[0], places[0]), places)[1], None

    return lax.scan(merge_runs, places, 1 << places[: (count - 1).bit_length()])[0] if count > 1 else places


def _sort(*arrays: Array, dimension: int, num_keys: int, **_: Any) -> list[Array]:
    def one(*vectors: Array) -> list[Array]:
        order = _merge_sort(*map(_sort_order, vectors[:num_keys]))
        return [vector[order] for vector in vectors]

    return _along(dimension, one, *arrays)


def _top_k(x: Array, k: int, axis: int, **_: Any) -> tuple[Array, Array]:
    return _along(axis, lambda vector: (vector[order := _merge_sort(~_total_order(vector))[:k]], order), x)


def _cumulative(combine: Callable[..., Array], x: Array, axis: int, reverse: bool) -> Array:
    def step(total: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return (total := jnp.where(pair[0] == (len(rows) - 1) * reverse, pair[1], combine(total, pair[1]))), total

    rows = jnp.moveaxis(x, axis, 0)
    start, places = jnp.zeros(rows.shape[1:], x.dtype), jnp.arange(len(rows), dtype=np.int32)
    return jnp.moveaxis(lax.scan(step, start, (places, rows), reverse=reverse)[1], 0, axis)


def _pad(x: Array, value: Array, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (low, high, between) in enumerate(padding_config):
        length = max(x.shape[axis] * (between + 1) - between, 0)
        wide = jnp.full((*x.shape[:axis], max(low, 0) + length + max(high, 0), *x.shape[axis + 1 :]), value)
        spread = jnp.repeat(x, between + 1, axis) if between else x
        real = lax.broadcasted_iota(np.int32, spread.shape, axis) % (between + 1) == 0
        spread = lax.slice_in_dim(jnp.where(real, spread, value), 0, length, axis=axis)
        wide = lax.dynamic_update_slice_in_dim(wide, spread, max(low, 0), axis, allow_negative_indices=False)
        x = lax.slice_in_dim(wide, max(-low, 0), wide.shape[axis] - max(-high, 0), axis=axis)
    return x


def _split(x: Array, sizes: Sequence[int], axis: int) -> list[Array]:
    return [lax.slice_in_dim(x, end - size, end, axis=axis) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _tile(x: Array, reps: Sequence[int]) -> Array:
    shape = [n for pair in zip(reps, x.shape, strict=True) for n in pair]
    return lax.broadcast_in_dim(x, shape, range(1, len(shape), 2)).reshape(np.multiply(reps, x.shape))


def _integer_power(x: Array, y: int) -> Array:
    if y <= 1:
        return x if y == 1 else jnp.ones_like(x) if y == 0 else 1 / _integer_power(x, -y)
    return _integer_power(x * x, y // 2) * x if y % 2 else _integer_power(x * x, y // 2)


def _next_after(x: Array, y: Array) -> Array:
    step = jnp.where((x < y) == (x > 0), bits(x) + 1, bits(x) - 1)
    smallest = (bits(y) & np.iinfo(bits(y).dtype).min) | 1
    moved = lax.bitcast_convert_type(jnp.where(x == 0, smallest, step), x.dtype)
    return jnp.where(x == y, y, jnp.where((x != x) | (y != y), np.nan, moved))


def _threefry(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply one of the generator's functions, which take the two words of a single key, to arrays of keys."""
    for _ in range(arrays[-1].ndim):
        function = jax.vmap(function)
    return function(
        *(array if jnp.issubdtype(array.dtype, np.integer) else jax.random.key_data(array) for array in arrays)
    )


def _keys(function: Callable[..., Array], *arrays: Array) -> Array:
    return jax.random.wrap_key_data(_threefry(function, *jnp.broadcast_arrays(*arrays)), impl="threefry2x32")


def _random_bits(keys: Array, bit_width: int, shape: tuple[int, ...], num_streams: int = 1, **_: Any) -> Array:
    if num_streams != 1:
        raise Unsupported("several streams of random bits from one key")
    return _threefry(lambda key: threefry_prng_impl.random_bits(key, bit_width, shape), keys)


def _counters(shape: tuple[int, ...], **_: Any) -> tuple[Array, Array]:
    return jnp.zeros(shape, np.uint32), jnp.arange(math.prod(shape), dtype=np.uint32).reshape(shape)


def in_turn(function: Callable[..., Any], mapped: Sequence[bool], arrays: Sequence[Array]) -> Any:
    """A loop over the first axis of the `mapped` arrays."""

    def one(rows: dict[int, Array]) -> Any:
        return function(*(rows.get(place, array) for place, array in enumerate(arrays)))

    return lax.map(one, {place: array for place, array in enumerate(arrays) if mapped[place]})


def _default_platform(platforms: Sequence[Any]) -> Any:
    """A kernel is the same for all platforms, so of a `platform_dependent` it takes the default."""
    if None not in platforms:
        raise Unsupported("`platform_dependent` without a default")
    return np.int32(platforms.index(None))


def _plain(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *arrays, **_: function(*arrays)


IN_JAX: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(functions, name)) for name in ("log", "log1p", "exp", "exp2", "expm1", "tanh")},
    **{name: _plain(getattr(functions, name)) for name in ("log2", "erf", "erfc", "erf_inv")},
    "sin": _plain(functions.sine),
    "cos": _plain(partial(functions.sine, quarter_turns=1)),
    "tan": _plain(lambda x: functions.sine(x) / functions.sine(x, 1)),
    "atan2": _plain(functions.atan2),
    "atan": _plain(lambda x: functions.atan2(x, jnp.ones_like(x))),
    "asin": _plain(lambda x: functions.atan2(x, lax.sqrt((1 - x) * (1 + x)))),
    "acos": _plain(lambda x: functions.atan2(lax.sqrt((1 - x) * (1 + x)), x)),
    "sinh": _plain(lambda x: (lax.expm1(x) - lax.expm1(-x)) / 2),
    "cosh": _plain(lambda x: (lax.exp(x) + lax.exp(-x)) / 2),
    "atanh": _plain(lambda x: (lax.log1p(x) - lax.log1p(-x)) / 2),
    "cbrt": _plain(lambda x: jnp.copysign(functions.power(abs(x), jnp.float64(1 / 3)), x)),
    "pow": _plain(functions.power),
    "rem": functions.remainder,
    "integer_pow": _integer_power,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": lambda x, *rising, **_: reduce(lambda total, coefficient: total * x + coefficient, rising[::-1]),
    "rsqrt": _plain(lambda x: 1 / lax.sqrt(x)),
    "logistic": _plain(lambda x: 1 / (1 + functions.exp(-x))),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, ~x.dtype.type(0) if x.dtype.kind != "f" else -1, x)),
    "is_finite": lambda x: lax.abs(x) < np.inf,
    "clamp": lambda low, x, high: lax.min(lax.max(low, x), high),
    "nextafter": _next_after,
    "lt_to": lambda x, y: _total_order(x) < _total_order(y),
    "le_to": lambda x, y: _total_order(x) <= _total_order(y),
    "sort": _sort,
    "top_k": _top_k,
    **{f"cum{name}": partial(_cumulative, getattr(lax, name)) for name in ("min", "max")},
    "cumsum": partial(_cumulative, lax.add),
    "cumprod": partial(_cumulative, lax.mul),
    "pad": _pad,
    "split": _split,
    "tile": _tile,
    "stack": lambda *arrays, axis: lax.concatenate([lax.expand_dims(array, [axis]) for array in arrays], axis),
    "unstack": lambda x, axis: [lax.index_in_dim(x, at, axis, keepdims=False) for at in range(x.shape[axis])],
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions).reshape(new_sizes),
    "empty": lambda shape, dtype, **_: jnp.zeros(shape, dtype),
    "platform_index": _default_platform,
    "random_seed": lambda seeds, **_: _keys(threefry_prng_impl.seed, seeds),
    "random_split": lambda keys, shape, **_: _keys(lambda key: threefry_prng_impl.split(key, shape), keys),
    "random_fold_in": lambda keys, numbers, **_: _keys(threefry_prng_impl.fold_in, keys, numbers),
    "random_bits": _random_bits,
    "threefry2x32": lambda k0, k1, x0, x1: draws.threefry((k0, k1), x0, x1),
    "iota_2x32_shape": _counters,
    "kernel": lambda *arrays, function, mapped, **_: in_turn(function, mapped, arrays),
}


def _like(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype)


def rewritten(equation: Any) -> Any:
    """The jaxpr that stands for this equation, or None if it is lowered as it is."""
    name, params, avals = equation.primitive.name, equation.params, tuple(var.aval for var in equation.invars)
    if name == "call_hi_primitive":  # JAX writes these in its other primitives itself
        return jax.make_jaxpr(partial(equation.primitive.to_lojax, **params))(*map(_like, avals))
    if name == "bitcast_convert_type" and equation.outvars[0].aval.shape != avals[0].shape:
        raise Unsupported("a bitcast between types of different sizes")
    if name == "scatter" and params["update_jaxpr"] is not None:
        raise Unsupported("`.at[].apply`")
    as_it_is = (name == "rem" and avals[0].dtype.kind != "f") or (name == "reshape" and params["dimensions"] is None)
    if as_it_is or name not in IN_JAX:
        return None
    with equation.ctx.manager:  # the settings under which it was traced decide a key's random bits
        return _traced(name, avals, tuple(params.items()), jax.threefry_partitionable.value)


@lru_cache(1024)
def _traced(name: str, avals: tuple[Any, ...], params: tuple[tuple[str, Any], ...], partitionable: bool) -> Any:
    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return jax.make_jaxpr(partial(IN_JAX[name], **dict(params)))(*map(_like, avals))
