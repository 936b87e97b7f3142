"""The loaded models and the requests in flight: the bridge between an event loop and the engine."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from tokenmill.engine.engine import Engine
from tokenmill.engine.events import Event, Failure
from tokenmill.engine.rows import CacheBudget
from tokenmill.errors import ConflictError, GenerationError, NotFoundError, NotReadyError, OverloadedError
from tokenmill.machine import return_free_memory
from tokenmill.serving.model import Model
from tokenmill.serving.request import Request
from tokenmill.serving.settings import Settings
from tokenmill.serving.stream import Stream, Switchboard

T = TypeVar("T")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.budget = CacheBudget(settings.cache_bytes)
        self.models: list[Model] = []
        self.starting = False  # While the models named at start-up are loading.
        self.draining = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._preparers = ThreadPoolExecutor(4, "prepare")
        self._engine = Engine(
            deliver=lambda events: self._on_loop(partial(self._dispatch, events)),
            died=lambda: self._on_loop(self._fail_all),
        )
        self.board = Switchboard(self._engine, settings.queue_timeout)

    @property
    def alive(self) -> bool:
        return self._engine.alive

    @property
    def ready(self) -> bool:
        return self.alive and bool(self.models) and not (self.starting or self.draining)

    @property
    def in_flight(self) -> int:
        return sum(model.requests for model in self.models)

    def load(self, folder: Path, names: tuple[str, ...], draft: Path | None = None) -> Model:
        """Blocks. Call it from any thread but the event loop's, and from one at a time."""
        if taken := [name for model in self.models for name in model.names if name in names]:
            raise ConflictError(f"A model named {taken[0]!r} is already being served.")
        model = Model(folder, names, self.settings, self.budget, draft)
        self._engine.attach(model.worker)
        self.models = [*self.models, model]
        return_free_memory()
        return model

    async def unload(self, name: str) -> None:
        """Takes no new requests for the model, and returns once the running ones have finished."""
        model = self.model(name)
        self.models = [other for other in self.models if other is not model]
        while model.requests:  # noqa: ASYNC110 - Unloading is rare, and an event would cost every request.
            await asyncio.sleep(0.05)
        await asyncio.wrap_future(self._engine.detach(model.worker))
        await asyncio.to_thread(model.close)

    def close(self) -> None:
        self._preparers.shutdown(wait=False, cancel_futures=True)
        self._engine.stop()

    def model(self, name: str | None) -> Model:
        for model in self.models:
            if name is None or name in model.names:
                return model
        if self.starting or name is None:
            raise NotReadyError("The model is still loading." if self.starting else "No model is loaded.")
        served = ", ".join(served for model in self.models for served in model.names) or "none"
        raise NotFoundError("model", f"{name[:200]!a} is not served here. These are: {served}.")

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Stream]:
        """Every refusal is raised on entry, before any output. Leaving stops whatever is unfinished."""
        self._loop = asyncio.get_running_loop()
        async with self.using(request.model) as model:
            plan = await self.off_loop(partial(model.planner.plan, request))
            with closing(Stream(self.board, model, request, plan)) as stream:
                await stream.begun()
                yield stream

    @asynccontextmanager
    async def using(self, name: str | None) -> AsyncIterator[Model]:
        """Takes a place in the model's queue, and keeps the model loaded."""
        if not self.alive:
            raise NotReadyError("The engine has stopped.")
        model = self.model(name)
        if model.requests >= model.limits.rows + self.settings.max_queue:
            raise OverloadedError(f"The queue is full, at {self.settings.max_queue} requests. Try again soon.")
        model.requests += 1
        try:
            yield model
        finally:
            model.requests -= 1

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._preparers.submit(work))

    def _on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed, and its readers are gone.
                self._loop.call_soon_threadsafe(callback)

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if stream := self.board.routes.get(event.sequence):
                stream.put(event)

    def _fail_all(self) -> None:
        error = GenerationError("The engine has stopped.")
        self._dispatch([Failure(sequence, error) for sequence in self.board.routes])
