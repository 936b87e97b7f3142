"""The Decoder for the default layout: packed tokens, and a cache that attention writes in place."""

import mmap
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from tokenmill.runtime.cache import CacheMemory
from tokenmill.runtime.decoder import Limits, Logits, Placement, Span
from tokenmill.runtime.lanes import Lane, lanes_of
from tokenmill.runtime.session import open_session, ort
from tokenmill.store.manifest import Geometry

LONGEST_SPAN = 512
LONGEST_SIDE_SPAN = 16


def _limits(placement: Placement) -> Limits:
    geometry = placement.geometry
    vector_bytes = geometry.head_size * 4
    _, decode = lanes_of(geometry)
    return Limits(
        rows=placement.rows,
        context=placement.context,
        span=LONGEST_SPAN,
        side_span=LONGEST_SIDE_SPAN,
        ragged=True,
        copies=True,
        repeatable=placement.repeatable,
        token_bytes=2 * geometry.layers * geometry.kv_heads * vector_bytes,
        # Guesses, spare slots, and the rest of the last page.
        row_slack=decode.slots(LONGEST_SIDE_SPAN) + mmap.PAGESIZE // vector_bytes,
    )


class PackedDecoder:
    def __init__(self, placement: Placement) -> None:
        geometry = placement.geometry
        self.limits = limits = _limits(placement)
        self._lanes = lanes_of(geometry)
        self._session = open_session(placement.graph, placement.provider)
        self._binding = self._session.io_binding()
        # The operator wants room for the step's widest span after every row's last token.
        spare = max(self._lanes[0].slots(limits.span), self._lanes[1].slots(limits.side_span))
        self._cache = cache = CacheMemory(geometry, limits.rows, limits.context + spare)
        self._bound: dict[Lane, range] = {}
        self._views = lru_cache(128)(
            lambda rows: [ort.OrtValue.ortvalue_from_numpy(t[rows.start : rows.stop]) for t in cache.tensors]
        )
        self._logits = np.empty((1, geometry.vocabulary), np.float32)

    def run(self, spans: Sequence[Span]) -> Logits:
        ends = list(accumulate(len(span.tokens) for span in spans))
        wanted = [
            index for span, end in zip(spans, ends, strict=True) for index in range(end - span.logits, end)
        ]
        positions = [span.start + index for span in spans for index in range(len(span.tokens))]
        inputs = {
            "input_ids": np.array([[token for span in spans for token in span.tokens]], np.int64),
            "position_ids": np.array([positions], np.int64),
            "logit_indices": np.array(wanted, np.int64),
            **self._route(spans, [0, *ends]),
        }
        for name, value in inputs.items():
            self._binding.bind_cpu_input(name, value)

        if len(wanted) > len(self._logits):
            self._logits = np.empty((len(wanted), self._logits.shape[1]), np.float32)
        logits = self._logits[: len(wanted)]
        self._binding.bind_output(
            "logits", "cpu", 0, np.float32, (1, *logits.shape), self._logits.ctypes.data
        )
        self._session.run_with_iobinding(self._binding)
        return logits

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        self._cache.copy(source, target, start, end)

    def truncate(self, row: int, length: int) -> None:
        self._cache.release(row, length)

    def _route(self, spans: Sequence[Span], offsets: list[int]) -> dict[str, np.ndarray]:
        """Binds each lane to its cache rows, and gives the inputs that lead the tokens through it."""
        long = [index for index, span in enumerate(spans) if len(span.tokens) > self.limits.side_span]
        short = [index for index in range(len(spans)) if index not in long]
        inputs: dict[str, np.ndarray] = {}
        returns = np.empty((offsets[-1], self._lanes[0].heads), np.int64)
        vectors = 0
        for lane, members in zip(self._lanes, (long, short), strict=True):
            route = lane.route([spans[index] for index in members], [offsets[index] for index in members])
            if members or len(self._bound.get(lane, ())) != 1:  # An idle lane may stay on any one row.
                self._bind_cache(lane, route.rows)
            tokens = [token for index in members for token in range(offsets[index], offsets[index + 1])]
            returns[tokens] = route.returns + vectors
            vectors += route.vectors
            inputs |= route.inputs
        return inputs | {"attention_returns": returns}

    def _bind_cache(self, lane: Lane, rows: range) -> None:
        if self._bound.get(lane) != rows:
            # The same memory as past and present makes attention append in place, with no copy.
            for past, present, view in zip(
                lane.cache_inputs, lane.cache_outputs, self._views(rows), strict=True
            ):
                self._binding.bind_ortvalue_input(past, view)
                self._binding.bind_ortvalue_output(present, view)
            self._bound[lane] = rows
