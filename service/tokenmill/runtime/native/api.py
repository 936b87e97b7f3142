"""Calls ONNX Runtime's C API, in the shared library that its wheel ships beside the Python module."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

from tokenmill.kernels.c_api import API_VERSION, Api
from tokenmill.runtime.session import ort

WORD = ctypes.c_size_t


class OrtError(Exception):
    """With ONNX Runtime's own message."""


@cache
def api_table() -> int:
    library = ctypes.CDLL(str(next(Path(ort.__file__).parent.glob("capi/libonnxruntime.*"))))
    library.OrtGetApiBase.restype = ctypes.POINTER(WORD)
    return int(ctypes.CFUNCTYPE(WORD, ctypes.c_uint32)(library.OrtGetApiBase()[0])(API_VERSION))


@cache
def _function(name: Api, arguments: int) -> Any:
    # Letting go of the GIL can cost milliseconds to get it back, so only the long calls do.
    prototype = ctypes.CFUNCTYPE if name in (Api.Run, Api.CreateSession) else ctypes.PYFUNCTYPE
    address = ctypes.cast(api_table(), ctypes.POINTER(WORD))[name]
    return prototype(WORD, *[ctypes.c_void_p] * arguments)(address)


def call(name: Api, *arguments: Any) -> int:
    """For a function that returns no status. Every argument is an integer or a pointer."""
    return int(_function(name, len(arguments))(*arguments))


def check(name: Api, *arguments: Any) -> None:
    if status := call(name, *arguments):
        message = ctypes.string_at(call(Api.GetErrorMessage, status)).decode(errors="replace")
        call(Api.ReleaseStatus, status)
        raise OrtError(message)


def fetch(name: Api, *arguments: Any, kind: Any = WORD) -> Any:
    """For a function whose last argument receives the result."""
    result = kind()
    check(name, *arguments, ctypes.byref(result))
    return result.value
