"""Responses that are worked out while the client waits. If the client hangs up, the work stops."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tokenmill.api.access import client_of
from tokenmill.api.errors import forget_frames
from tokenmill.api.uploads import upload_of
from tokenmill.errors import TokenmillError
from tokenmill.json_types import Json
from tokenmill.protocols.base import Body, Reply
from tokenmill.protocols.problems import problem_of
from tokenmill.protocols.serializing import dismantle, drain_json
from tokenmill.serving.fair_pool import FairPool
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.serving.service import Service
from tokenmill.serving.stream import Stream, Update

_OffLoop = Callable[[Callable[[], bytes]], Awaitable[bytes]]

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LARGE_OUTPUT = 1000  # Tokens and their alternatives. More take over 3 ms, so they are written on a thread.
_WRITE_BYTES = 2**20


class _Awaited(Response, ABC):
    @abstractmethod
    async def answer(self, scope: Scope, send: Send) -> None: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self.answer(scope, send))
        hang_up = asyncio.ensure_future(receive())  # The body has been read, so only that can come.
        try:
            await asyncio.wait([answering, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            hang_up.cancel()
            if answering.cancel():
                answering.add_done_callback(_forget_outcome)


class Generated(_Awaited):
    def __init__(self, service: Service, writers: FairPool, body: Body) -> None:
        super().__init__()
        self._service, self._writers, self._body = service, writers, body

    async def answer(self, scope: Scope, send: Send) -> None:
        request = replace(await upload_of(scope).process(self._body.request), scope=client_of(scope))
        off_loop = partial(self._writers.run, request.scope)
        large = _LARGE_OUTPUT // (1 + (request.logprobs or 0))
        async with self._service.generate(request) as stream:
            reply = self._body.reply(stream)
            if self._body.stream:
                return await _send_events(stream, reply, send, large, off_loop)
            choices = await stream.whole()
        if sum(map(_tokens_in, choices)) > large or not upload_of(scope).small:  # It may be echoed.
            return await _send_json(await off_loop(partial(_large_reply, reply, choices)), send)
        return await _send_json([to_json(reply.whole(choices))], send)


class Encoded(_Awaited):
    """An answer that needs only the model's tokenizer and template."""

    def __init__(self, service: Service, model: str | None, work: Callable[[PromptEncoder], Json]) -> None:
        super().__init__()
        self._service, self._model, self._work = service, model, work

    async def answer(self, scope: Scope, send: Send) -> None:
        writes = await self._service.with_encoder(
            self._model, client_of(scope), lambda encoder: _writes(drain_json(self._work(encoder)))
        )
        await _send_json(writes, send)


async def _send_json(writes: list[bytes], send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, writes)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    for write in writes[:-1]:
        await send({"type": "http.response.body", "body": write, "more_body": True})
        await asyncio.sleep(0)
    await send({"type": "http.response.body", "body": writes[-1]})


async def _send_events(stream: Stream, reply: Reply, send: Send, large: int, off_loop: _OffLoop) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
    problem = None
    try:
        async for update in stream:
            events = reply.events(update)  # A generator, so nothing has been written yet.
            if _tokens_in(update) > large:
                content = await off_loop(partial(b"".join, events))
            else:
                content = b"".join(events)
            if content:
                await send({"type": "http.response.body", "body": content, "more_body": True})
    except TokenmillError as error:
        problem = problem_of(error)
        forget_frames(error)
    await send({"type": "http.response.body", "body": b"".join(reply.last_events(problem))})


def _large_reply(reply: Reply, choices: list[Update]) -> list[bytes]:
    writes = _writes(drain_json(reply.whole(choices)))
    for choice in choices:
        dismantle(choice.tokens)
        dismantle(choice.prompt)
    return writes


def _tokens_in(update: Update) -> int:
    return len(update.tokens) + len(update.prompt)


def _writes(pieces: Iterable[bytes]) -> list[bytes]:
    writes, write = [], bytearray()
    for piece in pieces:
        write += piece
        if len(write) >= _WRITE_BYTES:
            writes.append(bytes(write))
            write.clear()
    return [*writes, bytes(write)]


def _forget_outcome(task: asyncio.Task[None]) -> None:
    try:
        task.result()
    except (asyncio.CancelledError, TokenmillError) as error:
        forget_frames(error)
