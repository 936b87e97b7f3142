"""Turns tokens into text one at a time, although a token's text depends on its neighbours."""

from collections.abc import Sequence

from tokenmill.text.tokenizer import Tokenizer

_UNFINISHED = "\ufffd"  # What a character decodes to until its last byte has come.
_CONTEXT = 8  # Tokens. Twice the most that one character takes, at a byte each.
_LONGEST_WINDOW = 64  # Tokens. Bounds the work for each token when a model writes only invalid bytes.


class Detokenizer:
    """Decodes a window of recent tokens, and gives out what is new in it.

    The window starts with tokens that were already given out, because SentencePiece drops a space
    that opens a text. A character that is still unfinished when the reply ends is left out.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], shown: frozenset[int] = frozenset()
    ) -> None:
        """Special tokens have no text, but for those in `shown`."""
        self._decode, self._special, self._shown = tokenizer.decode, tokenizer.special, shown
        self._restart([token for token in prompt[-_CONTEXT:] if token not in self._special])

    def add(self, token: int) -> str:
        if token in self._special and token not in self._shown:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        finished = text.rstrip(_UNFINISHED)
        if len(self._window) >= _LONGEST_WINDOW and len(text) - len(finished) > _LONGEST_WINDOW // 2:
            finished = text  # Too long to be an unfinished character, so these bytes are invalid.
        new = finished[self._given :]
        self._given += len(new)
        if new and finished == text and len(self._window) > 2 * _CONTEXT:
            self._restart(self._window[-_CONTEXT:])
        return new

    def _restart(self, context: list[int]) -> None:
        # Start on a character's first byte. One stray byte makes a byte-fallback decoder reject them all.
        whole = (
            start
            for start in range(len(context))
            if not self._decode(context[start:]).startswith(_UNFINISHED)
        )
        self._window = context[next(whole, len(context)) :]
        self._given = len(self._decode(self._window).rstrip(_UNFINISHED))
