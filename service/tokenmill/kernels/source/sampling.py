"""The sampler's work on whole vocabularies. Logits need not be padded, and the other arrays must be."""

import math

from numba import float32, int32, int64

from tokenmill.kernels.formats import LANES, blocks_in
from tokenmill.kernels.source.arithmetic import LOG2_E, exp2, load_first
from tokenmill.kernels.source.language.pointers import Pointer, pointer, stack
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.vectors import (
    Vector,
    between,
    fma,
    if_at_least,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
)

_FAINTEST = -115.0  # The base-2 logarithm of a weight that counts as 0, as a forbidden token's must.
_LOWEST = -3.4e38  # Every finite logit is at least this.


@kernel
def best(logits: Pointer, size: int) -> int:
    """The first of the largest. -1 if it is not finite, or if any is NaN."""
    winner, peak, zero_or_nan = -1, float32(-math.inf), splat(0.0)
    for place in range(0, size, LANES):
        v = _logits(logits, size, place)
        zero_or_nan = fma(maximum(_LOWEST, v), 0.0, zero_or_nan)
        found = largest(v)
        if found > peak:
            winner, peak = place, found
    if winner < 0 or total(zero_or_nan) != 0:
        return -1
    while logits[winner] != peak:
        winner += 1
    return winner


@kernel
def top_k(logits: Pointer, size: int, k: int, ids: Pointer, scores: Pointer) -> int:
    """Lists the k best tokens and those that tie with them, in the order of their ids. Says how many."""
    blocks = blocks_in(size)
    peaks = stack(blocks + LANES, float32)
    for block in range(blocks):
        peaks[block] = largest(_logits(logits, size, block * LANES))
    # At least k tokens reach the k-th largest of the blocks' peaks, and few more do.
    floor, count = _threshold(peaks, blocks, k, False), 0
    for block in range(blocks):
        if peaks[block] >= floor:
            for token in range(block * LANES, min(size, (block + 1) * LANES)):
                ids[count], scores[count] = token, logits[token]
                count += logits[token] >= floor
    return _keep(ids, scores, count, _threshold(scores, count, k, False))


@kernel
def weigh(logits: Pointer, size: int, peak: float, temperature: float, weights: Pointer) -> float:
    """Probabilities, relative to that of a logit of `peak`. Gives their sum."""
    sums = splat(0.0)
    for place in range(0, size, LANES):
        log = (_logits(logits, size, place) - peak) * (LOG2_E / temperature)
        v = if_at_least(log, _FAINTEST, exp2(maximum(log, _FAINTEST)))
        store(weights + place, v)
        sums = sums + v
    return total(sums)


@kernel
def top_p(ids: Pointer, weights: Pointer, count: int, whole: float, share: float, least: float) -> int:
    """Keeps the fewest tokens that weigh this share of the whole, and of them those that weigh `least`."""
    if share < 1:
        # Tokens lighter than this cannot add up to what is cut off.
        count = _keep(ids, weights, count, min(1.0, 0.5 * (1 - share) * whole / count))
        least = max(least, _threshold(weights, count, max(share * whole, 1e-30), True))
    return _keep(ids, weights, count, least)


@kernel
def draw(weights: Pointer, count: int, point: float) -> int:
    """The index at which the running total passes this share of the sum. Never one that weighs 0."""
    blocks, whole = blocks_in(count), 0.0
    totals = stack(blocks, float32)
    for block in range(blocks):
        totals[block] = total(between(0, count - block * LANES, load(weights + block * LANES), 0.0))
        whole += totals[block]
    block, rest = _passing(totals, blocks, point * whole)
    return block * LANES + _passing(weights + block * LANES, min(LANES, count - block * LANES), rest)[0]


@kernel
def _passing(weights: Pointer, count: int, target: float) -> tuple[int, float]:
    """Also gives how far into that weight the target lies."""
    found, rest = 0, target
    for index in range(count):
        if weights[index] > 0:
            found, rest = index, target
            target -= weights[index]
            if target < 0:
                break
    return found, rest


@inline
def _logits(logits: Pointer, size: int, place: int) -> Vector:
    v = load_first(logits + place, size - place)
    return v if size - place >= LANES else between(0, size - place, v, -math.inf)


@kernel
def _keep(ids: Pointer, values: Pointer, count: int, floor: float) -> int:
    kept = 0
    for place in range(0, count, LANES):
        if largest(between(0, count - place, load(values + place), -math.inf)) >= floor:
            for index in range(place, min(count, place + LANES)):
                ids[kept], values[kept] = ids[index], values[index]
                kept += values[kept] >= floor
    return kept


@kernel
def _threshold(values: Pointer, count: int, wanted: float, weighted: bool) -> float:
    """The highest floor that leaves this many values, or this much of their sum. Found bit by bit."""
    bits = stack(1, int32)
    floor, found = pointer(bits, float32), int64(-(2**31))
    store(values + count, splat(-math.inf))
    for bit in range(31, -1, -1):
        trial = found + (1 << bit)
        bits[0] = trial if trial >= 0 else trial ^ 0x7FFFFFFF  # The floats, in the order of the integers.
        sums = splat(0.0)
        for place in range(0, count, LANES):
            v = load(values + place)
            sums = sums + if_at_least(v, floor[0], v if weighted else splat(1.0))
        if total(sums) >= wanted:
            found = trial
    bits[0] = found if found >= 0 else found ^ 0x7FFFFFFF
    return floor[0] if floor[0] > _LOWEST else float32(_LOWEST)
