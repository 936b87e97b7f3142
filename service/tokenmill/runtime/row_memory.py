"""Memory that a graph writes in place: `[key or value of each layer, row, head, position, head_size]`."""

import math
import mmap
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.session import Provider, ort
from tokenmill.store.state import ModelShape

_MAP_NORESERVE = 0x4000  # Linux's value. The mmap module names it from Python 3.13.


class RowMemory(ABC):
    """The providers differ only in how they allocate and copy."""

    device: Provider
    address: int

    def __init__(self, shape: ModelShape, rows: int, capacity: int) -> None:
        layer = shape.uniform_layer()
        self.rows, self.dtype = rows, np.dtype(layer.cache_type)
        self.shape = (2 * len(shape.layers), rows, layer.kv_heads, capacity, layer.key_size)
        self.vector_bytes = layer.key_bytes
        self.strip_bytes = capacity * self.vector_bytes  # One head of one row.
        self.row_bytes = layer.kv_heads * self.strip_bytes
        self.tensor_bytes = rows * self.row_bytes
        self.size = self.shape[0] * self.tensor_bytes

    def starts(self, row: int) -> range:
        """Where a row starts in each tensor, in bytes from the start of the cache."""
        return range(row * self.row_bytes, self.size, self.tensor_bytes)

    def bind(self, binding: ort.IOBinding, pasts: list[str], presents: list[str], rows: range) -> None:
        """The same memory as past and present makes the graph append in place, with no copy."""
        shape = (len(rows), *self.shape[2:])
        for past, present, start in zip(pasts, presents, self.starts(rows.start), strict=True):
            binding.bind_input(past, self.device, 0, self.dtype.type, shape, self.address + start)
            binding.bind_output(present, self.device, 0, self.dtype.type, shape, self.address + start)

    @abstractmethod
    def copy(self, source: int, target: int, start: int, end: int) -> None: ...

    @abstractmethod
    def release(self, row: int, length: int) -> None:
        """Clears all but a row's first `length` tokens, give or take a page."""

    @abstractmethod
    def read(self, row: int, length: int) -> list[NDArray[np.floating]]: ...


class HostMemory(RowMemory):
    """Address space for every row at full length, and real pages only where tokens are."""

    device = "cpu"

    def __init__(self, shape: ModelShape, rows: int, capacity: int) -> None:
        super().__init__(shape, rows, capacity)
        self._map = mmap.mmap(-1, self.size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        self._map.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page would make a short row cost 2 MB a head.
        self.tensors = np.frombuffer(self._map, self.dtype).reshape(self.shape)
        self.address = self.tensors.ctypes.data

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        for tensor in self.tensors:  # In one go, numpy would suspect an overlap and copy twice.
            tensor[target, :, start:end] = tensor[source, :, start:end]

    def release(self, row: int, length: int) -> None:
        if self.strip_bytes % mmap.PAGESIZE:  # Rows share pages, which therefore have to stay.
            self.tensors[:, row, :, length:] = 0
            return
        kept = -(-length * self.vector_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        for start in self.starts(row) if kept < self.strip_bytes else ():
            for strip in range(start, start + self.row_bytes, self.strip_bytes):
                self._map.madvise(mmap.MADV_DONTNEED, strip + kept, self.strip_bytes - kept)

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        return list(self.tensors[:, row, :, :length])


def whole_os_pages(shape: ModelShape, tokens: int) -> int:
    return math.ceil(tokens / os_page_tokens(shape)) * os_page_tokens(shape)


def os_page_tokens(shape: ModelShape) -> int:
    """A capacity that is a multiple of this lets one row's pages go without another's."""
    return mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, shape.uniform_layer().key_bytes)
