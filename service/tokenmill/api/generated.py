"""A response that is generated while the client waits. If the client hangs up, the work stops."""

import asyncio
from dataclasses import replace

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tokenmill.errors import TokenmillError
from tokenmill.protocols.base import Body, Reply
from tokenmill.protocols.problems import problem_of
from tokenmill.serving.service import Service
from tokenmill.serving.stream import Stream

CACHE_SCOPE = "tokenmill.cache_scope"  # Where the access check leaves the key that a request came with.

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LARGE_REPLY = 1000  # Tokens. Such a reply takes long enough to build that it is built off the event loop.


class Generated(Response):
    def __init__(self, service: Service, body: Body) -> None:
        super().__init__()
        self._service, self._body = service, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._generate(scope, receive, send))
        hang_up = asyncio.ensure_future(receive())  # The body has been read, so only that can come.
        try:
            await asyncio.wait([sending, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            hang_up.cancel()

    async def _generate(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = replace(self._body.request(), scope=scope.get(CACHE_SCOPE))
        async with self._service.generate(request) as stream:
            reply = self._body.reply(stream)
            if self._body.stream:
                return await _send_events(stream, reply, send)
            choices = await stream.whole()
        if sum(len(choice.tokens) + len(choice.prompt) for choice in choices) > _LARGE_REPLY:
            content = await asyncio.to_thread(reply.whole, choices)
        else:
            content = reply.whole(choices)
        return await Response(to_json(content), media_type="application/json")(scope, receive, send)


async def _send_events(stream: Stream, reply: Reply, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
    problem = None
    try:
        async for update in stream:
            if events := b"".join(reply.events(update)):
                await send({"type": "http.response.body", "body": events, "more_body": True})
    except TokenmillError as error:
        problem = problem_of(error)
    await send({"type": "http.response.body", "body": b"".join(reply.last_events(problem))})
