"""Gives each request an id, counts it, and logs one line. Bodies and query strings stay out of the log."""

import logging
import re
import time
import uuid
from collections import Counter

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.logs import request_id

log = logging.getLogger(__name__)

_USABLE_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_QUIET = ("/health", "/ready", "/metrics")
_HUNG_UP = 499  # nginx's status for a client that left before any reply.


class RequestLog:
    def __init__(self, app: ASGIApp, statuses: Counter[int]) -> None:
        self._app, self._statuses = app, statuses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        id = given if _USABLE_ID.fullmatch(given) else uuid.uuid4().hex
        request_id.set(id)
        began, status = time.monotonic(), _HUNG_UP

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = id
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            if scope["path"] not in _QUIET:
                self._statuses[status] += 1
                facts = {"method": scope["method"], "path": scope["path"][:200], "status": status}
                log.info("request", extra={"facts": {**facts, "seconds": round(time.monotonic() - began, 3)}})
