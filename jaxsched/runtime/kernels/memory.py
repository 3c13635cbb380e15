"""Arrays inside a kernel: buffers, and arrays that are only a rule for computing each element."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from jaxsched.runtime.kernels.code import BOOL, Code, Index, Value, constant, scalar_type

SELECTED = 16  # where lanes index up to this many places, visiting them all is quicker than a gather or a scatter
BYTE = np.dtype(np.uint8)


class Row(NamedTuple):
    """A stream's place among counters that it shares with others."""

    start: Value
    exists: Value | None  # false in the lanes past the last stream


@dataclass(eq=False)
class Buffer:
    """Elements in row-major order. If it is `varying`, each is a vector, and one more takes idle lanes' writes."""

    address: str
    dtype: np.dtype
    size: int
    varying: bool
    writable: bool = True
    mask: Value | None = None  # the lanes that were running when it was filled; the others hold nothing
    row: Row | None = None  # set if these are counters, which stay where JAX has them and are only added to

    def bytes(self, lanes: int) -> int:
        return self.dtype.itemsize * ((self.size + 1) * lanes if self.varying else self.size)

    @property
    def cell(self) -> np.dtype:
        return BYTE if self.dtype == BOOL else self.dtype


@dataclass(eq=False)
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype
    varying: bool
    at: Callable[[Index], Value]  # emits the code for one element
    reads: frozenset[Buffer] = frozenset()
    shuffled: frozenset[Buffer] = frozenset()  # those that it reads elsewhere than at the element's own position
    depth: int = 0  # roughly the operations on the longest path to an element
    nesting: int = 0  # the calls of `at` that computing an element takes, one within another
    buffer: Buffer | None = None  # the one that holds exactly its elements

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def first(self) -> Value:
        return self.at((constant(0),) * len(self.shape))


def filled(shape: tuple[int, ...], value: Value) -> Array:
    return Array(shape, value.dtype, value.varying, lambda _: value)


def held(code: Code, buffer: Buffer, shape: tuple[int, ...]) -> Array:
    at = lambda index: load(code, buffer, shape, index)  # noqa: E731
    return Array(shape, buffer.dtype, buffer.varying, at, frozenset([buffer]), buffer=buffer)


def strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _position(code: Code, shape: Sequence[int], index: Index) -> tuple[Value, Value, list[int] | None]:
    """The part of a position that all lanes share, the part that varies, and that part's values if they are few."""
    parts, ranges = [constant(0), constant(0)], []
    for at, length, stride in zip(index, shape, strides(shape), strict=True):
        if length > 1:
            parts[at.varying] = code.offset(parts[at.varying], at, stride)
            if at.varying:
                ranges.append(range(0, length * stride, stride))
    few = math.prod(map(len, ranges)) <= SELECTED
    return parts[0], parts[1], [sum(some) for some in itertools.product(*ranges)] if few else None


def _address(code: Code, buffer: Buffer, position: Value) -> str:
    if buffer.row:
        raise ValueError("a kernel can only add to its counters; it cannot read, set or copy them")
    if not position.varying:
        cell = code.type(buffer.cell, buffer.varying)
        return "ptr " + code.compute(f"getelementptr inbounds {cell}, ptr {buffer.address}, i32 {position.text}").text
    if buffer.varying:
        position = code.offset(code.lane(), position, code.lanes)
    cells = code.compute(
        f"getelementptr inbounds {scalar_type(buffer.cell)}, ptr {buffer.address}, {code.typed(position)}"
    )
    return f"<{code.lanes} x ptr> align {buffer.cell.itemsize} {cells.text}"


def _read(code: Code, buffer: Buffer, position: Value) -> Value:
    address, varying = _address(code, buffer, position), buffer.varying or position.varying
    cell = code.type(buffer.cell, varying)
    if not position.varying:
        return code.emit(f"load {cell}, {address}, align {buffer.cell.itemsize}", buffer.cell, varying)
    gather = f"@llvm.masked.gather.{code.suffix(buffer.cell, True)}.v{code.lanes}p0"
    every_lane = code.typed(constant(True, BOOL), True)
    return code.emit(f"call {cell} {gather}({address}, {every_lane}, {cell} poison)", buffer.cell, True)


