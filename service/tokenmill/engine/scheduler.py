"""Decides what one model computes in each step."""

from collections import deque
from dataclasses import dataclass

from tokenmill.engine.rows import Rows
from tokenmill.engine.sequence import Sequence
from tokenmill.runtime.decoder import Limits, Span

# Tokens of memory left for each running sequence when another joins, so that none is paused at once.
_HEADROOM = 16


@dataclass(frozen=True, slots=True)
class Work:
    sequence: Sequence
    span: Span


class Scheduler:
    """Every step advances all short spans, such as decoding, and one chunk of one long prompt."""

    def __init__(self, limits: Limits, rows: Rows, chunk: int = 256) -> None:
        self._limits, self._rows = limits, rows
        self._chunk = min(chunk, limits.span)
        self._steps = 0
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first.
        self.pauses = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._rows.release(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> list[Work]:
        self._steps += 1
        self._make_room()
        self._admit()
        short = [sequence for sequence in self.running if sequence.pending <= self._limits.side_span]
        long = [sequence for sequence in self.running if sequence.pending > self._limits.side_span]
        step = [self._work(sequence) for sequence in short + self._next_long(long)]
        return step if self._limits.ragged or not step else self._alike(step)

    def _make_room(self) -> None:
        """Pauses the newest sequences until the older ones have memory for their next token."""
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self._rows.grow(sequence, len(sequence.tokens)):
                index += 1
            else:
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
                self.pauses += 1

    def _admit(self) -> None:
        while self.waiting and self._rows.acquire(self.waiting[0], _HEADROOM * len(self.running)):
            self.running.append(self.waiting.popleft())

    def _next_long(self, long: list[Sequence]) -> list[Sequence]:
        """The oldest and the shortest take turns, so a huge prompt neither starves nor starves others."""
        return long[:1] if self._steps % 2 else sorted(long, key=lambda sequence: sequence.pending)[:1]

    def _work(self, sequence: Sequence) -> Work:
        tokens = sequence.tokens[sequence.computed : sequence.computed + self._chunk]
        return Work(
            sequence, Span(sequence.row, sequence.computed, tokens, int(len(tokens) == sequence.pending))
        )

    def _alike(self, step: list[Work]) -> list[Work]:
        """The spans that start and end with the oldest sequence's."""
        shapes = [(work.span.start, len(work.span.tokens)) for work in step]
        oldest = min(range(len(step)), key=lambda index: step[index].sequence.id)
        return [work for work, shape in zip(step, shapes, strict=True) if shape == shapes[oldest]]
