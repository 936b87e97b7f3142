"""The runner for the default layout with stock operators: in fp16, and in folders of format 1."""

from itertools import accumulate

import numpy as np

from tokenmill.memory_hints import on_huge_pages
from tokenmill.runtime.backends.in_place import InPlaceRunner
from tokenmill.runtime.backends.lanes import Lane, lanes_for
from tokenmill.runtime.cuda import open_memory
from tokenmill.runtime.row_memory import os_page_tokens, whole_os_pages
from tokenmill.runtime.runner import Limits, Logits, RowSize, RunnerConfig, Span
from tokenmill.runtime.session import open_session

MAX_PREFILL_SPAN = 512
MAX_DECODE_SPAN = 32


class PackedRunner(InPlaceRunner):
    def __init__(self, config: RunnerConfig) -> None:
        shape = config.shape
        self._lanes = prefill, decode = lanes_for(shape)
        with on_huge_pages():
            self._session = open_session(config.graph, config.provider)
        self._binding = self._session.io_binding()
        # The operator wants room for the step's widest span after every row's last token.
        spare = max(prefill.slots(MAX_PREFILL_SPAN), decode.slots(MAX_DECODE_SPAN))
        self._memory = open_memory(config, whole_os_pages(shape, config.context + spare), spare + 2)
        self._bound: dict[Lane, range] = {}
        self._logits = np.empty((1, shape.vocabulary), np.float32)
        self.limits = Limits(
            rows=self._memory.rows,
            context=min(config.context, self._memory.shape[3] - spare),
            max_prefill_span=MAX_PREFILL_SPAN,
            max_decode_span=MAX_DECODE_SPAN,
            repeatable=config.repeatable,
        )
        self.row_size = RowSize(
            shape.token_bytes, slack=decode.slots(MAX_DECODE_SPAN) + os_page_tokens(shape)
        )

    def run(self, spans: list[Span]) -> Logits:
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

    def _route(self, spans: list[Span], offsets: list[int]) -> dict[str, np.ndarray]:
        """Binds each lane to its cache rows, and gives the inputs that lead the tokens through it."""
        long = [index for index, span in enumerate(spans) if len(span.tokens) > self.limits.max_decode_span]
        short = [index for index in range(len(spans)) if index not in long]
        inputs: dict[str, np.ndarray] = {}
        returns = np.empty((offsets[-1], self._lanes[0].heads), np.int64)
        vectors = 0
        for lane, members in zip(self._lanes, (long, short), strict=True):
            own_spans, own_offsets = [spans[i] for i in members], [offsets[i] for i in members]
            route = lane.route(own_spans, own_offsets) if members else lane.idle
            # A lane with no spans writes nothing, so whichever single row it is bound to will do.
            if members or len(self._bound.get(lane, ())) != 1:
                self._bind_cache(lane, route.rows)
            tokens = [token for index in members for token in range(offsets[index], offsets[index + 1])]
            returns[tokens] = route.returns + vectors
            vectors += route.vectors
            inputs |= route.inputs
        return inputs | {"attention_returns": returns}

    def _bind_cache(self, lane: Lane, rows: range) -> None:
        if self._bound.get(lane) != rows:
            self._memory.bind(self._binding, lane.cache_inputs, lane.cache_outputs, rows)
            self._bound[lane] = rows