def _write(code: Code, buffer: Buffer, position: Value, value: Value, mask: Value | None) -> None:
    if position.varying:  # without a mask, a CPU that has no scatter needs no branch for each lane
        address = _address(code, buffer, code.select(mask, position, constant(buffer.size)))
        scatter = f"@llvm.masked.scatter.{code.suffix(buffer.cell, True)}.v{code.lanes}p0"
        every_lane = code.typed(constant(True, BOOL), True)
        code.lines.append(f"call void {scatter}({code.typed(value, True)}, {address}, {every_lane})")
    elif mask and not mask.varying:
        code.when(mask, partial(_write, code, buffer, position, value, None))
    else:
        value = code.select(mask, value, _read(code, buffer, position)) if mask else value
        address = _address(code, buffer, position)
        code.lines.append(f"store {code.typed(value, buffer.varying)}, {address}, align {buffer.cell.itemsize}")


def load(code: Code, buffer: Buffer, shape: Sequence[int], index: Index) -> Value:
    """The element at an index that is within the shape in every lane, idle ones too."""
    shared, own, few = _position(code, shape, index)
    value = _read(code, buffer, shared if few else code.offset(shared, own))
    for place in (few or [])[1:]:
        there = _read(code, buffer, code.offset(shared, constant(place)))
        value = code.select(code.binary("icmp eq", own, constant(place)), there, value)
    return code.binary("icmp ne", value, constant(0, BYTE)) if buffer.dtype == BOOL else value


def store(code: Code, buffer: Buffer, shape: Sequence[int], index: Index, value: Value, mask: Value | None) -> None:
    shared, own, few = _position(code, shape, index)
    value = code.cast("zext", value, buffer.cell)
    if not (few and own.varying):
        return _write(code, buffer, code.offset(shared, own), value, mask)
    own = code.select(mask, own, constant(-1))
    for place in few:
        here = code.binary("icmp eq", own, constant(place))
        _write(code, buffer, code.offset(shared, constant(place)), value, here)


def add_to_counter(code: Code, counters: Array, index: Index, term: Value, mask: Value | None) -> None:
    """A GPU's threads add atomically. A CPU's lanes take turns, which is also quicker than a gather and a scatter."""
    buffer = counters.buffer
    assert buffer and buffer.row
    position = reduce(code.offset, _position(code, counters.shape, index)[:2], buffer.row.start)
    term = code.select(code.both(mask, buffer.row.exists), term, constant(0, term.dtype))
    shared = Buffer(buffer.address, buffer.dtype, buffer.size, varying=False)

    def add(position: Value, term: Value) -> None:
        _write(code, shared, position, code.binary("add", _read(code, shared, position), term), None)

    if code.on_gpu:
        code.emit(f'atomicrmw add {_address(code, shared, position)}, {code.typed(term)} syncscope("device") monotonic')
    elif code.lanes == 1:
        add(position, term)
    else:
        lists = [Buffer(code.name("%m"), value.dtype, code.lanes, varying=False) for value in (position, term)]
        for one, value in zip(lists, (position, term), strict=True):
            code.stack.append(f"{one.address} = alloca {code.type(value.dtype, True)}")
            code.lines.append(f"store {code.typed(value, True)}, ptr {one.address}")
        code.each([code.lanes], lambda lane: add(*(_read(code, one, *lane) for one in lists)))


def row_from(code: Code, array: Array, index: Index) -> Array:
    """As one vector, the elements from an index on of a stored array that does not vary between lanes."""
    assert array.buffer and not array.buffer.varying
    address = _address(code, array.buffer, _position(code, array.shape, index)[0]).removeprefix("ptr ")
    return held(code, Buffer(address, array.dtype, 1, varying=True, mask=array.buffer.mask), ())


class Storage:
    """All the memory of a kernel: small buffers on its stack, large ones in a workspace, and constants."""

    def __init__(self, code: Code) -> None:
        self.code, self.stack_bytes = code, 0
        self.workspace: list[Buffer] = []
        self.constants: dict[tuple[bytes, np.dtype], Buffer] = {}

    def allocate(self, dtype: np.dtype, size: int, varying: bool, busy: Callable[[], set[Buffer]]) -> Buffer:
        """A buffer on the stack can end up in registers. One in the workspace is used again, to stay in the cache."""
        code = self.code
        buffer = Buffer(code.name("%m"), dtype, size, varying)
        if size <= 64 and self.stack_bytes < 2**18:
            self.stack_bytes += buffer.bytes(code.lanes)
            code.stack.append(f"{buffer.address} = alloca [{size + varying} x {code.type(buffer.cell, varying)}]")
            return buffer
        taken = busy()
        for old in self.workspace:
            if (old.dtype, old.size, old.varying) == (dtype, size, varying) and old not in taken:
                return old
        self.workspace.append(buffer)
        return buffer

    def constant(self, array: np.ndarray) -> Buffer:
        buffer = Buffer(f"@constant{len(self.constants)}", array.dtype, array.size, varying=False, writable=False)
        return self.constants.setdefault((array.tobytes(), array.dtype), buffer)
