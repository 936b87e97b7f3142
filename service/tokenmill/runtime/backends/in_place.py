"""The part of a runner that is the same wherever the cache is one block of memory."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.row_memory import RowMemory


class InPlaceRunner:
    _memory: RowMemory

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        self._memory.copy(source, target, start, end)

    def truncate(self, row: int, length: int) -> None:
        self._memory.release(row, length)

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        return self._memory.read(row, length)
