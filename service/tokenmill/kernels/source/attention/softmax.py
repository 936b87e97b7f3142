"""A query's softmax over some of its keys, in a form that can take in more.

It is the weighted sum of the values, then the sum of the weights in 64 lanes, then the base-2 logarithm
of the unit that both are in.
"""

from numba import float32

from tokenmill.kernels.formats import LANES
from tokenmill.kernels.source.arithmetic import LOG2_E, exp2, store_first
from tokenmill.kernels.source.attention.job import Job, weight_range
from tokenmill.kernels.source.language.pointers import Pointer, address
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.vectors import (
    first_lane,
    fma,
    hadamard,
    load,
    splat,
    store,
    total,
)

HIDDEN = -1e30  # The score of a key that the query may not see.
FAINTEST = -60.0  # The logarithm of a weight that counts for nothing. Lower ones would make slow denormals.


@inline
def softmax_floats(padded: int) -> int:
    return padded + LANES + 16  # The logarithm gets a whole cache line, to keep the rest aligned.


@inline
def clear(softmax: Pointer, padded: int) -> None:
    for place in range(0, padded + LANES, LANES):
        store(softmax + place, splat(0.0))
    softmax[padded + LANES] = HIDDEN


@kernel
def merge(softmax: Pointer, more: Pointer, padded: int) -> None:
    """A query's segments are always merged from the first to the last, whichever threads summed them."""
    log, other_log = softmax[padded + LANES], more[padded + LANES]
    lower, higher = (softmax, more) if log < other_log else (more, softmax)
    factor = exp2(splat(max(-abs(log - other_log), FAINTEST)))
    for place in range(0, padded + LANES, LANES):
        store(softmax + place, fma(load(lower + place), factor, load(higher + place)))
    softmax[padded + LANES] = max(log, other_log)


@kernel
def finish(job: Job, softmax: Pointer, head: int, row: int) -> None:
    """Writes a query row's result."""
    size, query_head = job.given.head_size, head * job.group + row % job.group
    weights = total(load(softmax + job.padded))
    if address(job.sinks):
        log = job.sinks[query_head] * LOG2_E - softmax[job.padded + LANES]
        weights += first_lane(exp2(splat(min(max(log, FAINTEST), 120.0))))
    factor = float32(1 / weight_range(job.given.bits)) / weights
    out = job.out + (row // job.group * job.given.heads + query_head) * size
    for place in range(0, size, LANES):
        store_first(out + place, size - place, hadamard(load(softmax + place)) * factor)
