"""Turns a sequence's logits into its next tokens and their text, and decides when it is finished."""

from dataclasses import dataclass

import numpy as np

from tokenmill.engine.events import Delta, Finish, FinishReason, Token
from tokenmill.engine.grammars.grammar import Grammar
from tokenmill.engine.sampling.logprobs import Distribution
from tokenmill.engine.sampling.sampler import Sampler, Sampling
from tokenmill.engine.sequence import Sequence
from tokenmill.runtime.runner import Logits
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stops import StopScanner
from tokenmill.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Stopping:
    max_tokens: int
    min_tokens: int = 0
    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Reporting:
    logprobs: int | None = None  # How many alternatives come with each token's logprob.
    score_prompt: bool = False
    shown: frozenset[int] = frozenset()  # Special tokens that stay in the text.


@dataclass(frozen=True)
class Task:
    prompt: list[int]
    sampling: Sampling
    stopping: Stopping
    reporting: Reporting = Reporting()
    grammar: Grammar | None = None


class Generation:
    def __init__(self, task: Task, tokenizer: Tokenizer) -> None:
        self.sequence = Sequence(
            list(task.prompt),
            prompt_tokens=len(task.prompt),
            next_logits=0 if task.reporting.score_prompt else len(task.prompt) - 1,
        )
        self.completion_tokens = 0
        self.remaining = task.stopping.max_tokens
        self.grammar = task.grammar and task.grammar.copy()
        self._stopping, self._alternatives = task.stopping, task.reporting.logprobs
        self._vocabulary = tokenizer.size
        self._sampler = Sampler(task.sampling, task.prompt)
        self._detokenizer = Detokenizer(tokenizer, task.prompt, task.reporting.shown)
        self._stops = StopScanner(task.stopping.strings)
        self._scored_prompt = [Token(task.prompt[0])] if task.reporting.score_prompt else []
        self._reason: FinishReason | None = None
        self._fault: Exception | None = None

    @property
    def ready(self) -> bool:
        """False while its grammar is still working out which tokens may come next."""
        return not self.grammar or self.grammar.ready

    def forced(self) -> list[int]:
        """The tokens that its grammar leaves no choice about. A fault is kept for `advance` to raise."""
        try:
            return self.grammar.forced() if self.grammar else []
        except Exception as error:
            self._fault = error
            return []

    def advance(self, logits: Logits, draft: list[int]) -> Delta | None:
        """Reads logits from `next_logits` on. Those after a draft token count only if it was accepted."""
        if self._fault:
            raise self._fault
        sequence = self.sequence
        tokens: list[Token] = []
        for index in range(len(logits)):
            sequence.next_logits += 1
            if sequence.next_logits < sequence.prompt_tokens:
                self._scored_prompt.append(self._score(logits[index], sequence.tokens[sequence.next_logits]))
            elif not self.remaining:
                self._reason = "length"
            else:
                tokens.append(token := self._generate(logits[index]))
                if self._reason or len(tokens) > len(draft) or token.id != draft[len(tokens) - 1]:
                    break
                if not self.ready:
                    break
        if not (tokens or self._reason):
            return None
        prompt, self._scored_prompt = self._scored_prompt, []
        return Delta(sequence.id, tokens, prompt, self._finish())

    def _score(self, logits: Logits, token: int) -> Token:
        return Distribution(logits, self._vocabulary).score(token, "", self._alternatives or 0)

    def _generate(self, logits: Logits) -> Token:
        distribution = None if self._alternatives is None else Distribution(logits, self._vocabulary)
        logits = logits[: self._vocabulary]  # Ids past the tokenizer's only pad the embedding.
        may_stop = self.completion_tokens >= self._stopping.min_tokens
        if not may_stop:
            logits[[token for token in self._stopping.tokens if token < len(logits)]] = -np.inf
        if self.grammar:
            self.grammar.mask(logits)
        token = self._sampler.sample(logits)
        self.sequence.tokens.append(token)
        self.completion_tokens += 1
        self.remaining -= 1
        text = self._text_of(token, may_stop)
        return (
            distribution.score(token, text, self._alternatives or 0) if distribution else Token(token, text)
        )

    def _text_of(self, token: int, may_stop: bool) -> str:
        """Also notes whether this token is the last."""
        ends = token in self._stopping.tokens
        text = "" if ends else self._detokenizer.add(token)
        if may_stop:
            text = self._stops.add(text)
        if self.grammar and not ends:
            self.grammar.advance(token)
            ends = self.grammar.complete
        if ends or self._stops.found:
            self._reason = "stop"
        elif not self.remaining:
            self._reason = "length"
        return text + self._stops.held if self._reason else text

    def _finish(self) -> Finish | None:
        if not self._reason:
            return None
        sequence = self.sequence
        waited = (sequence.admitted or sequence.arrived) - sequence.arrived
        return Finish(self._reason, self._stops.found, self.completion_tokens, sequence.cached, waited)
