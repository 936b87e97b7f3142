"""What the tasks of one run of PagedAttention share."""

from typing import NamedTuple

from numba import int32

from tokenmill.kernels.formats import FLOAT_BITS, INT8_RANGE, PAGE_TOKENS, Plane
from tokenmill.kernels.operators import AttentionAttributes
from tokenmill.kernels.source.context import Tensor
from tokenmill.kernels.source.language.pointers import Pointer, pointer
from tokenmill.kernels.source.language.primitives import inline


class Heads(NamedTuple):
    """The queries, the keys or the values, before attention has touched them."""

    first: Pointer
    stride: int  # From token to token.
    gain: Pointer  # Of their norm, if they have one.
    turned: int  # Whether the rotary tables apply.


class Job(NamedTuple):
    """A *query row* is one head of one token. Those of a cache head are numbered token by token."""

    given: AttentionAttributes
    group: int  # Query heads for each cache head.
    padded: int  # The head size, in whole blocks.
    lines: int  # In a page's keys, and the words in a query.
    plane: Plane
    queries: Heads
    keys: Heads
    values: Heads
    cosines: Tensor
    sines: Pointer
    sinks: Pointer
    table: Tensor
    cache: Tensor
    tokens: int
    positions: Pointer  # For each token.
    table_rows: Pointer
    runs: Pointer  # The first token of each run that one task writes.
    rounded_queries: Pointer  # `[kv_heads, query rows, lines]`
    query_steps: Pointer  # With the attention's scale in them.
    out: Pointer


@inline
def plane_at(job: Job, token: int, page: int, head: int) -> Pointer:
    """`page` counts from the start of the token's sequence."""
    id = job.table.data[job.table_rows[token] * job.table.width + page]
    return job.cache.data + (id * job.cache.width + job.given.first_word + head * job.plane.words)


@inline
def first_visible(given: AttentionAttributes, position: int) -> int:
    return max(0, position + 1 - given.window) if given.window else 0


@inline
def weight_range(bits: int) -> int:
    """The integer that a page's largest attention weight becomes. A page's sum must fit in 32 bits."""
    return 1 if bits == FLOAT_BITS else INT8_RANGE if bits == 8 else 2**31 // PAGE_TOKENS // 4096 - 1


@inline
def nowhere() -> Pointer:
    return pointer(0, int32)
