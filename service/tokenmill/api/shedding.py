"""Refuses requests for a full queue before they are routed, so that overload takes little from the model."""

from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.api.errors import error_response
from tokenmill.errors import TokenmillError
from tokenmill.serving.service import Service


class _Addressed(BaseModel):
    model: str | None = None


class ShedLoad:
    """Only a shortcut. A request that it lets through still meets the service's own limit."""

    def __init__(self, app: ASGIApp, service: Service, queued: APIRouter) -> None:
        """Every POST of `queued` takes a place in a model's queue."""
        self._app, self._service = app, service
        self._paths = {route.path for route in queued.routes if isinstance(route, APIRoute)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queued = scope.get("method") == "POST" and scope["path"] in self._paths
        full = [self._service.admission.full(model) for model in self._service.models]
        if not (queued and self._service.lifecycle.ready and any(full)):
            return await self._app(scope, receive, send)
        if all(full) or self._names_a_full_model(first := await receive()):
            return await error_response(self._service.admission.refusal(), scope["path"])(
                scope, receive, send
            )
        return await self._app(scope, _starting_with(first, receive), send)

    def _names_a_full_model(self, message: Message) -> bool:
        try:
            name = _Addressed.model_validate_json(message.get("body", b"")).model
            return self._service.admission.full(self._service.model(name))
        except (ValidationError, TokenmillError):  # Such as the first piece of a large body.
            return False


def _starting_with(first: Message, receive: Receive) -> Receive:
    unread = [first]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again
