"""What ONNX Runtime gives a running operator: its tensors, its threads, and a way to fail."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from numba import float32, int64

from tokenmill.kernels.c_api import INVALID_ARGUMENT, Api
from tokenmill.kernels.source.language.pointers import (
    Pointer,
    address,
    call,
    pointer,
    stack,
)
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.records import c_function

T = TypeVar("T")
OK = 0  # An operator returns this, or what `failure` gave.


class Context(NamedTuple):
    handle: int
    api: Pointer
    threads: int
    attributes: int  # Their address.


class Tensor(NamedTuple):
    data: Pointer  # The address 0 for an input that was left out.
    size: int
    width: int  # Of the last axis.
    rank: int
    shape: Pointer


@inline
def context_of(node: int, handle: int) -> Context:
    """`node` is the address of the words that `runtime/custom_operators.py` wrote for it."""
    words = pointer(node, int64)
    return Context(handle, pointer(words[0], int64), words[1], node + 16)


@kernel
def input_of(context: Context, index: int, dtype: Any) -> Tensor:
    """ONNX Runtime has checked its type. Its shape is for the operator to check."""
    found = stack(5, int64)
    value, data, kind, shape, rank = found, found + 1, found + 2, found + 3, found + 4
    value[0] = data[0] = shape[0] = rank[0] = size = 0
    call(context.api[Api.KernelContext_GetInput.value], (context.handle, index, address(value)))
    if value[0]:
        describe = context.api[Api.GetTensorElementTypeAndShapeDataReference.value]
        if call(describe, (value[0], address(kind), address(shape), address(rank))) == OK:
            call(context.api[Api.GetTensorMutableData.value], (value[0], address(data)))
            size = 1
    sizes, width = pointer(shape[0], int64), size
    for axis in range(rank[0]):
        width = sizes[axis]
        size *= width
    return Tensor(pointer(data[0] if size else 0, dtype), size, width, rank[0], sizes)


@kernel
def output_of(context: Context, leading: Pointer, axes: int, width: int) -> tuple[Pointer, int]:
    """The output, of shape `[*leading[:axes], width]`, and a status."""
    shape, found = stack(axes + 1, int64), stack(2, int64)
    for axis in range(axes):
        shape[axis] = leading[axis]
    shape[axes], found[1] = width, 0
    make = context.api[Api.KernelContext_GetOutput.value]
    status = call(make, (context.handle, 0, address(shape), axes + 1, address(found)))
    if status == OK:
        status = call(context.api[Api.GetTensorMutableData.value], (found[0], address(found + 1)))
    return pointer(found[1], float32), status


@inline
def absent_or_sized(tensor: Tensor, size: int) -> bool:
    return tensor.size == 0 or tensor.size == size


@inline
def failure(context: Context, message: int) -> int:
    """`message` is from `c_string`."""
    return call(context.api[Api.CreateStatus.value], (INVALID_ARGUMENT, message))


@inline
def for_each(context: Context, task: Callable[[T, int], None], job: T, count: int, parallel: bool) -> None:
    """Runs `task(job, index)` for every index. `job` is a reference.

    Waking the threads takes about two microseconds.
    """
    function, where = c_function(task, job), address(job)
    if parallel and count > 1:
        call(context.api[Api.KernelContext_ParallelFor.value], (context.handle, function, count, 0, where))
    else:
        for index in range(count):
            call(function, (where, index))
