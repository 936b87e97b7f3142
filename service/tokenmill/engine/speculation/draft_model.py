"""Drafts from a smaller model, which has a cache of its own, of any kind, on the same budget."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.interface import NO_ROW, Cache, Lease, common_length
from tokenmill.engine.sampling.logprobs import Distribution
from tokenmill.engine.sampling.sampler import best_of
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.acceptance import AcceptanceRate
from tokenmill.runtime.runner import Logits, Runner, Span

# The chance that a token is accepted, by the fifth of [0, 1] that the draft model's own confidence is in.
_PRIOR = (0.3, 0.45, 0.6, 0.75, 0.92)
_FIRST_HIT_RATE = 0.7  # Optimistic, so that every sequence is tried.
_HIT_RATE_LEARNING = 0.06  # An average over roughly the last 16 tokens.
_HIT_RATE_RECOVERY = 0.002  # Added in each step, so that a sequence that was given up is tried again.
_STEP_OVERHEAD = 2  # A small model's step costs about twice what its share of the weights suggests.
_CATCH_UP_CHUNK = 128  # Prompt tokens in one step. The streams wait for them.


class _Proposal(NamedTuple):
    position: int
    token: int
    level: int


@dataclass
class _State:
    lease: Lease  # On the sequence's own list of tokens.
    uncommitted: list[int] = field(default_factory=list)  # What the row holds past `lease.computed`.
    proposals: list[_Proposal] = field(default_factory=list)  # Those not yet learnt from.
    acceptance: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(_PRIOR))
    hit_rate: float = _FIRST_HIT_RATE


class DraftModel:
    def __init__(
        self, runner: Runner, cache: Cache, budget: CacheBudget, relative_cost: float, vocabulary: int
    ) -> None:
        """The runner needs as many rows as the served model's. Only tokens below `vocabulary` are drafted."""
        self._runner, self._limits, self.cache, self._budget = runner, runner.limits, cache, budget
        self._cost, self._vocabulary = relative_cost, vocabulary
        self._states: dict[Sequence, _State] = {}

    def propose(self, wanted: dict[Sequence, int], threshold: float) -> dict[Sequence, list[int]]:
        """At most so many tokens for each sequence, while one more is likely to pay for its draft step."""
        worth_a_step = threshold + _STEP_OVERHEAD * self._cost
        drafts: dict[Sequence, list[int]] = {}
        chances = dict.fromkeys(self._ready(wanted, worth_a_step), 1.0)
        inputs = {sequence: sequence.tokens[self._states[sequence].lease.computed :] for sequence in chances}
        while spans := {s: span for s, tokens in inputs.items() if (span := self._feed(s, tokens, 1))}:
            inputs = {}
            for (sequence, span), logits in zip(
                spans.items(), self._runner.run([*spans.values()]), strict=True
            ):
                state = self._states[sequence]
                state.proposals.append(proposal := self._pick(logits, span.end))
                chances[sequence] *= state.acceptance.of(proposal.level)
                if chances[sequence] > threshold:
                    (draft := drafts.setdefault(sequence, [])).append(proposal.token)
                    if len(draft) < wanted[sequence] and chances[sequence] * state.hit_rate > worth_a_step:
                        inputs[sequence] = [proposal.token]
        return drafts

    def release(self, sequence: Sequence) -> None:
        if (state := self._states.pop(sequence, None)) and state.lease.row != NO_ROW:
            self._commit(state)
            self.cache.free(state.lease)

    def clear_cache(self) -> None:
        while self._states:
            if (lease := self._states.popitem()[1].lease).row != NO_ROW:
                self.cache.free(lease, keep=False)
        self.cache.clear()

    def _pick(self, logits: Logits, position: int) -> _Proposal:
        token = best_of(logits[: self._vocabulary])
        confidence = Distribution(logits, self._vocabulary).probability(token)
        return _Proposal(position, token, int(confidence * len(_PRIOR)))

    def _ready(self, wanted: dict[Sequence, int], worth_a_step: float) -> list[Sequence]:
        """Those that are worth drafting for, and whose tokens the draft model has. One other gets a chunk."""
        ready: list[Sequence] = []
        behind: list[Sequence] = []
        for sequence, most in wanted.items():
            if not (state := self._states.get(sequence)):
                state = self._states[sequence] = _State(Lease(sequence.tokens, sequence.scope))
            self._learn(state)
            fits = len(sequence.tokens) + most <= self._limits.context
            if fits and state.hit_rate > worth_a_step and self._catch_up(state):
                missing = len(sequence.tokens) - state.lease.computed
                (ready if missing <= self._limits.max_decode_span else behind).append(sequence)
        for sequence in behind[:1]:
            start = self._states[sequence].lease.computed
            end = min(start + min(_CATCH_UP_CHUNK, self._limits.max_prefill_span), len(sequence.tokens) - 1)
            if span := self._feed(sequence, sequence.tokens[start:end], 0):
                self._runner.run([span])
        return ready

    def _learn(self, state: _State) -> None:
        state.hit_rate += _HIT_RATE_RECOVERY
        for position, token, level in state.proposals:
            accepted = state.lease.tokens[position : position + 1] == [token]
            state.acceptance.record(level, accepted)
            state.hit_rate += _HIT_RATE_LEARNING * (accepted - state.hit_rate)
            if not accepted:
                break
        state.proposals.clear()

    def _catch_up(self, state: _State) -> bool:
        """Takes all that needs no run. False if there is no memory to spare for the sequence."""
        lease, reusable = state.lease, len(state.lease.tokens) - 1
        if lease.row == NO_ROW:
            if self._budget.claims or self.cache.demand(lease, reusable) > self._budget.available:
                return False
            self.cache.admit(lease, reusable)
        else:
            self._commit(state)
            if len(lease.tokens) - lease.computed > self._limits.max_decode_span:
                self.cache.match(lease, reusable)
        return True

    def _commit(self, state: _State) -> None:
        """Keeps what the sequence turned out to have, short of its last token, whose logits come next."""
        lease, written = state.lease, state.lease.computed + len(state.uncommitted)
        known = lease.tokens[lease.computed : min(written, len(lease.tokens) - 1)]
        valid = lease.computed + common_length(state.uncommitted, known)
        self.cache.commit(lease, self.cache.rewind(lease, valid) if valid < written else valid)
        state.uncommitted.clear()

    def _feed(self, sequence: Sequence, tokens: list[int], logits: int) -> Span | None:
        """None if memory is short."""
        state = self._states[sequence]
        span = Span(state.lease.row, state.lease.computed + len(state.uncommitted), tokens, logits)
        if not self.cache.allocate(state.lease, span.end):
            return None
        state.uncommitted += tokens
        return span
