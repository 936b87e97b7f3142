"""Rounding, exponentials, and vectors that are only partly full."""

import math

from numba import float32

from tokenmill.kernels import formats, tasks
from tokenmill.kernels.formats import LANES
from tokenmill.kernels.source.language.pointers import Pointer, copy, stack
from tokenmill.kernels.source.language.primitives import inline, share
from tokenmill.kernels.source.language.vectors import (
    Operand,
    Vector,
    absolute,
    fma,
    hadamard,
    load,
    maximum,
    reinterpret,
    splat,
    store,
)

share(formats.blocks_in, formats.lines_in, formats.plane_of)
share(tasks.ceiling, tasks.band_rows, tasks.depth_slices, tasks.idle_share, tasks.query_block)

LOG2_E = math.log2(math.e)
TINY = 1e-30  # Stands in for a largest value of 0, which could not be divided by.
MANTISSA_BITS = 23
# Adding this rounds a float to an integer, which is then in the low bits of the sum.
_ROUNDER = 1.5 * 2**MANTISSA_BITS


@inline
def rounded(v: Vector, factor: Operand, zero: int = 0) -> Vector:
    """Integers whose low 16 bits are the nearest to `v * factor + zero`. `zero` must be even."""
    return reinterpret(fma(v, factor, _ROUNDER + zero))


@inline
def exp2(v: Vector, coarse: bool = False) -> Vector:
    """For v from -126 to 126. The relative error is 2e-7 or, if coarse, 2e-3. 0 gives exactly 1."""
    shifted = v + _ROUNDER
    x = v - (shifted - _ROUNDER)
    # Minimax fits on [-1/2, 1/2].
    if coarse:
        p = fma(x, 0.239861554, 0.702941158)
    else:
        p = fma(
            fma(fma(fma(x, 0.00132647352, 0.00967151753), x, 0.0555073377), x, 0.24022242), x, 0.693146978
        )
    return reinterpret(reinterpret(fma(p, x, 1.0)) + (reinterpret(shifted) << MANTISSA_BITS))


@inline
def over_one_plus_exp2(numerator: Vector, exponent: Vector) -> Vector:
    """The heart of both the sigmoid and tanh."""
    bounded = maximum(maximum(exponent, -100.0) * -1.0, -100.0) * -1.0
    return numerator / (exp2(bounded) + 1.0)


@inline
def load_first(p: Pointer, count: int) -> Vector:
    """Reads no more than `count` floats. The other lanes are 0."""
    spare = stack(LANES, float32)
    if count < LANES:
        store(spare, splat(0.0))
        copy(spare, p, count)
    return load(spare if count < LANES else p)


@inline
def store_first(p: Pointer, count: int, v: Vector) -> None:
    spare = stack(LANES, float32)
    store(spare if count < LANES else p, v)
    if count < LANES:
        copy(p, spare, count)


@inline
def store_rotated(p: Pointer, v: Vector, peak: Vector) -> Vector:
    """Gives the largest sizes so far."""
    rotated = hadamard(v)
    store(p, rotated)
    return maximum(absolute(rotated), peak)
