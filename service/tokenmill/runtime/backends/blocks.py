"""The runner for the blocks layout. It stands in for an NPU's host program, one row at a time."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.runtime.backends.grouping import run_in_groups
from tokenmill.runtime.backends.in_place import InPlaceRunner
from tokenmill.runtime.row_memory import HostMemory, os_page_tokens
from tokenmill.runtime.runner import Limits, Logits, RowSize, RunnerConfig, Span
from tokenmill.runtime.session import open_session

States = NDArray[np.float32]
_HIDDEN = np.float32(-1e30)
_SHORT_PROMPT = 4  # Up to this many short calls are quicker than the one call at full length.


class BlocksRunner(InPlaceRunner):
    def __init__(self, config: RunnerConfig) -> None:
        shape, folder = config.shape, config.graph.parent
        self._embedding, self._head = (
            open_session(folder / f"{n}.onnx", config.provider) for n in ("embedding", "lm_head")
        )
        self._prefill, self._cached = (
            [
                open_session(folder / f"{kind}_{layer}.onnx", config.provider)
                for layer in range(len(shape.layers))
            ]
            for kind in ("block", "block_cache")
        )
        self._length, self._width = shape.context, self._embedding.get_inputs()[0].shape[1]
        self._vocabulary = shape.vocabulary
        self._memory = cache = HostMemory(shape, config.rows, self._length)
        self._tensors = cache.tensors
        # The engine samples from the logits, so the head's own sampling only needs valid inputs.
        self._sampling = {
            i.name: np.ones(i.shape, np.int64 if "int" in i.type else np.float32)
            for i in self._head.get_inputs()
        }
        self.limits = Limits(
            rows=config.rows,
            context=config.context,
            max_prefill_span=self._length,
            max_decode_span=self._width,
            padded=True,
        )
        self.row_size = RowSize(shape.token_bytes, slack=self._width + os_page_tokens(shape))

    def run(self, spans: list[Span]) -> Logits:
        return run_in_groups(spans, lambda span: span.row, lambda alone: self._run_span(alone[0])[None])

    def _run_span(self, span: Span) -> Logits:
        whole = span.start == 0 and len(span.tokens) > _SHORT_PROMPT * self._width
        states = (
            self._layers(span, self._length)
            if whole
            else np.concatenate([self._layers(p, self._width) for p in self._pieces(span)])
        )
        wanted = states[len(states) - span.logits :]
        logits = np.empty((len(wanted), self._vocabulary), np.float32)
        for first in range(0, len(wanted), self._width):
            piece = wanted[first : first + self._width]
            (found,) = self._head.run(
                ["logits"], {**self._sampling, "hidden_states": _padded(piece, self._width)}
            )
            logits[first : first + self._width] = found[0, : len(piece)]
        return logits

    def _pieces(self, span: Span) -> list[Span]:
        firsts = range(0, len(span.tokens), self._width)
        return [
            replace(span, start=span.start + first, tokens=span.tokens[first : first + self._width])
            for first in firsts
        ]

    def _layers(self, span: Span, width: int) -> States:
        """Through the prefill blocks if `width` is their length, and otherwise the cached ones."""
        count, history = len(span.tokens), 0 if width == self._length else self._length
        mask = np.full((width, history + width), _HIDDEN)
        mask[:, : span.start] = 0
        mask[:, history:][np.tril_indices(width)] = 0
        states = _padded(np.concatenate([self._embed(piece) for piece in self._pieces(span)]), width)
        inputs = {"position_ids": _positions(span, width), "attention_mask": mask[None, None]}
        for layer, block in enumerate(self._cached if history else self._prefill):
            caches = self._tensors[2 * layer : 2 * layer + 2, span.row, None].swapaxes(2, 3)
            if history:
                inputs |= {
                    "history_k": np.ascontiguousarray(caches[0]),
                    "history_v": np.ascontiguousarray(caches[1]),
                }
            states, *news = block.run(None, {**inputs, "input_states": states})
            caches[:, :, span.start : span.start + count] = [new[:, :count] for new in news]
        return states[0, :count]

    def _embed(self, piece: Span) -> States:
        ids = _padded(np.array(piece.tokens, np.int64), self._width)
        states: States = self._embedding.run(
            None, {"input_ids": ids, "position_ids": _positions(piece, self._width)}
        )[0]
        return states[0, : len(piece.tokens)]


def _positions(span: Span, width: int) -> np.ndarray:
    return _padded(np.arange(span.start, span.start + len(span.tokens)), width)


def _padded(values: np.ndarray, width: int) -> np.ndarray:
    """A batch of one, filled up with copies of the last value."""
    return values[None, np.minimum(np.arange(width), len(values) - 1)]
