"""The part of a Decoder that is the same wherever the cache is one block of memory."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.cache import CacheMemory


class InPlaceDecoder:
    _cache: CacheMemory

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        self._cache.copy(source, target, start, end)

    def truncate(self, row: int, length: int) -> None:
        self._cache.release(row, length)

    def read(self, row: int, length: int) -> Sequence[NDArray[np.floating]]:
        return self._cache.read(row, length)
