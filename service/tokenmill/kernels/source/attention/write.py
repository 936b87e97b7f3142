"""The first phase: each new head is normed, turned by its position, rotated and rounded by itself."""

from numba import float32, int8, int16, int32

from tokenmill.kernels.formats import FLOAT_BITS, INT8_RANGE, LANES, PAGE_TOKENS, UNSIGNED_ZERO
from tokenmill.kernels.operators import NO_NORM, RMS_NORM
from tokenmill.kernels.source.arithmetic import LOG2_E, MANTISSA_BITS, TINY, exp2, rounded, store_rotated
from tokenmill.kernels.source.attention.job import Heads, Job, plane_at
from tokenmill.kernels.source.language.instructions import ZERO
from tokenmill.kernels.source.language.pointers import Pointer, address, pointer, stack
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.vectors import (
    Vector,
    first_lane,
    largest,
    load,
    reinterpret,
    splat,
    square_root,
    store,
)
from tokenmill.kernels.source.norm import Norm, normed, statistics

RUN_TOKENS = 16  # One task's. Their keys share cache lines.
_INT16_RANGE = 4095
_SMALLEST_VALUE_LOG = -30.0  # Values smaller than this are 0 for every purpose.
_LOG_BULGE = 0.0862  # The most by which log2(1 + x) exceeds x, for x from 0 to 1.


@inline
def store_cells(cells: Pointer, place: int, v: Vector, factor: float, bits: int, zero: int) -> None:
    """`v * factor`, as cells of this width. `zero` is for 8 bits."""
    if bits == 8:
        store(pointer(cells, int8) + place, rounded(v, factor, zero))
    elif bits == 16:
        store(pointer(cells, int16) + place, rounded(v, factor, 0))
    else:
        store(pointer(cells, float32) + place, v * factor)


@kernel
def write(job: Job, task: int) -> None:
    """One cache head of one run of tokens."""
    given = job.given
    run, head = task // given.kv_heads, task % given.kv_heads
    values, cells = stack(job.padded, float32), stack(job.lines, int32)
    scale = given.scale * LOG2_E
    for token in range(job.runs[run], job.runs[run + 1]):
        position = job.positions[token]
        plane, slot = plane_at(job, token, position // PAGE_TOKENS, head), position % PAGE_TOKENS
        _write_key(job, plane, slot, cells, _round_turned(job, job.keys, token, head, values, cells, 0))
        _write_value(job, plane, slot, values, cells, _read(job, job.values, token, head, values))
        for member in range(job.group):
            row = (head * job.tokens + token) * job.group + member
            target = job.rounded_queries + row * job.lines
            step = _round_turned(job, job.queries, token, head * job.group + member, values, target, ZERO)
            job.query_steps[row] = step * scale


@kernel
def _read(job: Job, heads: Heads, token: int, head: int, values: Pointer) -> float:
    """Leaves the rotated head in `values`, and gives its largest size."""
    size, pairs = job.given.head_size, job.cosines.width
    norm = Norm(
        RMS_NORM if address(heads.gain) else NO_NORM, job.given.epsilon, heads.gain, pointer(0, float32)
    )
    source, peak = heads.first + (token * heads.stride + head * size), splat(TINY)
    found = statistics(source, size, norm)
    for place in range(0, size, LANES):
        store(values + place, normed(source, place, size, norm, found))
    if heads.turned and job.cosines.size:
        cosines, sines = (
            job.cosines.data + job.positions[token] * pairs,
            job.sines + job.positions[token] * pairs,
        )
        for pair in range(pairs):
            a, b, cosine, sine = values[pair], values[pair + pairs], cosines[pair], sines[pair]
            values[pair], values[pair + pairs] = a * cosine - b * sine, b * cosine + a * sine
    for place in range(0, size, LANES):
        peak = store_rotated(values + place, load(values + place), peak)
    return largest(peak)


@kernel
def _round_turned(
    job: Job, heads: Heads, token: int, head: int, values: Pointer, cells: Pointer, zero: int
) -> float:
    """For a query or a key. Gives the value of one unit."""
    peak, bits = _read(job, heads, token, head, values), job.given.bits
    # In 16 bits, a whole head's products must still fit in 32.
    most = INT8_RANGE if bits == 8 else int(square_root(2**31 / job.padded)) - 1
    step = 1.0 if bits == FLOAT_BITS else peak / most
    for place in range(0, job.padded, LANES):
        store_cells(cells, place, load(values + place), 1 / step, bits, zero)
    return step


@inline
def _write_key(job: Job, plane: Pointer, slot: int, cells: Pointer, step: float) -> None:
    pointer(plane, float32)[job.plane.key_steps + slot] = step
    for line in range(job.lines):
        plane[job.plane.keys + line * LANES + slot] = cells[line]
    if ZERO and job.given.bits == 8:
        total = 0
        for place in range(job.padded):
            total += pointer(cells, int8)[place]
        plane[job.plane.key_offsets + slot] = -UNSIGNED_ZERO * total


@inline
def _write_value(job: Job, plane: Pointer, slot: int, values: Pointer, cells: Pointer, peak: float) -> None:
    """A value's scale is kept as a logarithm, which attention adds to the score for free."""
    bits = job.given.bits
    log = 0.0 if bits == FLOAT_BITS else _log2_at_least(peak / (INT8_RANGE if bits == 8 else _INT16_RANGE))
    units = first_lane(exp2(splat(-log)))
    pointer(plane, float32)[job.plane.value_logs + slot] = log
    pointer(plane, float32)[job.plane.value_units + slot] = units
    per_word = 32 // bits
    shift, mask = slot % per_word * bits, (1 << bits) - 1
    for place in range(0, job.padded, LANES):
        v = load(values + place)
        line = plane + (job.plane.values + (place + slot) // per_word * LANES)
        cell = reinterpret(v) if bits == FLOAT_BITS else rounded(v, units, 0) & mask
        store(line, load(line) & ~(mask << shift) | cell << shift)


@inline
def _log2_at_least(x: float) -> float:
    """A float's bits are nearly its logarithm."""
    nearly = first_lane(reinterpret(splat(x))) / 2**MANTISSA_BITS - 127
    return float32(min(max(nearly + _LOG_BULGE, _SMALLEST_VALUE_LOG), -_SMALLEST_VALUE_LOG))
