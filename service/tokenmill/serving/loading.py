"""Brings models from the store into the engine, and takes them out again."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from tokenmill.cache.budget import CacheBudget
from tokenmill.errors import ConflictError
from tokenmill.exports.exporter import Exporter
from tokenmill.exports.messages import Progress
from tokenmill.machine import allowed_memory
from tokenmill.memory_hints import return_free_memory
from tokenmill.runtime.cuda import free_device_bytes
from tokenmill.runtime.session import USUAL_PRECISION, choose_provider, use_threads
from tokenmill.serving.admission import Admission
from tokenmill.serving.engine_client import POLL_SECONDS, EngineClient
from tokenmill.serving.locate import locate
from tokenmill.serving.model import Model
from tokenmill.serving.registry import Registry
from tokenmill.serving.settings import Settings
from tokenmill.store.folders import Store
from tokenmill.store.pinning import ExportRequest
from tokenmill.store.spec import ModelSpec, own_spec


class Loader:
    """Also the `Host` of export jobs."""

    def __init__(
        self, settings: Settings, registry: Registry, admission: Admission, engine: EngineClient
    ) -> None:
        self._settings, self._registry, self._admission, self._engine = settings, registry, admission, engine
        self.threads, self.provider = use_threads(settings.threads), choose_provider(settings.provider)
        self.usual_precision = USUAL_PRECISION[self.provider]
        usual_bytes = free_device_bytes() if self.provider == "cuda" else allowed_memory() // 4
        self.budget = CacheBudget(settings.kv_cache_mb << 20 if settings.kv_cache_mb else usual_bytes)

    def exporter(self, report: Callable[[Progress], None], background: bool = False) -> Exporter:
        return Exporter(self.threads, report, self.usual_precision, background)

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
        with self._registry.changing:
            if model := self._registry.served_from(folder):
                model.names = tuple(dict.fromkeys([*model.names, folder.name]))
            else:
                self._load(own_spec(folder), (folder.name,))

    async def unload(self, name: str) -> None:
        """Takes no new requests for the model, and returns once the running ones have finished.

        By an alias, it takes away only that name.
        """
        if not (model := await asyncio.to_thread(self._registry.withdraw, name)):
            return
        while self._admission.in_flight(model) and self._engine.alive:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        await self._engine.detach(model.worker)
        await asyncio.to_thread(model.close)
        self._registry.leaving.remove(model)

    def delete(self, store: Store, name: str) -> None:
        with self._registry.changing:
            if model := self._registry.served_from(store.get(name), or_leaving=True):
                raise ConflictError(f"{name} is being served as {model.name}. Unload that first.")
            try:
                store.delete(name)
            except OSError as error:
                raise ConflictError(f"{name} cannot be deleted: {error.strerror}.") from None

    def _load(self, spec: ModelSpec, names: tuple[str, ...], draft: ModelSpec | None = None) -> Model:
        with self._registry.changing:
            self._registry.check_free(names)
            model = Model(spec, names, self._settings, self.provider, self.budget, draft)
            self._engine.attach(model.worker)
            self._registry.add(model)
        return_free_memory()
        return model
