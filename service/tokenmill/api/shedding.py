"""Turns requests away unread while every queue is full, so that overload takes little from the model."""

from fastapi import APIRouter
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.api.errors import problem_of
from tokenmill.serving.service import Service


class ShedLoad:
    def __init__(self, app: ASGIApp, service: Service, queued: APIRouter) -> None:
        """Every POST of `queued` takes a place in a model's queue."""
        self._app, self._service = app, service
        self._paths = {route.path for route in queued.routes if isinstance(route, APIRoute)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queued = scope.get("method") == "POST" and scope["path"] in self._paths
        if queued and self._service.ready and all(model.full for model in self._service.models):
            return await problem_of(self._service.queue_full()).response(scope["path"])(scope, receive, send)
        return await self._app(scope, receive, send)
