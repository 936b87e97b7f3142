"""The Decoder for other tools' graphs that write their cache in place, as onnxruntime-genai's do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.backends.grouping import run_in_groups
from tokenmill.runtime.backends.growing import GrowingDecoder
from tokenmill.runtime.backends.in_place import InPlaceDecoder
from tokenmill.runtime.cache import page_tokens, whole_pages
from tokenmill.runtime.cuda import open_cache
from tokenmill.runtime.decoder import Logits, RunnerConfig, Span


class SharedBufferDecoder(InPlaceDecoder):
    batching = "in place"

    def __init__(self, config: RunnerConfig, growing: GrowingDecoder) -> None:
        self._session, self._inputs = growing.session, growing.inputs
        self._binding = self._session.io_binding()
        empty = self._inputs.empty_cache()[0]
        found = {"kv_heads": empty.shape[0], "head_size": empty.shape[2], "cache_type": empty.dtype.name}
        geometry = config.geometry.model_copy(update=found)
        capacity = whole_pages(geometry, config.context)
        self._cache = open_cache(replace(config, geometry=geometry), capacity, least_capacity=64)
        self._bound = range(0)
        self.limits = replace(
            growing.limits,
            rows=self._cache.rows,
            context=min(config.context, self._cache.shape[3]),
            token_bytes=geometry.token_bytes,
            row_slack=growing.limits.max_decode_span + page_tokens(geometry),
        )

    def run(self, spans: Sequence[Span]) -> Logits:
        """Single tokens share a call with their neighbours. The rows of a call must be next to each other."""
        single = {span.row for span in spans if len(span.tokens) == 1 and span.start}

        def first_of_its_run(span: Span) -> int:
            row = span.row
            while row in single and row - 1 in single:
                row -= 1
            return row

        return run_in_groups(spans, first_of_its_run, self._call)

    def _call(self, spans: list[Span]) -> NDArray[np.floating]:
        ordered = sorted(spans, key=lambda span: span.row)
        rows = range(ordered[0].row, ordered[-1].row + 1)
        if rows != self._bound:
            names = ([port.name for port in ports] for ports in (self._inputs.pasts, self._inputs.presents))
            self._cache.bind(self._binding, next(names), next(names), rows)
            self._bound = rows
        ids, starts = np.array([span.tokens for span in ordered]), np.array([span.start for span in ordered])
        ends = starts + ids.shape[1]
        feed = self._inputs.feed(ids, np.arange(ends.max()) < ends[:, None], starts, ids.shape[1])
        for name, value in feed.items():
            self._binding.bind_cpu_input(name, value)
        logits = np.empty((*ids.shape, self._inputs.vocabulary), self._inputs.logits.dtype)
        self._binding.bind_output(
            self._inputs.logits.name, "cpu", 0, logits.dtype.type, logits.shape, logits.ctypes.data
        )
        self._session.run_with_iobinding(self._binding)
        return logits if spans == ordered else logits[[span.row - rows.start for span in spans]]
