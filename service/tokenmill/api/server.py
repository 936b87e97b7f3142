"""The application, and uvicorn on a thread, so that probes answer while the main thread loads a model."""

import socket
import threading
from importlib.metadata import version
from types import TracebackType
from typing import Self

import uvicorn
from fastapi import FastAPI

from tokenmill.api.bodies import JsonBodies
from tokenmill.api.errors import handle_errors
from tokenmill.api.openai import openai_routes
from tokenmill.api.probes import probe_routes
from tokenmill.errors import TokenmillError
from tokenmill.serving.service import Service

_GRACE_SECONDS = 20


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Tokenmill", version=version("tokenmill"), redoc_url=None)
    app.add_middleware(JsonBodies)
    handle_errors(app)
    app.include_router(openai_routes(service))
    app.include_router(probe_routes(service))
    return app


class HttpServer:
    """Listens from when it is made. On exit, running requests get a grace period to finish."""

    def __init__(self, service: Service, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise TokenmillError(
                f"Cannot listen on {host}:{port}: {error.strerror}. See --host and --port."
            ) from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            create_app(service),
            loop="uvloop",
            http="httptools",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], name="http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def wait(self) -> None:
        self._stopped.wait()

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._server.should_exit = True
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        try:
            with listener:
                self._server.run([listener])
        finally:
            self._stopped.set()
