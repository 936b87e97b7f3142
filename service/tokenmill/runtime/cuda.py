"""The cache on a GPU, where every row is real memory at full length."""

from typing import Any
from weakref import finalize

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import ModelFolderError, TokenmillError
from tokenmill.runtime.row_memory import HostMemory, RowMemory
from tokenmill.runtime.runner import RunnerConfig
from tokenmill.runtime.session import INSTALL_CUDA
from tokenmill.store.state import ModelShape

_USUAL_SHARE = 0.6  # Of the memory that the weights leave. Activations and other models need the rest.


def open_memory(config: RunnerConfig, capacity: int, least_capacity: int) -> RowMemory:
    """On a GPU it may have fewer rows than were asked for or, if not even one fits, shorter ones."""
    shape = config.shape
    if config.provider == "cpu":
        return HostMemory(shape, config.rows, capacity)
    tokens = (config.device_bytes or int(free_device_bytes() * _USUAL_SHARE)) // shape.token_bytes
    if tokens < least_capacity:
        raise ModelFolderError(f"The GPU has room for a cache of only {tokens} tokens. See --kv-cache-mb.")
    capacity = min(capacity, tokens)
    return DeviceMemory(shape, min(config.rows, tokens // capacity), capacity)


def free_device_bytes() -> int:
    return int(_call("cudaMemGetInfo")[0])


class DeviceMemory(RowMemory):
    device = "cuda"

    def __init__(self, shape: ModelShape, rows: int, capacity: int) -> None:
        super().__init__(shape, rows, capacity)
        self.address = int(_call("cudaMalloc", self.size)[0])
        finalize(self, _call, "cudaFree", self.address).atexit = False
        _call("cudaMemset", self.address, 0, self.size)
        _call("cudaDeviceSynchronize")

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        first, width = self.address + start * self.vector_bytes, (end - start) * self.vector_bytes
        for read, written in zip(self.starts(source), self.starts(target), strict=True):
            self._copy_heads(first + written, self.strip_bytes, first + read, width)
        _call("cudaDeviceSynchronize")  # ONNX Runtime's stream does not wait for this one.

    def release(self, row: int, length: int) -> None:
        if not length:  # A row whose request failed may hold NaNs, which no mask would hide.
            for start in self.starts(row):
                _call("cudaMemset", self.address + start, 0, self.row_bytes)
            _call("cudaDeviceSynchronize")

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        tensors = [np.empty((self.shape[2], length, self.shape[4]), self.dtype) for _ in self.starts(row)]
        for tensor, start in zip(tensors, self.starts(row), strict=True):
            self._copy_heads(tensor.ctypes.data, tensor.strides[0], self.address + start, tensor.strides[0])
        return tensors

    def _copy_heads(self, target: int, target_pitch: int, source: int, width: int) -> None:
        by_address = _runtime().cudaMemcpyKind.cudaMemcpyDefault
        _call(
            "cudaMemcpy2D", target, target_pitch, source, self.strip_bytes, width, self.shape[2], by_address
        )


def _runtime() -> Any:
    try:
        from cuda.bindings import runtime
    except ImportError:
        raise TokenmillError(f"CUDA needs NVIDIA's cuda-bindings. {INSTALL_CUDA}.") from None
    return runtime


def _call(function: str, *arguments: object) -> list[Any]:
    try:
        status, *results = getattr(_runtime(), function)(*arguments)
    except RuntimeError as error:  # The driver's library is missing.
        status, results = error, []
    if status:
        raise TokenmillError(
            f"CUDA's {function} failed: {status!r}. Check nvidia-smi, or use --provider cpu."
        )
    return list(results)
