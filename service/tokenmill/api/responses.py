"""Responses that are generated while the client waits. If it hangs up, the work stops."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tokenmill.api.errors import problem_of
from tokenmill.errors import GenerationError
from tokenmill.serving.stream import Stream


class _Generated(Response):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(scope, receive, send))
        hang_up = asyncio.ensure_future(receive())  # The body has been read, so only that can come.
        try:
            await asyncio.wait([sending, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            hang_up.cancel()
            self._stream.close()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeResponse(_Generated):
    def __init__(self, stream: Stream, build: Callable[[], Awaitable[Any]]) -> None:
        super().__init__(stream)
        self._build = build

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Response(to_json(await self._build()), media_type="application/json")(scope, receive, send)


class EventResponse(_Generated):
    """Server-sent events."""

    def __init__(self, stream: Stream, events: AsyncIterator[bytes]) -> None:
        super().__init__(stream)
        self._events = events

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [
            (b"content-type", b"text/event-stream; charset=utf-8"),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b""
        try:
            async for event in self._events:
                await send({"type": "http.response.body", "body": event, "more_body": True})
        except GenerationError as error:
            last = data_event(problem_of(error).body())
        await send({"type": "http.response.body", "body": last})


def data_event(payload: Any) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"
