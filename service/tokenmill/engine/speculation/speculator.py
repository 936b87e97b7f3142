"""Adds draft tokens to a step. One is accepted only if it equals the sample, so no result changes."""

import logging
from itertools import takewhile

from tokenmill.engine.costs import costs_of
from tokenmill.engine.generation import Generation
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.draft_model import DraftModel
from tokenmill.engine.speculation.ngram import NgramProposer
from tokenmill.runtime.runner import Limits

log = logging.getLogger(__name__)

# Where attention pads every decoding row to the longest, that shows past about this many tokens in all.
_PADDED_TOKENS = 96
_SHORTEST_CAP = 4  # However many rows there are, each may have a span of this length.
_GOOD_NGRAM_DRAFT = 2  # With this many tokens for free, the draft model is not asked.
_LEAST_REMAINING = 12  # A reply with fewer tokens to go would not repay the draft model's prefill.


class Speculator:
    def __init__(
        self,
        limits: Limits,
        max_rewind: int,
        vocabulary: int,
        ngrams: bool = True,
        draft_model: DraftModel | None = None,
    ) -> None:
        """`max_rewind` is the cache's, and `vocabulary` is how many tokens the model's embedding has."""
        self._limits, self._vocabulary = limits, vocabulary
        self._longest_span = min(limits.max_decode_span, max_rewind + 1)
        self._use_ngrams, self._draft_model = ngrams, draft_model
        self._proposers: dict[Sequence, NgramProposer] = {}

    def propose(self, decoding: list[Generation], step_tokens: int) -> dict[Sequence, list[int]]:
        """Drafts for as long as one more token is likely to save more than it costs."""
        depth = sum([generation.sequence.computed for generation in decoding]) // len(decoding)
        threshold = 0 if self._limits.padded else costs_of(self._limits).break_even_chance(depth, step_tokens)
        longest = self._longest_span
        if not self._limits.mixed_spans:
            longest = min(longest, max(_SHORTEST_CAP, _PADDED_TOKENS // len(decoding)))
        drafts: dict[Sequence, list[int]] = {}
        unanswered: dict[Sequence, int] = {}
        for generation in decoding:
            sequence, remaining = generation.sequence, generation.remaining
            # A slow grammar cannot check a draft within the step, so the draft would be computed in vain.
            if (most := min(longest, remaining) - 1) <= 0 or (generation.grammar and generation.grammar.slow):
                continue
            if generation.grammar and (forced := generation.grammar.forced()):
                # A tokenizer may have tokens that the embedding lacks. One of them would fail the whole step.
                drafts[sequence] = list(takewhile(lambda token: token < self._vocabulary, forced[:most]))
                continue
            draft = self._from_ngrams(sequence, most, threshold) if self._use_ngrams else []
            if draft:
                drafts[sequence] = draft
            if self._draft_model and len(draft) < _GOOD_NGRAM_DRAFT and remaining >= _LEAST_REMAINING:
                unanswered[sequence] = most
        return drafts | self._from_model(unanswered, threshold) if unanswered else drafts

    def release(self, sequence: Sequence) -> None:
        self._proposers.pop(sequence, None)
        if self._draft_model:
            self._draft_model.release(sequence)

    def clear_cache(self) -> None:
        if self._draft_model:
            self._draft_model.clear_cache()

    def _from_ngrams(self, sequence: Sequence, most: int, threshold: float) -> list[int]:
        if not (proposer := self._proposers.get(sequence)):
            proposer = self._proposers[sequence] = NgramProposer(sequence.tokens)
        return proposer.propose(sequence.tokens, most, threshold)

    def _from_model(self, wanted: dict[Sequence, int], threshold: float) -> dict[Sequence, list[int]]:
        assert self._draft_model
        try:
            return self._draft_model.propose(wanted, threshold)
        except Exception:
            log.exception("The draft model failed, and is no longer used")
            self.clear_cache()
            self._draft_model = None
            return {}
