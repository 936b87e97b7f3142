"""A graph with our own operators, run on NumPy arrays without a copy."""

import ctypes
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any
from weakref import finalize

import numpy as np

from tokenmill.kernels.c_api import Api
from tokenmill.kernels.library import library
from tokenmill.kernels.operators import FLOAT, INT32, INT64
from tokenmill.kernels.targets import Target
from tokenmill.runtime.native.api import WORD, OrtError, call, check, fetch
from tokenmill.runtime.native.custom_operators import operator_domain
from tokenmill.runtime.session import Threads, load_error
from tokenmill.runtime.weights import data_files, read_weights

_TYPES = {np.dtype(np.float32): FLOAT, np.dtype(np.int32): INT32, np.dtype(np.int64): INT64}
_BASIC = 1
_FATAL = 4  # A log level. Errors are raised, and need not be logged as well.


@cache
def _environment() -> int:
    return int(fetch(Api.CreateEnv, _FATAL, b"tokenmill"))


@cache
def _host_memory() -> int:
    return int(fetch(Api.CreateCpuMemoryInfo, 0, 0))


class Tensor:
    """ONNX Runtime's view of a contiguous array. It sees what is written to the array later."""

    def __init__(self, array: np.ndarray) -> None:
        assert array.flags.c_contiguous
        self.array, shape = array, (ctypes.c_int64 * array.ndim)(*array.shape)
        description = (array.ctypes.data, array.nbytes, shape, array.ndim, _TYPES[array.dtype])
        self.handle: int = fetch(Api.CreateTensorWithDataAsOrtValue, _host_memory(), *description)
        finalize(self, call, Api.ReleaseValue, self.handle).atexit = False


class NativeSession:
    def __init__(
        self, graph: Path, threads: Threads, target: Target | None = None, profile: Path | None = None
    ) -> None:
        """`profile` starts the name of a file that gets each node's times when the session closes."""
        weights = {name: read_weights(path) for name, path in data_files(graph).items()}
        options = fetch(Api.CreateSessionOptions)
        try:
            _configure(options, threads, weights)
            check(Api.AddCustomOpDomain, options, operator_domain(library(target), threads.count))
            if profile:
                check(Api.EnableProfiling, options, os.fsencode(profile))
            self._handle = fetch(Api.CreateSession, _environment(), os.fsencode(graph), options)
        except OrtError as error:
            raise load_error(graph, error) from error
        finally:
            call(Api.ReleaseSessionOptions, options)
        finalize(self, _close, self._handle, weights).atexit = False

    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """The outputs must have the shapes that the graph gives them."""
        given, wanted = ((WORD * len(side))(*[t.handle for t in side.values()]) for side in (inputs, outputs))
        names = _names(*inputs), _names(*outputs)
        check(Api.Run, self._handle, None, names[0], given, len(inputs), names[1], len(outputs), wanted)


def _configure(options: int, threads: Threads, weights: Mapping[str, np.ndarray]) -> None:
    check(Api.SetIntraOpNumThreads, options, threads.count)
    check(Api.SetSessionLogSeverityLevel, options, _FATAL)
    check(Api.SetSessionGraphOptimizationLevel, options, _BASIC)  # Higher levels change the arithmetic.
    check(Api.DisableMemPattern, options)  # It keeps a plan for each shape of input.
    entries = {**threads.settings, "session.use_external_initializer_file_buffers_directly": "1"}
    for key, value in entries.items():
        check(Api.AddSessionConfigEntry, options, key.encode(), value.encode())
    for name, data in weights.items():
        file = (_names(name), (WORD * 1)(data.ctypes.data), (WORD * 1)(data.nbytes))
        check(Api.AddExternalInitializersFromFilesInMemory, options, *file, 1)


@cache
def _names(*names: str) -> Any:
    return (ctypes.c_char_p * len(names))(*map(os.fsencode, names))


def _close(handle: int, weights: object) -> None:
    """The session borrows `weights`, so they are held until here."""
    call(Api.ReleaseSession, handle)
