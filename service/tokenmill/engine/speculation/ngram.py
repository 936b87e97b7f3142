"""Drafts what followed the last time that the text ended this way."""

from tokenmill.engine.speculation.acceptance import AcceptanceRate

# The chance that a draft token is accepted, by the number of tokens that match before it.
_PRIOR = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
_LONGEST_SEARCH = len(_PRIOR) - 1  # A longer match would be trusted no more.
_TRUSTED_MATCH = 3  # A shorter match is searched again at each token, in case there is a longer one.


class NgramProposer:
    """Scores itself on every token, drafted or not, so a request that never repeats gets no drafts."""

    def __init__(self, prompt: list[int]) -> None:
        self._text = "".join(map(chr, prompt))  # As a string, for `rfind`.
        self._acceptance = AcceptanceRate(_PRIOR)
        self._source = self._matched = 0  # The `matched` tokens before `source` are also the last ones.
        self._search()

    def propose(self, tokens: list[int], most: int, threshold: float) -> list[int]:
        """Drafts for as long as the chance that every token is accepted is above the threshold."""
        for token in tokens[len(self._text) :]:
            self._follow(token)
        draft: list[int] = []
        chance, period = 1.0, len(tokens) - self._source
        while self._matched and len(draft) < most:
            chance *= self._acceptance.of(self._matched + len(draft))
            if chance <= threshold:
                break
            draft.append(tokens[self._source + len(draft) % period])
        return draft

    def _follow(self, token: int) -> None:
        right = self._matched > 0 and ord(self._text[self._source]) == token
        self._acceptance.record(self._matched, right)
        self._text += chr(token)
        if right and self._matched >= _TRUSTED_MATCH:
            self._source, self._matched = self._source + 1, self._matched + 1
        else:
            self._search()

    def _search(self) -> None:
        text, self._matched = self._text, 0
        end = len(text) - 1
        for length in range(1, min(_LONGEST_SEARCH, end) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            self._source, self._matched = start + length, length
            end = self._source
