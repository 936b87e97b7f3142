"""The Decoder for the static layout."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.backends.grouping import run_in_groups
from tokenmill.runtime.backends.in_place import InPlaceDecoder
from tokenmill.runtime.cache import page_tokens
from tokenmill.runtime.cuda import open_cache
from tokenmill.runtime.decoder import Limits, Logits, RunnerConfig, Span
from tokenmill.runtime.session import open_session
from tokenmill.store.manifest import cache_names

_MAX_DECODE_SPAN = 8


class StaticDecoder(InPlaceDecoder):
    def __init__(self, config: RunnerConfig) -> None:
        geometry = config.geometry
        self._session = open_session(config.graph, config.provider)
        self._binding = self._session.io_binding()
        self._cache = cache = open_cache(config, geometry.context, geometry.context)
        cache.bind(
            self._binding, cache_names("cache", geometry), cache_names("updated", geometry), range(cache.rows)
        )
        self.limits = Limits(
            rows=cache.rows,
            context=config.context,
            max_prefill_span=256,
            max_decode_span=_MAX_DECODE_SPAN,
            token_bytes=geometry.token_bytes,
            row_slack=_MAX_DECODE_SPAN + page_tokens(geometry),
        )
        self._vocabulary = geometry.vocabulary

    def run(self, spans: Sequence[Span]) -> Logits:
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
