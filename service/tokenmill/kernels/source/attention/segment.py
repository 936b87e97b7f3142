"""Attention of up to six query rows over one segment of their sequence. Both products are the tile.

A page's weights are rounded by a scale of their own, and pages start at multiples of 64. So a query's
result depends on the tokens before it, and never on the step's other tokens or on stale slots.
"""

from typing import NamedTuple

from numba import float32, int8, int32, int64

from tokenmill.kernels.formats import FLOAT_BITS, LANES, PAGE_TOKENS
from tokenmill.kernels.source.arithmetic import LOG2_E, exp2, over_one_plus_exp2
from tokenmill.kernels.source.attention.job import Job, first_visible, nowhere, plane_at, weight_range
from tokenmill.kernels.source.attention.softmax import FAINTEST, HIDDEN, softmax_floats
from tokenmill.kernels.source.attention.write import store_cells
from tokenmill.kernels.source.language.pointers import Pointer, address, pointer, prefetch, stack
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.tile import LINE_BYTES, Panel, Prefetch, Rows, tile
from tokenmill.kernels.source.language.vectors import (
    Vector,
    between,
    fma,
    largest,
    load,
    maximum,
    splat,
    store,
    to_floats,
)
from tokenmill.kernels.tasks import SEGMENT_PAGES, TILE_ROWS

_TILE = TILE_ROWS * LANES


class _Tile(NamedTuple):
    """Some query rows, and the pages of one segment that any of them sees."""

    size: int
    starts: Pointer  # Of the keys that each row sees, counted from the first of these pages.
    ends: Pointer
    planes: Pointer  # The addresses of the pages' planes.
    pages: int
    cold: bool  # Whether they still have to come from memory.
    scores: Pointer  # `[pages, rows, 64]`, first as base-2 logarithms and then as the tile's weights.
    peaks: Pointer  # `[rows, pages]`: the largest score.
    scales: Pointer  # `[rows, pages]`: the value of a weight, in the softmax's unit.


