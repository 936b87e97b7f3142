"""The one matrix routine: up to six rows by one panel, with every sum in a register."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenmill.kernels.formats import FLOAT_BITS, INT4_LEVELS, LANES
from tokenmill.kernels.source.language.instructions import INSTRUCTIONS
from tokenmill.kernels.source.language.pointers import CACHE_LINE, Pointer, emit_prefetch
from tokenmill.kernels.source.language.primitives import I8, I16, I32, I64, Code, primitive
from tokenmill.kernels.tasks import TILE_ROWS

LINE_BYTES = 4 * LANES
_WORDS = INSTRUCTIONS.words
_REGISTER = ir.VectorType(I32, _WORDS)


class Rows(NamedTuple):
    """The left side. Its cells are as wide as the panel's, but 8 bits for a panel of 4."""

    words: Pointer
    stride: int
    size: int  # How many rows, up to TILE_ROWS.


class Panel(NamedTuple):
    words: Pointer
    lines: int  # An even number, unless the cells are floats.
    bits: int
    offsets: Pointer  # See `formats.py`. The address 0 if the rows are not stored around ZERO.


class Prefetch(NamedTuple):
    """Memory to ask for meanwhile, so that reading overlaps with arithmetic."""

    start: Pointer
    pace: int  # Bytes for each line of the panel: LINE_BYTES, or a trickle of at most one cache line.


@primitive(types.void)
def tile(code: Code, rows: Rows, panel: Panel, ahead: Prefetch, sums: Any) -> None:
    """Writes `[rows, 64]` words: exact integers, or floats that were summed line by line."""
    parts = (cgutils.unpack_tuple(code.builder, part) for part in (rows, panel, ahead))
    arguments = [*(value for part in parts for value in part), sums]
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(code.builder.module, kind, "tile")
    if function.is_declaration:
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        _define(Code(code.context, ir.IRBuilder(function.append_basic_block()), None), *function.args)
    code.builder.call(function, arguments)


def _define(
    code: Code, left: Any, stride: Any, count: Any, right: Any, lines: Any, bits: Any, *rest: Any
) -> None:
    """One body for each width of cell and number of rows. A full tile also has one that only trickles."""
    builder, (_, _, pace, _) = code.builder, rest
    done = builder.append_basic_block()
    trickles = builder.and_(
        builder.icmp_signed("==", count, I64(TILE_ROWS)), builder.icmp_signed("<", pace, I64(LINE_BYTES))
    )
    cases = builder.switch(
        builder.add(builder.mul(bits, I64(8)), builder.select(trickles, I64(0), count)), done
    )
    for width in (4, 8, 16, FLOAT_BITS):
        for rows in range(TILE_ROWS + 1):
            builder.position_at_end(body := builder.append_basic_block())
            cases.add_case(width * 8 + rows, body)
            _Body(code, width, LINE_BYTES if rows else CACHE_LINE, left, stride, right, lines, *rest).emit(
                rows or TILE_ROWS
            )
            builder.branch(done)
    builder.position_at_end(done)
    builder.ret_void()


