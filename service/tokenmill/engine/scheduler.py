"""Decides what one model computes in each step."""

import time
from collections import deque
from dataclasses import dataclass

from tokenmill.engine.costs import token_cost
from tokenmill.engine.rows import Rows
from tokenmill.engine.sequence import Sequence
from tokenmill.runtime.decoder import Limits, Span

# Tokens of memory left for each running sequence when another joins, so that none is paused at once.
_HEADROOM = 16
# The most prompt positions scored in one step. Each takes a vocabulary's worth of memory.
_MOST_LOGITS = 64


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    span: Span


class Scheduler:
    """Every step advances all short spans, such as decoding, and one chunk of one long prompt."""

    def __init__(self, limits: Limits, rows: Rows, chunk: int = 256) -> None:
        self._limits, self.rows = limits, rows
        self._chunk = min(chunk, limits.max_prefill_span)
        self._steps = 0
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, keep: bool = True) -> None:
        """`keep` leaves its tokens cached for others."""
        if sequence.row >= 0:
            self.running.remove(sequence)
            self.rows.release(sequence, keep)
        else:
            self.waiting.remove(sequence)
            self.rows.stop_waiting()

    def overdue(self) -> list[Sequence]:
        now = time.monotonic()
        return [sequence for sequence in self.waiting if now > sequence.deadline and not sequence.preempted]

    def schedule(self) -> list[Work]:
        self._steps += 1
        self._make_room()
        self._admit()
        for sequence in self.running:
            self.rows.catch_up(sequence)
        short = [sequence for sequence in self.running if sequence.pending <= self._limits.max_decode_span]
        long = [sequence for sequence in self.running if sequence.pending > self._limits.max_decode_span]
        step = [self._work(sequence, sequence.pending) for sequence in self._without_twins(short)]
        return step + [self._work(sequence, self._chunk_for(sequence)) for sequence in self._next_long(long)]

    def _make_room(self) -> None:
        """Pauses the newest sequences until the older ones have memory for their next token."""
        index = 0
        while index < len(self.running):
            if self.rows.grow(self.running[index]):
                index += 1
            else:
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
                newest.preempted = True
                self.preemptions += 1

    def _admit(self) -> None:
        while self.waiting and self.rows.acquire(self.waiting[0], _HEADROOM * len(self.running)):
            sequence = self.waiting.popleft()
            sequence.admitted = sequence.admitted or time.monotonic()
            self.running.append(sequence)

    def _without_twins(self, short: list[Sequence]) -> list[Sequence]:
        """Of equal prompts, one is computed now. The others copy it in the next step."""
        first: dict[object, Sequence] = {}
        for sequence in short:
            fresh = sequence.computed < sequence.read
            first.setdefault((sequence.scope, *sequence.tokens) if fresh else sequence.id, sequence)
        return list(first.values())

    def _next_long(self, long: list[Sequence]) -> list[Sequence]:
        """The oldest and the shortest take turns, so a huge prompt neither starves nor starves others."""
        return long[:1] if self._steps % 2 else sorted(long, key=lambda sequence: sequence.pending)[:1]

    def _chunk_for(self, sequence: Sequence) -> int:
        """While others are decoding, a chunk may cost only a few of their steps."""
        decoding = sum(other.pending == 1 for other in self.running)
        if not decoding:
            return self._chunk
        affordable = int((96 + 16 * decoding) / token_cost(sequence.computed))
        return min(self._chunk, max(affordable, self._limits.max_decode_span + 2))

    def _work(self, sequence: Sequence, size: int) -> Work:
        start = sequence.computed
        end = min(start + size, len(sequence.tokens), sequence.read + _MOST_LOGITS)
        span = Span(sequence.row, start, sequence.tokens[start:end], max(0, end - sequence.read))
        return Work(sequence, span)
