"""A model's chat template: what it is given for a chat, and the format that the model answers in."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic_core import PydanticSerializationError, to_json

from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.text import render_process, reply_formats
from tokenmill.text.marks import Marks
from tokenmill.text.render_process import RenderJob
from tokenmill.text.reply_formats import THINK, TOOL_CALLS, ReplyFormat
from tokenmill.text.taught_tools import teach_tools

_UNMARKED = Marks()
_FROM_THE_CHAT = ("messages", "tools", "add_generation_prompt")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# transformers' word, because a template that writes the content twice leaves a copy of it in the prompt.
_CUT_HERE = "CONTINUE_FINAL_MESSAGE_TAG"
PROBE_TOOL: Json = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}


@dataclass(frozen=True)
class Chat:
    messages: list[Json]  # Messages and tools are in the form that templates read.
    tools: list[Json] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # Such as `enable_thinking`.


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], response_template: Json | None = None
    ) -> None:
        self.source, self.special_tokens, self.response_template = source, special_tokens, response_template
        render_process.start_early()

    def render(self, chat: Chat, marks: Marks = _UNMARKED) -> str:
        """The prompt for the next reply. It already holds every special token, the first one too."""
        self._check_variables(chat.variables)
        _check_text(chat)
        messages = [_with_reply_marked(message, marks) for message in chat.messages]
        uses_tools = chat.tools or any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        if uses_tools and not self._knows_tools:
            return self._render(
                replace(chat, messages=teach_tools(messages, chat.tools, marks), tools=[]), marks
            )
        return self._render(replace(chat, messages=messages), marks)

    def reply_format(self, prompt: str, with_calls: bool) -> ReplyFormat | None:
        if self.response_template and (self._knows_tools or not with_calls):
            return ReplyFormat(self.response_template, prompt)
        calls = reply_formats.call_format(self.source) if self._knows_tools else reply_formats.TAUGHT_CALLS
        return reply_formats.family_format(self.source, prompt, calls if with_calls else None)

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template shows tools to the model, and the calls that come back can be read."""
        own = self.response_template and TOOL_CALLS in self.response_template["fields"]
        chat = Chat([{"role": "user", "content": "Hello"}], [PROBE_TOOL])
        with suppress(InvalidRequestError):
            shown = "probe_tool" in self._render(chat, _UNMARKED)
            return shown and bool(own or reply_formats.call_format(self.source))
        return False

    def _check_variables(self, variables: Json) -> None:
        for name, value in variables.items():
            # Clients turn thinking off whatever the model, and one that cannot think already obeys.
            already_so = (name, value) == ("enable_thinking", False) and THINK not in self.source
            if name in self.special_tokens or name in _FROM_THE_CHAT:
                raise InvalidRequestError("chat_template_kwargs", f"may not set {name!a}.")
            if not (name in self.source or already_so):
                raise InvalidRequestError("chat_template_kwargs", f"the template has no {name[:80]!a}.")

    def _render(self, chat: Chat, marks: Marks) -> str:
        if chat.continue_final_message:
            return self._render_unfinished(chat, marks)
        variables = {
            "documents": None,
            **chat.variables,
            **{name: marks.own(token) for name, token in self.special_tokens.items()},
            "messages": [_with_reasoning_aliases(message) for message in chat.messages],
            "tools": chat.tools or None,
            "add_generation_prompt": chat.add_generation_prompt,
        }
        return render_process.render(RenderJob(self.source, marks, variables))

    def _render_unfinished(self, chat: Chat, marks: Marks) -> str:
        """Cuts the prompt where the last message's content ends, which a word added to it shows."""
        *earlier, last = chat.messages
        ended = [*earlier, {**last, "content": f"{last['content']}{_CUT_HERE} "}]
        whole = replace(chat, messages=ended, add_generation_prompt=False, continue_final_message=False)
        text, found, rest = self._render(whole, marks).rpartition(_CUT_HERE)
        if not found or marks.read(last["content"]).text.strip() not in marks.read(text).text:
            raise InvalidRequestError(
                "continue_final_message", "the model's chat template drops or rewrites the final message."
            )
        # A template that trimmed the space after the word would have trimmed the content's own.
        return text if rest.startswith(" ") else text.rstrip()


def _check_text(chat: Chat) -> None:
    """A lone surrogate is not text, and could pass for a mark."""
    try:
        to_json([chat.messages, chat.tools, chat.variables])
    except PydanticSerializationError:
        raise InvalidRequestError("messages", "holds a lone surrogate.") from None


def _with_reply_marked(message: Json, marks: Marks) -> Json:
    return (
        {**message, "content": marks.reply(message["content"])} if message["role"] == "assistant" else message
    )


def _with_reasoning_aliases(message: Json) -> Json:
    """As transformers does: most templates read `reasoning_content`, and gpt-oss's reads `thinking`."""
    for name in _REASONING_FIELDS:
        if (reasoning := message.get(name)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message
