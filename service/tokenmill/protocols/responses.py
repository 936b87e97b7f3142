"""OpenAI's /v1/responses, without stored state: each request brings its whole conversation."""

import time
import uuid
from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.json_types import Json
from tokenmill.protocols import fields
from tokenmill.protocols.base import named_event
from tokenmill.protocols.blocks import BlockReply
from tokenmill.protocols.fields import Content, Function, Harmless, JsonObject, Strict, Text, only
from tokenmill.protocols.openai import JsonSchema, tool_choice
from tokenmill.protocols.problems import Problem
from tokenmill.protocols.shape import check_embedded
from tokenmill.serving import request as limits
from tokenmill.serving.request import Options, Request
from tokenmill.serving.stream import Stream, Update
from tokenmill.text.parts import Part
from tokenmill.text.template import Chat

_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "arguments": "function_call_arguments"}


class Item(Strict):
    id: Harmless = None
    status: Harmless = None


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: fields.Items[Annotated[dict[str, str], Field(fail_fast=True)]] = Field(default=[])
    summary: Harmless = None


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Harmless = None


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _as_items(given: Any) -> Any:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in items]


Inputs = fields.Items[
    Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]
]


class FunctionTool(Function):
    type: Literal["function"]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Strict):
    format: TextFormat = TextFormat.model_validate({})


class ResponsesBody(Strict):
    model_config = fields.example(input="Hello!", max_output_tokens=32)

    model: str | None = None
    input: Annotated[
        Inputs, Field(min_length=1), BeforeValidator(_as_items, json_schema_input_type=str | Inputs)
    ]
    instructions: Text | None = None
    max_output_tokens: limits.Count | None = None
    temperature: limits.Temperature | None = None
    top_p: limits.Share | None = None
    stream: bool = False
    text: TextOptions = TextOptions()
    tools: fields.Tools[FunctionTool] = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | FunctionTool = "auto"
    parallel_tool_calls: bool = True
    metadata: JsonObject = Field(default={})
    store: Annotated[Any, only(False)] = None
    background: Annotated[Any, only(False)] = None
    include: Annotated[Any, only([])] = None
    truncation: Annotated[Any, only("disabled")] = None
    user: Harmless = None
    service_tier: Harmless = None
    safety_identifier: Harmless = None
    prompt_cache_key: Harmless = None

    def request(self) -> Request:
        choice, format = self.tool_choice, self.text.format
        constraint = (
            None if format.type == "text" else Constraint.of_schema("text.format", format.json_schema)
        )
        return Request(
            self.model,
            [Chat(self._messages(), [tool.for_template() for tool in self.tools])],
            Options(max_tokens=self.max_output_tokens, temperature=self.temperature, top_p=self.top_p),
            constraint=constraint,
            tool_choice=tool_choice(choice, self.parallel_tool_calls),
            field_names={"max_tokens": "max_output_tokens", "messages": "input"},
        )

    def reply(self, stream: Stream) -> "ResponsesReply":
        return ResponsesReply(self, stream)

    def _messages(self) -> list[Json]:
        check_embedded((item.arguments for item in self.input if isinstance(item, CallItem)), "input")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistant() -> Json:
            """One reply's reasoning, text and calls come as separate items."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": []})
            return messages[-1]

        for item in self.input:
            match item:
                case CallItem():
                    call = fields.past_call(item.call_id, item.name, item.arguments, "input")
                    assistant().setdefault("tool_calls", []).append(call)
                case ResultItem():
                    result = fields.text_of(item.output)
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
                case ReasoningItem():
                    assistant()["reasoning_content"] = "".join(part.get("text", "") for part in item.content)
                case MessageItem(role="assistant"):
                    assistant()["content"].append(fields.text_of(item.content))
                case MessageItem():
                    role = "system" if item.role == "developer" else item.role
                    messages.append({"role": role, "content": fields.text_of(item.content)})
        return [m | {"content": "".join(m["content"])} if m["role"] == "assistant" else m for m in messages]


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, stream: Stream) -> None:
        super().__init__()
        self._stream, self._id, self._numbers = stream, uuid.uuid4().hex, count()
        echoed = {
            "instructions",
            "max_output_tokens",
            "temperature",
            "top_p",
            "tools",
            "tool_choice",
            "metadata",
        }
        self._unfinished = {
            **body.model_dump(include={*echoed, "parallel_tool_calls"}, exclude_none=True),
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": stream.model_name,
            "status": "in_progress",
            "output": [],
            "store": False,
        }

    def whole(self, choices: list[Update]) -> Json:
        (update,), usage = choices, self._stream.usage
        cut = update.finish is not None and update.finish.reason == "length"
        return {
            **self._unfinished,
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(index, part) for index, part in enumerate(update.parts)],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "total_tokens": usage.total_tokens,
            },
        }

    def start(self) -> Iterator[bytes]:
        yield self._event("created", response=self._unfinished)
        yield self._event("in_progress", response=self._unfinished)

    def open(self, index: int, empty: Part) -> Iterator[bytes]:
        item = {
            **self._item(index, empty),
            "status": "in_progress",
            **({} if empty.call else {"content": []}),
        }
        yield self._event("output_item.added", output_index=index, item=item)
        if not empty.call:
            yield self._event("content_part.added", **self._place(index), part=_content(empty))

    def grow(self, index: int, piece: Part) -> Iterator[bytes]:
        yield self._event(f"{_EVENTS[piece.kind]}.delta", **self._place(index), delta=piece.text, logprobs=[])

    def close(self, index: int, whole: Part) -> Iterator[bytes]:
        done, place = f"{_EVENTS[whole.kind]}.done", self._place(index)
        if whole.call:
            yield self._event(done, **place, name=whole.call.name, arguments=whole.text)
        else:
            yield self._event(done, **place, text=whole.text, logprobs=[])
            yield self._event("content_part.done", **place, part=_content(whole))
        yield self._event("output_item.done", output_index=index, item=self._item(index, whole))

    def finish(self, whole: Update) -> Iterator[bytes]:
        response = self.whole([whole])
        yield self._event(response["status"], response=response)

    def last_events(self, problem: Problem | None) -> Iterator[bytes]:
        if problem:
            error = {"code": "server_error", "message": problem.text}
            yield self._event("failed", response={**self._unfinished, "status": "failed", "error": error})

    def _item(self, index: int, part: Part) -> Json:
        item = {"id": self._place(index)["item_id"], "status": "completed"}
        if call := part.call:
            return {
                **item,
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": part.text,
            }
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": [_content(part)]}
        return {**item, "type": "message", "role": "assistant", "content": [_content(part)]}

    def _place(self, index: int) -> Json:
        return {"item_id": f"item_{self._id}_{index}", "output_index": index, "content_index": 0}

    def _event(self, kind: str, **payload: Any) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **payload)


def _content(part: Part) -> Json:
    return {
        "type": _EVENTS[part.kind],
        "text": part.text,
        **({"annotations": []} if part.kind == "text" else {}),
    }
