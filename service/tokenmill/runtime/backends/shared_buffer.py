"""The runner for other tools' graphs that write their cache in place, as onnxruntime-genai's do."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.backends.grouping import run_in_groups
from tokenmill.runtime.backends.growing import GrowingRunner
from tokenmill.runtime.backends.in_place import InPlaceRunner
from tokenmill.runtime.cuda import open_memory
from tokenmill.runtime.row_memory import os_page_tokens, whole_os_pages
from tokenmill.runtime.runner import Logits, RowSize, RunnerConfig, Span


class SharedBufferRunner(InPlaceRunner):
    batching = "in place"

    def __init__(self, config: RunnerConfig, growing: GrowingRunner) -> None:
        self._session, self._inputs = growing.session, growing.inputs
        self._binding = self._session.io_binding()
        empty = self._inputs.empty_cache()[0]
        heads, _, size = empty.shape
        found = {"kv_heads": heads, "key_size": size, "value_size": size, "cache_type": empty.dtype.name}
        layers = tuple(layer.model_copy(update=found) for layer in config.shape.layers)
        shape = config.shape.model_copy(update={"layers": layers})
        capacity = whole_os_pages(shape, config.context)
        self._memory = open_memory(replace(config, shape=shape), capacity, least_capacity=64)
        self._bound = range(0)
        self.limits = replace(
            growing.limits,
            rows=self._memory.rows,
            context=min(config.context, self._memory.shape[3]),
        )
        self.row_size = RowSize(
            shape.token_bytes, slack=growing.limits.max_decode_span + os_page_tokens(shape)
        )

    def run(self, spans: list[Span]) -> Logits:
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
            self._memory.bind(self._binding, next(names), next(names), rows)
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
