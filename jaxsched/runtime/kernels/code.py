"""Writing LLVM IR in which a number is either one scalar for all streams or a vector with a lane for each."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
RARELY = ', !prof !{!"branch_weights", i32 1, i32 9999}'


class Value(NamedTuple):
    text: str
    dtype: np.dtype
    varying: bool = False  # whether it is a vector
    constant: Any = None


Index = tuple[Value, ...]


def scalar_type(dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"


def constant(number: Any, dtype: np.dtype = INDEX) -> Value:
    number = dtype.type(number)
    text = f"0x{np.float64(number).view(np.uint64):016X}" if dtype.kind == "f" else str(int(number))
    return Value(text, dtype, constant=number)


class Code:
    """The instructions of one function. With one lane no value is varying, so the code is plain and scalar."""

    def __init__(self, lanes: int, on_gpu: bool = False) -> None:
        self.lanes, self.on_gpu = lanes, on_gpu
        self.stack: list[str] = []  # allocations, which stand first
        self.lines: list[str] = []
        self.label = "entry"
        self.depth = 0  # of loops around this point
        self.has_vectors = lanes > 1
        self.longest_loop = 0  # over elements, within another loop
        self.known: ChainMap[Any, Value] = ChainMap()  # values that are computed on every path to this point
        self.changed_from: dict[str, tuple[Value, Value | None]] = {}  # values that equal another outside a mask
        self._numbers = itertools.count()

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def type(self, dtype: np.dtype, varying: bool) -> str:
        return f"<{self.lanes} x {scalar_type(dtype)}>" if varying else scalar_type(dtype)

    def lane(self) -> Value:
        """Each lane's number."""
        numbers = ", ".join(f"i32 {lane}" for lane in range(self.lanes))
        return Value(f"<{numbers}>", INDEX, True) if self.lanes > 1 else constant(0)

    def suffix(self, dtype: np.dtype, varying: bool) -> str:
        """A type as it stands in the name of an intrinsic."""
        return f"v{self.lanes}" * varying + (f"f{8 * dtype.itemsize}" if dtype.kind == "f" else scalar_type(dtype))

    def emit(self, instruction: str, dtype: np.dtype = INDEX, varying: bool = False) -> Value:
        self.lines.append(f"{(name := self.name())} = {instruction}")
        return Value(name, dtype, varying)

    def compute(self, instruction: str, dtype: np.dtype = INDEX, varying: bool = False) -> Value:
        """`emit` for an instruction that touches no memory, and so need not be repeated."""
        if (value := self.known.get(instruction)) is None:
            value = self.known[instruction] = self.emit(instruction, dtype, varying)
        return Value(value.text, dtype, varying)

    def spread(self, value: Value, varying: bool) -> Value:
        """The value, copied to every lane if it is a scalar and must be `varying`."""
        if value.varying or not varying:
            return value
        scalar, vector = scalar_type(value.dtype), self.type(value.dtype, True)
        if value.constant is not None:
            return Value(f"splat ({scalar} {value.text})", value.dtype, True)
        one = self.compute(f"insertelement {vector} poison, {scalar} {value.text}, i32 0").text
        shuffle = f"shufflevector {vector} {one}, {vector} poison, {self.type(INDEX, True)} zeroinitializer"
        return self.compute(shuffle, value.dtype, True)

    def typed(self, value: Value, varying: bool = False) -> str:
        value = self.spread(value, varying)
        return f"{self.type(value.dtype, value.varying)} {value.text}"

    def binary(self, operation: str, a: Value, b: Value) -> Value:
        varying, dtype = a.varying or b.varying, BOOL if "cmp" in operation else a.dtype
        return self.compute(f"{operation} {self.typed(a, varying)}, {self.spread(b, varying).text}", dtype, varying)

    def cast(self, operation: str, value: Value, dtype: np.dtype) -> Value:
        if scalar_type(dtype) == scalar_type(value.dtype):
            return Value(
                value.text, dtype, value.varying, None if value.constant is None else value.constant.astype(dtype)
            )
        return self.compute(
            f"{operation} {self.typed(value)} to {self.type(dtype, value.varying)}", dtype, value.varying
        )

    def intrinsic(self, name: str, *values: Value, flags: str = "", more: str = "") -> Value:
        dtype, varying = values[0].dtype, any(value.varying for value in values)
        arguments = ", ".join(self.typed(value, varying) for value in values) + more
        function = f"{self.type(dtype, varying)} @llvm.{name}.{self.suffix(dtype, varying)}"
        return self.compute(f"call {flags} {function}({arguments})", dtype, varying)

    def select(self, condition: Value | None, yes: Value, no: Value) -> Value:
        """A `condition` of None holds in every lane."""
        if condition is None or yes.text == no.text:
            return yes
        varying = condition.varying or yes.varying or no.varying
        operands = self.typed(condition), self.typed(yes, varying), self.typed(no, varying)
        return self.compute(f"select {', '.join(operands)}", yes.dtype, varying)

    def blend(self, mask: Value | None, new: Value, old: Value) -> Value:
        """`select`, which is left out if branches under this `mask` made `new` from `old`, and so have done it."""
        value = new
        while value != old and self.changed_from.get(value.text, (old, False))[1] == mask:
            value = self.changed_from[value.text][0]
        return new if value == old else self.select(mask, new, old)

    def both(self, a: Value | None, b: Value | None) -> Value | None:
        return self.binary("and", a, b) if a and b else a or b

    def any_lane(self, mask: Value) -> Value:
        if not mask.varying:
            return mask
        bits = self.compute(f"bitcast {self.typed(mask)} to i{self.lanes}").text
        return self.compute(f"icmp ne i{self.lanes} {bits}, 0", BOOL)

    def offset(self, start: Value, index: Value, stride: int = 1) -> Value:
        """`start + index * stride`, for positions in an array."""
        if index.constant is not None:
            index = constant(int(index.constant) * stride)
        elif stride != 1:
            index = self.binary("mul nsw", index, constant(stride))
        if start.constant is not None and index.constant is not None:
            return constant(start.constant + index.constant)
        return index if start.constant == 0 else start if index.constant == 0 else self.binary("add nsw", start, index)

    def _begin(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.label = label

    @contextmanager
    def _sometimes(self) -> Iterator[None]:
        """Code that does not run on every path, so that later code cannot use its values."""
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def with_lanes(self, lanes: int) -> Iterator[None]:
        """Code whose vectors have another width, and which reads none from outside."""
        self.has_vectors |= lanes > 1
        before, self.lanes, self.known = (self.lanes, self.known), lanes, ChainMap()
        yield
        self.lanes, self.known = before

    def when(
        self, condition: Value, body: Callable[[], Any], otherwise: Sequence[Value] = (), rarely: bool = False
    ) -> list[Value]:
        """The results of `body`, which runs only if the scalar `condition` holds."""
        before, label = self.label, self.name("if")
        self.lines.append(f"br i1 {condition.text}, label %{label}, label %{label}.end" + rarely * RARELY)
        self._begin(label)
        with self._sometimes():
            results = [self.spread(new, old.varying) for new, old in zip(body() or (), otherwise, strict=True)]
        after = self.label
        self.lines.append(f"br label %{label}.end")
        self._begin(f"{label}.end")
        return [
            old if new == old else self.emit(self._phi(old, before, new, after), old.dtype, old.varying)
            for new, old in zip(results, otherwise, strict=True)
        ]

    def _phi(self, first: Value, before: str, second: Value, after: str) -> str:
        return f"phi {self.type(first.dtype, first.varying)} [{first.text}, %{before}], [{second.text}, %{after}]"

    def loop(
        self,
        test: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
        first: Sequence[Value],
    ) -> list[Value]:
        """`lax.while_loop` with a scalar test. Each value that it carries is a vector if its `first` is."""
        before, label = self.label, self.name("loop")
        self.lines.append(f"br label %{label}")
        self._begin(label)
        head, carried = len(self.lines), [self.emit("", value.dtype, value.varying) for value in first]
        self.lines.append(f"br i1 {test(carried).text}, label %{label}.body, label %{label}.end")
        self._begin(f"{label}.body")
        self.depth += 1
        with self._sometimes():
            following = [self.spread(new, old.varying) for new, old in zip(body(carried), first, strict=True)]
        self.depth -= 1
        for line, (old, new) in enumerate(zip(first, following, strict=True), head):
            self.lines[line] += self._phi(old, before, new, self.label)
        self.lines.append(f"br label %{label}")
        self._begin(f"{label}.end")
        return carried

    def fold(self, shape: Sequence[int], body: Callable[..., Sequence[Value]], *state: Value) -> Sequence[Value]:
        """`state = body(index, *state)` for each index of an array of this shape, in order."""
        if not shape:
            return body((), *state)

        def row(at: Value, *state: Value) -> Sequence[Value]:
            return self.fold(shape[1:], lambda rest, *state: body((at, *rest), *state), *state)

        self.longest_loop = max(self.longest_loop, shape[0] if self.depth else 0)
        if shape[0] <= 2:
            for at in range(shape[0]):
                state = tuple(row(constant(at), *state))
            return state
        return self.loop(
            lambda carried: self.binary("icmp slt", carried[0], constant(shape[0])),
            lambda carried: [self.offset(carried[0], constant(1)), *row(*carried)],
            [constant(0), *state],
        )[1:]

    def each(self, shape: Sequence[int], body: Callable[[Index], Any]) -> None:
        self.fold(shape, lambda index: body(index) or ())