@dataclass(frozen=True)
class _Body:
    code: Code
    bits: int
    fastest_pace: int
    left: Any
    stride: Any
    right: Any
    lines: Any
    offsets: Any
    ahead: Any
    pace: Any
    sums: Any

    def emit(self, rows: int) -> None:
        """With fewer or narrower registers, the tile takes several passes."""
        height = rows if 2 * rows <= INSTRUCTIONS.accumulators else (rows + 1) // 2
        registers = 1 << (INSTRUCTIONS.accumulators // height).bit_length() - 1
        width = min(LANES, registers * _WORDS)
        passes = [
            (range(top, min(top + height, rows)), range(column, column + width, _WORDS))
            for column in range(0, LANES, width)
            for top in range(0, rows, height)
        ]
        for index, (some_rows, columns) in enumerate(passes):
            self._pass(some_rows, columns, index, len(passes))

    def _pass(self, rows: range, columns: range, index: int, passes: int) -> None:
        builder = self.code.builder
        sums = {(r, c): cgutils.alloca_once_value(builder, _REGISTER(None)) for r in rows for c in columns}
        if INSTRUCTIONS.zero and self.bits <= 8:
            with builder.if_then(cgutils.is_not_null(builder, self.offsets)):
                for (_, column), slot in sums.items():
                    builder.store(builder.load(self._register_at(self.offsets, I64(column)), align=4), slot)
        unrolled = 1 if self.bits == FLOAT_BITS else 2
        with cgutils.for_range_slice(builder, I64(0), self.lines, I64(unrolled)) as (first, _):
            self._prefetch(builder.add(first, builder.mul(self.lines, I64(index))), unrolled, passes)
            for line in range(unrolled):
                self._line(builder.add(first, I64(line)), rows, columns, sums)
        for (r, c), slot in sums.items():
            builder.store(builder.load(slot), self._register_at(self.sums, I64(r * LANES + c)), align=4)

    def _line(self, index: Any, rows: range, columns: range, sums: dict[tuple[int, int], Any]) -> None:
        builder, steps = self.code.builder, 2 if self.bits == 4 else 1
        line = builder.gep(self.right, [builder.mul(index, I64(LANES))])
        stored = {c: builder.load(self._register_at(line, I64(c)), align=4) for c in columns}
        for step in range(steps):
            right = {c: self._unpacked(words, step) for c, words in stored.items()}
            place = builder.add(builder.mul(index, I64(steps)), I64(step))
            for r in rows:
                word = builder.gep(self.left, [builder.add(builder.mul(self.stride, I64(r)), place)])
                left = self.code.broadcast(builder.load(word), _WORDS)
                for c in columns:
                    builder.store(self._dot(builder.load(sums[r, c]), left, right[c]), sums[r, c])

    def _prefetch(self, turn: Any, lines: int, passes: int) -> None:
        """The passes share out the reading."""
        builder, pace = self.code.builder, self.code.builder.udiv(self.pace, I64(passes))
        start = builder.gep(builder.bitcast(self.ahead, I8.as_pointer()), [builder.mul(turn, pace)])
        for offset in range(0, lines * self.fastest_pace // passes, CACHE_LINE):
            emit_prefetch(self.code, builder.gep(start, [I64(offset)]), soon=self.fastest_pace == LINE_BYTES)

    def _unpacked(self, words: Any, step: int) -> Any:
        if self.bits != 4:
            return words
        builder, cells = self.code.builder, ir.VectorType(I8, 4 * _WORDS)
        shifted = builder.lshr(words, _REGISTER([4 * step] * _WORDS))
        codes = builder.bitcast(builder.and_(shifted, _REGISTER([0x0F0F0F0F] * _WORDS)), cells)
        return INSTRUCTIONS.look_up(self.code, cells(list(INT4_LEVELS) * (_WORDS // 4)), codes)

    def _dot(self, sums: Any, a: Any, b: Any) -> Any:
        code, cast = self.code, self.code.builder.bitcast
        if self.bits == FLOAT_BITS:
            floats = ir.VectorType(ir.FloatType(), _WORDS)
            operands = (cast(operand, floats) for operand in (a, b, sums))
            return cast(code.llvm(f"llvm.fma.v{_WORDS}f32", floats, *operands), _REGISTER)
        if self.bits == 16:
            return INSTRUCTIONS.dot16(code, sums, *(cast(v, ir.VectorType(I16, 2 * _WORDS)) for v in (a, b)))
        return INSTRUCTIONS.dot8(code, sums, *(cast(v, ir.VectorType(I8, 4 * _WORDS)) for v in (a, b)))

    def _register_at(self, base: Any, index: Any) -> Any:
        return self.code.builder.bitcast(self.code.builder.gep(base, [index]), _REGISTER.as_pointer())
