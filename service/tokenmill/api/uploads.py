"""Receives each body whole, within limits on its size, its time and the memory of all bodies together."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.api.access import client_of
from tokenmill.api.errors import error_response
from tokenmill.errors import OverloadedError
from tokenmill.serving.fair_pool import FairPool

T = TypeVar("T")

LARGEST_BODY = 4 * 2**20
SMALL_BODY = 64 * 2**10  # Takes about a millisecond to parse, and 20 at the worst.
BODY_SECONDS = 60.0  # Enough for the largest body at 70 kB/s.
ARRIVING_BYTES = 64 * 2**20  # For all bodies that have come in part.
ACCEPTED_BYTES = 128 * 2**20  # For all large bodies, until they are answered. A client may take half.

_UPLOAD = "tokenmill.upload"
_CLOSE = {"Connection": "close"}
_NO_ROOM = "The server holds too many large bodies. Try again soon."


class Upload:
    """A body that has arrived."""

    def __init__(self, content: bytes, client: Hashable, accepted: Counter[Hashable], pool: FairPool) -> None:
        self.content, self.small = content, len(content) <= SMALL_BODY
        self._client, self._accepted, self._pool = client, accepted, pool
        self._charged = 0

    def charge(self, size: int) -> None:
        """Small bodies are free, so that nothing shuts them out. The queue bounds their number."""
        if self.small:
            return
        own, total = self._accepted[self._client], self._accepted.total()
        if own + size > ACCEPTED_BYTES // 2 or total + size > ACCEPTED_BYTES:
            raise OverloadedError(_NO_ROOM)
        self._accepted[self._client] += size
        self._charged += size

    def release(self) -> None:
        self._accepted[self._client] -= self._charged

    async def process(self, work: Callable[[], T]) -> T:
        """For work that grows with the body. A large one's is done off the event loop."""
        return work() if self.small else await self._pool.run(self._client, work)


def upload_of(scope: Scope) -> Upload:
    upload: Upload = scope[_UPLOAD]
    return upload


@dataclass(eq=False)
class _Arriving:
    deadline: asyncio.Timeout
    content: bytearray = field(default_factory=bytearray)
    dropped: bool = False


class ReceiveBodies:
    """Plain ASGI, because Starlette's own middleware base hides a client's hang-up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._arriving: dict[_Arriving, int] = {}  # Each one's size, oldest first.
        self._arriving_bytes = 0
        self._accepted: Counter[Hashable] = Counter()
        self._pool = FairPool(1, "parse")  # A second thread would only compete for the GIL.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        try:
            _check_declared_size(Headers(scope=scope))
            upload = Upload(await self._receive(receive), client_of(scope), self._accepted, self._pool)
            upload.charge(len(upload.content))
        except ClientDisconnect:
            return None
        except (HTTPException, OverloadedError) as error:
            upload, refusal = None, error_response(error, scope["path"])
        if upload is None:
            return await refusal(scope, receive, send)
        try:
            scope[_UPLOAD] = upload
            return await self._app(scope, receive, send)
        finally:
            upload.release()
            del scope[_UPLOAD]  # An idle connection keeps its last scope.

    async def _receive(self, receive: Receive) -> bytes:
        body = _Arriving(asyncio.timeout(BODY_SECONDS))
        try:
            async with body.deadline:
                while not body.dropped:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    body.content += message.get("body", b"")
                    _check_size(len(body.content))
                    if not message.get("more_body"):
                        return bytes(body.content)
                    self._make_room(body)
        except TimeoutError:
            if not body.dropped:
                raise HTTPException(
                    408, f"The body took over {BODY_SECONDS:g} s to arrive.", _CLOSE
                ) from None
        finally:
            self._arriving_bytes -= self._arriving.pop(body, 0)
            body.content.clear()
        raise OverloadedError(_NO_ROOM)

    def _make_room(self, growing: _Arriving) -> None:
        """Drops the uploads that began longest ago, so that stalled ones cannot keep out a prompt one."""
        self._arriving_bytes += len(growing.content) - self._arriving.get(growing, 0)
        self._arriving[growing] = len(growing.content)
        while self._arriving_bytes > ARRIVING_BYTES:
            oldest = next(iter(self._arriving))
            self._arriving_bytes -= self._arriving.pop(oldest)
            oldest.dropped = True
            if not oldest.deadline.expired():
                oldest.deadline.reschedule(0)


def _check_declared_size(headers: Headers) -> None:
    """A client that waits for `100 Continue` will never send this body, so its connection has to end."""
    _check_size(int(headers.get("content-length", 0)), _CLOSE if "expect" in headers else None)


def _check_size(size: int, headers: dict[str, str] | None = None) -> None:
    if size > LARGEST_BODY:
        raise HTTPException(413, f"The body is larger than the limit of {LARGEST_BODY} bytes.", headers)
