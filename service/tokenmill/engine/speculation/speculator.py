"""Adds guessed tokens to a step. A guess is kept only if it equals the sample, so no result changes."""

import logging
from weakref import WeakKeyDictionary

from tokenmill.engine.costs import break_even_chance
from tokenmill.engine.generation import Generation
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.draft_model import DraftModel
from tokenmill.engine.speculation.ngram import NgramProposer
from tokenmill.runtime.decoder import Limits

log = logging.getLogger(__name__)

# Attention pads every decoding row to the longest. Past about this many tokens in all, that starts to show.
_PADDED_TOKENS = 96


class Speculator:
    def __init__(self, limits: Limits, lookup: bool = True, draft: DraftModel | None = None) -> None:
        self._limits, self._use_lookup, self._draft = limits, lookup, draft
        self._lookups: WeakKeyDictionary[Sequence, NgramProposer] = WeakKeyDictionary()

    def guess(self, decoding: list[Generation], step_tokens: int) -> dict[Sequence, list[int]]:
        """Guesses for as long as a guess is likely to save more than it costs."""
        depth = sum(generation.sequence.computed for generation in decoding) // max(len(decoding), 1)
        threshold = 0 if self._limits.padded else break_even_chance(depth, step_tokens)
        longest = min(self._limits.max_decode_span, max(4, _PADDED_TOKENS // max(len(decoding), 1)))
        guesses: dict[Sequence, list[int]] = {}
        unanswered: dict[Sequence, int] = {}
        for generation in decoding:
            sequence, most = generation.sequence, min(longest, generation.remaining) - 1
            if most > 0:
                forced = generation.grammar.forced()[:most] if generation.grammar else []
                guesses[sequence] = forced or self._look_up(sequence, most, threshold)
                if not forced and len(guesses[sequence]) < 2 < generation.remaining // 4:
                    unanswered[sequence] = most
        if self._draft and unanswered:
            try:
                guesses |= {
                    s: found for s, found in self._draft.guess(unanswered, threshold).items() if found
                }
            except Exception:
                log.exception("The draft model failed, and is no longer used")
                self._draft = None
        return guesses

    def _look_up(self, sequence: Sequence, most: int, threshold: float) -> list[int]:
        if not self._use_lookup:
            return []
        if sequence not in self._lookups:
            self._lookups[sequence] = NgramProposer(sequence.tokens)
        return self._lookups[sequence].guess(sequence.tokens, most, threshold)
