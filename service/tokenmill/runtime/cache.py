"""Cache memory: address space for every row at full length, and real pages only where tokens are."""

import math
import mmap

import numpy as np

from tokenmill.store.manifest import Geometry

_MAP_NORESERVE = 0x4000  # Linux's value. The mmap module names it from Python 3.13.


class CacheMemory:
    def __init__(self, geometry: Geometry, rows: int, capacity: int) -> None:
        """Holds `tensors`, shaped `[key or value of each layer, row, head, position, head_size]`."""
        self._vector_bytes = geometry.head_size * 4
        # Each head's strip starts on a page, so that one row's pages can go without another's.
        step = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, self._vector_bytes)
        shape = (
            2 * geometry.layers,
            rows,
            geometry.kv_heads,
            -(-capacity // step) * step,
            geometry.head_size,
        )
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        self._map = mmap.mmap(-1, math.prod(shape) * 4, flags=flags)
        self._map.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page would make a short row cost 2 MB a head.
        self.tensors = np.frombuffer(self._map, np.float32).reshape(shape)

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        for tensor in self.tensors:  # Over all tensors at once, numpy would suspect overlap and copy twice.
            tensor[target, :, start:end] = tensor[source, :, start:end]

    def release(self, row: int, length: int) -> None:
        """Returns the pages past a row's first `length` tokens to the system."""
        tensor_bytes, row_bytes, strip_bytes = self.tensors.strides[:3]
        kept = -(-length * self._vector_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        for first_strip in range(row * row_bytes, len(self._map), tensor_bytes):
            for strip in range(first_strip, first_strip + row_bytes, strip_bytes):
                self._map.madvise(mmap.MADV_DONTNEED, strip + kept, strip_bytes - kept)
