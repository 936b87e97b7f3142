"""One model's step: schedule, run, sample, emit."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from tokenmill.engine.events import Event, Failure
from tokenmill.engine.generation import Generation
from tokenmill.engine.scheduler import Scheduler, Work
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.errors import GenerationError, OverloadedError, TokenmillError
from tokenmill.runtime.decoder import Decoder, Logits, Span

log = logging.getLogger(__name__)


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0
    model_seconds: float = 0
    endings: Counter[str] = field(default_factory=Counter)


class Worker:
    def __init__(self, decoder: Decoder, scheduler: Scheduler, speculator: Speculator) -> None:
        self._decoder, self._speculator = decoder, speculator
        self._generations: dict[int, Generation] = {}
        self.scheduler = scheduler
        self.totals = Totals()

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def cache_usage(self) -> float:
        """The share of the budget that this model's running sequences hold."""
        return self.scheduler.rows.usage

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence.id] = generation
        self.scheduler.add(generation.sequence)

    def cancel(self, sequence: int) -> None:
        if sequence in self._generations:
            self._end(sequence, "abort")

    def step(self) -> list[Event]:
        events: list[Event] = [
            self._fail(sequence.id, OverloadedError("The request waited too long in the queue."), "timeout")
            for sequence in self.scheduler.overdue()
        ]
        if not (step := self.scheduler.schedule()):
            return events
        guesses = self._guesses(step)
        spans = [work.span.followed_by(guessed) for work, guessed in zip(step, guesses, strict=True)]
        try:
            logits = self._run(spans)
        except Exception as error:
            log.exception("A model step failed")
            return events + [self._fail(work.sequence.id, _as_failure(error)) for work in step]
        for work, span, guessed in zip(step, spans, guesses, strict=True):
            work.sequence.computed += len(work.span.tokens)
            if span.logits:
                events += self._advance(self._generations[work.sequence.id], logits[: span.logits], guessed)
                logits = logits[span.logits :]
        return events

    def _guesses(self, step: list[Work]) -> list[list[int]]:
        decoding = [self._generations[work.sequence.id] for work in step if work.sequence.pending == 1]
        guesses = self._speculator.guess(decoding, sum(len(work.span.tokens) for work in step))
        return [guesses.get(work.sequence, []) for work in step]

    def _run(self, spans: list[Span]) -> Logits:
        start = time.perf_counter()
        logits = self._decoder.run(spans)
        self.totals.steps += 1
        self.totals.model_seconds += time.perf_counter() - start
        return logits

    def _advance(self, generation: Generation, logits: Logits, guesses: list[int]) -> list[Event]:
        totals, sequence, first = self.totals, generation.sequence, not generation.completion_tokens
        try:
            delta = generation.advance(logits, guesses)
        except Exception as error:
            log.exception("A request failed")
            return [self._fail(sequence.id, _as_failure(error))]
        if delta is None:
            return []
        if first:
            totals.prompt_tokens += generation.prompt_tokens
            totals.cached_tokens += sequence.cached
        totals.generation_tokens += len(delta.tokens)
        totals.draft_tokens += len(guesses)
        totals.accepted_tokens += len(delta.tokens[1:])
        if delta.finish:
            self._end(sequence.id, delta.finish.reason)
        return [delta]

    def _fail(self, sequence: int, error: TokenmillError, reason: str = "error") -> Failure:
        self._end(sequence, reason)
        return Failure(sequence, error)

    def _end(self, sequence: int, reason: str) -> None:
        self.scheduler.remove(self._generations.pop(sequence).sequence, keep=reason != "error")
        self.totals.endings[reason] += 1


def _as_failure(error: Exception) -> GenerationError:
    return GenerationError(f"Generation failed: {error}")
