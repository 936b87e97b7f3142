"""Checks PagedAttention's inputs, and hands out its tasks."""

from numba import float32, int32

from tokenmill.kernels.formats import LANES, PAGE_TOKENS, blocks_in, lines_in, plane_of
from tokenmill.kernels.operators import AttentionAttributes
from tokenmill.kernels.source.attention.attend import (
    BLOCK_FIELDS,
    WHOLE,
    Blocks,
    attend,
    merge_blocks,
    segments_of,
)
from tokenmill.kernels.source.attention.job import Heads, Job, first_visible, nowhere
from tokenmill.kernels.source.attention.softmax import softmax_floats
from tokenmill.kernels.source.attention.write import RUN_TOKENS, write
from tokenmill.kernels.source.context import (
    OK,
    Context,
    Tensor,
    absent_or_sized,
    failure,
    for_each,
    input_of,
    output_of,
)
from tokenmill.kernels.source.language.pointers import (
    Pointer,
    address,
    allocate,
    c_string,
    free,
    pointer,
)
from tokenmill.kernels.source.language.primitives import inline, kernel
from tokenmill.kernels.source.language.records import by_reference, record_at
from tokenmill.kernels.tasks import ceiling, query_block

_PARALLEL_FROM_HEADS = 12  # To write. Each waits for memory.
_PARALLEL_FROM_SOFTMAXES = 256  # To merge.


@kernel
def attention_operator(context: Context) -> int:
    given = record_at(context.attributes, AttentionAttributes)
    queries, keys, values = (
        input_of(context, 0, float32),
        input_of(context, 1, float32),
        input_of(context, 2, float32),
    )
    spans, table, cache = (
        input_of(context, 3, int32),
        input_of(context, 4, int32),
        input_of(context, 5, int32),
    )
    cosines, sines, sinks = (
        input_of(context, 6, float32),
        input_of(context, 7, float32),
        input_of(context, 10, float32),
    )
    query_gain, key_gain = input_of(context, 8, float32), input_of(context, 9, float32)

    size, plane, tokens = (
        given.head_size,
        plane_of(given.head_size, given.bits),
        queries.size // max(1, queries.width),
    )
    if not (
        queries.rank
        and tokens * given.heads < 2**24
        and _holds(queries, tokens, given.query_column + given.heads * size)
        and _holds(keys, tokens, given.key_column + given.kv_heads * size)
        and _holds(values, tokens, given.value_column + given.kv_heads * size)
    ):
        return failure(context, c_string("The queries, keys or values do not fit the heads."))
    fits = (
        absent_or_sized(query_gain, size)
        and absent_or_sized(key_gain, size)
        and absent_or_sized(sinks, given.heads)
    )
    if not (fits and sines.size == cosines.size and 2 * cosines.width <= size):
        return failure(context, c_string("The gains, sinks or rotary tables do not fit the heads."))
    if not (cache.rank == table.rank == 2 and given.first_word + given.kv_heads * plane.words <= cache.width):
        return failure(context, c_string("The cache's pages have no room for this layer."))
    problem = _check_spans(given, spans, table, cache.shape[0], cosines, tokens)
    if problem:
        return failure(context, problem)
    out, status = output_of(context, queries.shape, queries.rank - 1, given.heads * size)
    if status != OK or not tokens:
        return status

    lines, rows = lines_in(size, given.bits), tokens * given.heads
    needed = rows * (lines + 1) + 3 * tokens + 1
    words = allocate(needed)
    if not address(words):
        return failure(context, c_string("There is no memory left."))
    positions = words + rows * (lines + 1)
    fields = Job(
        given,
        given.heads // given.kv_heads,
        blocks_in(size) * LANES,
        lines,
        plane,
        Heads(queries.data + given.query_column, queries.width, query_gain.data, given.turn_queries),
        Heads(keys.data + given.key_column, keys.width, key_gain.data, given.turn_keys),
        Heads(values.data + given.value_column, values.width, pointer(0, float32), 0),
        cosines,
        sines.data,
        sinks.data,
        table,
        cache,
        tokens,
        positions,
        positions + tokens,
        positions + 2 * tokens,
        words,
        pointer(words + rows * lines, float32),
        out,
    )
    job = by_reference(fields)
    tasks = _place_tokens(job, spans) * given.kv_heads
    for_each(context, write, job, tasks, tokens * given.kv_heads >= _PARALLEL_FROM_HEADS)
    status = _attend(context, job, spans)
    free(words, needed)
    return status


