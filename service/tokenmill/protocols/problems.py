"""Every refusal and failure, in the shape that each protocol's clients read."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenmill import errors
from tokenmill.json_types import Json

_OPENAI_TYPES = {403: "permission_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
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

_BRIEF = reprlib.Repr()  # `repr` would write out all of a huge value.
_BRIEF.maxlevel, _BRIEF.maxstring = 2, 80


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

    def for_openai(self) -> Json:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.text, "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.text}}

    def for_tgi(self) -> Json:
        return {"error": self.text, "error_type": _TGI_TYPES.get(self.status, "validation")}


def problem_of(error: Exception) -> Problem:
    match error:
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


def first_mistake(mistakes: Sequence[Mapping[str, Any]]) -> errors.InvalidRequestError:
    """Picks from pydantic's errors. If a value fits no member of a union, the one that got furthest in it."""
    mistake = max(
        mistakes, key=lambda other: len(other["loc"]) * (other["loc"][:1] == mistakes[0]["loc"][:1])
    )
    parts = [ascii(part).strip("'")[:80] for part in mistake["loc"]]
    name = ".".join(part for part in parts if not _names_a_form(part)) or "body"
    if mistake["type"] == "missing":
        return errors.InvalidRequestError(name, "is required.")
    if mistake["type"] == "extra_forbidden":
        return errors.InvalidRequestError(name, "is not supported.")
    rule = mistake["msg"].removeprefix("Value error, ")[:300]
    found = _BRIEF.repr(mistake["input"])[:80]
    return errors.InvalidRequestError(name, f"{rule[0].lower()}{rule[1:]}, but it is {found}.")


def _names_a_form(part: str) -> bool:
    return "[" in part or part in ("str", "int", "constrained-str")
