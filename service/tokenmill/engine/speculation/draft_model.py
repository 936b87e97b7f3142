"""Guesses from a smaller model. Its cache has a row beside each of the served model's."""

from collections.abc import Hashable
from collections.abc import Sequence as Many
from dataclasses import dataclass, field, replace

from tokenmill.engine.sampling.logprobs import Distribution
from tokenmill.engine.sampling.sampler import best_of
from tokenmill.engine.sequence import Sequence, common_length
from tokenmill.engine.speculation.acceptance import AcceptanceRate
from tokenmill.runtime.decoder import Decoder, Limits, Logits, Span

# The chance that a guess is right, by the fifth of [0, 1] that the draft model's own confidence is in.
_PRIOR = (0.3, 0.45, 0.6, 0.75, 0.92)
_CATCH_UP_CHUNK = 128


def paired_limits(target: Limits, draft: Limits) -> Limits:
    slack = max(target.row_slack, draft.row_slack + target.max_decode_span)
    return replace(target, token_bytes=target.token_bytes + draft.token_bytes, row_slack=slack)


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)  # What the draft's cache holds.
    scope: Hashable = None
    sequence: int = -1
    odds: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(_PRIOR))
    hit_rate: float = 0.7
    guessed: list[tuple[int, int, int]] = field(default_factory=list)  # Position, token and level.


class DraftModel:
    """Also the served model's Decoder, so that a row's memory is counted and freed in both caches."""

    def __init__(self, target: Decoder, draft: Decoder, relative_cost: float, vocabulary: int) -> None:
        self.limits = paired_limits(target.limits, draft.limits)
        self._target, self._draft = target, draft
        self._cost, self._vocabulary = relative_cost, vocabulary
        self._rows = [_Row() for _ in range(self.limits.rows)]

    def run(self, spans: Many[Span]) -> Logits:
        return self._target.run(spans)

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        self._target.copy(source, target, start, end)

    def truncate(self, row: int, length: int) -> None:
        self._target.truncate(row, length)
        self._draft.truncate(row, length)
        del self._rows[row].tokens[length:]

    def guess(self, wanted: dict[Sequence, int], threshold: float) -> dict[Sequence, list[int]]:
        """At most so many guesses for each sequence, while one more is likely to pay for its draft step."""
        worth_a_step = threshold + 2 * self._cost
        guesses: dict[Sequence, list[int]] = {sequence: [] for sequence in wanted}
        chances = dict.fromkeys(self._ready(list(wanted), worth_a_step), 1.0)
        while chances:
            spans = [self._feed(sequence, sequence.tokens + guesses[sequence], 1) for sequence in chances]
            for sequence, logits in zip(list(chances), self._draft.run(spans), strict=True):
                row, token = self._rows[sequence.row], best_of(logits[: self._vocabulary])
                level = int(Distribution(logits, self._vocabulary).probability(token) * len(_PRIOR))
                row.guessed.append((len(row.tokens), token, level))
                chances[sequence] *= row.odds.of(level)
                if chances[sequence] > threshold:
                    guesses[sequence].append(token)
                if (
                    len(guesses[sequence]) == wanted[sequence]
                    or chances[sequence] * row.hit_rate <= worth_a_step
                ):
                    del chances[sequence]
        return guesses

    def _ready(self, sequences: list[Sequence], worth_a_step: float) -> list[Sequence]:
        """Those that are worth guessing for, and that the draft has read. One other reads a chunk."""
        limits = self._draft.limits
        for sequence in sequences:
            self._review(sequence)
        worthy = [
            sequence
            for sequence in sequences
            if self._rows[sequence.row].hit_rate > worth_a_step
            and len(sequence.tokens) + self.limits.max_decode_span < limits.context
        ]
        behind = [s for s in worthy if len(s.tokens) - len(self._rows[s.row].tokens) > limits.max_decode_span]
        for sequence in behind[:1]:
            end = min(len(self._rows[sequence.row].tokens) + _CATCH_UP_CHUNK, len(sequence.tokens) - 1)
            self._draft.run([self._feed(sequence, sequence.tokens[:end], 0)])
        return [sequence for sequence in worthy if sequence not in behind]

    def _review(self, sequence: Sequence) -> None:
        """Learns from the last guesses, and forgets cached tokens that the sequence does not have."""
        row = self._rows[sequence.row]
        if row.sequence != sequence.id:
            tokens = row.tokens if row.scope == sequence.scope else []
            row = self._rows[sequence.row] = _Row(tokens, sequence.scope, sequence.id)
        row.hit_rate += 0.002  # So that a draft that was given up is tried again, now and then.
        for position, token, level in row.guessed:
            right = sequence.tokens[position : position + 1] == [token]
            row.odds.record(level, right)
            row.hit_rate += 0.06 * (right - row.hit_rate)
            if not right:
                break
        row.guessed.clear()
        del row.tokens[min(common_length(row.tokens, sequence.tokens), len(sequence.tokens) - 1) :]

    def _feed(self, sequence: Sequence, tokens: list[int], logits: int) -> Span:
        row = self._rows[sequence.row]
        span = Span(sequence.row, len(row.tokens), tokens[len(row.tokens) :], logits)
        row.tokens = list(tokens)
        return span
