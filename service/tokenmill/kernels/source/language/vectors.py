"""Vectors of 64 floats or 32-bit integers. LLVM splits each into the registers that the CPU has."""

import operator
from collections.abc import Callable
from typing import Any, Protocol

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from tokenmill.kernels.formats import LANES
from tokenmill.kernels.source.language.pointers import Pointer
from tokenmill.kernels.source.language.primitives import I32, Code, define_operator, primitive


class Vector(Protocol):
    """The right side of an operator may be a scalar. Only floats divide, and only integers have `&`, `|`."""

    def __add__(self, other: "Operand") -> "Vector": ...

    def __sub__(self, other: "Operand") -> "Vector": ...

    def __mul__(self, other: "Operand") -> "Vector": ...

    def __truediv__(self, other: "Operand") -> "Vector": ...

    def __and__(self, other: "Operand") -> "Vector": ...

    def __or__(self, other: "Operand") -> "Vector": ...

    def __lshift__(self, other: "Operand") -> "Vector": ...


Operand = Vector | float


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


_FLOATS, _INTS = _VectorType(types.float32), _VectorType(types.int32)


def _widened(code: Code, index: int, value: Any, vector: Any = None) -> Any:
    """An argument as a vector, by default of the result's type."""
    given, vector = code.signature.args[index], vector or code.signature.return_type
    if given == vector:
        return value
    return code.broadcast(code.context.cast(code.builder, value, given, vector.dtype), LANES)


def _define(symbol: Any, on_floats: str | None, on_ints: str | None) -> None:
    def emit(code: Code, a: Any, b: Any) -> Any:
        instruction = on_floats if code.signature.return_type == _FLOATS else on_ints
        return getattr(code.builder, str(instruction))(a, _widened(code, 1, b))

    define_operator(symbol, _VectorType, emit)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.and_, None, "and_")
_define(operator.or_, None, "or_")
_define(operator.lshift, None, "shl")


def _lanes_at(code: Code, p: Any, dtype: Any) -> Any:
    return code.builder.bitcast(p, ir.VectorType(code.context.get_value_type(dtype), LANES).as_pointer())


@primitive(lambda p: _VectorType(p.dtype))
def load(code: Code, p: Pointer) -> Vector:
    return code.builder.load(_lanes_at(code, p, code.signature.args[0].dtype), align=1)


@primitive(types.void)
def store(code: Code, p: Pointer, v: Any) -> None:
    """Integers are cut to the width of the pointer's type."""
    target = _lanes_at(code, p, code.signature.args[0].dtype)
    fits = v.type == target.type.pointee
    code.builder.store(v if fits else code.builder.trunc(v, target.type.pointee), target, align=1)


@primitive(_FLOATS)
def splat(code: Code, x: float) -> Vector:
    return _widened(code, 0, x)


@primitive(_FLOATS)
def fma(code: Code, a: Operand, b: Operand, c: Operand) -> Vector:
    """`a * b + c`, rounded once."""
    operands = (_widened(code, index, value) for index, value in enumerate((a, b, c)))
    return code.llvm(f"llvm.fma.v{LANES}f32", code.result, *operands)


@primitive(_FLOATS)
def absolute(code: Code, v: Vector) -> Vector:
    return code.llvm(f"llvm.fabs.v{LANES}f32", code.result, v)


@primitive(types.float64)
def square_root(code: Code, x: float) -> float:
    """Of a scalar. Numba's own would call the math library."""
    return code.llvm("llvm.sqrt.f64", code.result, x)


def _larger(code: Code, a: Any, b: Any) -> Any:
    return code.builder.select(code.builder.fcmp_ordered(">", a, b), a, b)


@primitive(_FLOATS)
def maximum(code: Code, a: Operand, b: Operand) -> Vector:
    """`b` where either is NaN."""
    return _larger(code, _widened(code, 0, a), _widened(code, 1, b))


@primitive(_FLOATS)
def if_at_least(code: Code, v: Vector, floor: Operand, then: Operand) -> Vector:
    """`then` where `v >= floor`, and 0 elsewhere."""
    reached = code.builder.fcmp_ordered(">=", v, _widened(code, 1, floor))
    return code.builder.select(reached, _widened(code, 2, then), code.result(None))


@primitive(_FLOATS)
def between(code: Code, start: int, end: int, v: Vector, other: float) -> Vector:
    """`v` in the lanes from `start` up to `end`, and `other` in the rest."""
    builder, lanes = code.builder, ir.VectorType(I32, LANES)(list(range(LANES)))
    begun = builder.icmp_signed(">=", lanes, _widened(code, 0, start, _INTS))
    inside = builder.and_(begun, builder.icmp_signed("<", lanes, _widened(code, 1, end, _INTS)))
    return builder.select(inside, v, _widened(code, 3, other))


@primitive(_FLOATS)
def to_floats(code: Code, v: Vector) -> Vector:
    return code.builder.sitofp(v, code.result)


@primitive(lambda v: _INTS if v == _FLOATS else _FLOATS)
def reinterpret(code: Code, v: Vector) -> Vector:
    """Floats as the integers with the same bits, or back."""
    return code.builder.bitcast(v, code.result)


@primitive(_FLOATS)
def hadamard(code: Code, v: Any) -> Vector:
    """Multiplies by the orthonormal Hadamard matrix, which is its own inverse, in six butterflies."""
    for bit in (1, 2, 4, 8, 16, 32):
        signs = v.type([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
        partners = code.shuffle(v, (lane ^ bit for lane in range(LANES)))
        v = code.llvm(f"llvm.fma.v{LANES}f32", v.type, v, signs, partners)
    return code.builder.fmul(v, v.type([LANES**-0.5] * LANES))


def _fold(code: Code, v: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """A tree of one fixed shape, whatever the width of the registers."""
    while half := v.type.count // 2:
        v = combine(code.shuffle(v, range(half)), code.shuffle(v, range(half, 2 * half)))
    return code.builder.extract_element(v, I32(0))


@primitive(lambda v: v.dtype)
def total(code: Code, v: Vector) -> Any:
    return _fold(code, v, code.builder.add if code.result == I32 else code.builder.fadd)


@primitive(types.float32)
def largest(code: Code, v: Vector) -> float:
    return _fold(code, v, lambda a, b: _larger(code, a, b))


@primitive(lambda v: v.dtype)
def first_lane(code: Code, v: Vector) -> Any:
    return code.builder.extract_element(v, I32(0))
