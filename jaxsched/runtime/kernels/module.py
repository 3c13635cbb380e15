"""A program as an LLVM module, whose function `@run` takes JAX's buffers and runs the streams of one set of lanes."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxsched.runtime.kernels.analysis import reachable, versions
from jaxsched.runtime.kernels.code import Code, constant
from jaxsched.runtime.kernels.lowering import lower
from jaxsched.runtime.kernels.memory import Array, Buffer, Row, Storage, held
from jaxsched.runtime.kernels.program import Program, Var
from jaxsched.runtime.kernels.scope import Scope
from jaxsched.runtime.kernels.transpose import Transpose

ALIGNMENT = 64


class Module(NamedTuple):
    """`@run(i64 first, i64 streams, ptr..., ptr workspace)` takes the inputs and then the outputs."""

    text: str
    lanes: int
    has_vectors: bool
    longest_loop: int  # over elements, which LLVM may turn into vectors
    inputs: int
    pointers: int  # that `@run` takes, the workspace among them
    aliases: dict[int, int]  # the inputs that are updated in place, and the outputs that they become
    workspace: int  # bytes, for one call of `@run`
    copies: list[tuple[Array, Any]]  # whole arrays that a loop copies, each with JAX's record of a line near the cause


def _aliases(program: Program, mapped: tuple[bool, ...]) -> dict[int, int]:
    """A small array is better copied, since it can then stay in registers."""
    places = {var: place for place, var in enumerate(program.inputs) if mapped[place] and var.size > 64}
    places |= {program.inputs[place]: place for place in range(len(mapped) - len(program.counters), len(mapped))}
    origins = [[*versions(out)][-1] for out in program.body.outputs]
    return {places[origin]: number for number, origin in enumerate(origins) if origin in places}


def _row(code: Code, rows: int, size: int) -> Row:
    first, streams = (code.emit(f"trunc i64 {name} to i32") for name in ("%first", "%streams"))
    stream = code.offset(first, code.lane())
    start = code.offset(constant(0), code.binary("urem", stream, constant(rows)), size)
    return Row(start, code.binary("icmp slt", stream, streams) if code.lanes > 1 else None)


def build(program: Program, mapped: tuple[bool, ...], lanes: int, on_gpu: bool = False) -> Module:
    code, aliases, outputs = Code(lanes, on_gpu), _aliases(program, mapped), program.body.outputs
    own = [var for var, is_mapped in zip(program.inputs, mapped, strict=True) if is_mapped]
    scope = Scope(code, Storage(code), reachable(own, program.dependents) if lanes > 1 else set(), {})

    def buffer(number: int, var: Var, per_stream: bool, writable: bool) -> Buffer:
        return Buffer(f"%p{number}", var.dtype, var.size, per_stream and lanes > 1, writable)

    results = [buffer(number, var, True, True) for number, var in enumerate(outputs, len(mapped))]
    for counters, rows in zip(reversed(results), reversed(program.counters), strict=False):
        counters.row = _row(code, rows, counters.size)
    inputs = [
        results[aliases[place]] if place in aliases else buffer(place, var, mapped[place], False)
        for place, var in enumerate(program.inputs)
    ]
    for var, source in zip(program.inputs, inputs, strict=True):
        scope.bind(var, held(code, source, var.shape))
    arrays = lower(scope, program.body)
    scope.values = dict(zip(outputs, arrays, strict=True))
    scope.move([held(code, target, var.shape) for target, var in zip(results, outputs, strict=True)], arrays)

    shared = [source for source, is_mapped in zip(inputs, mapped, strict=True) if not is_mapped]
    per_stream = [source for source, is_mapped in zip(inputs, mapped, strict=True) if is_mapped]
    buffers = list(dict.fromkeys([*shared, *per_stream, *results, *scope.storage.workspace]))
    parameters = ", ".join(["i64 %first", "i64 %streams", *(f"ptr noalias {one.address}" for one in buffers)])
    head = f"define internal void @streams({parameters}) {'alwaysinline' if on_gpu else 'noinline'} {{"
    pointers = len(inputs) + len(results) + 1
    run, workspace = _run(lanes, pointers, buffers, per_stream, results, scope.storage.workspace)
    constants = [_global(one.address, data) for (data, _), one in scope.storage.constants.items()]
    text = "\n".join([*constants, head, "entry:", *code.stack, *code.lines, "ret void", "}", *run])
    return Module(
        text, lanes, code.has_vectors, code.longest_loop, len(inputs), pointers, aliases, workspace, scope.copies
    )


def _global(name: str, data: bytes) -> str:
    escaped = "\\" + data.hex("\\")
    return f'{name} = internal constant [{len(data)} x i8] c"{escaped}", align {ALIGNMENT}'


def _run(
    lanes: int,
    pointers: int,
    buffers: list[Buffer],
    inputs: list[Buffer],
    results: list[Buffer],
    temporary: list[Buffer],
) -> tuple[list[str], int]:
    """The text of `@run`, and its workspace's size. One lane works on JAX's buffers, and several on copies."""
    code, used, addresses = Code(1), 0, {}
    helpers: dict[Transpose, None] = {}
    for one in buffers:
        if one.row:
            addresses[one] = one.address
        elif one.varying or one in temporary:
            addresses[one] = code.emit(f"getelementptr i8, ptr %p{pointers - 1}, i64 {used}").text
            used += -(-one.bytes(lanes) // ALIGNMENT) * ALIGNMENT
        elif one in inputs or one in results:
            addresses[one] = code.emit(f"getelementptr [{one.bytes(1)} x i8], ptr {one.address}, i64 %first").text
        else:
            addresses[one] = one.address

    def transposed(inward: bool, some: list[Buffer]) -> Iterator[str]:
        for one in some:
            if one.varying and not one.row:
                helpers[how := Transpose.of(inward, 8 * one.dtype.itemsize, one.size, lanes)] = None
                places = f"ptr {one.address}, ptr {addresses[one]}"
                yield f"call void @{how.name}({places}, i64 {one.size}, i64 %first, i64 %streams)"

    parameters = ", ".join(f"ptr %p{number}" for number in range(pointers))
    arguments = ", ".join(f"ptr {address}" for address in addresses.values())
    return [
        f"define internal void @run(i64 %first, i64 %streams, {parameters}) alwaysinline {{",
        *code.lines,
        *transposed(True, inputs),
        f"call void @streams(i64 %first, i64 %streams, {arguments})",
        *transposed(False, results),
        "ret void",
        "}",
        *(how.definition() for how in helpers),
    ], used
