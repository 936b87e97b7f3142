"""Turns requests away unread while every queue is full, so that overload takes little from the model."""

from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.api.errors import problem_of
from tokenmill.serving.service import Service

_NOT_QUEUED = ("/v1/exports", "/v1/models/")


class ShedLoad:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        queued = scope.get("method") == "POST" and not scope["path"].startswith(_NOT_QUEUED)
        if queued and self._service.ready and all(model.full for model in self._service.models):
            return await problem_of(self._service.queue_full()).response(scope["path"])(scope, receive, send)
        return await self._app(scope, receive, send)
