"""The Decoder for graphs that return a longer cache from each call: the dynamic layout, and other tools'."""

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import GenerationError, ModelFolderError
from tokenmill.runtime.decoder import Limits, Logits, Placement, Span
from tokenmill.runtime.graph_inputs import GraphInputs
from tokenmill.runtime.grouping import run_in_groups
from tokenmill.runtime.session import open_session

log = logging.getLogger(__name__)

# Which rows may share a call: none, those of one length, or any, with the shorter pasts padded on that side.
Batching = Literal["none", "equal", "left", "right"]
_PROBE = [11, 7, 23, 5, 17, 3, 29, 13, 19, 2, 31, 37]


class GrowingDecoder:
    """What a graph tolerates is not written in it, so it is found out by trying, at load."""

    def __init__(self, placement: Placement) -> None:
        self._session = open_session(placement.graph, placement.provider)
        self._inputs = inputs = GraphInputs(self._session, placement.geometry)
        self._empty = inputs.empty_cache()
        self._rows: dict[int, list[np.ndarray]] = {}  # Never written to, so rows may share them.
        self._outputs = [inputs.logits, *(port.name for port in inputs.presents)]
        self.batching: Batching = "none"
        self._several_tokens = False  # Whether a call with a past may bring more than one token.
        self._tolerance = 1e-3 if placement.exact else 0.05
        self._probe()
        token_bytes = sum(empty.shape[0] * empty.shape[2] * empty.itemsize for empty in self._empty)
        self.limits = Limits(
            rows=placement.rows,
            context=placement.context,
            span=256,
            side_span=8 if self._several_tokens else 1,
            token_bytes=3 * token_bytes,  # In a call, a row is there as itself, padded, and extended.
            row_slack=8,
        )

    def run(self, spans: Sequence[Span]) -> Logits:
        return run_in_groups(spans, self._group_of, self._run_group)

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        self._rows[target] = self.read(source, end)

    def truncate(self, row: int, length: int) -> None:
        self._rows[row] = [tensor.copy() for tensor in self.read(row, length)]

    def read(self, row: int, length: int) -> list[NDArray[np.floating]]:
        return [tensor[:, :length] for tensor in self._rows.get(row, self._empty)]

    def _group_of(self, span: Span) -> Hashable:
        if len(span.tokens) > 1 or not span.start or self.batching == "none":
            return "row", span.row
        return span.start if self.batching == "equal" else None

    def _run_group(self, spans: list[Span]) -> NDArray[np.floating]:
        span = spans[0]
        all_logits = span.logits <= 1 or self._all_logits
        if len(span.tokens) == 1 or (all_logits and (self._several_tokens or not span.start)):
            return self._call(spans)
        singles = [Span(span.row, span.start + index, [token], 1) for index, token in enumerate(span.tokens)]
        return np.concatenate([self._call([single]) for single in singles], axis=1)

    def _call(self, spans: list[Span]) -> NDArray[np.floating]:
        ids, starts = np.array([span.tokens for span in spans]), np.array([span.start for span in spans])
        count, longest = ids.shape[1], int(starts.max())
        firsts = longest - starts if self.batching == "left" else np.zeros_like(starts)
        places = np.arange(longest + count)
        mask = (places >= firsts[:, None]) & (places < (firsts + starts + count)[:, None])
        feed = self._inputs.feed(ids, mask, starts, max(1, *(span.logits for span in spans)))
        for index, port in enumerate(self._inputs.pasts):
            pasts = [self._rows.get(span.row, self._empty)[index][:, : span.start] for span in spans]
            feed[port.name] = _stack(pasts, firsts, longest)
        logits, *presents = self._session.run(self._outputs, feed)
        if any(present.shape[2] != longest + count for present in presents):
            raise GenerationError(
                "the graph dropped part of its cache. Set --max-context to its sliding window."
            )
        for index, (span, first) in enumerate(zip(spans, firsts, strict=True)):
            self._rows[span.row] = [
                present[index, :, first : first + span.start + count] for present in presents
            ]
        return np.asarray(logits).reshape(len(spans), -1, logits.shape[-1])

    def _probe(self) -> None:
        """Each faster way of calling must give what one token at a time gives."""
        try:
            self._all_logits = self._call([Span(0, 0, _PROBE, len(_PROBE))]).shape[1] == len(_PROBE)
            alone = np.concatenate(
                [self._call([Span(0, at, _PROBE[at : at + 1], 1)])[0] for at in range(2, len(_PROBE))]
            )
        except Exception as error:
            raise ModelFolderError(f"The graph fails on a plain prompt and reply: {error}") from error
        # Rounding depends on the shape of a call. A wrong position or mask moves logits far more.
        tolerance = self._tolerance * alone.astype(np.float32).std()
        reference = self._rows[0]

        def agrees(call: Callable[[], NDArray[np.floating]], positions: list[int]) -> bool:
            self._rows = dict.fromkeys(range(3), reference)
            try:
                error = call().reshape(len(positions), -1) - alone[np.array(positions) - 2]
                return bool(error.astype(np.float32).std(axis=1).max() < tolerance)
            except Exception:
                return False

        def batch(positions: list[int]) -> NDArray[np.floating]:
            """The second step shows whether the first left the cache right."""
            for back in (1, 0):
                logits = self._call(
                    [Span(row, at - back, [_PROBE[at - back]], 1) for row, at in enumerate(positions)]
                )
            return logits

        self._several_tokens = agrees(lambda: self._call([Span(0, 4, _PROBE[4:9], 5)]), [4, 5, 6, 7, 8])
        ways: list[tuple[Batching, list[int]]] = [
            ("left", [3, 11, 6]),
            ("right", [3, 11, 6]),
            ("equal", [6, 6, 6]),
            ("none", []),
        ]
        for self.batching, positions in ways:
            if positions and agrees(partial(batch, positions), positions):
                break
        self._rows = {}
        log.debug("The graph batches %s, and takes several tokens: %s", self.batching, self._several_tokens)


def _stack(pasts: list[np.ndarray], firsts: np.ndarray, longest: int) -> np.ndarray:
    if len(pasts) == 1:
        return np.ascontiguousarray(pasts[0][None])
    heads, _, size = pasts[0].shape
    batch = np.zeros((len(pasts), heads, longest, size), pasts[0].dtype)
    for padded, past, first in zip(batch, pasts, firsts, strict=True):
        padded[:, first : first + past.shape[1]] = past
    return batch
