"""Every refusal and failure, in the shape that the route's clients read."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from tokenmill import errors

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_TGI_TYPES = {429: "overloaded", 500: "generation", 503: "overloaded"}
_TGI_PATHS = ("/", "/generate", "/generate_stream")
_REFUSAL_TICK = 0.25  # Seconds.


class _PacedResponse(JSONResponse):
    """Leaves at the next tick. Otherwise clients that retry at once would take the CPU from the model."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await asyncio.sleep(_REFUSAL_TICK - asyncio.get_running_loop().time() % _REFUSAL_TICK)
        await super().__call__(scope, receive, send)


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return self.message.encode(errors="backslashreplace").decode()  # It may quote a lone surrogate.

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.text, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.text}}

    def for_tgi(self) -> dict[str, Any]:
        return {"error": self.text, "error_type": _TGI_TYPES.get(self.status, "validation")}

    def response(self, path: str) -> JSONResponse:
        headers = {"Retry-After": "1", **self.headers} if self.status in (429, 503) else self.headers
        kind = _PacedResponse if self.status == 429 else JSONResponse
        if path in _TGI_PATHS:
            return kind(self.for_tgi(), self.status, headers)
        body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        return kind(body, self.status, headers)


def problem_of(error: Exception) -> Problem:
    match error:
        case RequestValidationError():
            mistakes = [{**mistake, "loc": mistake["loc"][1:]} for mistake in error.errors()[:20]]
            return problem_of(first_mistake(mistakes))
        case HTTPException():
            return Problem(error.status_code, error.detail, headers=error.headers or {})
        case errors.NotFoundError():
            return Problem(404, str(error), error.field, f"{error.field}_not_found")
        case errors.InvalidRequestError():
            return Problem(400, str(error), error.field)
        case errors.CheckpointError() | errors.ModelFolderError():
            return Problem(400, str(error))
        case errors.ConflictError():
            return Problem(409, str(error))
        case errors.OverloadedError():
            return Problem(429, str(error), code="queue_full")
        case errors.NotReadyError():
            return Problem(503, str(error))
    return Problem(500, str(error))


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        return problem_of(error).response(request.url.path)

    async def no_route(request: Request, error: Exception) -> JSONResponse:
        path = request.url.path
        message = f"There is no route {path[:200]!a}. OpenAI's start with /v1, and /docs lists them all."
        return Problem(404, message).response(path)

    app.add_exception_handler(404, no_route)
    for kind in (errors.TokenmillError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)


def first_mistake(mistakes: Sequence[Mapping[str, Any]]) -> errors.InvalidRequestError:
    """Of pydantic's findings. For a value that fits none of several forms, the form that got furthest."""
    mistake = max(
        mistakes, key=lambda other: len(other["loc"]) * (other["loc"][:1] == mistakes[0]["loc"][:1])
    )
    if mistake["type"] == "json_invalid":
        where = f", at character {mistake['loc'][-1]}" if mistake["loc"] else ""
        return errors.InvalidRequestError(None, f"The body is not JSON: {mistake['ctx']['error']}{where}.")
    parts = [ascii(part).strip("'")[:80] for part in mistake["loc"]]
    name = ".".join(part for part in parts if not _names_a_form(part)) or "body"
    if mistake["type"] == "missing":
        return errors.InvalidRequestError(name, "is required.")
    if mistake["type"] == "extra_forbidden":
        return errors.InvalidRequestError(name, "is not supported.")
    rule = mistake["msg"].removeprefix("Value error, ")[:300]
    found = repr(mistake["input"])[:80]
    return errors.InvalidRequestError(name, f"{rule[0].lower()}{rule[1:]}, but it is {found}.")


def _names_a_form(part: str) -> bool:
    return "[" in part or part in ("str", "int", "constrained-str")
