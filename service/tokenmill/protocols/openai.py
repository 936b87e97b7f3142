"""What OpenAI's completions and chat have in common."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import to_json

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.protocols.base import data_event, large_data_event
from tokenmill.protocols.fields import Function, Harmless, Items, JsonObject, Strict, Text, only
from tokenmill.protocols.problems import Problem
from tokenmill.serving.request import Options, ToolChoice
from tokenmill.serving.stream import Stream, Update

ANY_OBJECT = {"type": "object"}


def tool_choice(choice: Literal["auto", "none", "required"] | Function, parallel: bool) -> ToolChoice:
    if isinstance(choice, Function):
        return ToolChoice("required", choice.name, parallel)
    return ToolChoice(choice, None, parallel)


class JsonSchema(Strict):
    json_schema: JsonObject = Field(ANY_OBJECT, alias="schema")
    name: Harmless = None
    description: Harmless = None
    strict: Harmless = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> Constraint | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequestError("response_format.json_schema", 'goes with the type "json_schema".')
        schema = self.json_schema.json_schema if self.json_schema else ANY_OBJECT
        return None if self.type == "text" else Constraint.of_schema("response_format", schema)


class StructuredOutputs(Strict):
    json_schema: JsonObject | None = Field(None, alias="json")
    regex: Text | None = None
    choice: Items[Text] | None = Field(None, min_length=1)
    grammar: Text | None = Field(None, description="Lark or GBNF.")

    def constraint(self) -> Constraint:
        if len(self.model_fields_set) != 1:
            raise InvalidRequestError("structured_outputs", "needs one of json, regex, choice and grammar.")
        if self.json_schema is not None:
            return Constraint.of_schema("structured_outputs.json", self.json_schema)
        if self.choice:
            return Constraint("structured_outputs.choice", "choice", to_json(self.choice).decode())
        if self.regex is not None:
            return Constraint("structured_outputs.regex", "regex", self.regex)
        return Constraint("structured_outputs.grammar", "grammar", self.grammar or "")


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Annotated[Any, only(False)] = None


class OpenAIBody(Strict, Options):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    add_special_tokens: bool | None = None
    user: Harmless = None
    metadata: Harmless = None
    store: Harmless = None
    service_tier: Harmless = None
    safety_identifier: Harmless = None
    prompt_cache_key: Harmless = None

    def constraint(self) -> Constraint | None:
        constraint = self.response_format.constraint() if self.response_format else None
        if constraint and self.structured_outputs:
            raise InvalidRequestError("structured_outputs", "cannot be used with response_format.")
        return self.structured_outputs.constraint() if self.structured_outputs else constraint


class OpenAIReply(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: OpenAIBody, stream: Stream) -> None:
        self._stream, self._options = stream, body.stream_options
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": stream.model_name,
        }

    @abstractmethod
    def content(self, update: Update, streamed: bool) -> Json | None:
        """A choice's own fields. None if there is nothing to send."""

    def whole(self, choices: list[Update]) -> Json:
        listed = [self._choice(update, self.content(update, streamed=False) or {}) for update in choices]
        return {**self._envelope, "choices": listed, "usage": self._usage()}

    def events(self, update: Update) -> Iterator[bytes]:
        if content := self.content(update, streamed=True):
            chunk: Json = {**self._envelope, "choices": [self._choice(update, content)]}
            if self._options.include_usage:
                chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
            if update.prompt:  # A scored prompt comes all at once.
                yield from large_data_event(chunk)
            else:
                yield data_event(chunk)

    def last_events(self, problem: Problem | None) -> Iterator[bytes]:
        if problem:
            yield data_event(problem.for_openai())
        elif self._options.include_usage:
            yield data_event({**self._envelope, "choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _choice(self, update: Update, content: Json) -> Json:
        reason: str | None = update.finish.reason if update.finish else None
        reason = "tool_calls" if reason == "stop" and update.called_tools else reason
        return {"index": update.choice, **content, "finish_reason": reason}

    def _usage(self) -> Json:
        usage = self._stream.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
