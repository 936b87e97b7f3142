"""The runner for graphs that return a longer cache from each call: the dynamic layout, and other tools'."""

from collections.abc import Hashable, Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import GenerationError
from tokenmill.runtime.backends.graph_inputs import GraphInputs
from tokenmill.runtime.backends.grouping import run_in_groups
from tokenmill.runtime.runner import Limits, Logits, RowSize, RunnerConfig, Span
from tokenmill.runtime.session import open_session

# Which rows may share a call: none, those of one length, or any, with the shorter pasts padded on that side.
Batching = Literal["none", "equal", "left", "right"]

# These graphs may give logits for every token of a span, so spans are kept short.
_MAX_PREFILL_SPAN, _MAX_DECODE_SPAN = 256, 8
# Rows share a call while padding makes them at most this much larger. A call holds them twice: in and out.
_MOST_PADDED = 1.5
_FREE_PADDING = 16  # Tokens that every row is charged for, so that short rows always share a call.


class GrowingRunner:
    """Starts out trusting the graph with nothing. `probing.py` finds out what more it can do."""

    batching: Batching = "none"
    continues_with_several = False  # Whether a call with a past may bring more than one token.
    gives_all_logits = False

    def __init__(self, config: RunnerConfig) -> None:
        self.session = open_session(config.graph, config.provider)
        self.inputs = inputs = GraphInputs(self.session, config.shape)
        self._config, self._empty = config, inputs.empty_cache()
        self._rows: dict[int, list[np.ndarray]] = {}
        self._batched: set[int] = set()  # Rows that are views of a batch, all of which they keep alive.
        self._outputs = [port.name for port in (inputs.logits, *inputs.presents)]

    @property
    def limits(self) -> Limits:
        max_decode_span = _MAX_DECODE_SPAN if self.continues_with_several and self.gives_all_logits else 1
        return Limits(
            rows=self._config.rows,
            context=self._config.context,
            max_prefill_span=_MAX_PREFILL_SPAN,
            max_decode_span=max_decode_span,
        )

    @property
    def row_size(self) -> RowSize:
        token_bytes = sum(empty.shape[0] * empty.shape[2] * empty.itemsize for empty in self._empty)
        return RowSize(int(2 * _MOST_PADDED * token_bytes), slack=self.limits.max_decode_span + _FREE_PADDING)

    def run(self, spans: list[Span]) -> Logits:
        self._detach(self._batched - {span.row for span in spans})
        groups = self._groups(spans)
        return run_in_groups(spans, lambda span: groups[span.row], self._run_group)

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        if target in self._batched:  # Otherwise the other rows would keep its old tokens alive.
            self._detach(self._batched)
        self._rows[target] = [tensor.copy() for tensor in self.read(source, end)]

    def truncate(self, row: int, length: int) -> None:
        self.copy(row, row, 0, length)

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        return [tensor[:, :length] for tensor in self._rows.get(row, self._empty)]

    def _detach(self, rows: Iterable[int]) -> None:
        for row in list(rows):
            self._rows[row] = [tensor.copy() for tensor in self._rows[row]]
            self._batched.remove(row)

    def _groups(self, spans: list[Span]) -> dict[int, Hashable]:
        """For each row, a key that it has in common with those that share its call."""
        groups: dict[int, Hashable] = {}
        longest = padded = charged = 0
        for span in sorted(spans, key=lambda span: -span.start):
            if len(span.tokens) > 1 or not span.start or self.batching == "none":
                groups[span.row] = "alone", span.row
                continue
            charged += span.start + _FREE_PADDING
            padded += longest
            if not longest or self.batching == "equal" or padded > _MOST_PADDED * charged:
                longest, padded, charged = span.start, span.start, span.start + _FREE_PADDING
            groups[span.row] = longest
        return groups

    def _run_group(self, spans: list[Span]) -> NDArray[np.floating]:
        span = spans[0]
        all_logits = span.logits <= 1 or self.gives_all_logits
        if len(span.tokens) == 1 or (all_logits and (self.continues_with_several or not span.start)):
            return self.call(spans)
        singles = [Span(span.row, span.start + index, [token], 1) for index, token in enumerate(span.tokens)]
        return np.concatenate([self.call([single]) for single in singles], axis=1)

    def call(self, spans: list[Span]) -> NDArray[np.floating]:
        ids, starts = np.array([span.tokens for span in spans]), np.array([span.start for span in spans])
        count, longest = ids.shape[1], int(starts.max())
        firsts = longest - starts if self.batching == "left" else np.zeros_like(starts)
        places = np.arange(longest + count)
        mask = (places >= firsts[:, None]) & (places < (firsts + starts + count)[:, None])
        feed = self.inputs.feed(ids, mask, starts, max(1, *(span.logits for span in spans)))
        for index, port in enumerate(self.inputs.pasts):
            pasts = [self._rows.get(span.row, self._empty)[index][:, : span.start] for span in spans]
            feed[port.name] = _stack(pasts, firsts, longest)
        for span in spans:  # Its tokens are in the feed now. If the call fails, the row is freed.
            self._rows.pop(span.row, None)
            self._batched.discard(span.row)
        del pasts
        logits, *presents = self.session.run(self._outputs, feed)
        if any(present.shape[2] != longest + count for present in presents):
            raise GenerationError(
                "the graph dropped part of its cache. Set --max-context to its sliding window."
            )
        for index, (span, first) in enumerate(zip(spans, firsts, strict=True)):
            self._rows[span.row] = [
                present[index, :, first : first + span.start + count] for present in presents
            ]
        if len(spans) > 1:
            self._batched.update(span.row for span in spans)
        return np.asarray(logits).reshape(len(spans), -1, logits.shape[-1])


def _stack(pasts: list[np.ndarray], firsts: np.ndarray, longest: int) -> np.ndarray:
    if len(pasts) == 1:
        return np.ascontiguousarray(pasts[0][None])
    heads, _, size = pasts[0].shape
    batch = np.zeros((len(pasts), heads, longest, size), pasts[0].dtype)
    for padded, past, first in zip(batch, pasts, firsts, strict=True):
        padded[:, first : first + past.shape[1]] = past
    return batch
