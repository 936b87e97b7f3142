"""One request inside the engine: the tokens that are known, and how many of them are computed."""

from dataclasses import dataclass, field
from itertools import count

from tokenmill.engine.events import Delta, Finish, FinishReason, Usage
from tokenmill.engine.sampling import Sampler, Sampling
from tokenmill.runtime.decoder import Logits
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.stops import StopScanner
from tokenmill.text.tokenizer import Tokenizer


@dataclass(eq=False)
class Sequence:
    """All that the scheduler sees."""

    tokens: list[int]  # The prompt, then the output.
    id: int = field(default_factory=count().__next__)
    computed: int = 0  # How many of the tokens are in its cache row.
    row: int = -1

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


@dataclass(frozen=True)
class Stopping:
    max_tokens: int
    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()


class Generation:
    """Extends a sequence, turns the new tokens into text, and decides when it is finished."""

    def __init__(
        self, prompt: list[int], sampling: Sampling, stopping: Stopping, tokenizer: Tokenizer
    ) -> None:
        self.sequence = Sequence(list(prompt))
        self.prompt_tokens = len(prompt)
        self._stopping = stopping
        self._sampler = Sampler(sampling, prompt, tokenizer.size)
        self._detokenizer = Detokenizer(tokenizer, prompt)
        self._stops = StopScanner(stopping.strings)

    @property
    def completion_tokens(self) -> int:
        return len(self.sequence.tokens) - self.prompt_tokens

    def extend(self, logits: Logits) -> Delta:
        token = self._sampler.sample(logits)
        self.sequence.tokens.append(token)
        if token in self._stopping.tokens:
            return self._last("", "stop")
        text = self._stops.add(self._detokenizer.add(token))
        if self._stops.stopped:
            return self._last(text, "stop")
        if self.completion_tokens >= self._stopping.max_tokens:
            return self._last(text, "length")
        return Delta(self.sequence.id, text)

    def _last(self, text: str, reason: FinishReason) -> Delta:
        usage = Usage(self.prompt_tokens, self.completion_tokens)
        return Delta(self.sequence.id, text + self._stops.held, Finish(reason, usage))
