"""How a kernel is declared, and how Numba is taught a new operation."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, register_jitable, type_callable

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

# Kernels raise nothing, count no references, and are never called from Python.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_UNWRAPPED: dict[str, Any] = {**OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def kernel(function: F) -> F:
    return cast(F, njit(**_UNWRAPPED)(function))


def inline(function: F) -> F:
    """For a kernel that takes or gives vectors, which should stay in registers."""
    return cast(F, njit(forceinline=True, **_UNWRAPPED)(function))


def share(*functions: Callable[..., Any]) -> None:
    """Lets kernels call functions that plain Python calls too."""
    for function in functions:
        register_jitable(**OPTIONS)(function)


@dataclass(frozen=True)
class Code:
    """The place where a primitive emits its instructions."""

    context: Any
    builder: Any
    signature: Any

    @property
    def result(self) -> Any:
        return self.context.get_value_type(self.signature.return_type)

    def llvm(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def shuffle(self, vector: Any, order: Iterable[int], second: Any = None) -> Any:
        places = list(order)
        return self.builder.shuffle_vector(vector, second or vector, ir.VectorType(I32, len(places))(places))

    def broadcast(self, scalar: Any, lanes: int) -> Any:
        one = self.builder.insert_element(ir.VectorType(scalar.type, 1)(ir.Undefined), scalar, I32(0))
        return self.shuffle(one, [0] * lanes)


def primitive(result: Any) -> Callable[[Callable[Concatenate[Code, P], R]], Callable[P, R]]:
    """The function's body emits LLVM. Its annotations are what kernels see.

    `result` is a Numba type, or a function from the arguments' types to one.
    """

    def declare(emit: Callable[Concatenate[Code, P], R]) -> Callable[P, R]:
        def handle(*arguments: Any) -> Any:
            raise TypeError(f"{emit.__name__} exists only inside a kernel.")

        def typer(*arguments: Any) -> Any:
            return result if isinstance(result, types.Type) else result(*arguments)

        parameters = list(inspect.signature(emit).parameters.values())[1:]
        typer.__dict__["__signature__"] = inspect.Signature(parameters)
        handle.__name__ = handle.__qualname__ = emit.__name__
        type_callable(handle)(lambda context: typer)
        _lower(handle, emit, *[types.Any] * len(parameters))
        return cast(Callable[P, R], handle)

    return declare


def define_operator(symbol: Any, owner: type, emit: Callable[..., Any]) -> None:
    """`a <symbol> b`, where `a` is of the type class `owner`, as the result is."""
    type_callable(symbol)(lambda context: lambda a, b: a if isinstance(a, owner) else None)
    _lower(symbol, emit, owner, types.Any)


def _lower(function: Any, emit: Callable[..., Any], *arguments: Any) -> None:
    @lower_builtin(function, *arguments)  # type: ignore[untyped-decorator]
    def _(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(Code(context, builder, signature), *values) or context.get_dummy_value()
