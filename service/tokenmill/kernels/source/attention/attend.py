"""The second phase: blocks of query rows attend to their sequence, one segment after another."""

from typing import NamedTuple

from numba import float32

from tokenmill.kernels.source.attention.job import Job, first_visible
from tokenmill.kernels.source.attention.segment import attend_segment
from tokenmill.kernels.source.attention.softmax import clear, finish, merge, softmax_floats
from tokenmill.kernels.source.language.pointers import Pointer, stack
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.tasks import QUERY_BLOCK, SEGMENT_TOKENS, TILE_ROWS

BLOCK_FIELDS = 4
WHOLE = -1


class Blocks(NamedTuple):
    """Each block is a first query row, a number of rows, a segment, and a place among the softmaxes.

    A block with the segment WHOLE takes all of its segments and finishes its rows. Any other takes
    one segment, and leaves its softmaxes for `merge_blocks`.
    """

    job: Job
    blocks: Pointer
    size: int
    softmaxes: Pointer  # `[kv_heads, places]`
    places: int


@inline
def segments_of(job: Job, top: int, count: int) -> tuple[int, int]:
    """The first that these query rows see, and the one after the last."""
    start = first_visible(job.given, job.positions[top // job.group])
    return start // SEGMENT_TOKENS, job.positions[(top + count - 1) // job.group] // SEGMENT_TOKENS + 1


@kernel
def attend(work: Blocks, task: int) -> None:
    # Neighbouring tasks go to one thread, and those of one head read the same pages.
    job, head, block = work.job, task // work.size, work.blocks + task % work.size * BLOCK_FIELDS
    first, count, size = block[0], block[1], softmax_floats(job.padded)
    softmaxes, more = stack(QUERY_BLOCK * size, float32), stack(TILE_ROWS * size, float32)
    if block[2] != WHOLE:
        kept = work.softmaxes + (head * work.places + block[3]) * size
        for row in range(0, count, TILE_ROWS):
            attend_segment(
                job, head, first + row, min(TILE_ROWS, count - row), block[2], kept + row * size, row == 0
            )
        return
    for row in range(count):
        clear(softmaxes + row * size, job.padded)
    start, end = segments_of(job, first, count)
    for segment in range(start, end):
        for top in range(0, count, TILE_ROWS):
            rows = min(TILE_ROWS, count - top)
            attend_segment(job, head, first + top, rows, segment, more, top == 0)
            for row in range(rows):
                merge(softmaxes + (top + row) * size, more + row * size, job.padded)
    for row in range(count):
        finish(job, softmaxes + row * size, head, first + row)


@kernel
def merge_blocks(work: Blocks, task: int) -> None:
    """The task of a span's first segment finishes that span."""
    job, head, block = work.job, task // work.size, work.blocks + task % work.size * BLOCK_FIELDS
    first, count, size = block[0], block[1], softmax_floats(job.padded)
    start, end = segments_of(job, first, count)
    for row in range(count if block[2] == start else 0):
        softmax = work.softmaxes + (head * work.places + block[3] + row) * size
        for later in range(1, end - start):
            merge(softmax, softmax + later * count * size, job.padded)
        finish(job, softmax, head, first + row)
