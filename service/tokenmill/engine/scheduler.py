"""Decides what one model computes in each step."""

import math
import time
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.interface import NO_ROW, Cache
from tokenmill.engine.admission import Admission
from tokenmill.engine.costs import costs_of
from tokenmill.engine.fairness import memory_shares
from tokenmill.engine.prefill import PrefillTurns
from tokenmill.engine.sequence import Sequence
from tokenmill.runtime.runner import Limits, Span

# The most prompt tokens in a step. Sizes from 96 to 384 measured alike, and new requests wait for a step.
PREFILL_TOKENS = 256
# The most positions of one prompt that are scored in a step. Each takes a vocabulary's worth of memory.
_MOST_LOGITS = 64
# Prompts that agree on this many of their next tokens are taken to share a prefix.
_TWIN_TOKENS = 16


@dataclass(slots=True)
class Work:
    sequence: Sequence
    span: Span


class Scheduler:
    """Every step advances all short spans, such as decoding, and a bounded part of the long prompts."""

    def __init__(
        self,
        limits: Limits,
        cache: Cache,
        budget: CacheBudget,
        on_release: Callable[[Sequence], None],
        prefill_tokens: int = PREFILL_TOKENS,
    ) -> None:
        """`on_release` hears of each sequence that gives up its row."""
        self._limits, self._cache, self._budget, self._on_release = limits, cache, budget, on_release
        self._prefill_tokens = min(prefill_tokens, limits.max_prefill_span)
        self._admission, self._turns = Admission(limits.rows, cache, budget), PrefillTurns()
        self._next_deadline = math.inf
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._next_deadline = min(self._next_deadline, sequence.deadline)
        self._admission.reconsider()

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """`keep` leaves its tokens cached for others."""
        if sequence.row == NO_ROW:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            del self._budget.holders[sequence]
            self._cache.free(sequence, keep)
            self._on_release(sequence)
        self._admission.reconsider()

    def overdue(self) -> list[Sequence]:
        if not self.waiting or (now := time.monotonic()) <= self._next_deadline:
            return []
        unstarted = [sequence for sequence in self.waiting if not sequence.preempted]
        self._next_deadline = min((sequence.deadline for sequence in unstarted), default=math.inf)
        return [sequence for sequence in unstarted if now > sequence.deadline]

    def schedule(self, held_back: Container[Sequence] = ()) -> list[Work]:
        """The cache has room for every span. Running sequences get their memory before new ones."""
        step, chunks = self._plan_within_memory(held_back)
        if self.waiting and self._admit():
            step, chunks = self._plan_within_memory(held_back)
        if chunks:
            self._turns.record([work.sequence for work in chunks])
            for work in chunks:
                if len(work.sequence.tokens) - work.span.end <= self._limits.max_decode_span:
                    self._turns.finished(work.sequence, self.running)
        return step

    def _admit(self) -> bool:
        """Whether any sequence came or went."""
        changed = False
        while self.waiting and (decision := self._admission.decide(self.waiting, self.running)):
            changed = True
            for victim in decision.victims:
                self._budget.holders[victim]()
            if not decision.victims:
                self._start(decision.sequence)
        return changed

    def _start(self, sequence: Sequence) -> None:
        self._cache.admit(sequence, sequence.next_logits)
        self._budget.holders[sequence] = partial(self._preempt, sequence)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        if not sequence.preempted:
            sequence.admitted, sequence.cached = time.monotonic(), sequence.computed

    def _preempt(self, sequence: Sequence) -> None:
        """Its tokens stay cached for as long as memory allows. The rest is computed again later."""
        self.remove(sequence)
        self.waiting.append(sequence)
        sequence.preempted = True
        self.preemptions += 1

    def _plan_within_memory(self, held_back: Container[Sequence]) -> tuple[list[Work], list[Work]]:
        """The whole step, and the chunks of long prompts among it."""
        allocate, holders = self._cache.allocate, self._budget.holders
        while True:
            short, chunks = self._plan(held_back)
            step = short + chunks
            for work in step:
                end = work.span.start + len(work.span.tokens)
                if end > work.sequence.allocated and not allocate(work.sequence, end):
                    break
            else:
                return step, chunks
            # The newest of any model gives way, unless another key or request holds more than its share.
            newest = max(holders, key=attrgetter("id"))
            holders[memory_shares(holders).victim_for(newest, 0) or newest]()

    def _plan(self, held_back: Container[Sequence]) -> tuple[list[Work], list[Work]]:
        short: list[Work] = []
        long: list[Sequence] = []
        prompts: set[Hashable] = set()
        streams = 0
        for sequence in self.running:
            if sequence in held_back:
                continue
            if sequence.computed < sequence.next_logits:
                self._match(sequence)
            start, tokens = sequence.computed, sequence.tokens
            if len(tokens) - start == 1:
                streams += 1
                short.append(Work(sequence, Span(sequence.row, start, tokens[start:], 1)))
            elif len(tokens) - start > self._limits.max_decode_span:
                long.append(sequence)
            elif _is_first_twin(sequence, prompts):
                short.append(_work(sequence, sequence.pending))
        return short, self._chunks(long, streams) if long else []

    def _match(self, sequence: Sequence) -> None:
        before = sequence.computed
        self._cache.match(sequence, sequence.next_logits)
        if not sequence.preempted and sequence.next_logits < sequence.prompt_tokens:
            sequence.cached += sequence.computed - before

    def _chunks(self, long: list[Sequence], streams: int) -> list[Work]:
        """While others are decoding, these may cost only a few of their steps."""
        chunks: list[Work] = []
        prompts: set[Hashable] = set()
        costs = costs_of(self._limits)
        tokens, allowance = self._prefill_tokens, costs.prefill_allowance(streams)
        least = min(
            tokens, self._limits.max_decode_span + 2
        )  # However deep, a prompt advances by a long span.
        for sequence in self._turns.order(long):
            cost = costs.of_token(sequence.computed)
            size = int(min(tokens, allowance / cost))
            if chunks and (size < least or not self._limits.mixed_spans):
                break
            if _is_first_twin(sequence, prompts):
                chunks.append(work := _work(sequence, max(size, least)))
                tokens -= len(work.span.tokens)
                allowance -= len(work.span.tokens) * cost
        return chunks


def _is_first_twin(sequence: Sequence, seen: set[Hashable]) -> bool:
    """Of prompts that go on alike, one is computed now. The others find it cached in the next step."""
    start = sequence.computed
    if start >= sequence.next_logits:
        return True
    key = (sequence.scope, start, *sequence.tokens[start : start + _TWIN_TOKENS])
    first = key not in seen
    seen.add(key)
    return first


def _work(sequence: Sequence, size: int) -> Work:
    start = sequence.computed
    end = min(start + size, len(sequence.tokens), sequence.next_logits + _MOST_LOGITS)
    logits = max(0, end - sequence.next_logits)
    return Work(sequence, Span(sequence.row, start, sequence.tokens[start:end], logits))
