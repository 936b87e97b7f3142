"""One model's step: schedule, draft, run, sample, commit."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field

from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.interface import Cache
from tokenmill.engine.events import Event, Failure
from tokenmill.engine.generation import Generation
from tokenmill.engine.scheduler import PREFILL_TOKENS, Scheduler, Work
from tokenmill.engine.sequence import Sequence
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.errors import GenerationError, OverloadedError, TokenmillError
from tokenmill.runtime.runner import Logits, Runner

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
    def __init__(
        self,
        runner: Runner,
        cache: Cache,
        budget: CacheBudget,
        speculator: Speculator,
        prefill_tokens: int = PREFILL_TOKENS,
    ) -> None:
        self.runner, self._cache, self._budget, self._speculator = runner, cache, budget, speculator
        self._generations: dict[int, Generation] = {}
        self._unsettled: dict[Sequence, Generation] = {}  # Left out of steps until their grammars are ready.
        self.scheduler = Scheduler(runner.limits, cache, budget, speculator.release, prefill_tokens)
        self.totals = Totals()

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def cache_usage(self) -> float:
        """The share of the budget that this model's running sequences hold."""
        return sum(sequence.held_bytes for sequence in self.scheduler.running) / self._budget.capacity

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence.id] = generation
        if not generation.settle():
            self._unsettled[generation.sequence] = generation
        self.scheduler.add(generation.sequence)

    def cancel(self, sequence_id: int) -> None:
        if generation := self._generations.get(sequence_id):
            self._end(generation.sequence, "abort")

    def clear_cache(self) -> None:
        """For a worker with no requests left. What it has cached goes back to the budget."""
        self._cache.clear()
        self._speculator.clear_cache()

    def step(self) -> list[Event]:
        """May do nothing, if every sequence waits for its grammar or for memory."""
        events: list[Event] = [
            self._fail(sequence, OverloadedError("The request waited too long in the queue."), "timeout")
            for sequence in self.scheduler.overdue()
        ]
        if step := self.scheduler.schedule(self._unsettled):
            self._run(step, events)
        # Last, so that grammars in other processes have worked while the rest of the step was sampled.
        for sequence, generation in list(self._unsettled.items()):
            try:
                if generation.settle():
                    del self._unsettled[sequence]
                    self._emit(generation, events)
            except Exception as error:
                events.append(self._fail_alone(sequence, error))
        return events

    def _run(self, step: list[Work], events: list[Event]) -> None:
        drafts = self._add_drafts(step)
        began = time.perf_counter()
        try:
            logits = self.runner.run([work.span for work in step])
        except Exception as error:
            log.exception("A model step failed")
            events += [self._fail(work.sequence, _as_failure(error)) for work in step]
            return
        self.totals.steps += 1
        self.totals.model_seconds += time.perf_counter() - began
        first = 0
        for work in step:
            if count := work.span.logits:
                self._advance(work, logits[first : first + count], drafts.get(work.sequence, []), events)
                first += count
            else:
                self._cache.commit(work.sequence, work.span.end)

    def _add_drafts(self, step: list[Work]) -> dict[Sequence, list[int]]:
        """Lengthens the spans. Drafts get only memory that is to spare: no one is preempted for them."""
        decoding, tokens = [], 0
        for work in step:
            tokens += len(work.span.tokens)
            if work.span.start + 1 == len(work.sequence.tokens):
                decoding.append(self._generations[work.sequence.id])
        drafts = self._speculator.propose(decoding, tokens) if decoding else {}
        for work in step if drafts else ():
            if draft := drafts.get(work.sequence):
                if self._cache.allocate(work.sequence, work.span.end + len(draft)):
                    work.span.tokens += draft
                    work.span.logits += len(draft)
                else:
                    del drafts[work.sequence]
        return drafts

    def _advance(self, work: Work, logits: Logits, draft: list[int], events: list[Event]) -> None:
        sequence = work.sequence
        generation = self._generations[sequence.id]
        try:
            generation.advance(logits, draft)
        except Exception as error:
            events.append(self._fail_alone(sequence, error))
            return
        valid = sequence.next_logits
        if draft:
            rejected = work.span.end - valid
            self.totals.draft_tokens += len(draft)
            self.totals.accepted_tokens += len(draft) - rejected
            if rejected:
                valid = self._cache.rewind(sequence, valid)
        self._cache.commit(sequence, valid)
        if not generation.grammar and generation.settle():
            self._emit(generation, events)
        else:
            self._unsettled[sequence] = generation

    def _emit(self, generation: Generation, events: list[Event]) -> None:
        if not (delta := generation.take_delta()):
            return
        totals, sequence = self.totals, generation.sequence
        if len(delta.tokens) == generation.completion_tokens:  # Its first.
            totals.prompt_tokens += sequence.prompt_tokens
            totals.cached_tokens += sequence.cached
        totals.generation_tokens += len(delta.tokens)
        if delta.finish:
            self._end(sequence, delta.finish.reason)
        events.append(delta)

    def _fail_alone(self, sequence: Sequence, error: Exception) -> Failure:
        if isinstance(error, TokenmillError):
            log.warning("A request failed: %s", error)
            return self._fail(sequence, error.with_traceback(None))  # The frames would keep the logits alive.
        log.error("A request failed", exc_info=error)
        return self._fail(sequence, _as_failure(error))

    def _fail(self, sequence: Sequence, error: TokenmillError, reason: str = "error") -> Failure:
        self._end(sequence, reason)
        return Failure(sequence.id, error)

    def _end(self, sequence: Sequence, reason: str) -> None:
        del self._generations[sequence.id]
        self._unsettled.pop(sequence, None)
        self.scheduler.remove(sequence, keep=reason != "error")
        self.totals.endings[reason] += 1


def _as_failure(error: Exception) -> GenerationError:
    return GenerationError(f"Generation failed: {error}")
