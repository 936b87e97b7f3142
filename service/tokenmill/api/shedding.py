"""Refuses requests for a full queue before they are routed, so that overload takes little from the model."""

from fastapi import APIRouter
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenmill.api.access import client_of
from tokenmill.api.errors import error_response
from tokenmill.api.uploads import upload_of
from tokenmill.errors import TokenmillError
from tokenmill.serving.service import Service


class _Addressed(BaseModel):
    model: str | None = None


class ShedLoad:
    """Only a shortcut. A request that it lets through still has to pass admission."""

    def __init__(self, app: ASGIApp, service: Service, queued: APIRouter) -> None:
        """Every POST of `queued` takes a place in a model's queue."""
        self._app, self._service = app, service
        self._paths = {route.path for route in queued.routes if isinstance(route, APIRoute)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and scope["path"] in self._paths and self._would_be_refused(scope):
            refusal = error_response(self._service.admission.refusal(), scope["path"])
            return await refusal(scope, receive, send)
        return await self._app(scope, receive, send)

    def _would_be_refused(self, scope: Scope) -> bool:
        service, client, upload = self._service, client_of(scope), upload_of(scope)
        full = [model for model in service.models if service.admission.refuses(model, client)]
        if not (full and service.lifecycle.ready):
            return False
        if len(full) == len(service.models):
            return True
        try:
            return (
                upload.small and service.model(_Addressed.model_validate_json(upload.content).model) in full
            )
        except (ValidationError, TokenmillError):
            return False
