"""The runner for the static layout."""

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.backends.grouping import run_in_groups
from tokenmill.runtime.backends.in_place import InPlaceRunner
from tokenmill.runtime.cuda import open_memory
from tokenmill.runtime.row_memory import os_page_tokens
from tokenmill.runtime.runner import Limits, Logits, RowSize, RunnerConfig, Span
from tokenmill.runtime.session import open_session

# The graph gives logits for every token of a span, so spans are kept short.
_MAX_PREFILL_SPAN, _MAX_DECODE_SPAN = 256, 8


class StaticRunner(InPlaceRunner):
    def __init__(self, config: RunnerConfig) -> None:
        shape = config.shape
        self._session = open_session(config.graph, config.provider)
        self._binding = self._session.io_binding()
        self._memory = cache = open_memory(config, shape.context, shape.context)
        cache.bind(self._binding, shape.cache_names("cache"), shape.cache_names("updated"), range(cache.rows))
        self.limits = Limits(
            rows=cache.rows,
            context=config.context,
            max_prefill_span=_MAX_PREFILL_SPAN,
            max_decode_span=_MAX_DECODE_SPAN,
        )
        self.row_size = RowSize(shape.token_bytes, slack=_MAX_DECODE_SPAN + os_page_tokens(shape))
        self._vocabulary = shape.vocabulary

    def run(self, spans: list[Span]) -> Logits:
        return run_in_groups(spans, lambda span: len(span.tokens), self._run_batch)

    def _run_batch(self, spans: list[Span]) -> NDArray[np.floating]:
        inputs = {
            "input_ids": np.array([span.tokens for span in spans], np.int64),
            "write_offsets": np.array([span.start for span in spans], np.int64),
            "row_indices": np.array([span.row for span in spans], np.int64),
        }
        for name, value in inputs.items():
            self._binding.bind_cpu_input(name, value)
        logits = np.empty((*inputs["input_ids"].shape, self._vocabulary), np.float32)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        return logits
