"""All that differs between CPUs: the size and number of their registers, a dot product and a table lookup."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from tokenmill.kernels.formats import UNSIGNED_ZERO
from tokenmill.kernels.source.language.primitives import I16, I32, Code
from tokenmill.kernels.targets import TARGET_VARIABLE


@dataclass(frozen=True)
class Instructions(ABC):
    words: int  # In a register.
    accumulators: int  # The registers that are left for sums.
    zero: int = 0  # What the left side of an 8-bit dot product is stored around.

    @abstractmethod
    def dot8(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        """Adds to each word of `sums` the dot product of that word's four bytes in `a` and in `b`."""

    @abstractmethod
    def dot16(self, code: Code, sums: Any, a: Any, b: Any) -> Any: ...

    @abstractmethod
    def look_up(self, code: Code, table: Any, indices: Any) -> Any:
        """Each byte of `indices` picks among 16 bytes, which `table` repeats to fill a register."""


class _X86(Instructions):
    def dot8(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        # Only an unsigned side can multiply bytes, so b's sign moves to a. Within 127, no pair saturates.
        size, signed = (self._call(code, "psign.b", a.type, side, b) for side in (b, a))
        pairs = self._call(code, "pmadd.ub.sw", ir.VectorType(I16, 2 * self.words), size, signed)
        return self.dot16(code, sums, pairs, pairs.type([1] * pairs.type.count))

    def dot16(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        name = "llvm.x86.avx2.pmadd.wd" if self.words == 8 else "llvm.x86.sse2.pmadd.wd"
        return code.builder.add(sums, code.llvm(name, sums.type, a, b))

    def look_up(self, code: Code, table: Any, indices: Any) -> Any:
        return self._call(code, "pshuf.b", table.type, table, indices)

    def _call(self, code: Code, name: str, result: Any, *arguments: Any) -> Any:
        spelled = {4: f"ssse3.{name}.128", 8: f"avx2.{name}", 16: f"avx512.{name}.512"}[self.words]
        return code.llvm(f"llvm.x86.{spelled}", result, *arguments)


class _Vnni(_X86):
    def dot8(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        return code.llvm(f"llvm.x86.avx512.vpdpbusd.{32 * self.words}", sums.type, sums, a, b)

    def dot16(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        return code.llvm(f"llvm.x86.avx512.vpdpwssd.{32 * self.words}", sums.type, sums, a, b)


class _Neon(Instructions):
    def dot8(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        halves = self._products(code, a, b, I16)
        return self._add_pairs(
            code, sums, [code.llvm("llvm.aarch64.neon.saddlp.v4i32.v8i16", sums.type, h) for h in halves]
        )

    def dot16(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        return self._add_pairs(code, sums, self._products(code, a, b, I32))

    def look_up(self, code: Code, table: Any, indices: Any) -> Any:
        return code.llvm("llvm.aarch64.neon.tbl1.v16i8", table.type, table, indices)

    def _products(self, code: Code, a: Any, b: Any, element: Any) -> list[Any]:
        wide, half = ir.VectorType(element, a.type.count), a.type.count // 2
        products = code.builder.mul(code.builder.sext(a, wide), code.builder.sext(b, wide))
        return [code.shuffle(products, range(start, start + half)) for start in (0, half)]

    def _add_pairs(self, code: Code, sums: Any, halves: list[Any]) -> Any:
        return code.builder.add(sums, code.llvm("llvm.aarch64.neon.addp.v4i32", sums.type, *halves))


class _NeonDot(_Neon):
    def dot8(self, code: Code, sums: Any, a: Any, b: Any) -> Any:
        return code.llvm("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, a, b)


INSTRUCTIONS: Instructions = {
    "avx512-vnni": _Vnni(words=16, accumulators=24, zero=UNSIGNED_ZERO),
    "avx-vnni": _Vnni(words=8, accumulators=12, zero=UNSIGNED_ZERO),
    "avx2": _X86(words=8, accumulators=8),
    "sse4": _X86(words=4, accumulators=8),
    "neon-dot": _NeonDot(words=4, accumulators=24),
    "neon": _Neon(words=4, accumulators=16),
}[os.environ[TARGET_VARIABLE]]
ZERO = INSTRUCTIONS.zero
