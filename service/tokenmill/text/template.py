"""A model's chat template, rendered by transformers' own sandbox, and the format that it answers in."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.text import reply_formats
from tokenmill.text.reply_formats import THINK, TOOL_CALLS, ReplyFormat
from tokenmill.text.taught_tools import teach_tools


@dataclass(frozen=True)
class Chat:
    messages: list[Json]  # These two are in the form that templates read.
    tools: list[Json] = field(default_factory=list)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Json = field(default_factory=dict)  # Such as `enable_thinking`.


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], response_template: Json | None = None
    ) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template  # Slow to import.

        self.source, self.special_tokens, self.response_template = source, special_tokens, response_template
        self._render_jinja = render_jinja_template

    def render(self, chat: Chat) -> str:
        """The prompt for the next reply. It already holds every special token, the first one too."""
        for name, value in chat.variables.items():
            already_so = (name, value) == ("enable_thinking", False) and THINK not in self.source
            if name in self.special_tokens or not (name in self.source or already_so):
                raise InvalidRequestError("chat_template_kwargs", f"the template has no {name[:80]!a}.")
        uses_tools = chat.tools or any(m["role"] == "tool" or "tool_calls" in m for m in chat.messages)
        if uses_tools and not self._knows_tools:
            return self._render(chat, teach_tools(chat.messages, chat.tools), [])
        return self._render(chat, chat.messages, chat.tools)

    def reply_format(self, prompt: str, with_calls: bool) -> ReplyFormat | None:
        if self.response_template and (self._knows_tools or not with_calls):
            return ReplyFormat(self.response_template, prompt)
        calls = reply_formats.call_format(self.source) if self._knows_tools else reply_formats.TAUGHT_CALLS
        return reply_formats.family_format(self.source, prompt, calls if with_calls else None)

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template shows tools to the model, and the calls that come back can be read."""
        own = self.response_template and TOOL_CALLS in self.response_template["fields"]
        function = {
            "name": "probe_tool",
            "description": "",
            "parameters": {"type": "object", "properties": {}},
        }
        chat = Chat([{"role": "user", "content": "Hello"}], [{"type": "function", "function": function}])
        with suppress(InvalidRequestError):
            shown = "probe_tool" in self._render(chat, chat.messages, chat.tools)
            return shown and bool(own or reply_formats.call_format(self.source))
        return False

    def _render(self, chat: Chat, messages: list[Json], tools: list[Json]) -> str:
        variables: Json = {**chat.variables, **self.special_tokens}
        try:
            rendered = self._render_jinja(
                [messages],
                tools=[*tools] or None,
                chat_template=self.source,
                add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                **variables,
            )
        except Exception as error:  # A template is a program, and may fail in any way on a chat it dislikes.
            raise InvalidRequestError(
                "messages", f"the model's chat template refused them: {str(error)[:300]}"
            ) from error
        return str(rendered[0][0])