@inline
def _holds(tensor: Tensor, tokens: int, width: int) -> bool:
    return width <= tensor.width and tensor.size == tokens * tensor.width


@kernel
def _check_spans(
    given: AttentionAttributes, spans: Tensor, table: Tensor, pages: int, cosines: Tensor, tokens: int
) -> int:
    """A message, or 0 if every page that the step touches is in the cache."""
    if spans.width != 3:
        return c_string("A span is not three numbers.")
    longest = min(table.width * PAGE_TOKENS, cosines.size // cosines.width if cosines.size else 2**31 - 1)
    for place in range(0, spans.size, 3):
        row, start, count = spans.data[place], spans.data[place + 1], spans.data[place + 2]
        if not (0 <= row < table.shape[0] and start >= 0 and count > 0 and start + count <= longest):
            return c_string("A span is empty, or is outside the page table or the context.")
        for page in range(first_visible(given, start) // PAGE_TOKENS, (start + count - 1) // PAGE_TOKENS + 1):
            if not 0 <= table.data[row * table.width + page] < pages:
                return c_string("A page id is outside the cache.")
        tokens -= count
    return c_string("The spans do not add up to the tokens.") if tokens else 0


@kernel
def _place_tokens(job: Job, spans: Tensor) -> int:
    """Notes each token's position and row, and where each run starts. Says how many runs there are."""
    token = count = 0
    for place in range(0, spans.size, 3):
        start = spans.data[place + 1]
        for position in range(start, start + spans.data[place + 2]):
            if position == start or position % RUN_TOKENS == 0:
                job.runs[count] = token
                count += 1
            job.positions[token], job.table_rows[token] = position, spans.data[place]
            token += 1
    job.runs[count] = token
    return count


@kernel
def _attend(context: Context, job: Job, spans: Tensor) -> int:
    count, places = _cut_into_blocks(job, spans, context.threads, nowhere())
    heads = job.given.kv_heads
    floats = heads * places * softmax_floats(job.padded)
    memory = allocate(floats + count * BLOCK_FIELDS)
    if not address(memory):
        return failure(context, c_string("There is no memory left."))
    _cut_into_blocks(job, spans, context.threads, memory + floats)
    work = by_reference(Blocks(job, memory + floats, count, pointer(memory, float32), places))
    for_each(context, attend, work, heads * count, True)
    if places:
        for_each(context, merge_blocks, work, heads * count, heads * places >= _PARALLEL_FROM_SOFTMAXES)
    free(memory, floats + count * BLOCK_FIELDS)
    return OK


@kernel
def _cut_into_blocks(job: Job, spans: Tensor, threads: int, blocks: Pointer) -> tuple[int, int]:
    """A long span is cut by its queries, and a short one by its segments.

    Says how many blocks and softmaxes to keep that makes. Without `blocks`, it only counts.
    """
    count = places = first = 0
    for place in range(0, spans.size, 3):
        rows = spans.data[place + 2] * job.group
        start, end = segments_of(job, first, rows)
        height = query_block(rows, end - start, job.given.kv_heads, threads)
        by_segment = rows <= height and end - start > 1
        for index in range(ceiling(rows, height)):
            top = first + index * height
            for segment in range(start, end if by_segment else start + 1):
                if address(blocks):
                    block = blocks + count * BLOCK_FIELDS
                    block[0], block[1] = top, min(height, first + rows - top)
                    block[2], block[3] = segment if by_segment else WHOLE, places
                count += 1
                places += rows if by_segment else 0
        first += rows
    return count, places
