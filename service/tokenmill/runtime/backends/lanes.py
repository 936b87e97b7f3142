"""Routes a step's packed tokens to attention, which wants padded rows, and back.

Attention runs in two lanes, so that decoding rows are never padded to a prompt's length:

- The prefill lane takes the step's one long span.
- The decode lane takes all short spans. It folds the query heads that share a cache head into extra
  query slots, so that the cache is read once and not once per query head.

A row always fills an even number of slots. A lone query would take another kernel, whose last bits
differ. Spare slots repeat the row's last token, are masked from the real queries, and leave entries
past the row's end that the next step overwrites.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.runner import Span
from tokenmill.store.state import ModelShape

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Route:
    rows: range  # The cache rows that the lane runs on.
    inputs: dict[str, NDArray[np.integer]]
    returns: Indices  # `[tokens, heads]`: where each token's heads are among the lane's output vectors.
    vectors: int  # How many vectors the lane puts out.


class Lane:
    def __init__(self, name: str, shape: ModelShape, fold: int) -> None:
        self.name, self.fold = name, fold
        layer = shape.uniform_layer()
        self.heads = layer.heads // fold  # Query heads in one slot.
        self._token_vectors = layer.heads + 2 * layer.kv_heads
        self._query_heads = np.arange(self.heads) * fold
        self._cache_heads = np.arange(layer.heads, self._token_vectors)
        head = np.arange(layer.heads)
        self._return_offsets = head % fold * self.heads + head // fold
        self.cache_inputs = shape.cache_names(f"{name}.past")
        self.cache_outputs = shape.cache_names(f"{name}.present")
        self.idle = self.route([], [])

    def slots(self, tokens: int) -> int:
        return (tokens * self.fold + 1) // 2 * 2

    def route(self, spans: list[Span], offsets: list[int]) -> Route:
        """`offsets` says where each span starts among the packed tokens. No spans make one idle row."""
        used = [span.row for span in spans] or [0]
        rows = range(min(used), max(used) + 1)
        table = np.zeros((len(rows), 4), np.int64)
        for span, offset in zip(spans, offsets, strict=True):
            table[span.row - rows.start] = (
                span.start,
                offset,
                len(span.tokens) - 1,
                self.slots(len(span.tokens)),
            )
        start, first, last, filled = table.T[:, :, None]
        width = max(int(filled.max()), 2)

        slot = np.arange(width)
        query_token, cache_token = np.minimum(slot // self.fold, last), np.minimum(slot, last)
        first_query = (first + query_token) * self._token_vectors + slot % self.fold
        queries = first_query[..., None] + self._query_heads
        keys_and_values = ((first + cache_token) * self._token_vectors)[..., None] + self._cache_heads
        inputs = {
            "vectors": np.concatenate([queries, keys_and_values], axis=2),
            "query_lengths": filled[:, 0].astype(np.int32),
            "last_index": np.maximum(start + filled - 1, 0)[:, 0].astype(np.int32),
            "longest": np.array(start.max() + width, np.int32),
        }
        if self.fold > 1:
            inputs["query_positions"] = (start + query_token).astype(np.int32)[:, None, :, None]

        first_slots = [
            (span.row - rows.start) * width + token * self.fold
            for span in spans
            for token in range(len(span.tokens))
        ]
        return Route(
            rows,
            {f"{self.name}.{name}": value for name, value in inputs.items()},
            returns=np.array(first_slots, np.int64)[:, None] * self.heads + self._return_offsets,
            vectors=len(rows) * width * self.heads,
        )


def lanes_for(shape: ModelShape) -> tuple[Lane, Lane]:
    """The prefill lane and the decode lane, in the order in which the graph joins their outputs."""
    layer = shape.uniform_layer()
    fold = layer.heads // layer.kv_heads if shape.folded else 1
    return Lane("prefill", shape, 1), Lane("decode", shape, fold)
