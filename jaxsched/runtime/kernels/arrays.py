"""The table of primitives that move elements. Most give a rule for each element, and store nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode

from jaxsched.runtime.kernels.code import INDEX, Code, Index, Value, constant
from jaxsched.runtime.kernels.elementwise import ELEMENTWISE, convert
from jaxsched.runtime.kernels.memory import Array, add_to_counter, held, strides
from jaxsched.runtime.kernels.program import Var
from jaxsched.runtime.kernels.scope import CHEAP, Scope, reads

ZERO = constant(0)


def _derived(scope: Scope, out: Var, at: Callable[[Index], Value], *sources: Array, slow: bool = False) -> Array:
    buffers, depth = frozenset(reads(sources)), max((source.depth for source in sources), default=0)
    depth, nesting = depth + slow * (CHEAP + 1), 1 + max((source.nesting for source in sources), default=0)
    return Array(out.shape, out.dtype, out in scope.varying, at, buffers, buffers, depth, nesting)


def merged(*parts: tuple[Sequence[int], Sequence[Value]]) -> Index:
    """An index, from pairs of some of its axes and its values on them."""
    values = {axis: at for axes, some in parts for axis, at in zip(axes, some, strict=True)}
    return tuple(values[axis] for axis in range(len(values)))


def without(axes: Sequence[int], rank: int) -> list[int]:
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
        single = without(old, len(x.shape))
        return x.at(merged((old, values), (single, [ZERO] * len(single))))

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
    return _derived(scope, out, lambda index: x.at(merged((permutation, index))), x)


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
    batch = tuple(index[axis] for axis in without(window_axes, len(index)))
    place, exists = [ZERO] * len(shape), None
    for entry, axis in enumerate(indexed):
        place[axis], within = _clamped(code, indices.at((*batch, constant(entry))), shape[axis] - window[axis])
        exists = code.both(exists, within)
    for axis, batch_axis in zip(batched, batched_indices, strict=True):
        place[axis] = batch[batch_axis]
    for axis, window_axis in zip(without((*collapsed, *batched), len(shape)), window_axes, strict=True):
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
    for axis, window_axis in zip(without((*collapsed, *batched), len(window)), window_axes, strict=True):
        window[axis] = updates.shape[window_axis]

    def update(index: Index) -> None:
        place, exists = _locate(scope.code, dimension_numbers, x.shape, window, indices, index)
        exists = None if more["mode"] == GatherScatterMode.CLIP else exists
        if combine == "add" and x.buffer and x.buffer.row:
            return add_to_counter(scope.code, x, place, updates.at(index), scope.code.both(scope.mask, exists))
        value = ELEMENTWISE[combine](scope.code, x.at(place), updates.at(index)) if combine else updates.at(index)
        scope.write(x, place, value, exists)

    scope.code.each(updates.shape, update)
    return x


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
    "random_wrap": _wrap_key,
    "random_unwrap": _unwrap_key,
}
