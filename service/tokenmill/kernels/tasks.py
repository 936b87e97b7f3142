"""How operators cut their work into tasks. The kernels compile these same functions."""

from tokenmill.kernels.formats import PAGE_TOKENS

TILE_ROWS = 6  # With 64 columns, their sums fill 24 of AVX-512's 32 registers.
# Attention sums each segment by itself, so that one long row can be shared among threads.
# Unlike the rest of this file, its length is part of the result.
SEGMENT_PAGES = 8
SEGMENT_TOKENS = SEGMENT_PAGES * PAGE_TOKENS
QUERY_BLOCK = 8 * TILE_ROWS  # Queries that read a segment while it is in the CPU's cache.

_LEAST_BAND = 4 * TILE_ROWS  # A shorter band would wait for its weights.
_TASKS_PER_THREAD = 4  # So that a thread that was interrupted holds up little.
_LEAST_SLICE = 16  # Lines: 4 kB.
_MOST_IDLE = 0.15  # The share of the threads' time that an uneven split may waste.


def ceiling(count: int, size: int) -> int:
    return (count + size - 1) // size


def band_rows(rows: int, columns: int, threads: int) -> int:
    """A matmul's task is a band of rows by one column of panels. Bands are as tall as the threads allow."""
    bands = max(1, min(rows // _LEAST_BAND, ceiling(_TASKS_PER_THREAD * threads, columns)))
    return ceiling(ceiling(rows, bands), TILE_ROWS) * TILE_ROWS


def depth_slices(tasks: int, lines: int, threads: int) -> int:
    """Where there are too few such tasks, each is also cut along the axis that is summed over."""
    slices = 1
    while idle_share(tasks * slices, threads) > _MOST_IDLE and lines // (slices + 1) >= _LEAST_SLICE:
        slices += 1
    return slices


def idle_share(tasks: int, threads: int) -> float:
    return 1 - tasks / (ceiling(tasks, threads) * threads)


def query_block(rows: int, segments: int, kv_heads: int, threads: int) -> int:
    """How many of a span's queries make one task of attention. If all do, each segment is a task."""
    if rows <= QUERY_BLOCK and segments > 1:
        return rows
    wanted = ceiling(_TASKS_PER_THREAD * threads, kv_heads)
    return min(QUERY_BLOCK, ceiling(ceiling(rows, wanted), TILE_ROWS) * TILE_ROWS)
