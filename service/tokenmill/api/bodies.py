"""Request bodies: bounded in size, and read as JSON whatever their Content-Type says."""

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_BODY = 8 * 2**20


class JsonBodies:
    """Plain ASGI, because Starlette's own middleware base hides a client's hang-up."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        headers["content-type"] = "application/json"  # `curl -d` calls it a form.
        declared, received = int(headers.get("content-length", 0)), 0

        async def receive_bounded() -> Message:
            nonlocal received
            if declared <= LARGEST_BODY:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= LARGEST_BODY:
                    return message
            raise HTTPException(413, f"The body is larger than the limit of {LARGEST_BODY} bytes.")

        return await self._app(scope, receive_bounded, send)
