"""OpenAI's request bodies, and their translation to the one request type."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from tokenmill.errors import InvalidRequestError
from tokenmill.serving.request import Options, Request
from tokenmill.text.template import Chat


def _only(*neutral: object) -> AfterValidator:
    """For an option that clients send by default, and that is supported only where it changes nothing."""

    def check(value: object) -> object:
        if value is not None and not any(type(value) is type(n) and value == n for n in neutral):
            raise ValueError(f"Only {neutral[0]!r} is supported")
        return value

    return AfterValidator(check)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(Options):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    n: Annotated[Any, _only(1)] = None
    logit_bias: Annotated[Any, _only({})] = None
    logprobs: Annotated[Any, _only(False)] = None


class CompletionBody(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"prompt": "Once upon a time", "max_tokens": 32}]}
    )

    prompt: str
    echo: Annotated[Any, _only(False)] = None
    best_of: Annotated[Any, _only(1)] = None

    def request(self) -> Request:
        return Request(self.model, self.prompt, self, default_max_tokens=16)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])
    ]
    name: str | None = None
    # The official client's reply object carries these, and is often sent back as history.
    refusal: None = None
    audio: None = None
    function_call: None = None
    annotations: Annotated[Any, _only([])] = None
    tool_calls: Annotated[Any, _only([])] = None

    def for_template(self) -> dict[str, Any]:
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class ChatBody(Body):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}]
        }
    )

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    response_format: Annotated[Any, _only({"type": "text"})] = None

    def request(self) -> Request:
        chat, limit = Chat([message.for_template() for message in self.messages]), self.max_completion_tokens
        if limit is None:
            return Request(self.model, chat, self)
        if self.max_tokens not in (None, limit):
            raise InvalidRequestError(
                "max_tokens", f"is {self.max_tokens}, but max_completion_tokens is {limit}."
            )
        return Request(
            self.model, chat, self.model_copy(update={"max_tokens": limit}), "max_completion_tokens"
        )
