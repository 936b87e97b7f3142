"""A request's way to the engine: find its model, take a place, plan, and stream."""

from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

from tokenmill.errors import NotFoundError, NotReadyError
from tokenmill.serving.admission import Admission
from tokenmill.serving.constraints import needs_sandbox
from tokenmill.serving.engine_client import EngineClient
from tokenmill.serving.fair_pool import FairPool
from tokenmill.serving.lifecycle import Lifecycle
from tokenmill.serving.loading import Loader
from tokenmill.serving.model import Model
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.serving.registry import Registry
from tokenmill.serving.request import Request
from tokenmill.serving.settings import Settings
from tokenmill.serving.stream import Observer, Stream

T = TypeVar("T")

# For one client of one model, so that one slow prompt does not hold up its next. As many are left for others.
_PLANNING_THREADS = 4
_GRAMMAR_THREADS = 2  # The same, for requests that wait seconds for a grammar to be checked.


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
        self._planners = FairPool(2 * _PLANNING_THREADS, "plan", per_client=_PLANNING_THREADS)
        self._grammar_planners = FairPool(2 * _GRAMMAR_THREADS, "grammar", per_client=_GRAMMAR_THREADS)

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
        with self.admission.admit(model, request.scope) as place, ExitStack() as cleanup:
            planners = self._grammar_planners if needs_sandbox(request) else self._planners
            async with place.waiting():
                plan = await planners.run((request.scope, model.name), partial(model.planner.plan, request))
                self.lifecycle.check_engine()
                stream = Stream(self._engine, model, request, plan, self.observer)
                cleanup.callback(stream.close)
                await stream.begun()
            yield stream

    async def with_encoder(self, name: str | None, client: Hashable, work: Callable[[PromptEncoder], T]) -> T:
        """For a request that needs only a model's tokenizer and template. It takes a place like any other."""
        self.lifecycle.check_open()
        model = self.model(name)
        with self.admission.admit(model, client) as place:
            async with place.waiting():
                return await self._planners.run((client, model.name), partial(work, model.encoder))

    def close(self) -> None:
        self._planners.close()
        self._grammar_planners.close()
        self._engine.stop()
