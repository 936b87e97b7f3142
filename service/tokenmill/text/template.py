"""A model's chat template, rendered by transformers' own sandbox."""

from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from tokenmill.errors import InvalidRequestError


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # In the form that templates read.


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, Any]

    def render(self, chat: Chat) -> str:
        """The prompt for the next reply. It already holds every special token, the first one too."""
        try:
            rendered: Any = render_jinja_template(
                [chat.messages], chat_template=self.source, add_generation_prompt=True, **self.special_tokens
            )
        except Exception as error:  # A template is a program, and may fail in any way on a chat it dislikes.
            raise InvalidRequestError(
                "messages", f"the model's chat template refused them: {error}"
            ) from error
        return str(rendered[0][0])
