"""The compiled sampler, as Python calls it. Logits are contiguous float32."""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels.formats import LANES
from tokenmill.kernels.library import library

Floats = NDArray[np.float32]
Ids = NDArray[np.int32]

_INT, _REAL, _ARRAY = ctypes.c_int64, ctypes.c_double, ctypes.c_void_p
_SIGNATURES = {
    "best": (_INT, _ARRAY, _INT),
    "top_k": (_INT, _ARRAY, _INT, _INT, _ARRAY, _ARRAY),
    "weigh": (_REAL, _ARRAY, _INT, _REAL, _REAL, _ARRAY),
    "top_p": (_INT, _ARRAY, _ARRAY, _INT, _REAL, _REAL, _REAL),
    "draw": (_INT, _ARRAY, _INT, _REAL),
}


@cache
def _function(name: str) -> Any:
    # They keep the GIL: each takes microseconds, and getting it back can take milliseconds.
    return ctypes.PYFUNCTYPE(*_SIGNATURES[name])(library().address_of(name))


def _address(array: Any) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array))  # It refuses an array that has gaps.


def best(logits: Floats) -> int:
    """The first of the largest. -1 if it is not finite, or if any is NaN."""
    assert logits.dtype == np.float32
    return int(_function("best")(_address(logits), len(logits)))


class Candidates:
    """The tokens that are still in the running, in the order of their ids. Their scores become weights."""

    def __init__(self, logits: Floats, top_k: int = 0) -> None:
        """Those that tie with the k-th best stay too. 0 keeps every token."""
        assert logits.dtype == np.float32
        self._count, self._all = len(logits), not 0 < top_k < len(logits)
        self._ids, self._values = np.empty(self._count, np.int32), np.empty(self._count + LANES, np.float32)
        self._scores = logits if self._all else self._values
        if not self._all:
            outputs = _address(self._ids), _address(self._values)
            self._count = _function("top_k")(_address(logits), self._count, top_k, *outputs)

    @property
    def ids(self) -> Ids:
        return np.arange(self._count, dtype=np.int32) if self._all else self._ids[: self._count]

    @property
    def weights(self) -> Floats:
        return self._values[: self._count]

    def weigh(self, peak: float, temperature: float) -> float:
        """Relative to the largest logit, `peak`. Gives the sum."""
        scores, weights = _address(self._scores), _address(self._values)
        return float(_function("weigh")(scores, self._count, peak, temperature, weights))

    def keep_likely(self, whole: float, top_p: float, min_p: float) -> None:
        """`whole` is what `weigh` gave. The token that crosses top-p stays."""
        if self._all:
            self._ids, self._all = self.ids, False
        lists = _address(self._ids), _address(self._values)
        self._count = _function("top_p")(*lists, self._count, whole, top_p, min_p)

    def draw(self, point: float) -> int:
        """The token at which the running total of the weights passes this share of their sum."""
        index: int = _function("draw")(_address(self._values), self._count, point)
        return index if self._all else int(self._ids[index])
