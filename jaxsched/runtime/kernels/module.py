"""A program as an LLVM module, whose function `@run` takes JAX's buffers and runs the streams of one set of lanes."""

from typing import Any, NamedTuple

from jaxsched.runtime.kernels.analysis import reachable, versions
from jaxsched.runtime.kernels.code import Code
from jaxsched.runtime.kernels.lowering import lower
from jaxsched.runtime.kernels.memory import Array, Buffer, Storage, held
from jaxsched.runtime.kernels.program import Program, Var
from jaxsched.runtime.kernels.scope import Scope

ALIGNMENT = 64

# Copies `size` elements of each stream between JAX's layout and ours, which has the lanes innermost. Lanes past the
# last stream repeat it. It goes by tiles, since streams that lie a power of two apart compete for the cache's sets.
TRANSPOSE = """
define internal void @{name}{bits}(ptr %theirs, ptr %ours, i64 %size, i64 %first, i64 %streams) noinline {{
entry:
  %last = sub i64 %streams, 1
  br label %tile
tile:
  %turn = phi i64 [0, %entry], [%next.turn, %tile.end]
  %lane = urem i64 %turn, {lanes}
  %tiles = udiv i64 %turn, {lanes}
  %start = mul i64 %tiles, 128
  %limit = add i64 %start, 128
  %end = call i64 @llvm.umin.i64(i64 %limit, i64 %size)
  %wanted = add i64 %first, %lane
  %stream = call i64 @llvm.umin.i64(i64 %wanted, i64 %last)
  %offset = mul i64 %stream, %size
  %row = getelementptr i{bits}, ptr %theirs, i64 %offset
  %more = icmp ult i64 %start, %size
  br i1 %more, label %element, label %done
element:
  %at = phi i64 [%start, %tile], [%next, %element]
  %their = getelementptr i{bits}, ptr %row, i64 %at
  %our = getelementptr [{lanes} x i{bits}], ptr %ours, i64 %at, i64 %lane
  %value = load i{bits}, ptr %{source}, align 1
  store i{bits} %value, ptr %{target}, align 1
  %next = add i64 %at, 1
  %again = icmp ult i64 %next, %end
  br i1 %again, label %element, label %tile.end
tile.end:
  %next.turn = add i64 %turn, 1
  br label %tile
done:
  ret void
}}"""


class Module(NamedTuple):
    """`@run(i64 first, i64 streams, ptr..., ptr workspace)` takes the inputs and then the outputs."""

    text: str
    lanes: int
    inputs: int
    pointers: int  # that `@run` takes, the workspace among them
    aliases: dict[int, int]  # the inputs that are updated in place, and the outputs that they become
    workspace: int  # bytes, for one call of `@run`
    copies: list[tuple[Array, Any]]  # whole arrays that a loop copies, each with JAX's record of a line near the cause


def _aliases(program: Program, mapped: tuple[bool, ...]) -> dict[int, int]:
    """A small array is better copied, since it can then stay in registers."""
    places = {var: place for place, var in enumerate(program.inputs) if mapped[place] and var.size > 64}
    origins = [[*versions(out)][-1] for out in program.body.outputs]
    return {places[origin]: number for number, origin in enumerate(origins) if origin in places}


def build(program: Program, mapped: tuple[bool, ...], lanes: int, inline: bool = False) -> Module:
    code, aliases, outputs = Code(lanes), _aliases(program, mapped), program.body.outputs
    own = [var for var, is_mapped in zip(program.inputs, mapped, strict=True) if is_mapped]
    scope = Scope(code, Storage(code), reachable(own, program.dependents) if lanes > 1 else set(), {})

    def buffer(number: int, var: Var, per_stream: bool, writable: bool) -> Buffer:
        return Buffer(f"%p{number}", var.dtype, var.size, per_stream and lanes > 1, writable)

    results = [buffer(number, var, True, True) for number, var in enumerate(outputs, len(mapped))]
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
    parameters = ", ".join(f"ptr noalias {one.address}" for one in buffers)
    head = f"define internal void @streams({parameters}) {'alwaysinline' if inline else 'noinline'} {{"
    pointers = len(inputs) + len(results) + 1
    run, workspace = _run(lanes, pointers, buffers, per_stream, results, scope.storage.workspace)
    constants = [_global(one.address, data) for (data, _), one in scope.storage.constants.items()]
    text = "\n".join([*constants, head, "entry:", *code.stack, *code.lines, "ret void", "}", *run])
    return Module(text, lanes, len(inputs), pointers, aliases, workspace, scope.copies)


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
    for one in buffers:
        if one.varying or one in temporary:
            addresses[one] = code.emit(f"getelementptr i8, ptr %p{pointers - 1}, i64 {used}").text
            used += -(-one.bytes(lanes) // ALIGNMENT) * ALIGNMENT
        elif one in inputs or one in results:
            addresses[one] = code.emit(f"getelementptr [{one.bytes(1)} x i8], ptr {one.address}, i64 %first").text
        else:
            addresses[one] = one.address

    def transposed(name: str, some: list[Buffer]) -> list[str]:
        call = "call void @{}{}(ptr {}, ptr {}, i64 {}, i64 %first, i64 %streams)".format
        return [
            call(name, 8 * one.dtype.itemsize, one.address, addresses[one], one.size) for one in some if one.varying
        ]

    parameters = ", ".join(f"ptr %p{number}" for number in range(pointers))
    helpers = [
        TRANSPOSE.format(name=name, bits=bits, lanes=lanes, source=source, target=target)
        for name, source, target in (("take", "their", "our"), ("give", "our", "their"))
        for bits in sorted({8 * one.dtype.itemsize for one in inputs + results if one.varying})
    ]
    return [
        f"define internal void @run(i64 %first, i64 %streams, {parameters}) alwaysinline {{",
        *code.lines,
        *transposed("take", inputs),
        f"call void @streams({', '.join(f'ptr {address}' for address in addresses.values())})",
        *transposed("give", results),
        "ret void",
        "}",
        *helpers,
    ], used
