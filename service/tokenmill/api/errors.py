"""Every refusal and failure, in OpenAI's error shape."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenmill.errors import (
    InvalidRequestError,
    NotReadyError,
    OverloadedError,
    TokenmillError,
    UnknownModelError,
)


@dataclass(frozen=True)
class Problem:
    status: int
    message: str
    field: str | None = None
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = self.message.encode(errors="backslashreplace").decode()  # It may quote a lone surrogate.
        return {"error": {"message": message, "type": kind, "param": self.field, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(
            self.body(), self.status, {"Retry-After": "1"} if self.status in (429, 503) else None
        )


def problem_of(error: Exception) -> Problem:
    match error:
        case RequestValidationError():
            return problem_of(_first_mistake(error.errors()[0]))
        case HTTPException():
            return Problem(error.status_code, error.detail)
        case UnknownModelError():
            return Problem(404, str(error), error.field, "model_not_found")
        case InvalidRequestError():
            return Problem(400, str(error), error.field)
        case OverloadedError():
            return Problem(429, str(error), code="queue_full")
        case NotReadyError():
            return Problem(503, str(error))
    return Problem(500, str(error))


def handle_errors(app: FastAPI) -> None:
    async def respond(_: Request, error: Exception) -> JSONResponse:
        return problem_of(error).response()

    for kind in (TokenmillError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)


def _first_mistake(mistake: Mapping[str, Any]) -> InvalidRequestError:
    if mistake["type"] == "json_invalid":
        where = mistake["loc"][-1]
        return InvalidRequestError(
            None, f"The body is not JSON: {mistake['ctx']['error']}, at character {where}."
        )
    field = ".".join(ascii(part).strip("'")[:80] for part in mistake["loc"][1:]) or "body"
    if mistake["type"] == "missing":
        return InvalidRequestError(field, "is required.")
    if mistake["type"] == "extra_forbidden":
        return InvalidRequestError(field, "is not supported.")
    rule = mistake["msg"].removeprefix("Value error, ")
    return InvalidRequestError(
        field, f"{rule[0].lower()}{rule[1:]}, but it is {repr(mistake['input'])[:80]}."
    )
