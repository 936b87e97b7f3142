"""Named tuples in memory. Numba would pass every field of a large one in every call."""

from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model

from tokenmill.kernels.source.language.primitives import I64, Code, primitive

T = TypeVar("T")


class _Reference(types.Type):  # type: ignore[misc]
    """A named tuple's address, whose fields read as the tuple's do."""

    def __init__(self, record: Any) -> None:
        self.record = record
        super().__init__(f"Reference({record.instance_class.__name__})")

    @property
    def key(self) -> Any:
        return self.record


@register_model(_Reference)
class _ReferenceModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: _Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.record).get_value_type().as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        field = reference.record[reference.record.fields.index(name)]
        return _Reference(field) if isinstance(field, types.BaseNamedTuple) else field


@lower_getattr_generic(_Reference)  # type: ignore[untyped-decorator]
def _read_field(context: Any, builder: Any, reference: _Reference, value: Any, name: str) -> Any:
    index = reference.record.fields.index(name)
    place = cgutils.gep_inbounds(builder, value, 0, index)
    return place if isinstance(reference.record[index], types.BaseNamedTuple) else builder.load(place)


@primitive(_Reference)
def by_reference(code: Code, record: T) -> T:
    """A copy on the stack, until the function returns."""
    return cgutils.alloca_once_value(code.builder, record)


def _reference_to(_: Any, kind: Any) -> _Reference:
    fields = [
        types.int64 if f is int else types.float64 for f in kind.instance_class.__annotations__.values()
    ]
    return _Reference(types.NamedTuple(fields, kind.instance_class))


@primitive(_reference_to)
def record_at(code: Code, where: int, kind: type[T]) -> T:
    """For a named tuple of ints and floats, with eight bytes for each."""
    return code.builder.inttoptr(where, code.result)


@primitive(types.int64)
def c_function(code: Code, task: Callable[[T, int], None], job: T) -> int:
    """The address of a C function that calls `task(job, index)`. `job` is a reference."""
    dispatcher, arguments = code.signature.args[0].dispatcher, (code.signature.args[1], types.int64)
    dispatcher.compile(arguments)
    compiled, module = dispatcher.overloads[arguments], code.builder.module
    code.context.add_linking_libs([compiled.library])
    kind = ir.FunctionType(ir.VoidType(), [code.context.get_value_type(arguments[0]), I64])
    function = ir.Function(module, kind, module.get_unique_name(f"task.{compiled.fndesc.mangled_name}"))
    function.linkage = "internal"
    builder = ir.IRBuilder(function.append_basic_block())
    code.context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, function.args)
    builder.ret_void()
    return code.builder.ptrtoint(function, I64)
