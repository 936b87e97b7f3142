"""Raw memory and C functions. `p[i]` reads or writes, and `p + n` moves by elements, unchecked."""

import operator
from typing import Any, Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenmill.kernels.source.language.primitives import I8, I32, I64, Code, define_operator, primitive

CACHE_LINE = 64  # Bytes.
_STACK_WORDS = 8192


class Pointer(Protocol):
    def __getitem__(self, index: int) -> Any: ...

    def __setitem__(self, index: int, value: Any) -> None: ...

    def __add__(self, count: int) -> "Pointer": ...


define_operator(operator.add, types.CPointer, lambda code, p, count: code.builder.gep(p, [count]))


def _pointer_to(_: Any, dtype: Any) -> Any:
    return types.CPointer(dtype.instance_type)


@primitive(_pointer_to)
def pointer(code: Code, where: Any, dtype: Any) -> Pointer:
    """An address, or another pointer, as a pointer to `dtype`."""
    return (code.builder.inttoptr if where.type == I64 else code.builder.bitcast)(where, code.result)


@primitive(types.int64)
def address(code: Code, p: object) -> int:
    """0 for the pointer of an input that was left out."""
    return code.builder.ptrtoint(p, I64)


@primitive(_pointer_to)
def stack(code: Code, count: int, dtype: Any) -> Pointer:
    """Memory until the function returns, so never ask for it in a loop."""
    space = code.builder.alloca(code.result.pointee, count)
    space.align = CACHE_LINE
    return space


@primitive(types.CPointer(types.int32))
def allocate(code: Code, words: int) -> Pointer:
    """Its address is 0 if there is no memory. A decode step's fits on the stack, which is quicker."""
    builder, nearby = code.builder, cgutils.alloca_once(code.builder, I32, _STACK_WORDS)
    nearby.align = CACHE_LINE
    result = cgutils.alloca_once_value(builder, nearby)
    with builder.if_then(builder.icmp_signed(">", words, I64(_STACK_WORDS))):
        size = builder.and_(builder.add(builder.mul(words, I64(4)), I64(CACHE_LINE)), I64(-CACHE_LINE))
        builder.store(code.llvm("aligned_alloc", code.result, I64(CACHE_LINE), size), result)
    return builder.load(result)


@primitive(types.void)
def free(code: Code, p: Pointer, words: int) -> None:
    """In the function that allocated it."""
    with code.builder.if_then(code.builder.icmp_signed(">", words, I64(_STACK_WORDS))):
        code.llvm("free", ir.VoidType(), p)


@primitive(types.void)
def copy(code: Code, target: Pointer, source: Pointer, count: int) -> None:
    size = code.context.get_abi_sizeof(code.context.get_value_type(code.signature.args[0].dtype))
    cgutils.raw_memcpy(code.builder, target, source, count, size)


@primitive(types.void)
def prefetch(code: Code, p: Pointer) -> None:
    emit_prefetch(code, p, soon=True)


def emit_prefetch(code: Code, p: Any, soon: bool) -> None:
    """Asks for a cache line. It never faults, whatever the address.

    One that is wanted `soon` is marked as passing through, so that a stream of weights does not push
    ONNX Runtime's own code and data out of the caches. Any other waits in the second level.
    """
    reading, level, data = I32(0), I32(0 if soon else 2), I32(1)
    byte = code.builder.bitcast(p, I8.as_pointer())
    code.llvm("llvm.prefetch.p0", ir.VoidType(), byte, reading, level, data)


@primitive(lambda text: types.int64 if isinstance(text, types.StringLiteral) else None)
def c_string(code: Code, text: str) -> int:
    constant = code.context.insert_const_string(code.builder.module, code.signature.args[0].literal_value)
    return code.builder.ptrtoint(constant, I64)


@primitive(types.int64)
def call(code: Code, function: int, arguments: tuple[int, ...]) -> int:
    """Calls a C function whose arguments and result are each one word."""
    words = cgutils.unpack_tuple(code.builder, arguments)
    kind = ir.FunctionType(I64, [I64] * len(words))
    return code.builder.call(code.builder.inttoptr(function, kind.as_pointer()), words)
