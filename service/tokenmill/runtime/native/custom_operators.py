"""Describes the compiled operators to ONNX Runtime. Python runs only when a session opens or closes."""

import ctypes
import math
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from tokenmill.kernels.c_api import INVALID_ARGUMENT, Api
from tokenmill.kernels.library import Library
from tokenmill.kernels.operators import DOMAIN, FLOAT, OPERATORS, Operator
from tokenmill.runtime.native.api import WORD, OrtError, api_table, call, check, fetch

_VERSION = 16  # The first whose operators can return an error.
_REQUIRED, _OPTIONAL = 0, 1
_FIELDS = """
    version CreateKernel GetName GetExecutionProviderType GetInputType GetInputTypeCount GetOutputType
    GetOutputTypeCount KernelCompute KernelDestroy GetInputCharacteristic GetOutputCharacteristic
    GetInputMemoryType GetVariadicInputMinArity GetVariadicInputHomogeneity GetVariadicOutputMinArity
    GetVariadicOutputHomogeneity CreateKernelV2 KernelComputeV2
"""


class _OrtCustomOp(ctypes.Structure):
    _fields_ = tuple((name, WORD) for name in _FIELDS.split())


class _CustomOperator:
    def __init__(self, operator: Operator, library: Library, threads: int) -> None:
        self._operator, self._threads = operator, threads
        self._name = ctypes.create_string_buffer(operator.name.encode())
        self._nodes: dict[int, ctypes.Array[ctypes.c_char]] = {}  # By address.
        types, required = list(operator.inputs.values()), len(operator.required)
        answers: dict[str, Callable[..., int]] = {
            "GetName": lambda op: ctypes.addressof(self._name),
            "GetExecutionProviderType": lambda op: 0,  # The CPU.
            "GetInputType": lambda op, index: types[index],
            "GetInputTypeCount": lambda op: len(types),
            "GetOutputType": lambda op, index: FLOAT,
            "GetOutputTypeCount": lambda op: 1,
            "KernelDestroy": lambda node: self._destroy(node),
            "GetInputCharacteristic": lambda op, index: _REQUIRED if index < required else _OPTIONAL,
            "GetOutputCharacteristic": lambda op, index: _REQUIRED,
            "GetInputMemoryType": lambda op, index: 0,  # The default.
            "CreateKernelV2": lambda op, api, info, out: self._create(info, out),
        }
        self._callbacks = {
            field: ctypes.CFUNCTYPE(WORD, *[WORD] * answer.__code__.co_argcount)(answer)
            for field, answer in answers.items()
        }
        self.table = _OrtCustomOp(
            version=_VERSION,
            KernelComputeV2=library.address_of(operator.name),
            **{field: ctypes.cast(f, ctypes.c_void_p).value for field, f in self._callbacks.items()},
        )

    def _create(self, info: int, out: int) -> int:
        """A node is the words that `context_of` reads: the API, the threads, and the attributes."""
        attributes = _attributes(self._operator.attributes, info)
        if attributes is None:
            message = f"A {self._operator.name} node has an attribute that is missing or out of range."
            return call(Api.CreateStatus, INVALID_ARGUMENT, message.encode())
        layout = "".join("q" if kind is int else "d" for kind in attributes.__annotations__.values())
        node = ctypes.create_string_buffer(
            struct.pack(f"qq{layout}", api_table(), self._threads, *attributes)
        )
        WORD.from_address(out).value = address = ctypes.addressof(node)
        self._nodes[address] = node
        return 0

    def _destroy(self, node: int) -> int:
        self._nodes.pop(node, None)
        return 0


def _attributes(record: Any, info: int) -> Any:
    """None unless the kernel can trust them."""
    values = dict(record._field_defaults)
    for name, kind in record.__annotations__.items():
        with suppress(OrtError):
            values[name] = (
                fetch(Api.KernelInfoGetAttribute_int64, info, name.encode(), kind=ctypes.c_int64)
                if kind is int
                else fetch(Api.KernelInfoGetAttribute_float, info, name.encode(), kind=ctypes.c_float)
            )
    sane = all(0 <= v < 2**31 if isinstance(v, int) else math.isfinite(v) for v in values.values())
    whole = sane and len(values) == len(record._fields)
    return record(**values) if whole and record(**values).valid() else None


_registered: list[_CustomOperator] = []  # ONNX Runtime refers to them for as long as the process lives.


@cache
def operator_domain(library: Library, threads: int) -> int:
    domain: int = fetch(Api.CreateCustomOpDomain, DOMAIN.encode())
    for operator in OPERATORS:
        _registered.append(custom := _CustomOperator(operator, library, threads))
        check(Api.CustomOpDomain_Add, domain, ctypes.addressof(custom.table))
    return domain