@kernel
def attend_segment(
    job: Job, head: int, top: int, count: int, segment: int, softmaxes: Pointer, cold: bool
) -> None:
    """Fills one softmax for each row."""
    token, last_position = top // job.group, job.positions[(top + count - 1) // job.group]
    first = max(segment * SEGMENT_PAGES, first_visible(job.given, job.positions[token]) // PAGE_TOKENS)
    pages = min((segment + 1) * SEGMENT_PAGES, last_position // PAGE_TOKENS + 1) - first
    starts, ends, planes = stack(TILE_ROWS, int64), stack(TILE_ROWS, int64), stack(SEGMENT_PAGES, int64)
    for row in range(count):
        position = job.positions[(top + row) // job.group]
        starts[row] = first_visible(job.given, position) - first * PAGE_TOKENS
        ends[row] = position + 1 - first * PAGE_TOKENS
    for page in range(pages):
        planes[page] = address(plane_at(job, token, first + page, head))
    scores, peaks, scales = (
        stack(SEGMENT_PAGES * _TILE, float32),
        stack(LANES, float32),
        stack(LANES, float32),
    )
    rows, query_row = (
        _Tile(count, starts, ends, planes, pages, cold, scores, peaks, scales),
        head * job.tokens * job.group + top,
    )
    if (
        job.given.bits == 8 and not job.given.softcap
    ):  # The usual case gets a copy without the others' branches.
        _attend(job, rows, query_row, softmaxes, 8, 0.0)
    else:
        _attend(job, rows, query_row, softmaxes, job.given.bits, job.given.softcap)


@inline
def _attend(job: Job, rows: _Tile, query_row: int, softmaxes: Pointer, bits: int, softcap: float) -> None:
    _score(job, rows, query_row, bits, softcap)
    _scale_pages(job, rows, softmaxes)
    for row in range(rows.size):
        _weigh(job, rows, row, softmaxes + row * softmax_floats(job.padded), bits)
    _add_values(job, rows, softmaxes, bits)


@inline
def _score(job: Job, rows: _Tile, query_row: int, bits: int, softcap: float) -> None:
    queries = Rows(job.rounded_queries + query_row * job.lines, job.lines, rows.size)
    plane, steps = job.plane, job.query_steps + query_row
    latest_start, earliest_end = rows.starts[rows.size - 1], rows.ends[0]
    store(rows.peaks, splat(HIDDEN))
    for page in range(rows.pages):
        words, place, sums = pointer(rows.planes[page], int32), page * PAGE_TOKENS, rows.scores + page * _TILE
        keys = Panel(words + plane.keys, job.lines, bits, words + plane.key_offsets)
        if page + 1 < rows.pages:
            ahead = _ask_for(rows, page + 1, plane.key_steps, plane.keys)
        else:
            ahead = _ask_for(rows, 0, plane.values, plane.values)
        tile(queries, keys, ahead, pointer(sums, int32))
        edge = place < latest_start or place + PAGE_TOKENS > earliest_end
        key_steps, value_logs = (
            load(pointer(words, float32) + plane.key_steps),
            load(pointer(words, float32) + plane.value_logs),
        )
        for row in range(rows.size):
            score = _floats(sums + row * LANES, bits) * key_steps
            if softcap:
                score = _capped(score * steps[row], softcap * LOG2_E) + value_logs
            else:
                score = fma(score, steps[row], value_logs)
            if edge:
                score = between(rows.starts[row] - place, rows.ends[row] - place, score, HIDDEN)
            store(sums + row * LANES, score)
            rows.peaks[row * SEGMENT_PAGES + page] = largest(score)


@inline
def _scale_pages(job: Job, rows: _Tile, softmaxes: Pointer) -> None:
    """A row's largest score becomes the unit of its softmax."""
    store(rows.scales, splat(0.0))
    for row in range(rows.size):
        peaks, log = rows.peaks + row * SEGMENT_PAGES, float32(HIDDEN)
        for page in range(SEGMENT_PAGES):
            log = peaks[page] if peaks[page] > log else log
        for page in range(SEGMENT_PAGES):
            rows.scales[row * SEGMENT_PAGES + page] = peaks[page] - log
        softmaxes[row * softmax_floats(job.padded) + job.padded + LANES] = log
    store(rows.scales, exp2(maximum(load(rows.scales), FAINTEST)))


@inline
def _weigh(job: Job, rows: _Tile, row: int, softmax: Pointer, bits: int) -> None:
    """Turns one row's scores into weights. A weight includes its value's scale, and its share does not."""
    shares, start, end, units = splat(0.0), rows.starts[row], rows.ends[row], job.plane.value_units
    for page in range(rows.pages):
        scores, place = rows.scores + (page * _TILE + row * LANES), page * PAGE_TOKENS
        weight = exp2(maximum(load(scores) - rows.peaks[row * SEGMENT_PAGES + page], FAINTEST), bits == 8)
        share = weight * load(pointer(rows.planes[page], float32) + units)
        if place < start or place + PAGE_TOKENS > end:
            weight = between(start - place, end - place, weight, 0.0)
            share = between(start - place, end - place, share, 0.0)
        store_cells(scores, 0, weight, weight_range(bits), bits, 0)
        shares = fma(share, rows.scales[row * SEGMENT_PAGES + page], shares)
    store(softmax + job.padded, shares)


@inline
def _add_values(job: Job, rows: _Tile, softmaxes: Pointer, bits: int) -> None:
    sums, size, end = (
        stack(SEGMENT_PAGES * _TILE, float32),
        softmax_floats(job.padded),
        rows.ends[rows.size - 1],
    )
    for block in range(0, job.padded, LANES):
        panel = job.plane.values + block * bits // 32 * LANES
        for page in range(rows.pages):
            # Stale floats may be NaN, which even a weight of 0 would pass on, so the tile stops before them.
            lines = (
                min(PAGE_TOKENS, end - page * PAGE_TOKENS) if bits == FLOAT_BITS else PAGE_TOKENS * bits // 32
            )
            weights = Rows(pointer(rows.scores + page * _TILE, int32), LANES, rows.size)
            values = Panel(pointer(rows.planes[page], int32) + panel, lines, bits, nowhere())
            tile(
                weights,
                values,
                _ask_for(rows, min(page + 1, rows.pages - 1), panel, panel),
                pointer(sums + page * _TILE, int32),
            )
        for row in range(rows.size):
            total = splat(0.0)
            for page in range(rows.pages):
                products = _floats(sums + (page * _TILE + row * LANES), bits)
                total = fma(products, rows.scales[row * SEGMENT_PAGES + page], total)
            store(softmaxes + (row * size + block), total)


@inline
def _floats(sums: Pointer, bits: int) -> Vector:
    return load(sums) if bits == FLOAT_BITS else to_floats(load(pointer(sums, int32)))


@inline
def _capped(score: Vector, cap: float) -> Vector:
    """`cap * tanh(score / cap)`."""
    return over_one_plus_exp2(splat(2 * cap), score * (-2 * LOG2_E / cap)) - cap


@inline
def _ask_for(rows: _Tile, page: int, scales: int, panel: int) -> Prefetch:
    """A page's words from `scales` on are asked for now, and those from `panel` on by the next tile."""
    words = pointer(rows.planes[page], int32)
    if rows.cold:
        for place in range(scales, panel, 16):
            prefetch(words + place)
    return Prefetch(pointer(words + panel, int8), LINE_BYTES if rows.cold else 0)
