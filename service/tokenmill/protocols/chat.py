"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.protocols import fields
from tokenmill.protocols.fields import Content, Function, Harmless, Items, JsonObject, Strict, Tools, only
from tokenmill.protocols.openai import OpenAIBody, OpenAIReply, tool_choice
from tokenmill.protocols.shape import check_embedded
from tokenmill.serving.request import Alternatives, Count, Request
from tokenmill.serving.stream import Stream, Update
from tokenmill.text.parts import Call, Part
from tokenmill.text.template import Chat


class CalledFunction(Strict):
    name: str
    arguments: str | JsonObject = ""
    parsed_arguments: Harmless = None


class PastCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Harmless = None


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    # The official client's reply object carries these, and is often sent back as history.
    annotations: Harmless = None
    parsed: Harmless = None

    def for_template(self) -> Json:
        if self.content is None and self.role != "assistant":
            raise InvalidRequestError("messages", f"holds a {self.role} message with no content.")
        calls = [
            fields.past_call(c.id, c.function.name, c.function.arguments, "messages") for c in self.tool_calls
        ]
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": fields.text_of(self.content or []),
            **self.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True),
            **({"tool_calls": calls} if calls else {}),
        }


class Tool(Strict):
    type: Literal["function"] = "function"
    function: Function


class Conversation(Strict):
    """The fields that make a chat's prompt."""

    messages: Items[Message] = Field(min_length=1)
    tools: Tools[Tool] = Field(default=[])
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject = Field(default={})

    def chat(self) -> Chat:
        check_embedded((c.function.arguments for m in self.messages for c in m.tool_calls), "messages")
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.function.for_template() for tool in self.tools],
            self.add_generation_prompt,
            self.continue_final_message,
            self.chat_template_kwargs,
        )


class ChatBody(OpenAIBody, Conversation):
    model_config = fields.example(messages=[{"role": "user", "content": "Hello!"}], max_tokens=32)

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: Annotated[Any, only(["text"])] = None

    def request(self) -> Request:
        limit = self.max_completion_tokens
        if limit is not None and self.max_tokens not in (None, limit):
            raise InvalidRequestError(
                "max_tokens", f"is {self.max_tokens}, but max_completion_tokens is {limit}."
            )
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs", "needs logprobs to be true.")
        choice = self.tool_choice
        return Request(
            self.model,
            [self.chat()],
            self if limit is None else self.model_copy(update={"max_tokens": limit}),
            add_special_tokens=self.add_special_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            constraint=self.constraint(),
            tool_choice=tool_choice(
                choice if isinstance(choice, str) else choice.function, self.parallel_tool_calls
            ),
            field_names={} if limit is None else {"max_tokens": "max_completion_tokens"},
        )

    def reply(self, stream: Stream) -> "ChatReply":
        return ChatReply(self, stream)


class ChatReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, stream: Stream) -> None:
        super().__init__(body, stream)
        self._tokenizer, self._with_logprobs = stream.model.tokenizer, body.logprobs
        self._begun: set[int | Call] = set()  # The choices and calls whose first fields have been sent.

    def content(self, update: Update, streamed: bool) -> Json | None:
        message: Json = {}
        if update.choice not in self._begun:
            self._begun.add(update.choice)
            message = {"role": "assistant", "content": None if update.called_tools else ""}
        for part in update.parts:
            if part.call:
                message.setdefault("tool_calls", []).append(self._call(part, part.call, streamed))
            else:
                field = "content" if part.kind == "text" else "reasoning_content"
                message[field] = (message.get(field) or "") + part.text
        if not (message or update.finish or self._with_logprobs):
            return None
        logprobs = self._logprobs(update) if self._with_logprobs else None
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _call(self, part: Part, call: Call, streamed: bool) -> Json:
        index = {"index": call.index} if streamed else {}
        if call in self._begun:
            return {**index, "function": {"arguments": part.text}}
        self._begun.add(call)
        return {
            **index,
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": part.text},
        }

    def _logprobs(self, update: Update) -> Json:
        content = [
            {
                **self._scored(token.id, token.logprob),
                "top_logprobs": [self._scored(*top) for top in token.top],
            }
            for token in update.tokens
        ]
        return {"content": content}

    def _scored(self, id: int, logprob: float | None) -> Json:
        tokenizer = self._tokenizer
        return {"token": tokenizer.label_of(id), "logprob": logprob, "bytes": list(tokenizer.bytes_of(id))}
