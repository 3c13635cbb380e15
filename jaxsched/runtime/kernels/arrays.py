"""The table of primitives that move or combine elements. Most give a rule for each element, and store nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxsched.runtime.kernels.code import INDEX, Code, Index, Value, constant
from jaxsched.runtime.kernels.elementwise import ELEMENTWISE, compare, convert
from jaxsched.runtime.kernels.memory import Array, held, strides
from jaxsched.runtime.kernels.program import Var
from jaxsched.runtime.kernels.scope import CHEAP, Scope, reads

ZERO = constant(0)
PARTIAL_SUMS = 16


def _derived(scope: Scope, out: Var, at: Callable[[Index], Value], *sources: Array, slow: bool = False) -> Array:
    buffers, depth = frozenset(reads(sources)), max((source.depth for source in sources), default=0)
    return Array(out.shape, out.dtype, out in scope.varying, at, buffers, buffers, depth + slow * (CHEAP + 1))


def _merged(*parts: tuple[Sequence[int], Sequence[Value]]) -> Index:
    """An index, from pairs of some of its axes and its values on them."""
    values = {axis: at for axes, some in parts for axis, at in zip(axes, some, strict=True)}
    return tuple(values[axis] for axis in range(len(values)))


def _without(axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def elementwise(scope: Scope, out: Var, operation: Callable[..., Value], arrays: list[Array], slow: bool) -> Array:
    code = scope.code
    arrays = [
        array if array.shape == out.shape else _broadcast(scope, out, array, range(len(array.shape)))
        for array in arrays
    ]

    def at(index: Index) -> Value:
        if (result, index) not in code.known:
            code.known[result, index] = operation(*(array.at(index) for array in arrays))
        return code.known[result, index]

    result = _derived(scope, out, at, *arrays, slow=slow)
    result.shuffled, result.depth = frozenset().union(*(array.shuffled for array in arrays)), result.depth + 1
    return result


def _broadcast(scope: Scope, out: Var, x: Array, broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    if out.size == x.size and list(broadcast_dimensions) == sorted(broadcast_dimensions):
        return _reshape(scope, out, x)
    x, axes = scope.repeatable(x), list(zip(broadcast_dimensions, x.shape, strict=True))
    return _derived(scope, out, lambda index: x.at(tuple(index[axis] if n > 1 else ZERO for axis, n in axes)), x)


def _reshape(scope: Scope, out: Var, x: Array, **_: Any) -> Array:
    if x.buffer:
        return held(scope.code, x.buffer, out.shape)
    code, old, new = scope.code, *([axis for axis, n in enumerate(shape) if n > 1] for shape in (x.shape, out.shape))

    def at(index: Index) -> Value:
        values = [index[axis] for axis in new]
        if [x.shape[axis] for axis in old] != [out.shape[axis] for axis in new]:
            flat = ZERO
            for value, stride in zip(index, strides(out.shape), strict=True):
                flat = code.offset(flat, value, stride)
            rows = [code.binary("udiv", flat, constant(strides(x.shape)[axis])) for axis in old]
            values = [code.binary("urem", row, constant(x.shape[axis])) for row, axis in zip(rows, old, strict=True)]
        single = _without(old, len(x.shape))
        return x.at(_merged((old, values), (single, [ZERO] * len(single))))

    return _derived(scope, out, at, x)


def _window(scope: Scope, out: Var, x: Array, starts: Sequence[Value], steps: Sequence[int]) -> Array:
    slow = any(start.varying for start in starts)
    return _derived(scope, out, lambda index: x.at(tuple(map(scope.code.offset, starts, index, steps))), x, slow=slow)


def _slice(scope: Scope, out: Var, x: Array, start_indices: Sequence[int], strides: Any, **_: Any) -> Array:
    return _window(scope, out, x, [*map(constant, start_indices)], strides or [1] * len(x.shape))


def _reverse(scope: Scope, out: Var, x: Array, dimensions: Sequence[int]) -> Array:
    starts = [constant(n - 1 if axis in dimensions else 0) for axis, n in enumerate(x.shape)]
    return _window(scope, out, x, starts, [-1 if axis in dimensions else 1 for axis in range(len(x.shape))])


def _transpose(scope: Scope, out: Var, x: Array, permutation: Sequence[int]) -> Array:
    return _derived(scope, out, lambda index: x.at(_merged((permutation, index))), x)


def _iota(scope: Scope, out: Var, dimension: int, **_: Any) -> Array:
    return _derived(scope, out, lambda index: convert(scope.code, index[dimension], out.dtype))


def _concatenate(scope: Scope, out: Var, *parts: Array, dimension: int) -> Array:
    code, parts = scope.code, tuple(part for part in parts if part.size)
    if out.size == len(parts) <= 4:  # most often an index, which should stay in registers

        def at(index: Index) -> Value:
            if (place := index[dimension]).constant is not None:
                return parts[place.constant].first
            return ELEMENTWISE["select_n"](code, place, *(part.first for part in parts))

        return _derived(scope, out, at)
    result, start = scope.allocate(out, out in scope.varying), [ZERO] * len(out.shape)
    for part in parts:
        _paste(scope, result, part, start)
        start[dimension] = code.offset(start[dimension], constant(part.shape[dimension]))
    return result


def _paste(scope: Scope, target: Array, part: Array, starts: Sequence[Value]) -> Array:
    offset = scope.code.offset
    scope.code.each(part.shape, lambda index: scope.write(target, tuple(map(offset, starts, index)), part.at(index)))
    return target


def _clamped(code: Code, start: Value, last: int) -> tuple[Value, Value | None]:
    """A start of any integer type as an index from 0 to `last`, and whether it was within these."""
    if start.constant is not None and 0 <= start.constant <= last:
        return constant(start.constant), None
    start = convert(code, start, INDEX) if start.dtype.itemsize < 4 else start
    within = code.binary("icmp ule", start, constant(last, start.dtype))
    if last == 0:
        return ZERO, within
    start = code.intrinsic("smax", start, constant(0, start.dtype)) if start.dtype.kind == "i" else start
    return convert(code, code.intrinsic("umin", start, constant(last, start.dtype)), INDEX), within


def _starts(code: Code, starts: Sequence[Array], shape: Sequence[int], window: Sequence[int]) -> list[Value]:
    return [_clamped(code, start.first, max(n - m, 0))[0] for start, n, m in zip(starts, shape, window, strict=True)]


def _dynamic_slice(scope: Scope, out: Var, x: Array, *starts: Array, **_: Any) -> Array:
    return _window(scope, out, x, _starts(scope.code, starts, x.shape, out.shape), [1] * len(starts))


def _dynamic_update_slice(scope: Scope, out: Var, x: Array, part: Array, *starts: Array) -> Array:
    return _paste(scope, x, part, _starts(scope.code, starts, x.shape, part.shape))


def _locate(
    code: Code, numbers: Any, shape: Sequence[int], window: Sequence[int], indices: Array, index: Index
) -> tuple[Index, Value | None]:
    """The operand's element for an `index` into a gather's result or a scatter's updates, and whether it exists.

    The dimension `numbers` of both primitives have the same five fields, under different names.
    """
    window_axes, collapsed, indexed, batched, batched_indices = numbers
    batch = tuple(index[axis] for axis in _without(window_axes, len(index)))
    place, exists = [ZERO] * len(shape), None
    for entry, axis in enumerate(indexed):
        place[axis], within = _clamped(code, indices.at((*batch, constant(entry))), shape[axis] - window[axis])
        exists = code.both(exists, within)
    for axis, batch_axis in zip(batched, batched_indices, strict=True):
        place[axis] = batch[batch_axis]
    for axis, window_axis in zip(_without((*collapsed, *batched), len(shape)), window_axes, strict=True):
        place[axis] = code.offset(place[axis], index[window_axis])
    return tuple(place), exists


def _gather(
    scope: Scope, out: Var, x: Array, indices: Array, dimension_numbers: Any, slice_sizes: Any, mode: Any, **more: Any
) -> Array:
    x = scope.repeatable(x) if out.size > 1 else x
    fill = np.asarray(more["fill_value"]).astype(out.dtype) if mode == GatherScatterMode.FILL_OR_DROP else None

    def at(index: Index) -> Value:
        place, exists = _locate(scope.code, dimension_numbers, x.shape, slice_sizes, indices, index)
        return x.at(place) if fill is None else scope.code.select(exists, x.at(place), constant(fill, out.dtype))

    return _derived(scope, out, at, x, indices, slow=True)


def _scatter(
    combine: str, scope: Scope, out: Var, x: Array, indices: Array, updates: Array, dimension_numbers: Any, **more: Any
) -> Array:
    window_axes, collapsed, _, batched, _ = dimension_numbers
    window = [1] * len(x.shape)
    for axis, window_axis in zip(_without((*collapsed, *batched), len(window)), window_axes, strict=True):
        window[axis] = updates.shape[window_axis]

    def update(index: Index) -> None:
        place, exists = _locate(scope.code, dimension_numbers, x.shape, window, indices, index)
        value = ELEMENTWISE[combine](scope.code, x.at(place), updates.at(index)) if combine else updates.at(index)
        scope.write(x, place, value, None if more["mode"] == GatherScatterMode.CLIP else exists)

    scope.code.each(updates.shape, update)
    return x


def _identity(combine: str, dtype: np.dtype) -> Value:
    if combine not in ("min", "max"):
        return constant({"mul": 1, "and": dtype.kind == "f" or ~dtype.type(0)}.get(combine, 0), dtype)
    limits = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(dtype.kind) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return constant(limits[combine == "min"], dtype)


def _combined(scope: Scope, combine: str, shape: Sequence[int], at: Callable[[Index], Value], start: Value) -> Value:
    """The elements of a shape, combined. The order is the same for any number of lanes and any padding with zeros."""
    code, operation = scope.code, partial(ELEMENTWISE[combine], scope.code)
    if not (combine == "add" and start.dtype.kind == "f" and shape and shape[-1] > PARTIAL_SUMS):
        return code.fold(shape, lambda index, total: [operation(total, at(index))], start)[0]
    # Interleaved partial sums round less, and a single stream can add them in one vector.
    sums, (rows, rest) = (
        scope.allocate(Var((PARTIAL_SUMS,), start.dtype), start.varying),
        divmod(shape[-1], PARTIAL_SUMS),
    )

    def add(outer: Index, row: Value, column: Value) -> None:
        element = at((*outer, code.offset(column, row, PARTIAL_SUMS)))
        scope.write(sums, (column,), operation(sums.at((column,)), element))

    def add_all(outer: Index) -> None:
        code.each((rows, PARTIAL_SUMS), lambda index: add(outer, *index))
        code.each((rest,), lambda index: add(outer, constant(rows), *index))

    code.each(sums.shape, lambda index: scope.write(sums, index, start))
    code.each(shape[:-1], add_all)
    return _combined(scope, combine, sums.shape, sums.at, start)


def _reduction(scope: Scope, out: Var, x: Array, axes: Sequence[int], reduce: Callable[..., Value]) -> Array:
    """`reduce(shape, at)` gives each element of the result from the part of `x` that it stands for."""
    result, kept, axes = scope.allocate(out, x.varying), _without(axes, len(x.shape)), sorted(axes)

    def element(index: Index) -> None:
        value = reduce([x.shape[axis] for axis in axes], lambda inner: x.at(_merged((kept, index), (axes, inner))))
        scope.write(result, index, value)

    scope.code.each(out.shape, element)
    return result


def _reduce(combine: str, scope: Scope, out: Var, x: Array, axes: Sequence[int], **_: Any) -> Array:
    start = scope.code.spread(_identity(combine, out.dtype), x.varying)
    return _reduction(scope, out, x, axes, lambda shape, at: _combined(scope, combine, shape, at, start))


def _arg_extreme(combine: str, scope: Scope, out: Var, x: Array, axes: Sequence[int], **_: Any) -> Array:
    """The first place of the extreme, or of a NaN."""
    code, real = scope.code, x.dtype.kind == "f"
    worst, first = (code.spread(value, x.varying) for value in (_identity(combine, x.dtype), ZERO))
    order = "lt" if combine == "min" else "gt"

    def one_pass(shape: Sequence[int], at: Callable[[Index], Value]) -> Value:
        def visit(index: Index, best: Value, place: Value) -> list[Value]:
            value = at(index)
            if real:
                better = code.both(code.binary(f"fcmp u{order}", value, best), code.binary("fcmp ord", best, best))
            else:
                better = compare(order, code, value, best)
            return [code.select(better, value, best), code.select(better, index[0], place)]

        return convert(code, code.fold(shape, visit, worst, first)[1], out.dtype)

    def two_passes(shape: Sequence[int], at: Callable[[Index], Value]) -> Value:
        """LLVM can spread each of these over a vector, where the streams have not taken the lanes."""
        best, end = _combined(scope, combine, shape, at, worst), constant(shape[0])

        def place(index: Index) -> Value:
            value = at(index)
            found = compare("eq", code, value, best)
            return code.select(code.binary("or", found, compare("ne", code, value, value)), index[0], end)

        return convert(code, _combined(scope, "min", shape, place, end), out.dtype)

    if x.varying or x.shape[axes[0]] <= 32:
        return _reduction(scope, out, x, axes, one_pass)
    return _reduction(scope, out, scope.repeatable(x), axes, two_passes)


def _dot(scope: Scope, out: Var, left: Array, right: Array, dimension_numbers: Any, **_: Any) -> Array:
    """Several neighbouring results are summed at once, in registers."""
    code, (summed, batched) = scope.code, dimension_numbers
    left, right, result = scope.repeatable(left), scope.repeatable(right), scope.allocate(out, out in scope.varying)
    free = [_without((*summed[side], *batched[side]), len(x.shape)) for side, x in enumerate((left, right))]
    batch_end, left_end = len(batched[0]), len(batched[0]) + len(free[0])
    axis = max((axis for axis, n in enumerate(out.shape) if n > 1), default=None)
    length = 1 if axis is None else out.shape[axis]
    width = max(n for n in range(1, 11 if result.varying else 33) if length % n == 0)

    def add_product(index: Index, inner: Index, total: Value) -> Value:
        a = left.at(_merged((batched[0], index[:batch_end]), (free[0], index[batch_end:left_end]), (summed[0], inner)))
        b = right.at(_merged((batched[1], index[:batch_end]), (free[1], index[left_end:]), (summed[1], inner)))
        a, b = convert(code, a, out.dtype), convert(code, b, out.dtype)
        if out.dtype.kind == "f":
            return code.intrinsic("fma", a, b, total)
        return ELEMENTWISE["add"](code, total, ELEMENTWISE["mul"](code, a, b))

    def tile(corner: Index) -> None:
        indices = [
            tuple(code.offset(constant(n), at, width) if k == axis else at for k, at in enumerate(corner))
            for n in range(width)
        ]
        totals = code.fold(
            [left.shape[k] for k in summed[0]],
            lambda inner, *totals: [add_product(i, inner, total) for i, total in zip(indices, totals, strict=True)],
            *[code.spread(constant(0, out.dtype), result.varying)] * width,
        )
        for index, total in zip(indices, totals, strict=True):
            scope.write(result, index, total)

    code.each([n // width if k == axis else n for k, n in enumerate(out.shape)], tile)
    return result


def _wrap_key(scope: Scope, out: Var, words: Array, **_: Any) -> Array:
    def at(index: Index) -> Value:
        low, high = (convert(scope.code, words.at((*index, constant(k))), out.dtype) for k in (0, 1))
        return scope.code.binary("or", low, scope.code.binary("shl", high, constant(32, out.dtype)))

    return _derived(scope, out, at, words)


def _unwrap_key(scope: Scope, out: Var, keys: Array) -> Array:
    def at(index: Index) -> Value:
        shift = convert(scope.code, scope.code.offset(ZERO, index[-1], 32), keys.dtype)
        return convert(scope.code, scope.code.binary("lshr", keys.at(index[:-1]), shift), out.dtype)

    return _derived(scope, out, at, keys)


UPDATES: dict[str, Callable[..., Array]] = {
    "dynamic_update_slice": _dynamic_update_slice,
    "scatter": partial(_scatter, ""),
    **{f"scatter-{name}": partial(_scatter, name) for name in ("add", "sub", "mul", "min", "max")},
}
ON_ARRAYS: dict[str, Callable[..., Array]] = UPDATES | {
    "copy": lambda scope, out, x: x,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "rev": _reverse,
    "transpose": _transpose,
    "iota": _iota,
    "concatenate": _concatenate,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "reduce_sum": partial(_reduce, "add"),
    "reduce_prod": partial(_reduce, "mul"),
    **{f"reduce_{name}": partial(_reduce, name) for name in ("min", "max", "and", "or", "xor")},
    **{f"arg{name}": partial(_arg_extreme, name) for name in ("min", "max")},
    "dot_general": _dot,
    "random_wrap": _wrap_key,
    "random_unwrap": _unwrap_key,
}
