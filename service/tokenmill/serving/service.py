"""The loaded models and the requests in flight: the bridge between an event loop and the engine."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tokenmill.engine.engine import Engine
from tokenmill.engine.events import Event, Failure
from tokenmill.engine.rows import CacheBudget
from tokenmill.errors import NotReadyError, OverloadedError, UnknownModelError
from tokenmill.serving.model import Model, ModelSettings
from tokenmill.serving.request import Request
from tokenmill.serving.stream import Stream


class Service:
    def __init__(self, cache_bytes: int, max_queue: int) -> None:
        self.budget = CacheBudget(cache_bytes)
        self.models: list[Model] = []
        self._max_queue = max_queue
        self._preparing = 0
        self._streams: dict[int, Stream] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._engine = Engine(
            deliver=lambda events: self._on_loop(partial(self._dispatch, events)),
            died=lambda: self._on_loop(self._fail_all),
        )

    @property
    def alive(self) -> bool:
        return self._engine.alive

    @property
    def ready(self) -> bool:
        return self.alive and bool(self.models)

    def load(self, folder: Path, settings: ModelSettings) -> Model:
        """Blocks. Call it from any thread but the event loop's."""
        model = Model(folder, settings, self.budget)
        self._engine.attach(model.worker)
        self.models.append(model)
        return model

    def close(self) -> None:
        self._engine.stop()

    async def start(self, request: Request) -> Stream:
        """Checks and queues a request. Every refusal is raised here, before any output."""
        self._loop = asyncio.get_running_loop()
        model = self._model(request.model)
        if len(self._streams) + self._preparing >= model.limits.rows + self._max_queue:
            raise OverloadedError(
                f"The queue is full: {self._max_queue} requests are waiting. Try again soon."
            )
        self._preparing += 1
        try:
            generation = await asyncio.to_thread(model.prepare, request)
        finally:
            self._preparing -= 1
        sequence = generation.sequence.id
        stream = self._streams[sequence] = Stream(
            request.model or model.names[0], partial(self._forget, model, sequence)
        )
        self._engine.submit(model.worker, generation)
        return stream

    def _model(self, name: str | None) -> Model:
        if not self.ready:
            raise NotReadyError("The model is still loading." if self.alive else "The engine has stopped.")
        for model in self.models:
            if name is None or name in model.names:
                return model
        served = ", ".join(served for model in self.models for served in model.names)
        raise UnknownModelError(
            "model", f"{name[:200] if name else name!r} is not served here. These are: {served}."
        )

    def _forget(self, model: Model, sequence: int) -> None:
        if self._streams.pop(sequence, None):
            self._engine.cancel(model.worker, sequence)

    def _on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed, and its readers are gone.
                self._loop.call_soon_threadsafe(callback)

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if stream := self._streams.get(event.sequence):
                stream.put(event)
                if isinstance(event, Failure) or event.finish:
                    del self._streams[event.sequence]

    def _fail_all(self) -> None:
        self._dispatch([Failure(sequence, "The engine has stopped.") for sequence in self._streams])
