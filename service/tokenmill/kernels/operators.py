"""The operators as a graph sees them. Stored graphs depend on these names and orders."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tokenmill.kernels.formats import FLOAT_BITS

DOMAIN = "tokenmill.cpu"
FLOAT, INT32, INT64 = 1, 6, 7  # ONNX's numbers for these types.
NO_NORM, RMS_NORM, LAYER_NORM = range(3)
NO_ACTIVATION, SILU, TANH_GELU = range(3)
WIDEST_ROW = 2**16  # A sum of this many int8 products still fits in 32 bits.
WIDEST_HEAD = 1024


class LinearAttributes(NamedTuple):
    bits: int
    output_size: int
    norm: int = NO_NORM
    epsilon: float = 0.0
    activation: int = NO_ACTIVATION
    gated: int = 0  # Panels alternate: one for the activation, and one that its result multiplies.

    def valid(self) -> bool:
        known = self.norm <= LAYER_NORM and self.activation <= TANH_GELU and self.gated <= 1
        return known and self.bits in (4, 8, FLOAT_BITS) and self.output_size > 0


class NormAttributes(NamedTuple):
    norm: int
    epsilon: float

    def valid(self) -> bool:
        return self.norm in (RMS_NORM, LAYER_NORM)


class EmbeddingAttributes(NamedTuple):
    bits: int
    width: int

    def valid(self) -> bool:
        return self.bits in (8, FLOAT_BITS) and 0 < self.width <= WIDEST_ROW


class AttentionAttributes(NamedTuple):
    bits: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    first_word: int = 0  # Where this layer's planes start within a page.
    window: int = 0  # How many keys a query sees, its own included. 0 for all.
    softcap: float = 0.0
    epsilon: float = 0.0  # Of the RMS norm of each query and key head.
    query_column: int = 0  # Where each starts in its input, since one matmul often gives all three.
    key_column: int = 0
    value_column: int = 0
    turn_queries: int = 1  # By the rotary tables, if there are any.
    turn_keys: int = 1

    def valid(self) -> bool:
        grouped = 0 < self.kv_heads <= self.heads <= WIDEST_ROW and self.heads % self.kv_heads == 0
        return grouped and self.bits in (8, 16, FLOAT_BITS) and 0 < self.head_size <= WIDEST_HEAD


@dataclass(frozen=True)
class Operator:
    """Each has one output, of floats."""

    name: str
    attributes: Any  # One of the classes above.
    required: dict[str, int]  # The inputs, with their types.
    optional: dict[str, int]

    @property
    def inputs(self) -> dict[str, int]:
        return self.required | self.optional


# Norm, rotation, rounding, matmul, bias, activation, gate and residual.
LINEAR = Operator(
    "Linear",
    LinearAttributes,
    {
        "x": FLOAT,
        "panels": INT32,  # `[matrices, panels, lines, 64]`
        "scales": FLOAT,  # One for each column of the panels, as are the offsets and the bias.
        "offsets": INT32,
    },
    {
        "bias": FLOAT,
        "gain": FLOAT,
        "shift": FLOAT,
        "residual": FLOAT,
        "positions": INT64,  # Position 0 has huge activations, and is rounded in two steps.
        "experts": INT64,  # `[tokens, choices]`: the matrices that each token is multiplied by.
    },
)
NORM = Operator("Norm", NormAttributes, {"x": FLOAT}, {"gain": FLOAT, "shift": FLOAT, "residual": FLOAT})
# Columns of a Linear's matrix, so that tied embeddings are stored once.
EMBEDDING = Operator("Embedding", EmbeddingAttributes, {"ids": INT64, "panels": INT32, "scales": FLOAT}, {})
# Writes the new keys and values into `cache`. No two nodes share a plane, so their order cannot matter.
PAGED_ATTENTION = Operator(
    "PagedAttention",
    AttentionAttributes,
    {
        "queries": FLOAT,
        "keys": FLOAT,
        "values": FLOAT,
        "spans": INT32,  # `[spans, 3]`: a row of the table, the first position, the number of tokens.
        "table": INT32,  # `[rows, pages]`
        "cache": INT32,  # `[pages, words]`
    },
    {
        "cosines": FLOAT,  # `[positions, pairs]`. Places `i` and `i + pairs` of a head turn together.
        "sines": FLOAT,
        "query_gain": FLOAT,
        "key_gain": FLOAT,
        "sinks": FLOAT,  # For each head, a score that takes part in the softmax and has no value.
    },
)
OPERATORS = (LINEAR, NORM, EMBEDDING, PAGED_ATTENTION)
