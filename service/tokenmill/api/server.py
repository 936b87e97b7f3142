"""uvicorn on a thread, so that probes answer while the main thread loads a model or drains."""

import resource
import socket
import threading
from typing import Self

import uvicorn
from fastapi import FastAPI

from tokenmill.api.connection import Connection
from tokenmill.errors import TokenmillError

LONGEST_STALL = 60.0  # Seconds that a client may take nothing of what is sent to it.


class HttpServer:
    """The port is bound at once, and served inside the `with` block."""

    def __init__(self, app: FastAPI, host: str, port: int) -> None:
        # Overload soon passes the usual 1,024 connections, and then the probes would get none.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            cause = str(error.strerror).partition(" (")[0]
            raise TokenmillError(f"Cannot listen on {host}:{port}: {cause}. See --host and --port.") from None
        # A client that has stopped reading would otherwise keep its place in the queue for ever.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * LONGEST_STALL))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=Connection,
            ws="none",
            log_config=None,
            log_level="warning",
            timeout_keep_alive=75,  # Longer than the usual proxies', so that they are the ones to close.
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[listener], name="http", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def wait(self) -> None:
        self._stopped.wait()

    def __exit__(self, *error: object) -> None:
        self._server.should_exit = True
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        try:
            with listener:
                self._server.run([listener])
        finally:
            self._stopped.set()
