"""Turns an error into the HTTP response that the route's clients read."""

import asyncio

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from tokenmill import errors
from tokenmill.protocols.problems import Problem, problem_of

_TGI_PATHS = ("/", "/generate", "/generate_stream")
_REFUSAL_TICK = 0.25  # Seconds.


class _PacedResponse(JSONResponse):
    """Is held until the next tick. Otherwise clients that retry at once would take the CPU from the model."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await asyncio.sleep(_REFUSAL_TICK - asyncio.get_running_loop().time() % _REFUSAL_TICK)
        await super().__call__(scope, receive, send)


def error_response(error: Exception, path: str) -> JSONResponse:
    problem = _problem_of(error)
    forget_frames(error)
    headers = {"Retry-After": "1", **problem.headers} if problem.status in (429, 503) else problem.headers
    kind = _PacedResponse if problem.status == 429 else JSONResponse
    if path in _TGI_PATHS:
        return kind(problem.for_tgi(), problem.status, headers)
    body = problem.for_anthropic() if path.startswith("/v1/messages") else problem.for_openai()
    return kind(body, problem.status, headers)


def forget_frames(error: BaseException) -> None:
    """For an error that has been dealt with.

    Its traceback holds frames, which hold the request's body and often the error itself. Only a full
    collection would free such a cycle, and those are rare here.
    """
    earlier = {error.__cause__, error.__context__}
    error.__traceback__ = error.__cause__ = error.__context__ = None
    for other in filter(None, earlier):
        forget_frames(other)


def _problem_of(error: Exception) -> Problem:
    if isinstance(error, HTTPException):
        return Problem(error.status_code, error.detail, headers=error.headers or {})
    return problem_of(error)


def handle_errors(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        return error_response(error, request.url.path)

    async def no_route(request: Request, error: Exception) -> JSONResponse:
        path = request.url.path
        message = f"There is no route {path[:200]!a}. OpenAI's start with /v1, and /docs lists them all."
        return error_response(HTTPException(404, message), path)

    app.add_exception_handler(404, no_route)
    for kind in (errors.TokenmillError, HTTPException):
        app.add_exception_handler(kind, respond)
