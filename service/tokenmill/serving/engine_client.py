"""The bridge between an event loop and the engine's thread: sequences go in, and their events come back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from tokenmill.engine.engine import Engine
from tokenmill.engine.events import Event, Failure
from tokenmill.engine.generation import Generation
from tokenmill.engine.worker import Worker
from tokenmill.errors import GenerationError, TokenmillError


class Listener(Protocol):
    def put(self, event: Event) -> None: ...


class EngineClient:
    def __init__(self) -> None:
        self._listeners: dict[int, Listener] = {}  # By sequence, for all that are in the engine.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._engine = Engine(
            deliver=lambda events: self._on_loop(partial(self._dispatch, events)),
            died=lambda: self.fail_all(GenerationError("The engine has stopped.")),
        )

    @property
    def alive(self) -> bool:
        return self._engine.alive

    def attach(self, worker: Worker) -> None:
        self._engine.attach(worker)

    async def detach(self, worker: Worker) -> None:
        await asyncio.wrap_future(self._engine.detach(worker))

    def submit(self, worker: Worker, generation: Generation, listener: Listener) -> None:
        self._loop = asyncio.get_running_loop()
        self._listeners[generation.sequence.id] = listener
        self._engine.submit(worker, generation)

    def cancel(self, worker: Worker, sequence: int) -> None:
        if self._listeners.pop(sequence, None):
            self._engine.cancel(worker, sequence)

    def fail_all(self, error: TokenmillError) -> None:
        """From any thread."""
        self._on_loop(lambda: self._dispatch([Failure(sequence, error) for sequence in self._listeners]))

    def stop(self) -> None:
        self._engine.stop()

    def _on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed, and its readers are gone.
                self._loop.call_soon_threadsafe(callback)

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if listener := self._listeners.get(event.sequence):
                if isinstance(event, Failure) or event.finish:
                    del self._listeners[event.sequence]
                listener.put(event)
