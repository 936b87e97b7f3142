"""Tells Linux which of this process's memory is hot, and which it may have back."""

import ctypes
import gc
import mmap
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

_MADV_COLLAPSE = 25  # From Linux 6.1. An older kernel refuses it, and the pages stay small.
_MAP_NORESERVE = 0x4000  # Linux's value. The mmap module names it from Python 3.13.
_HUGE_PAGE = 2 << 20
_LARGE_FILE = 256 << 20

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


@dataclass(frozen=True)
class _Mapping:
    start: int
    end: int
    mode: bytes
    name: bytes
    facts: bytes


def reserve(size: int, huge: bool) -> mmap.mmap:
    """Address space, which takes memory only where it is written. Huge pages make reading faster."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    with suppress(OSError):  # Linux can be built without huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NOHUGEPAGE)
    return memory


@contextmanager
def on_huge_pages() -> Iterator[None]:
    """For the weights that are allocated meanwhile. Every step reads them all, and gains a few percent."""
    before = _anonymous_blocks()
    yield
    for block in _anonymous_blocks() - before:
        _libc.madvise(block * _HUGE_PAGE, _HUGE_PAGE, _MADV_COLLAPSE)


def return_free_memory() -> None:
    """glibc keeps what a program frees, such as the unpacked copy of a model's weights."""
    gc.collect()
    _libc.malloc_trim(0)


def forget_mapped_weights() -> None:
    """Large mapped files leave this process's resident memory. Their pages come back on use."""
    for mapping in _mappings("smaps"):
        size, unwritten = mapping.end - mapping.start, re.search(rb"^Anonymous: +0 kB", mapping.facts, re.M)
        if mapping.name.startswith(b"/") and size >= _LARGE_FILE and unwritten:
            _libc.madvise(mapping.start, size, mmap.MADV_DONTNEED)


def _anonymous_blocks() -> set[int]:
    return {
        block
        for mapping in _mappings("maps")
        if mapping.mode == b"rw-p" and mapping.name in (b"", b"[heap]")
        for block in range(-(-mapping.start // _HUGE_PAGE), mapping.end // _HUGE_PAGE)
    }


def _mappings(listing: str) -> Iterator[_Mapping]:
    for entry in re.split(rb"\n(?=[0-9a-f]+-)", Path("/proc/self", listing).read_bytes()):
        header, _, facts = entry.partition(b"\n")
        addresses, mode, _, _, _, *name = header.split()
        start, end = (int(address, 16) for address in addresses.split(b"-"))
        yield _Mapping(start, end, mode, b" ".join(name), facts)
