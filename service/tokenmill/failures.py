"""Puts into one line the failures that come from the machine, which can surface in any library."""

import re

from tokenmill.machine import address_space_limit

# How Python, the loader, threads, C++, Rust and torch each say that an allocation failed.
_ALLOCATION_FAILED = re.compile(
    r"MemoryError|failed to map segment|cannot map zero-fill|can't start new thread|bad_alloc|out of memory"
    r"|(cannot|can't|unable to|failed to) (allocate|mmap)|pthread_create failed|ThreadPoolBuildError",
    re.IGNORECASE,
)


def explain(error: BaseException) -> str | None:
    """None for an error that may be a bug, whose traceback is worth seeing."""
    cause: BaseException | None = error
    while cause:  # Libraries wrap a failed import in errors of their own.
        if sign := _ALLOCATION_FAILED.search(f"{type(cause).__name__}: {cause}"):
            return f"Out of memory ({sign[0]}). {memory_advice()}"
        cause = cause.__cause__ or cause.__context__
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}."
    return None


def memory_advice() -> str:
    if limit := address_space_limit():
        return (
            f"`ulimit -v` allows only {limit >> 20} MB of address space. Raise it, or use a cgroup's limit."
        )
    return "Free some, raise this process's limits, or use a smaller model."
