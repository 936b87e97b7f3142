"""The runner for the default layout on a CPU: packed tokens, our own operators, and a paged cache."""

import mmap
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import ModelFolderError
from tokenmill.kernels.formats import PAGE_TOKENS
from tokenmill.memory_hints import reserve
from tokenmill.runtime.native.session import NativeSession, Tensor
from tokenmill.runtime.page_layout import PageLayout, cache_input, decode_pages, table_input
from tokenmill.runtime.runner import NO_PAGE, Limits, Logits, PageGroup, RunnerConfig, Span
from tokenmill.runtime.session import session_threads

_MAX_PREFILL_SPAN = 512
_MAX_DECODE_SPAN = 32


class _Pool:
    """Address space for every page that the budget allows. Only those that were written take memory."""

    def __init__(self, config: RunnerConfig, window: int, words: int) -> None:
        page_bytes = -(-4 * words // mmap.PAGESIZE) * mmap.PAGESIZE
        count = max(1, config.pool_pages(PAGE_TOKENS, page_bytes))
        self.memory = reserve(count * page_bytes, huge=True)
        self.pages = np.frombuffer(self.memory, np.int32).reshape(count, -1)
        table = np.full((config.rows, config.row_pages(PAGE_TOKENS)), NO_PAGE, np.int32)
        self.group = PageGroup(window, page_bytes, table)


class KernelRunner:
    page_tokens = PAGE_TOKENS

    def __init__(self, config: RunnerConfig, profile: Path | None = None) -> None:
        if config.provider != "cpu":
            raise ModelFolderError(f"CUDA cannot run {config.graph}. Export in fp16, or use --provider cpu.")
        self._shape, self._layout = config.shape, PageLayout(config.shape)
        self._session = NativeSession(config.graph, session_threads(), profile=profile)
        self._pools = [_Pool(config, window, words) for window, words in self._layout.words.items()]
        self.groups = [pool.group for pool in self._pools]
        self._inputs = {table_input(group.window): Tensor(group.table) for group in self.groups}
        self._inputs |= {cache_input(pool.group.window): Tensor(pool.pages) for pool in self._pools}
        # Steps repeat a few shapes, and describing an array to ONNX Runtime costs more than filling it.
        self._input_of = lru_cache(256)(lambda name, dtype, *shape: Tensor(np.empty(shape, dtype)))
        self._logits = np.empty((1, 1, config.shape.vocabulary), np.float32)
        self._outputs: dict[int, dict[str, Tensor]] = {}
        self.limits = Limits(
            rows=config.rows,
            context=config.context,
            max_prefill_span=_MAX_PREFILL_SPAN,
            max_decode_span=_MAX_DECODE_SPAN,
            mixed_spans=True,
            repeatable=config.repeatable,
        )

    def run(self, spans: list[Span]) -> Logits:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        places: list[int] = []
        for span in spans:
            tokens += span.tokens
            positions += range(span.start, span.start + len(span.tokens))
            wanted += range(len(tokens) - span.logits, len(tokens))
            places += span.row, span.start, len(span.tokens)
        self._feed("input_ids", tokens, np.int64, 1, len(tokens))
        self._feed("position_ids", positions, np.int64, 1, len(tokens))
        self._feed("logit_indices", wanted, np.int64, len(wanted))
        self._feed("spans", places, np.int32, len(spans), 3)
        self._session.run(self._inputs, self._outputs.get(len(wanted)) or self._output_for(len(wanted)))
        return self._logits[0, : len(wanted)]

    def copy_page(self, group: int, source: int, target: int) -> None:
        pages = self._pools[group].pages
        pages[target] = pages[source]

    def release_page(self, group: int, page: int) -> None:
        size = self.groups[group].page_bytes
        self._pools[group].memory.madvise(mmap.MADV_DONTNEED, page * size, size)

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        pools, found = {pool.group.window: pool for pool in self._pools}, []
        for layer, first in zip(self._shape.layers, self._layout.first_words, strict=True):
            pool = pools[layer.window]
            ids = pool.group.table[row, : -(-length // PAGE_TOKENS)]
            found += [part[:, :length] for part in decode_pages(layer, pool.pages[ids, first:])]
        return found

    def _feed(self, name: str, values: list[int], dtype: type, *shape: int) -> None:
        tensor = self._inputs[name] = self._input_of(name, dtype, *shape)
        tensor.array.flat[:] = values

    def _output_for(self, count: int) -> dict[str, Tensor]:
        if count > self._logits.shape[1]:
            self._logits = np.empty((1, 2 * count, self._shape.vocabulary), np.float32)
            self._outputs.clear()
        self._outputs[count] = {"logits": Tensor(self._logits[:, :count])}
        return self._outputs[count]
