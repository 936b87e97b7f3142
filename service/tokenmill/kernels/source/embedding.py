"""The Embedding operator: columns of a Linear's matrix, as they were before rotation and rounding."""

from numba import float32, int8, int32, int64

from tokenmill.kernels.formats import FLOAT_BITS, LANES, lines_in
from tokenmill.kernels.operators import EmbeddingAttributes
from tokenmill.kernels.source.arithmetic import store_first
from tokenmill.kernels.source.context import OK, Context, failure, input_of, output_of
from tokenmill.kernels.source.language.pointers import c_string, pointer, stack
from tokenmill.kernels.source.language.primitives import kernel
from tokenmill.kernels.source.language.records import record_at
from tokenmill.kernels.source.language.vectors import hadamard, load


@kernel
def embedding_operator(context: Context) -> int:
    given = record_at(context.attributes, EmbeddingAttributes)
    ids, panels, scales = (
        input_of(context, 0, int64),
        input_of(context, 1, int32),
        input_of(context, 2, float32),
    )
    lines, block = lines_in(given.width, given.bits), stack(LANES, float32)
    if scales.size % LANES or panels.size != scales.size * lines:
        return failure(context, c_string("The panels do not fit the scales."))
    for token in range(ids.size):
        if not 0 <= ids.data[token] < scales.size:
            return failure(context, c_string("A token id is outside the embedding."))
    out, status = output_of(context, ids.shape, ids.rank, given.width)
    for token in range(ids.size if status == OK else 0):
        id = ids.data[token]
        column = panels.data + (id // LANES * lines * LANES + id % LANES)
        for start in range(0, given.width, LANES):
            for lane in range(LANES):
                place = start + lane
                if given.bits == FLOAT_BITS:
                    block[lane] = pointer(column, float32)[place * LANES]
                else:
                    block[lane] = pointer(column + place // 4 * LANES, int8)[place % 4]
            v = load(block) if given.bits == FLOAT_BITS else hadamard(load(block))
            store_first(out + (token * given.width + start), given.width - start, v * scales.data[id])
    return status
