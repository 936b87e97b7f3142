"""A request's way to the engine: find its model, take a place, plan, and stream."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TypeVar

from tokenmill.errors import NotFoundError, NotReadyError
from tokenmill.serving.admission import Admission
from tokenmill.serving.engine_client import EngineClient
from tokenmill.serving.lifecycle import Lifecycle
from tokenmill.serving.loading import Loader
from tokenmill.serving.model import Model
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.serving.registry import Registry
from tokenmill.serving.request import Request
from tokenmill.serving.settings import Settings
from tokenmill.serving.stream import Observer, Stream

T = TypeVar("T")

_PLANNING_THREADS = 4  # So that one slow tokenization or grammar does not hold up the next request.


class Service:
    def __init__(self, settings: Settings) -> None:
        self._registry, self._engine = Registry(), EngineClient()
        self.admission = Admission(settings.max_queue)
        self.lifecycle = Lifecycle(self._registry, self.admission, self._engine)
        try:
            self.loader = Loader(settings, self._registry, self.admission, self._engine)
        except BaseException:
            self._engine.stop()
            raise
        self.observer: Observer | None = None
        self._planners = ThreadPoolExecutor(_PLANNING_THREADS, "plan")

    @property
    def models(self) -> list[Model]:
        return self._registry.models

    def model(self, name: str | None) -> Model:
        try:
            return self._registry.get(name)
        except (NotFoundError, NotReadyError):
            if self.lifecycle.unavailable:  # The model may be on its way.
                raise NotReadyError(self.lifecycle.unavailable) from None
            raise

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Stream]:
        """Every refusal is raised on entry, before any output. Leaving stops whatever is unfinished."""
        self.lifecycle.check_open()
        model = self.model(request.model)
        with self.admission.admit(model):
            plan = await self._off_loop(partial(model.planner.plan, request))
            with closing(Stream(self._engine, model, request, plan, self.observer)) as stream:
                await stream.begun()
                yield stream

    async def with_encoder(self, name: str | None, work: Callable[[PromptEncoder], T]) -> T:
        """For a request that needs only a model's tokenizer and template. It takes a place like any other."""
        self.lifecycle.check_open()
        model = self.model(name)
        with self.admission.admit(model):
            return await self._off_loop(partial(work, model.encoder))

    def close(self) -> None:
        self._planners.shutdown(wait=False, cancel_futures=True)
        self._engine.stop()

    async def _off_loop(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._planners.submit(work))
