"""The bridge between an event loop and the engine's thread: sequences go in, and their events come back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from tokenmill.engine.engine import Engine
from tokenmill.engine.events import Delta, Event, Failure
from tokenmill.engine.generation import Generation
from tokenmill.engine.worker import Worker
from tokenmill.errors import GenerationError, TokenmillError

POLL_SECONDS = 0.05  # For the rare waits, in which an event would cost every request something.
GIVE_UP_AFTER = (
    600.0  # Seconds in one step. Long after /health has failed, in case nobody restarts the process.
)
_WATCH_SECONDS = 1.0
_STOPPED = "The engine has stopped."


class Listener(Protocol):
    def put(self, delta: Delta) -> None: ...

    def fail(self, error: TokenmillError) -> None: ...


class EngineClient:
    def __init__(self) -> None:
        self._listeners: dict[int, Listener] = {}  # By sequence, for all that are in the engine.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._watching = False
        self._engine = Engine(
            deliver=lambda events: self._on_loop(partial(self._dispatch, events)),
            died=lambda: self.fail_all(GenerationError(_STOPPED)),
        )

    @property
    def alive(self) -> bool:
        return self._engine.alive

    def attach(self, worker: Worker) -> None:
        self._engine.attach(worker)

    async def detach(self, worker: Worker) -> None:
        """An engine that has died or hung is not waited for."""
        detached = self._engine.detach(worker)
        while self.alive and not detached.done():  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS / 10)

    def submit(self, worker: Worker, generation: Generation, listener: Listener) -> None:
        self._loop = asyncio.get_running_loop()
        self._listeners[generation.sequence.id] = listener
        self._engine.submit(worker, generation)
        if self._engine.stopped:  # Since the request was admitted.
            listener.fail(GenerationError(_STOPPED))
        elif not self._watching:
            self._watch()

    def cancel(self, worker: Worker, sequence: int) -> None:
        if self._listeners.pop(sequence, None):
            self._engine.cancel(worker, sequence)

    def fail_all(self, error: TokenmillError) -> None:
        """From any thread."""
        self._on_loop(partial(self._fail_listeners, error))

    def stop(self) -> None:
        self._engine.stop()

    def _on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed, and its readers are gone.
                self._loop.call_soon_threadsafe(callback)

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if listener := self._listeners.get(event.sequence):
                if isinstance(event, Failure):
                    del self._listeners[event.sequence]
                    listener.fail(event.error)
                else:
                    if event.finish:
                        del self._listeners[event.sequence]
                    listener.put(event)

    def _fail_listeners(self, error: TokenmillError) -> None:
        """They cancel their sequences as they close, so an engine that recovers does not go on with them."""
        for listener in self._listeners.values():
            listener.fail(error)

    def _watch(self) -> None:
        """A hung engine cannot say so itself."""
        if self._engine.stuck_seconds > GIVE_UP_AFTER:
            self._fail_listeners(GenerationError(f"The engine has hung for {GIVE_UP_AFTER:g} s."))
        self._watching = bool(self._listeners)
        if self._watching:
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._watch)
