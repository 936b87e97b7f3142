"""Puts weights on huge pages. Every step reads all of them, and small pages cost it a few percent."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_MADV_COLLAPSE = 25  # From Linux 6.1. An older kernel refuses it, and the pages stay small.
_HUGE_PAGE = 2 << 20


@contextmanager
def on_huge_pages() -> Iterator[None]:
    """For whatever is allocated meanwhile. ONNX Runtime's Python API has no allocator to hand it."""
    before = _anonymous_blocks()
    yield
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    for block in _anonymous_blocks() - before:
        madvise(block * _HUGE_PAGE, _HUGE_PAGE, _MADV_COLLAPSE)


def _anonymous_blocks() -> set[int]:
    blocks: set[int] = set()
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, mode, _, _, _, *name = line.split()
        if mode == b"rw-p" and name in ([], [b"[heap]"]):
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            blocks.update(range(-(-start // _HUGE_PAGE), end // _HUGE_PAGE))
    return blocks
