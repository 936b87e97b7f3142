"""Whether requests are taken: not while models load, nor once a shutdown has begun or the engine has died."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokenmill.errors import NotReadyError
from tokenmill.serving.admission import Admission
from tokenmill.serving.engine_client import POLL_SECONDS, EngineClient
from tokenmill.serving.registry import Registry


class Lifecycle:
    def __init__(self, registry: Registry, admission: Admission, engine: EngineClient) -> None:
        self._registry, self._admission, self._engine = registry, admission, engine
        self.unavailable: str | None = None  # The reason, during start-up and shutdown.

    @property
    def alive(self) -> bool:
        return self._engine.alive

    @property
    def ready(self) -> bool:
        return self.alive and bool(self._registry.models) and not self.unavailable

    def check_open(self) -> None:
        if self.unavailable:
            raise NotReadyError(self.unavailable)
        self.check_engine()

    def check_engine(self) -> None:
        if not self.alive:
            raise NotReadyError("The engine has stopped.")

    @contextmanager
    def start_up(self) -> Iterator[None]:
        self.unavailable = "The model is still loading."
        yield
        self.unavailable = None

    def drain(self, seconds: float) -> None:
        """Refuses new requests, and gives the running ones this long to finish."""
        self.unavailable = "The server is shutting down."
        deadline = time.monotonic() + seconds
        while not self._admission.idle and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        self._engine.fail_all(NotReadyError(self.unavailable))
