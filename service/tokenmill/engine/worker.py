"""One model's step: schedule, run, sample, emit."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from tokenmill.engine.events import Event, Failure
from tokenmill.engine.scheduler import Scheduler, Work
from tokenmill.engine.sequence import Generation
from tokenmill.runtime.decoder import Decoder, Logits

log = logging.getLogger(__name__)


@dataclass
class Totals:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    endings: Counter[str] = field(default_factory=Counter)


class Worker:
    def __init__(self, decoder: Decoder, scheduler: Scheduler) -> None:
        self._decoder = decoder
        self._generations: dict[int, Generation] = {}
        self.scheduler = scheduler
        self.totals = Totals()

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence.id] = generation
        self.scheduler.add(generation.sequence)

    def cancel(self, sequence: int) -> None:
        if sequence in self._generations:
            self._end(sequence, "abort")

    def step(self) -> list[Event]:
        step = self.scheduler.schedule()
        if not step:
            return []
        try:
            logits = iter(self._decoder.run([work.span for work in step]))
        except Exception as error:
            log.exception("A model step failed")
            return [self._fail(work.sequence.id, error) for work in step]
        for work in step:
            work.sequence.computed += len(work.span.tokens)
        return [self._extend(work, next(logits)) for work in step if work.span.logits]

    def _extend(self, work: Work, logits: Logits) -> Event:
        generation = self._generations[work.sequence.id]
        if not generation.completion_tokens:
            self.totals.prompt_tokens += generation.prompt_tokens
        try:
            delta = generation.extend(logits)
        except Exception as error:
            log.exception("A request failed")
            return self._fail(work.sequence.id, error)
        self.totals.generation_tokens += 1
        if delta.finish:
            self._end(delta.sequence, delta.finish.reason)
        return delta

    def _fail(self, sequence: int, error: Exception) -> Failure:
        self._end(sequence, "error")
        return Failure(sequence, f"Generation failed: {error}")

    def _end(self, sequence: int, reason: str) -> None:
        self.scheduler.remove(self._generations.pop(sequence).sequence)
        self.totals.endings[reason] += 1
