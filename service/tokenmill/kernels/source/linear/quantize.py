"""Turns activations into rows for the tile. Each has a scale of its own, so no token changes another."""

from numba import float32, int8, int32

from tokenmill.kernels.formats import FLOAT_BITS, INT8_RANGE, LANES, blocks_in
from tokenmill.kernels.source.arithmetic import TINY, rounded, store_rotated
from tokenmill.kernels.source.language.instructions import ZERO
from tokenmill.kernels.source.language.pointers import Pointer, pointer, stack
from tokenmill.kernels.source.language.primitives import kernel
from tokenmill.kernels.source.language.vectors import (
    absolute,
    fma,
    largest,
    load,
    maximum,
    splat,
    store,
    to_floats,
    total,
)
from tokenmill.kernels.source.linear.job import NO_ROW, Job
from tokenmill.kernels.source.norm import normed, statistics


@kernel
def quantize_row(job: Job, row: int) -> None:
    width, norm, floats = job.width, job.norm, job.given.bits == FLOAT_BITS
    source = job.x + job.rows.results[row] // job.results_per_input * width
    values, found, peak = (
        stack(blocks_in(width) * LANES, float32),
        statistics(source, width, norm),
        splat(TINY),
    )
    for place in range(0, width, LANES):
        v = normed(source, place, width, norm, found)
        if floats:
            store(pointer(job.rows.words + (row * job.rows.stride + place), float32), v)
        else:
            peak = store_rotated(values + place, v, peak)
    if not floats:
        _round(job, row, values, largest(peak))
    if job.rows.error_rows[row] != NO_ROW:
        _round(job, job.rows.error_rows[row], values, _keep_errors(job, row, values))


@kernel
def _round(job: Job, row: int, values: Pointer, peak: float) -> None:
    cells, zero_or_nan = pointer(job.rows.words + row * job.rows.stride, int8), splat(0.0)
    for place in range(0, job.width, LANES):
        v = load(values + place)
        store(cells + place, rounded(v, INT8_RANGE / peak, ZERO))
        zero_or_nan = fma(v, 0.0, zero_or_nan)
    job.rows.steps[row] = peak / INT8_RANGE + total(zero_or_nan)  # Rounding must not hide a NaN.


@kernel
def _keep_errors(job: Job, row: int, values: Pointer) -> float:
    """Leaves in `values` what rounding lost. Gives its largest size."""
    cells, peak = pointer(job.rows.words + row * job.rows.stride, int8), splat(TINY)
    integers = stack(LANES, int32)
    for place in range(0, job.width, LANES):
        for lane in range(LANES):
            integers[lane] = int8(cells[place + lane] - ZERO)
        error = fma(to_floats(load(integers)), -job.rows.steps[row], load(values + place))
        peak = maximum(absolute(error), peak)
        store(values + place, error)
    return largest(peak)
