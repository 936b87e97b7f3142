"""The loaded models and the requests in flight: the bridge between an event loop and the engine."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.engine import Engine
from tokenmill.engine.events import Event, Failure
from tokenmill.errors import (
    ConflictError,
    GenerationError,
    NotFoundError,
    NotReadyError,
    OverloadedError,
    TokenmillError,
)
from tokenmill.exports.exporter import Exporter
from tokenmill.exports.messages import Progress
from tokenmill.machine import allowed_memory
from tokenmill.memory_hints import return_free_memory
from tokenmill.runtime.cuda import free_device_bytes
from tokenmill.runtime.session import USUAL_PRECISION, choose_provider, use_threads
from tokenmill.serving.locate import locate
from tokenmill.serving.model import Model
from tokenmill.serving.request import Request
from tokenmill.serving.settings import Settings
from tokenmill.serving.stream import Stream, Switchboard
from tokenmill.store.folders import Store
from tokenmill.store.pinning import ExportRequest
from tokenmill.store.spec import ModelSpec, own_spec

T = TypeVar("T")


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.threads, self.provider = use_threads(settings.threads), choose_provider(settings.provider)
        self.usual_precision = USUAL_PRECISION[self.provider]
        usual_bytes = free_device_bytes() if self.provider == "cuda" else allowed_memory() // 4
        self.budget = CacheBudget(settings.kv_cache_mb << 20 if settings.kv_cache_mb else usual_bytes)
        self.models: list[Model] = []  # Replaced whole, so that any thread may read it.
        self._changing = threading.RLock()
        self._leaving: list[Model] = []
        self._unavailable: str | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._preparers = ThreadPoolExecutor(4, "prepare")
        self._engine = Engine(
            deliver=lambda events: self._on_loop(partial(self._dispatch, events)),
            died=lambda: self._fail_all(GenerationError("The engine has stopped.")),
        )
        self.board = Switchboard(self._engine, settings.queue_timeout)

    @property
    def alive(self) -> bool:
        return self._engine.alive

    @property
    def ready(self) -> bool:
        return self.alive and bool(self.models) and not self._unavailable

    def exporter(self, report: Callable[[Progress], None], background: bool = False) -> Exporter:
        return Exporter(self.threads, report, self.usual_precision, background)

    @contextmanager
    def start_up(self) -> Iterator[None]:
        self._unavailable = "The model is still loading."
        yield
        self._unavailable = None

    def find_and_load(
        self,
        request: ExportRequest,
        store: Store,
        report: Callable[[Progress], None],
        names: tuple[str, ...] = (),
        draft: str | None = None,
        graph: str | None = None,
    ) -> Model:
        """Exports the model and its draft first, if they are checkpoints that the store does not hold."""
        exporter = self.exporter(report)
        spec = locate(request, store, exporter, graph)
        draft_spec = locate(ExportRequest(draft), store, exporter) if draft else None
        return self._load(spec, names or (request.model,), draft_spec)

    def load_once(self, folder: Path) -> None:
        """Serves a folder of the store under its name there."""
        with self._changing:
            if model := next((model for model in self.models if model.spec.folder.samefile(folder)), None):
                model.names = tuple(dict.fromkeys([*model.names, folder.name]))
            else:
                self._load(own_spec(folder), (folder.name,))

    async def unload(self, name: str) -> None:
        """Takes no new requests for the model, and returns once the running ones have finished."""
        model = await asyncio.to_thread(self._withdraw, name)
        while model.requests:  # noqa: ASYNC110 - Unloading is rare, and an event would cost every request.
            await asyncio.sleep(0.05)
        await asyncio.wrap_future(self._engine.detach(model.worker))
        await asyncio.to_thread(model.close)
        self._leaving.remove(model)

    def delete(self, store: Store, name: str) -> None:
        with self._changing:
            folder = store.get(name)
            if any(model.spec.folder.samefile(folder) for model in self.models + self._leaving):
                raise ConflictError(f"{name} is being served. Unload it first.")
            try:
                store.delete(name)
            except OSError as error:
                raise ConflictError(f"{name} cannot be deleted: {error.strerror}.") from None

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the running ones this long to finish."""
        self._unavailable = "The server is shutting down."
        deadline = time.monotonic() + seconds
        while any(model.requests for model in self.models + self._leaving) and time.monotonic() < deadline:
            time.sleep(0.05)
        self._fail_all(NotReadyError(self._unavailable))

    def close(self) -> None:
        self._preparers.shutdown(wait=False, cancel_futures=True)
        self._engine.stop()

    def model(self, name: str | None) -> Model:
        for model in self.models:
            if name is None or name in model.names:
                return model
        if self._unavailable or name is None:
            raise NotReadyError(self._unavailable or "No model is loaded.")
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
        if self._unavailable or not self.alive:
            raise NotReadyError(self._unavailable or "The engine has stopped.")
        model = self.model(name)
        if model.full:
            raise self.queue_full()
        model.requests += 1
        try:
            yield model
        finally:
            model.requests -= 1

    def queue_full(self) -> OverloadedError:
        return OverloadedError(f"The queue is full, at {self.settings.max_queue} requests. Try again soon.")

    async def off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._preparers.submit(work))

    def _load(self, spec: ModelSpec, names: tuple[str, ...], draft: ModelSpec | None = None) -> Model:
        with self._changing:
            if taken := [name for model in self.models for name in model.names if name in names]:
                raise ConflictError(f"A model named {taken[0]!r} is already being served.")
            model = Model(spec, names, self.settings, self.provider, self.budget, draft)
            self._engine.attach(model.worker)
            self.models = [*self.models, model]
        return_free_memory()
        return model

    def _withdraw(self, name: str) -> Model:
        with self._changing:
            self._leaving.append(model := self.model(name))
            self.models = [other for other in self.models if other is not model]
            return model

    def _on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # The loop has closed, and its readers are gone.
                self._loop.call_soon_threadsafe(callback)

    def _dispatch(self, events: list[Event]) -> None:
        for event in events:
            if stream := self.board.routes.get(event.sequence):
                stream.put(event)

    def _fail_all(self, error: TokenmillError) -> None:
        self._on_loop(lambda: self._dispatch([Failure(sequence, error) for sequence in self.board.routes]))
