"""Pieces that the protocols' bodies share."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json, to_json

from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.serving.request import MOST_TOOLS

T = TypeVar("T")

_MOST_FIELDS = 64  # More than any body has.


class Strict(BaseModel):
    """Refuses unknown fields, so that no option is ever ignored. A null is the same as no field."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if len(given) > _MOST_FIELDS:  # pydantic would build an error for each unknown one.
            known = {field.alias or name for name, field in cls.model_fields.items()}
            known.add(next(name for name in given if name not in known))
            return {name: value for name, value in given.items() if name in known}
        return given


def example(**body: Any) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})


def only(*neutral: object) -> AfterValidator:
    """For an option that clients send by default, and that is supported only where it changes nothing."""

    def check(value: object) -> object:
        if not any(isinstance(value, bool) == isinstance(n, bool) and value == n for n in neutral):
            raise ValueError(f"Only {neutral[0]!r} is supported")
        return value

    return AfterValidator(check)


def text_or(blocks: Any) -> BeforeValidator:
    """Reads a string as a list of one text block."""
    return BeforeValidator(
        lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value,
        json_schema_input_type=str | blocks,
    )


def _sendable(value: T) -> T:
    from_json(to_json(value), allow_inf_nan=False)  # Both raise ValueErrors: for a lone surrogate, for NaN.
    return value


Harmless = Annotated[Any, Field(description="Accepted. It cannot change the output.")]
JsonObject = Annotated[Json, AfterValidator(_sendable)]
Text = Annotated[str, AfterValidator(_sendable)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Items = Annotated[list[T], Field(fail_fast=True)]  # One error, however many items are wrong.
Tools = Annotated[Items[T], Field(max_length=MOST_TOOLS)]


class TextPart(Strict):
    type: Literal["text", "input_text", "output_text"]
    text: str
    cache_control: Harmless = None
    annotations: Harmless = None
    citations: Harmless = None
    logprobs: Harmless = None
    parsed: Harmless = None


Content = Annotated[Items[TextPart], text_or(list[TextPart])]


def text_of(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class Function(Strict):
    name: ToolName
    description: Text = ""
    parameters: JsonObject = Field(default={"type": "object", "properties": {}})
    strict: Harmless = None

    def for_template(self) -> Json:
        return {
            "type": "function",
            "function": self.model_dump(include={"name", "description", "parameters"}),
        }


def past_call(id: str, name: str, arguments: str | Json, field: str) -> Json:
    """Templates want the arguments as an object."""
    try:
        parsed = from_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, TypeError) as error:
        raise InvalidRequestError(
            field, f"holds a tool call whose arguments are not JSON: {error}."
        ) from None
    return {"id": id, "type": "function", "function": {"name": name, "arguments": parsed}}
