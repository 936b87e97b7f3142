"""Turns a sequence's logits into its next tokens and their text, and decides when it is finished."""

from dataclasses import dataclass, replace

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
        self._unsent: list[Token] = []

    def advance(self, logits: Logits, draft: list[int]) -> None:
        """Reads logits from `next_logits` on. Those after a draft token count only if it was accepted."""
        sequence, drafted = self.sequence, iter(draft)
        for index in range(len(logits)):
            sequence.next_logits += 1
            if sequence.next_logits < sequence.prompt_tokens:
                self._scored_prompt.append(self._score(logits[index], sequence.tokens[sequence.next_logits]))
            elif not self.remaining:
                self._reason = "length"
            else:
                self._unsent.append(token := self._generate(logits[index]))
                if token.id != next(drafted, None) or not self.settle() or self._reason:
                    break

    def settle(self) -> bool:
        """Finds out whether its last token ended it. False while its grammar cannot tell yet."""
        if not self._reason and self.grammar:
            if not self.grammar.ready:
                return False
            if self.completion_tokens and self.grammar.complete:
                self._reason = "stop"
        if not self._reason and self.completion_tokens and not self.remaining:
            self._reason = "length"
        return True

    def take_delta(self) -> Delta | None:
        """What is new since the last one. It must have settled."""
        if not (self._unsent or self._reason):
            return None
        tokens, prompt, self._unsent, self._scored_prompt = self._unsent, self._scored_prompt, [], []
        if not self._reason:
            return Delta(self.sequence.id, tokens, prompt, None)
        if tokens:
            tokens[-1] = replace(tokens[-1], text=tokens[-1].text + self._stops.held)
        sequence = self.sequence
        waited = (sequence.admitted or sequence.arrived) - sequence.arrived
        finish = Finish(self._reason, self._stops.found, self.completion_tokens, sequence.cached, waited)
        return Delta(sequence.id, tokens, prompt, finish)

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
        """Also notes a stop token or a stop string."""
        ends = token in self._stopping.tokens
        text = "" if ends else self._detokenizer.add(token)
        if may_stop and self._stopping.strings:
            text = self._stops.add(text)
        if ends or self._stops.found:
            self._reason = "stop"
        elif self.grammar:
            self.grammar.advance(token)
        return text
