"""A route whose body is read as JSON whatever its Content-Type says, off the event loop if it is large."""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.datastructures import MutableHeaders

from tokenmill.api.uploads import upload_of
from tokenmill.protocols.parsing import parse, validated

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

_BYTES_PER_VALUE = 200  # What a parsed value takes: from 30 bytes for a number to 400 in a message.


class JsonRoute(APIRoute):
    """For endpoints whose body, if they have one, is the parameter `body`."""

    def get_route_handler(self) -> Handler:
        handle, kind = super().get_route_handler(), get_type_hints(self.endpoint).get("body")
        if kind is None:
            return handle

        async def handle_validated(request: Request) -> Response:
            upload = upload_of(request.scope)
            body, values = await upload.process(partial(_read, kind, upload.content))
            upload.charge(_BYTES_PER_VALUE * values)
            return await handle(_Validated(request, body))

        return handle_validated


def _read(kind: type[BaseModel], content: bytes) -> tuple[BaseModel, int]:
    parsed = parse(content)
    return validated(kind, parsed.fields), parsed.values


class _Validated(Request):
    """Hands FastAPI a finished body, which it passes on as it is."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"  # `curl -d` calls it a form.
        super().__init__(request.scope, request.receive)
        self._validated = body

    async def body(self) -> bytes:
        return upload_of(self.scope).content

    async def json(self) -> BaseModel:
        return self._validated
