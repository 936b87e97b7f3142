"""What a graph tolerates is not written in it, so it is found out at load, by trying each faster way."""

from collections.abc import Sequence

import numpy as np

from tokenmill.errors import ModelFolderError
from tokenmill.runtime.backends.growing import Batching, GrowingDecoder
from tokenmill.runtime.backends.shared_buffer import SharedBufferDecoder
from tokenmill.runtime.decoder import Decoder, GraphDecoder, RunnerConfig, Span

_TEXT = [11, 7, 23, 5, 17, 3, 29, 13, 19, 2, 31, 37]
_PROMPT = 2
_RAGGED, _EQUAL = (2, 10, 5), (5, 5, 5)
_BATCHINGS: list[tuple[Batching, Sequence[int]]] = [("left", _RAGGED), ("right", _RAGGED), ("equal", _EQUAL)]


def open_probed(config: RunnerConfig) -> GraphDecoder:
    decoder = GrowingDecoder(config)
    probe = _Probe(decoder, config.exact)
    decoder.continues_with_several = True
    decoder.continues_with_several = probe.agrees(decoder, [4], count=5)
    for decoder.batching, starts in _BATCHINGS:
        if probe.agrees(decoder, starts):
            break
    else:
        decoder.batching = "none"
    # A graph that takes right padding puts each token where its mask says, so it may write in place.
    if decoder.batching == "right" and decoder.continues_with_several and decoder.gives_all_logits:
        shared = SharedBufferDecoder(config, decoder)
        if probe.agrees(shared, _RAGGED[: shared.limits.rows]):
            return shared
    return decoder


class _Probe:
    def __init__(self, decoder: GrowingDecoder, exact: bool) -> None:
        """The decoder has not been told of any faster way yet, so it takes one token at a time."""
        try:
            decoder.gives_all_logits = (
                decoder.call([Span(0, 0, _TEXT[:_PROMPT], _PROMPT)]).shape[1] == _PROMPT
            )
            self._expected = decoder.run([Span(0, _PROMPT, _TEXT[_PROMPT:], len(_TEXT) - _PROMPT)])
        except Exception as error:
            raise ModelFolderError(f"The graph fails on a plain prompt and reply: {error}") from error
        # Rounding depends on the shape of a call. A wrong position or mask moves logits far more.
        self._tolerance = (1e-3 if exact else 0.05) * self._expected.std()

    def agrees(self, decoder: Decoder, starts: Sequence[int], count: int = 1) -> bool:
        """Continues one row from each start, twice: to see what the first step left in the cache."""
        try:
            for row, start in enumerate(starts):
                decoder.run([Span(row, 0, _TEXT[:start], 0)])
            for done, size in ((0, count), (count, 1)):
                spans = [
                    Span(row, at + done, _TEXT[at + done :][:size], size) for row, at in enumerate(starts)
                ]
                places = [span.start + index - _PROMPT for span in spans for index in range(size)]
                if not np.max((decoder.run(spans) - self._expected[places]).std(axis=1)) < self._tolerance:
                    return False
        except Exception:
            return False
        finally:
            for row in range(len(starts)):
                decoder.truncate(row, 0)
        return True
