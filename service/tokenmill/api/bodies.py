"""Request bodies: bounded in size and depth, and read as JSON whatever their Content-Type says."""

import re

import numpy as np
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_BODY = 4 * 2**20
DEEPEST_BODY = 64

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1


class JsonBodies:
    """Plain ASGI, because Starlette's own middleware base hides a client's hang-up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        headers["content-type"] = "application/json"  # `curl -d` calls it a form.
        declared, body = int(headers.get("content-length", 0)), bytearray()

        async def receive_bounded() -> Message:
            _check_size(declared)
            message = await receive()
            body.extend(message.get("body", b""))
            _check_size(len(body))
            if not message.get("more_body"):
                if nesting_of(body) > DEEPEST_BODY:
                    raise HTTPException(
                        400, f"The body nests deeper than the limit of {DEEPEST_BODY} levels."
                    )
                body.clear()
            return message

        return await self._app(scope, receive_bounded, send)


def nesting_of(json: bytes | bytearray) -> int:
    steps = _STEP[np.frombuffer(_STRING.sub(b"", json), np.uint8)]
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def _check_size(size: int) -> None:
    if size > LARGEST_BODY:
        raise HTTPException(413, f"The body is larger than the limit of {LARGEST_BODY} bytes.")
