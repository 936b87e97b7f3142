"""RMS and layer norms, for the other operators and as the Norm operator."""

from typing import NamedTuple

from numba import float32

from tokenmill.kernels.formats import LANES
from tokenmill.kernels.operators import LAYER_NORM, NO_NORM, WIDEST_ROW, NormAttributes
from tokenmill.kernels.source.arithmetic import load_first, store_first
from tokenmill.kernels.source.context import (
    OK,
    Context,
    absent_or_sized,
    failure,
    for_each,
    input_of,
    output_of,
)
from tokenmill.kernels.source.language.pointers import Pointer, address, c_string
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.records import by_reference, record_at
from tokenmill.kernels.source.language.vectors import (
    Vector,
    between,
    fma,
    splat,
    square_root,
    total,
)

PARALLEL_FROM = 32_000  # Values in all rows. Fewer take about as long as waking the threads.


class Norm(NamedTuple):
    kind: int
    epsilon: float
    gain: Pointer  # Either may be left out.
    shift: Pointer


@inline
def statistics(row: Pointer, width: int, norm: Norm) -> tuple[float, float]:
    """What the norm takes off each value, and then multiplies it by."""
    if norm.kind == NO_NORM:
        return 0.0, 1.0
    mean, sums, squares = 0.0, splat(0.0), splat(0.0)
    if norm.kind == LAYER_NORM:
        for place in range(0, width, LANES):
            sums = sums + load_first(row + place, width - place)
        mean = total(sums) / width
    for place in range(0, width, LANES):
        v = _centred(row, place, width, mean)
        squares = fma(v, v, squares)
    return mean, 1 / square_root(total(squares) / width + norm.epsilon)


@inline
def normed(row: Pointer, place: int, width: int, norm: Norm, found: tuple[float, float]) -> Vector:
    """One block of the row, padded with zeros. `found` is from `statistics`."""
    v = _centred(row, place, width, found[0])
    if norm.kind != NO_NORM:
        v = v * found[1]
        if address(norm.gain):
            v = v * load_first(norm.gain + place, width - place)
        if address(norm.shift):
            v = v + load_first(norm.shift + place, width - place)
    return v


@inline
def _centred(row: Pointer, place: int, width: int, mean: float) -> Vector:
    v = load_first(row + place, width - place)
    return between(0, width - place, v - mean, 0.0) if mean else v


class _Job(NamedTuple):
    x: Pointer
    residual: Pointer
    out: Pointer
    width: int
    norm: Norm


@kernel
def _norm_row(job: _Job, row: int) -> None:
    start = row * job.width
    found = statistics(job.x + start, job.width, job.norm)
    for place in range(0, job.width, LANES):
        v = normed(job.x + start, place, job.width, job.norm, found)
        if address(job.residual):
            v = v + load_first(job.residual + (start + place), job.width - place)
        store_first(job.out + (start + place), job.width - place, v)


@kernel
def norm_operator(context: Context) -> int:
    given = record_at(context.attributes, NormAttributes)
    x, residual = input_of(context, 0, float32), input_of(context, 3, float32)
    gain, shift = input_of(context, 1, float32), input_of(context, 2, float32)
    fits = absent_or_sized(gain, x.width) and absent_or_sized(shift, x.width)
    if not (fits and x.rank and 0 < x.width <= WIDEST_ROW and absent_or_sized(residual, x.size)):
        return failure(context, c_string("The gain, shift or residual does not fit the input."))
    out, status = output_of(context, x.shape, x.rank - 1, x.width)
    if status == OK:
        job = _Job(
            x.data, residual.data, out, x.width, Norm(given.norm, given.epsilon, gain.data, shift.data)
        )
        for_each(context, _norm_row, by_reference(job), x.size // x.width, x.size >= PARALLEL_FROM)
    return status
