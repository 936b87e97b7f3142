"""Multiplies a band of rows by a column of the matrix, and finishes each result while it is in registers."""

import math

from numba import float32, int8, int32

from tokenmill.kernels.formats import FLOAT_BITS, LANES
from tokenmill.kernels.operators import NO_ACTIVATION, SILU
from tokenmill.kernels.source.arithmetic import LOG2_E, load_first, over_one_plus_exp2, store_first
from tokenmill.kernels.source.language.pointers import CACHE_LINE, Pointer, address, pointer, stack
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.tile import LINE_BYTES, Panel, Prefetch, Rows, tile
from tokenmill.kernels.source.language.vectors import Vector, fma, load, store, to_floats
from tokenmill.kernels.source.linear.job import NO_ROW, Job
from tokenmill.kernels.tasks import TILE_ROWS, ceiling

_TILE = TILE_ROWS * LANES
_LEAD = 4096  # Bytes that a stream of weights is asked for ahead of its use.
_GELU = -2 * math.sqrt(2 / math.pi) * LOG2_E  # The tanh form of GELU is a sigmoid of a cubic.


@kernel
def multiply(job: Job, task: int) -> None:
    band, column = job.bands + task // job.matrices.columns * 3, task % job.matrices.columns
    parts, first, end = 1 + job.given.gated, band[1], band[2]
    panel = (band[0] * job.matrices.columns + column) * parts
    sums, tiles = stack(2 * _TILE, int32), ceiling(end - first, TILE_ROWS)
    for index in range(tiles):
        top = first + index * TILE_ROWS
        count = min(TILE_ROWS, end - top)
        for part in range(parts):
            if job.given.bits == FLOAT_BITS:
                _float_tile(
                    job,
                    top,
                    count,
                    panel + part,
                    _ahead(job, panel + part, index, tiles),
                    sums + part * _TILE,
                )
            elif job.slices == 1:
                ahead = _ahead(job, panel + part, index, tiles)
                _tile(job, top, count, panel + part, 0, job.matrices.lines, ahead, sums + part * _TILE)
            else:
                _add_slices(job, top, count, column * parts + part, sums + part * _TILE)
        _finish(job, top, count, panel, column, sums)


@kernel
def multiply_slice(job: Job, task: int) -> None:
    """The same, over a part of the axis that is summed over. It leaves integer sums."""
    whole, part_of_depth, lines = task // job.slices, task % job.slices, job.matrices.lines
    band, column = job.bands + whole // job.matrices.columns * 3, whole % job.matrices.columns
    start, end = (
        lines // 2 * part_of_depth // job.slices * 2,
        lines // 2 * (part_of_depth + 1) // job.slices * 2,
    )
    parts = 1 + job.given.gated
    for part in range(parts):
        panel = (band[0] * job.matrices.columns + column) * parts + part
        ahead = Prefetch(
            pointer(job.matrices.panels + (panel * lines + start) * LANES, int8) + _LEAD, LINE_BYTES
        )
        for top in range(band[1], band[2], TILE_ROWS):
            sums = _partial_sums(job, top, column * parts + part) + part_of_depth * _slice_words(job)
            _tile(job, top, min(TILE_ROWS, band[2] - top), panel, start, end, ahead, sums)


@inline
def _ahead(job: Job, panel: int, index: int, tiles: int) -> Prefetch:
    """A band's first tile streams the panel in. The others start on the next, to keep memory busy."""
    size = job.matrices.lines * LINE_BYTES
    this = pointer(job.matrices.panels, int8) + panel * size
    if index == 0:
        return Prefetch(this + _LEAD, LINE_BYTES)
    pace = min(CACHE_LINE, ceiling(LINE_BYTES, tiles - 1))
    return Prefetch(this + ((1 + job.given.gated) * size + (index - 1) * pace * job.matrices.lines), pace)


@inline
def _tile(
    job: Job, top: int, count: int, panel: int, start: int, end: int, ahead: Prefetch, sums: Pointer
) -> None:
    """Over the panel's lines from `start` up to `end`."""
    matrices, rows = job.matrices, job.rows
    left = Rows(
        rows.words + (top * rows.stride + start * (2 if job.given.bits == 4 else 1)), rows.stride, count
    )
    offsets = matrices.offsets + panel * LANES if start == 0 else pointer(0, int32)
    right = Panel(
        matrices.panels + (panel * matrices.lines + start) * LANES, end - start, job.given.bits, offsets
    )
    tile(left, right, ahead, sums)


@kernel
def _float_tile(job: Job, top: int, count: int, panel: int, ahead: Prefetch, sums: Pointer) -> None:
    """Block by block. One long running sum would round away more than the gate for fp32 allows."""
    totals, block = pointer(sums, float32), stack(_TILE, float32)
    for start in range(0, job.matrices.lines, LANES):
        further = Prefetch(ahead.start + start * ahead.pace, ahead.pace)
        _tile(
            job, top, count, panel, start, start + LANES, further, pointer(block if start else totals, int32)
        )
        for place in range(0, count * LANES if start else 0, LANES):
            store(totals + place, load(totals + place) + load(block + place))


@inline
def _slice_words(job: Job) -> int:
    return job.matrices.columns * (1 + job.given.gated) * job.rows.size * LANES


@inline
def _partial_sums(job: Job, row: int, panel: int) -> Pointer:
    return job.partial_sums + (panel * job.rows.size + row) * LANES


@kernel
def _add_slices(job: Job, top: int, count: int, panel: int, sums: Pointer) -> None:
    for row in range(count):
        partial = _partial_sums(job, top + row, panel)
        v = load(partial)
        for index in range(1, job.slices):
            v = v + load(partial + index * _slice_words(job))
        store(sums + row * LANES, v)


@inline
def _finish(job: Job, top: int, count: int, panel: int, column: int, sums: Pointer) -> None:
    activation, gated, outputs = job.given.activation, job.given.gated, job.given.output_size
    residual, out, results, width = job.residual, job.out, job.rows.results, outputs - column * LANES
    for row in range(count):
        v = _product(job, top + row, panel, sums + row * LANES)
        if activation != NO_ACTIVATION:
            v = _activate(v, activation)
        if gated:
            v = v * _product(job, top + row, panel + 1, sums + (_TILE + row * LANES))
        place = results[top + row] * outputs + column * LANES
        if address(residual):
            v = v + load_first(residual + place, width)
        store_first(out + place, width, v)


@inline
def _product(job: Job, row: int, panel: int, sums: Pointer) -> Vector:
    """One row's sums as floats, with the bias."""
    matrices, error_row = job.matrices, job.rows.error_rows[row]
    if job.given.bits == FLOAT_BITS:
        v = load(pointer(sums, float32))
    else:
        v = to_floats(load(sums)) * job.rows.steps[row]
    if error_row != NO_ROW:
        _tile(job, error_row, 1, panel, 0, matrices.lines, Prefetch(pointer(sums, int8), 0), sums)
        v = fma(to_floats(load(sums)), job.rows.steps[error_row], v)
    v = v * load(matrices.scales + panel * LANES)
    return v + load(matrices.bias + panel * LANES) if address(matrices.bias) else v


@inline
def _activate(v: Vector, kind: int) -> Vector:
    return over_one_plus_exp2(v, v * -LOG2_E if kind == SILU else v * fma(v * v, 0.044715 * _GELU, _GELU))
