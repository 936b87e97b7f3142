"""A request's events, as its reader gets them."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

from tokenmill.engine.events import Delta, Finish, Token
from tokenmill.engine.generation import Generation
from tokenmill.errors import TokenmillError
from tokenmill.serving.engine_client import EngineClient
from tokenmill.serving.model import Model
from tokenmill.serving.planning import Plan
from tokenmill.serving.request import Request
from tokenmill.text.parts import Parser, Part, joined


@dataclass(frozen=True)
class Update:
    """What is new in one choice. The one with a `finish` is its last."""

    choice: int
    parts: list[Part]
    tokens: list[Token]
    prompt: list[Token]  # Only in the first, and only if the request asked to score it.
    finish: Finish | None
    called_tools: bool

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Observer(Protocol):
    """Is told each request's latencies, in seconds."""

    def first_token(self, model: str, seconds: float) -> None: ...

    def next_token(self, model: str, seconds: float) -> None: ...

    def finished(self, model: str, seconds: float, queue_seconds: float) -> None: ...


@dataclass
class _Choice:
    index: int
    parser: Parser
    last_output: float | None = None
    called_tools: bool = False
    deltas: list[Delta] = field(default_factory=list)


class Stream:
    """Holds events, and merges them for a slow reader, so the engine never waits. Close it when done."""

    def __init__(
        self, engine: EngineClient, model: Model, request: Request, plan: Plan, observer: Observer | None
    ) -> None:
        self.model, self.plan = model, plan
        self.model_name = request.model or model.name
        self.usage = Usage(sum(map(len, plan.prompts)))
        self._engine, self._worker, self._observer = engine, model.worker, observer
        # With the prefix cache off, a scope of its own still lets the request's choices share their prompt.
        self._scope = request.scope if model.settings.prefix_cache else object()
        self._client, self._id = request.scope, object()
        self._began = time.monotonic()
        self._unstarted = iter(enumerate(plan.tasks))
        self._choices: dict[int, _Choice] = {}  # By sequence, until its finish has been read.
        self._error: TokenmillError | None = None
        self._arrived = asyncio.Event()
        self._streamed = True  # Whether each token wakes the reader, or only a choice's end.
        # Choices start in waves of three quarters of the rows, so that one request leaves rows for others.
        for _ in range(max(1, model.limits.rows * 3 // 4)):
            self._start_next()

    def put(self, delta: Delta) -> None:
        choice = self._choices[delta.sequence]
        choice.deltas.append(delta)
        self._observe(choice, delta)
        if self._streamed or delta.finish:
            self._arrived.set()

    def fail(self, error: TokenmillError) -> None:
        self._error = error
        self._arrived.set()

    async def begun(self) -> None:
        """Waits for the first event, and raises it if it is a failure."""
        await self._arrived.wait()
        if self._error:
            raise self._error

    async def __aiter__(self) -> AsyncIterator[Update]:
        while self._choices:
            await self._arrived.wait()
            self._arrived.clear()
            for update in [self._read(choice) for choice in list(self._choices.values()) if choice.deltas]:
                yield update
            if self._error:
                raise self._error

    async def whole(self) -> list[Update]:
        """One update for each choice, in order."""
        self._streamed = False
        choices: list[list[Update]] = [[] for _ in self.plan.tasks]
        async for update in self:
            choices[update.choice].append(update)
        return [merged(updates) for updates in choices]

    def close(self) -> None:
        self._error = (
            None  # Its traceback refers to this stream, and a cycle would keep the request in memory.
        )
        for sequence in self._choices:
            self._engine.cancel(self._worker, sequence)

    def _start_next(self) -> None:
        if started := next(self._unstarted, None):
            index, task = started
            generation = Generation(task, self.model.tokenizer)
            sequence = generation.sequence
            sequence.scope, sequence.client, sequence.request = self._scope, self._client, self._id
            if index == 0:  # Once a request has begun, the rest of it may wait as long as it takes.
                sequence.deadline = sequence.arrived + self.model.settings.queue_timeout
            self._choices[sequence.id] = _Choice(index, self.plan.parser())
            self._engine.submit(self._worker, generation, self)

    def _read(self, choice: _Choice) -> Update:
        deltas, choice.deltas = choice.deltas, []
        tokens, finish = [token for delta in deltas for token in delta.tokens], deltas[-1].finish
        parts = joined(choice.parser.feed("".join(token.text for token in tokens), last=finish is not None))
        choice.called_tools |= any(part.call for part in parts)
        self.usage.completion_tokens += len(tokens)
        if finish:
            self.usage.cached_tokens += finish.cached_tokens if choice.index % self.plan.n == 0 else 0
            del self._choices[deltas[-1].sequence]
            self._start_next()  # Only now, so that a reader who has stopped reading gets no new work done.
        return Update(choice.index, parts, tokens, deltas[0].prompt, finish, choice.called_tools)

    def _observe(self, choice: _Choice, delta: Delta) -> None:
        observer, now, name = self._observer, time.monotonic(), self.model.name
        if observer and choice.last_output is None:
            observer.first_token(name, now - self._began)
        elif observer and choice.last_output:
            observer.next_token(name, now - choice.last_output)
        if observer and delta.finish:
            observer.finished(name, now - self._began, delta.finish.queue_seconds)
        choice.last_output = now


def merged(updates: list[Update]) -> Update:
    parts = joined(chain.from_iterable(update.parts for update in updates))
    tokens = [token for update in updates for token in update.tokens]
    last = updates[-1]
    return Update(last.choice, parts, tokens, updates[0].prompt, last.finish, last.called_tools)
