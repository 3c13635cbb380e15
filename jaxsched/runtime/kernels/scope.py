"""The live variables of a block, and the decisions on their memory: when to store, to overwrite and to copy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jaxsched.runtime.kernels.code import Code, Index, Value, constant
from jaxsched.runtime.kernels.memory import Array, Buffer, Storage, filled, held, store
from jaxsched.runtime.kernels.program import Var

CHEAP = 2  # an array up to this depth is computed again for each reader, and a deeper one is stored


def reads(arrays: Iterable[Array]) -> set[Buffer]:
    return {buffer for array in arrays for buffer in array.reads}


@dataclass
class Scope:
    code: Code
    storage: Storage
    varying: set[Var]
    values: dict[Var, Array]
    mask: Value | None = None  # the lanes that run this block; None is all
    pinned: set[Buffer] = field(default_factory=set)  # outer code reads these later, so this block must not write them
    reserved: set[Buffer] = field(default_factory=set)  # outer code uses these, so they hold no temporary of this block
    fresh: list[Buffer] = field(default_factory=list)  # allocated during this step
    in_loop: bool = False
    origin: Any = None  # of the step that is being lowered
    copies: list[tuple[Array, Any]] = field(default_factory=list)  # whole arrays copied in loops, with their origins

    def inner(self, values: dict[Var, Array], mask: Value | None, pinned: set[Buffer], loop: bool = False) -> "Scope":
        changes: dict[str, Any] = {"pinned": self.pinned | pinned, "reserved": self._busy(), "fresh": []}
        return replace(self, values=values, mask=mask, in_loop=self.in_loop or loop, **changes)

    def _busy(self) -> set[Buffer]:
        return self.reserved | reads(self.values.values()) | set(self.fresh)

    def get(self, var: Var) -> Array:
        if var.size == 0:
            return filled(var.shape, constant(0, var.dtype))
        if var.constant is None:
            return self.values[var]
        if var.size == 1:
            return filled(var.shape, constant(var.constant.ravel()[0], var.dtype))
        return held(self.code, self.storage.constant(var.constant), var.shape)

    def bind(self, var: Var, array: Array) -> None:
        """A single element is computed at once, and so depends on no buffer."""
        if var.size:
            self.values[var] = filled(var.shape, array.first) if var.size == 1 else array

    def allocate(self, like: Var | Array, varying: bool) -> Array:
        buffer = self.storage.allocate(like.dtype, like.size, varying, self._busy)
        buffer.mask = self.mask
        self.fresh.append(buffer)
        return held(self.code, buffer, like.shape)

    def write(self, target: Array, index: Index, value: Value, only: Value | None = None) -> None:
        """Set an element of a stored array in the running lanes where `only` holds."""
        assert target.buffer
        mask = self.mask if target.buffer.varying and target.buffer.mask != self.mask else None
        store(self.code, target.buffer, target.shape, index, value, self.code.both(mask, only))

    def fill(self, target: Array, array: Array) -> Array:
        if array.buffer and self.in_loop:
            self.copies.append((array, self.origin))
        self.code.each(array.shape, lambda index: self.write(target, index, array.at(index)))
        return target

    def copy(self, array: Array) -> Array:
        return self.fill(self.allocate(array, array.varying), array)

    def repeatable(self, array: Array) -> Array:
        """The array in a form whose elements can be read many times."""
        return self.copy(array) if array.depth > CHEAP else array

    def own(self, var: Var) -> Array:
        """Put a variable in a buffer that nothing else reads, so that it can be updated in place."""
        array, varying = self.values[var], var in self.varying
        others = {other: value for other, value in self.values.items() if other is not var and value.reads}
        wanted = (var.dtype, var.size, varying)
        usable = [
            buffer
            for buffer in sorted(array.reads - array.shuffled - self.pinned, key=lambda buffer: buffer.address)
            if buffer.writable and (buffer.dtype, buffer.size, buffer.varying) == wanted
        ]
        if array.buffer in usable and all(value.buffer is not array.buffer for value in others.values()):
            # It keeps its buffer, and the arrays that would be computed from that are computed now.
            self.values |= {other: self.copy(value) for other, value in others.items() if array.buffer in value.reads}
        else:
            # It is written out, over an operand that nothing else reads if it has one.
            taken = reads(others.values())
            spare = [held(self.code, buffer, var.shape) for buffer in usable if buffer not in taken]
            self.values[var] = self.fill(spare[0] if spare else self.allocate(var, varying), array)
        return self.values[var]

    def move(self, targets: Sequence[Array], arrays: Sequence[Array]) -> None:
        """Write each array to its target as if all at once: an array may read the targets."""
        pending = {to: array for to, array in zip(targets, arrays, strict=True) if array.buffer is not to.buffer}
        while pending:
            for to, array in pending.items():
                needed = reads(other for key, other in pending.items() if key is not to) | array.shuffled
                if to.buffer not in needed:
                    self.fill(to, pending.pop(to))
                    break
            else:
                written = {to.buffer for to in pending}
                to = next(to for to, array in pending.items() if array.reads & written)
                pending[to] = self.copy(pending[to])
