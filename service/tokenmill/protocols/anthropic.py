"""Anthropic's /v1/messages."""

import uuid
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field
from pydantic_core import from_json

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.json_types import Json
from tokenmill.protocols import fields
from tokenmill.protocols.base import named_event
from tokenmill.protocols.blocks import BlockReply
from tokenmill.protocols.fields import Content, Function, Harmless, Items, JsonObject, Strict, TextPart
from tokenmill.protocols.problems import Problem
from tokenmill.serving import request as limits
from tokenmill.serving.request import Options, Request, ToolChoice
from tokenmill.serving.stream import Stream, Update
from tokenmill.text.parts import Part
from tokenmill.text.template import Chat

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class Thinking(Strict):
    type: Literal["thinking"]
    thinking: str
    signature: Harmless = None


class ToolUse(Strict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject
    cache_control: Harmless = None


class ToolResult(Strict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field(default=[])
    is_error: bool = False
    cache_control: Harmless = None


Blocks = Items[Annotated[TextPart | Thinking | ToolUse | ToolResult, Field(discriminator="type")]]


class Turn(Strict):
    role: Literal["user", "assistant"]
    content: Annotated[Blocks, fields.text_or(Blocks)]

    def for_template(self) -> Iterator[Json]:
        """Tool results are messages of their own, ahead of the rest."""
        texts = [block for block in self.content if isinstance(block, TextPart)]
        message: Json = {"role": self.role, "content": fields.text_of(texts)}
        for block in self.content:
            if isinstance(block, ToolResult):
                result = ("Error: " if block.is_error else "") + fields.text_of(block.content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
            elif isinstance(block, ToolUse):
                call = fields.past_call(block.id, block.name, block.input, "messages")
                message.setdefault("tool_calls", []).append(call)
            elif isinstance(block, Thinking):
                message["reasoning_content"] = block.thinking
        if not (self.content and all(isinstance(block, ToolResult) for block in self.content)):
            yield message


class AnthropicTool(Function):
    parameters: JsonObject = Field(alias="input_schema")
    type: Literal["custom"] = "custom"
    cache_control: Harmless = None


class AnthropicToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, None, parallel)
        return ToolChoice("required", self.name if self.type == "tool" else None, parallel)


class OutputFormat(Strict):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(Strict):
    format: OutputFormat | None = None


class CountBody(Strict):
    model_config = fields.example(messages=[{"role": "user", "content": "Hello!"}])

    model: str | None = None
    messages: Items[Turn] = Field(min_length=1)
    system: Content = Field(default=[])
    tools: fields.Tools[AnthropicTool] = Field(default=[])
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    cache_control: Harmless = None

    def chat(self) -> Chat:
        system = [{"role": "system", "content": text}] if (text := fields.text_of(self.system)) else []
        return Chat(
            system + [message for turn in self.messages for message in turn.for_template()],
            [tool.for_template() for tool in self.tools if self.tool_choice.type != "none"],
            continue_final_message=self.messages[-1].role == "assistant",
        )


class MessagesBody(CountBody):
    model_config = fields.example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)

    max_tokens: limits.Count
    stream: bool = False
    temperature: limits.Temperature | None = None
    top_k: limits.TopK | None = None
    top_p: limits.Share | None = None
    stop_sequences: limits.Stops | None = None
    output_config: OutputConfig = OutputConfig()
    metadata: Harmless = None
    service_tier: Harmless = None

    def request(self) -> Request:
        shared = self.model_dump(include={"max_tokens", "temperature", "top_k", "top_p"})
        format = self.output_config.format
        return Request(
            self.model,
            [self.chat()],
            Options(**shared, stop=self.stop_sequences),
            constraint=Constraint.of_schema("output_config.format", format.json_schema) if format else None,
            tool_choice=self.tool_choice.translated(),
            field_names={"stop": "stop_sequences"},
        )

    def reply(self, stream: Stream) -> "MessagesReply":
        return MessagesReply(stream)


class MessagesReply(BlockReply):
    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self._stream = stream
        self._envelope = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": stream.model_name,
        }

    def whole(self, choices: list[Update]) -> Json:
        content = [_block(part) for part in choices[0].parts]
        return {**self._envelope, "content": content, **_ending(choices[0]), "usage": self._usage()}

    def start(self) -> Iterator[bytes]:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield named_event("message_start", message={**self._envelope, **empty, "usage": self._usage()})

    def open(self, index: int, empty: Part) -> Iterator[bytes]:
        yield named_event("content_block_start", index=index, content_block=_block(empty))

    def grow(self, index: int, piece: Part) -> Iterator[bytes]:
        kind, field = _DELTAS[piece.kind]
        yield named_event("content_block_delta", index=index, delta={"type": kind, field: piece.text})

    def close(self, index: int, whole: Part) -> Iterator[bytes]:
        yield named_event("content_block_stop", index=index)

    def finish(self, whole: Update) -> Iterator[bytes]:
        yield named_event("message_delta", delta=_ending(whole), usage=self._usage())

    def last_events(self, problem: Problem | None) -> Iterator[bytes]:
        yield named_event("error", **problem.for_anthropic()) if problem else named_event("message_stop")

    def _usage(self) -> Json:
        usage = self._stream.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }


def _block(part: Part) -> Json:
    if part.call:
        arguments = from_json(part.text or "{}", allow_partial=True)  # The token limit may have cut them.
        return {"type": "tool_use", "id": part.call.id, "name": part.call.name, "input": arguments}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _ending(update: Update) -> Json:
    assert update.finish
    if update.finish.reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    stop = update.finish.stop_string
    reason = "stop_sequence" if stop else "tool_use" if update.called_tools else "end_turn"
    return {"stop_reason": reason, "stop_sequence": stop}
