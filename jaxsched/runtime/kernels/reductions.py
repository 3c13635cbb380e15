"""The table of primitives that combine many elements in one: sums, extremes and matrix products."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxsched.runtime.kernels.arrays import ON_ARRAYS, ZERO, merged, without
from jaxsched.runtime.kernels.code import Code, Index, Value, constant
from jaxsched.runtime.kernels.elementwise import ELEMENTWISE, compare, convert
from jaxsched.runtime.kernels.memory import Array, row_from
from jaxsched.runtime.kernels.program import Var
from jaxsched.runtime.kernels.scope import Scope

PARTIAL_SUMS = 16
SHORT = 32  # a single stream goes through more elements than this in vectors

Element = Callable[[Index], Value]


def _identity(combine: str, dtype: np.dtype) -> Value:
    if combine not in ("min", "max"):
        return constant({"mul": 1, "and": dtype.kind == "f" or ~dtype.type(0)}.get(combine, 0), dtype)
    limits = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(dtype.kind) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return constant(limits[combine == "min"], dtype)


def _float_extreme(scope: Scope, combine: str, shape: Sequence[int], at: Element, start: Value) -> Value:
    """The least or greatest float, found among integers of the same order, whose loop LLVM can vectorize."""
    code, whole = scope.code, np.dtype(f"i{start.dtype.itemsize}")
    limits = np.iinfo(whole)

    def flipped(bits: Value) -> Value:
        """Negative floats fall as their bits rise. This is its own inverse."""
        is_negative = compare("lt", code, bits, constant(0, whole))
        return code.select(is_negative, code.binary("xor", bits, constant(limits.max, whole)), bits)

    def key(value: Value) -> Value:
        winner = constant(limits.min if combine == "min" else limits.max, whole)  # each is the key of a NaN
        return code.select(compare("ne", code, value, value), winner, flipped(code.cast("bitcast", value, whole)))

    best = _combined(scope, combine, shape, lambda index: key(at(index)), _identity(combine, whole))
    return code.cast("bitcast", flipped(best), start.dtype)


def _combined(scope: Scope, combine: str, shape: Sequence[int], at: Element, start: Value) -> Value:
    """The elements of a shape, combined. The order is the same for any number of lanes and any padding with zeros."""
    code, operation = scope.code, partial(ELEMENTWISE[combine], scope.code)
    if combine in ("min", "max") and start.dtype.kind == "f" and shape and math.prod(shape) > SHORT:
        return _float_extreme(scope, combine, shape, at, start)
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
    result, kept, axes = scope.allocate(out, x.varying), without(axes, len(x.shape)), sorted(axes)

    def element(index: Index) -> None:
        value = reduce([x.shape[axis] for axis in axes], lambda inner: x.at(merged((kept, index), (axes, inner))))
        scope.write(result, index, value)

    scope.code.each(out.shape, element)
    return result


def _search(code: Code, combine: str, shape: Sequence[int], at: Element, worst: Value) -> tuple[Value, Value, Value]:
    """The extreme and its first place, passing over NaNs, and whether there was one. No step waits for that test."""

    def visit(index: Index, best: Value, place: Value, nan: Value) -> list[Value]:
        value = at(index)
        better = compare("lt" if combine == "min" else "gt", code, value, best)
        if value.dtype.kind == "f":  # a sum of magnitudes is NaN only if a term is
            nan = code.binary("fadd", nan, code.intrinsic("fabs", value))
        return [code.select(better, value, best), code.select(better, index[-1], place), nan]

    starts = (code.spread(start, worst.varying) for start in (worst, ZERO, constant(0, worst.dtype)))
    best, place, nan = code.fold(shape, visit, *starts)
    return best, place, compare("ne", code, nan, nan)


def _reduce(combine: str, scope: Scope, out: Var, x: Array, axes: Sequence[int], **_: Any) -> Array:
    code, start = scope.code, scope.code.spread(_identity(combine, out.dtype), x.varying)

    def reduce(shape: Sequence[int], at: Element) -> Value:
        if combine in ("min", "max") and x.dtype.kind == "f" and shape and (x.varying or shape[-1] <= SHORT):
            best, _, has_nan = _search(code, combine, shape, at, start)
            return code.select(has_nan, constant(np.nan, x.dtype), best)
        return _combined(scope, combine, shape, at, start)

    return _reduction(scope, out, x, axes, reduce)


def _arg_extreme(combine: str, scope: Scope, out: Var, x: Array, axes: Sequence[int], **_: Any) -> Array:
    """The first place of a NaN, or else of the extreme."""
    code, length = scope.code, x.shape[axes[0]]
    worst, end = (code.spread(value, x.varying) for value in (_identity(combine, x.dtype), constant(length)))

    def first(holds: Element) -> Value:
        return _combined(scope, "min", [length], lambda index: code.select(holds(index), index[0], end), end)

    def reduce(shape: Sequence[int], at: Element) -> Value:
        if x.varying or length <= SHORT:
            _, place, has_nan = _search(code, combine, shape, at, worst)
        else:  # LLVM can spread each of two passes over a vector
            best = _combined(scope, combine, shape, at, worst)
            place, has_nan = first(lambda index: compare("eq", code, at(index), best)), compare("ne", code, best, best)

        def first_nan() -> list[Value]:
            return [code.select(has_nan, first(lambda index: compare("ne", code, at(index), at(index))), place)]

        if x.dtype.kind == "f":
            (place,) = code.when(code.any_lane(has_nan), first_nan, [code.spread(place, x.varying)], rarely=True)
        return convert(code, place, out.dtype)

    x = scope.repeatable(x)
    return _reduction(scope, out, x, axes, reduce)


def _tile_sizes(shape: Sequence[int], most: int) -> list[int]:
    """A divisor of each length, with a product of at most `most`. Only the last two axes that are not 1 are tiled."""
    sizes, axes = [1] * len(shape), [axis for axis, length in enumerate(shape) if length > 1][-2:]
    for axis in reversed(axes):
        limit = most // math.prod(sizes) if axis == axes[0] else most // 4
        sizes[axis] = max(n for n in range(1, limit + 1) if shape[axis] % n == 0)
    return sizes


def _dot(scope: Scope, out: Var, left: Array, right: Array, dimension_numbers: Any, **_: Any) -> Array:
    """A tile of results is summed at once, in registers. Where the streams leave the lanes free, columns take them."""
    code, (summed, batched) = scope.code, dimension_numbers
    free = [without((*summed[side], *batched[side]), len(x.shape)) for side, x in enumerate((left, right))]
    batch_end, left_end = len(batched[0]), len(batched[0]) + len(free[0])
    result, order = scope.allocate(out, out in scope.varying), list(range(len(right.shape)))
    columns = 1 if result.varying or not free[1] else min(1 << (out.shape[-1].bit_length() - 1), 16)
    if columns > 1:
        order = [*without(free[1][-1:], len(order)), free[1][-1]]
        if not right.buffer or order != sorted(order):
            turned = Var(tuple(right.shape[axis] for axis in order), right.dtype)
            right = scope.copy(ON_ARRAYS["transpose"](scope, turned, right, order))
    left, right = scope.repeatable(left), scope.repeatable(right)
    vectors = [*out.shape[:-1], -(-out.shape[-1] // columns)] if columns > 1 else out.shape
    sizes = _tile_sizes(vectors, 16)

    def add_product(index: Index, inner: Index, total: Value) -> Value:
        a = left.at(merged((batched[0], index[:batch_end]), (free[0], index[batch_end:left_end]), (summed[0], inner)))
        at = merged((batched[1], index[:batch_end]), (free[1], index[left_end:]), (summed[1], inner))
        b = row_from(code, right, tuple(at[axis] for axis in order)).first if columns > 1 else right.at(at)
        a, b = convert(code, a, out.dtype), convert(code, b, out.dtype)
        if out.dtype.kind == "f":
            return code.intrinsic("fma", a, b, total)
        return ELEMENTWISE["add"](code, total, ELEMENTWISE["mul"](code, a, b))

    def place(corner: Index, within: Sequence[int]) -> Index:
        index = tuple(map(code.offset, map(constant, within), corner, sizes))
        if columns == 1:
            return index
        last = constant(out.shape[-1] - columns)  # the last vector of a row overlaps the one before
        return (*index[:-1], code.intrinsic("umin", code.offset(ZERO, index[-1], columns), last))

    def tile(corner: Index) -> None:
        indices = [place(corner, within) for within in np.ndindex(*sizes)]
        totals = code.fold(
            [left.shape[axis] for axis in summed[0]],
            lambda inner, *totals: [add_product(i, inner, total) for i, total in zip(indices, totals, strict=True)],
            *[code.spread(constant(0, out.dtype), result.varying or columns > 1)] * len(indices),
        )
        for index, total in zip(indices, totals, strict=True):
            target, at = (row_from(code, result, index), ()) if columns > 1 else (result, index)
            scope.write(target, at, total)

    with code.with_lanes(columns if columns > 1 else code.lanes):
        code.each([length // size for length, size in zip(vectors, sizes, strict=True)], tile)
    return result


REDUCTIONS: dict[str, Callable[..., Array]] = {
    "reduce_sum": partial(_reduce, "add"),
    "reduce_prod": partial(_reduce, "mul"),
    **{f"reduce_{name}": partial(_reduce, name) for name in ("min", "max", "and", "or", "xor")},
    **{f"arg{name}": partial(_arg_extreme, name) for name in ("min", "max")},
    "dot_general": _dot,
}
