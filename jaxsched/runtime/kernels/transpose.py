"""Copying an array between JAX's layout, which has a row for each stream, and ours, which has the lanes innermost."""

from typing import NamedTuple

from jaxsched.runtime.kernels.code import Code

# It goes by square tiles, of which the last in a row overlaps the one before. Lanes past the last stream repeat it.
FUNCTION = """
define internal void @{name}(ptr %theirs, ptr %ours, i64 %size, i64 %first, i64 %streams) noinline {{
entry:
  %last.stream = sub i64 %streams, 1
  %last.tile = sub i64 %size, {side}
  br label %test
test:
  %tile = phi i64 [0, %entry], [%next, %copy]
  %next = add i64 %tile, 1
  %column = udiv i64 %tile, {across}
  %start = mul i64 %column, {side}
  %more = icmp ult i64 %start, %size
  br i1 %more, label %copy, label %done
copy:
  %at = call i64 @llvm.umin.i64(i64 %start, i64 %last.tile)
  %group = urem i64 %tile, {across}
  %lane = mul i64 %group, {side}
  %stream = add i64 %first, %lane
  %their = getelementptr i{bits}, ptr %theirs, i64 %at
  %our = getelementptr [{lanes} x i{bits}], ptr %ours, i64 %at, i64 %lane
{tile}
  br label %test
done:
  ret void
}}"""


class Transpose(NamedTuple):
    inward: bool
    bits: int  # of an element
    side: int  # of a tile
    lanes: int

    @classmethod
    def of(cls, inward: bool, bits: int, size: int, lanes: int) -> "Transpose":
        return cls(inward, bits, min(lanes, 16) if size >= 64 and bits == 32 else 1, lanes)

    @property
    def name(self) -> str:
        return f"{'take' if self.inward else 'give'}.i{self.bits}.{self.side}"

    def definition(self) -> str:
        code, side, row = Code(1), self.side, f"<{self.side} x i{self.bits}>"

        def their(k: int) -> str:
            stream = code.emit(f"add i64 %stream, {k}").text
            stream = code.emit(f"call i64 @llvm.umin.i64(i64 {stream}, i64 %last.stream)").text
            return code.emit(
                f"getelementptr i{self.bits}, ptr %their, i64 {code.emit(f'mul i64 {stream}, %size').text}"
            ).text

        def our(k: int) -> str:
            return code.emit(f"getelementptr i{self.bits}, ptr %our, i64 {k * self.lanes}").text

        def zipped(a: str, b: str, half: int) -> str:
            order = ", ".join(f"i32 {half * side // 2 + k // 2 + k % 2 * side}" for k in range(side))
            return code.emit(f"shufflevector {row} {a}, {row} {b}, <{side} x i32> <{order}>").text

        source, target = (their, our) if self.inward else (our, their)
        rows = [code.emit(f"load {row}, ptr {source(k)}, align 1").text for k in range(side)]
        for _ in range(side.bit_length() - 1):  # so many perfect shuffles transpose a square
            rows = [zipped(rows[k], rows[k + side // 2], half) for k in range(side // 2) for half in (0, 1)]
        for k, value in enumerate(rows):
            code.lines.append(f"store {row} {value}, ptr {target(k)}, align 1")
        return FUNCTION.format(name=self.name, across=self.lanes // side, tile="\n".join(code.lines), **self._asdict())
