"""Turns a prompt of any kind into tokens that the model has, and that fit its context."""

from dataclasses import dataclass
from functools import cached_property

from tokenmill.errors import InvalidRequestError
from tokenmill.serving.request import Prompt
from tokenmill.text.chat_tokenizer import ChatTokenizer
from tokenmill.text.marks import ChatText
from tokenmill.text.reply_formats import END_THINK, opens_reasoning
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

LONGEST_UNBOUNDED_TEXT = 2**20  # Characters, where the context does not bound a text.

Rendered = str | list[int] | ChatText


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: Tokenizer
    chat_template: ChatTemplate | None
    context: int
    vocabulary: int  # The model's, which may differ from the tokenizer's.

    @property
    def template(self) -> ChatTemplate:
        if self.chat_template is None:
            raise InvalidRequestError(
                "messages",
                "this model has no chat template. Use /v1/completions, or serve an instruction model.",
            )
        return self.chat_template

    def render(self, chat: Chat, skip_reasoning: bool = False) -> ChatText:
        """`skip_reasoning` closes a reasoning block that the template has opened."""
        marks = self._chat_tokenizer.marks
        marked = self.template.render(chat, marks)
        rendered = marks.read(marked)
        if skip_reasoning and opens_reasoning(rendered.text):
            return marks.read(marked + marks.own(f"{END_THINK}\n\n"))
        return rendered

    def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        """Whether or not it fits the context."""
        if isinstance(prompt, list):
            return self.known("prompt", prompt)
        return self._encode(
            self.render(prompt) if isinstance(prompt, Chat) else prompt, add_special_tokens, None
        )

    def fit(self, prompt: Rendered, add_special_tokens: bool | None, keep_last: int | None) -> list[int]:
        field = field_of(prompt)
        if not prompt:
            raise InvalidRequestError(field, "is empty.")
        if not isinstance(prompt, list):
            prompt = self._encode(prompt, add_special_tokens, None if keep_last else self.context)
        tokens = prompt[-keep_last:] if keep_last else prompt
        if not 0 < len(tokens) <= self.context:
            raise InvalidRequestError(
                field, f"has {len(tokens)} tokens, but the model's context holds from 1 to {self.context}."
            )
        return self.known(field, tokens)

    def echo_length(self, prompt: Rendered) -> int:
        """At least as many characters as a reply can repeat of a prompt. A chat is never repeated."""
        if isinstance(prompt, list):
            return sum(map(len, map(self.tokenizer.name_of, self.known("prompt", prompt))))
        return len(prompt) if isinstance(prompt, str) else 0

    def known(self, field: str, tokens: list[int]) -> list[int]:
        size = min(self.vocabulary, self.tokenizer.size)
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise InvalidRequestError(field, f"holds token {token}, but ids run from 0 to {size - 1}.")
        return tokens

    @cached_property
    def _chat_tokenizer(self) -> ChatTokenizer:
        """It runs the template, so it is built for the first chat and not at start-up."""
        return ChatTokenizer(self.tokenizer, self.template)

    def _encode(
        self, prompt: str | ChatText, add_special_tokens: bool | None, context: int | None
    ) -> list[int]:
        field, text = field_of(prompt), prompt.text if isinstance(prompt, ChatText) else prompt
        longest = context * self.tokenizer.longest_token if context else LONGEST_UNBOUNDED_TEXT
        if len(text) > longest:
            limit = f"the model's context of {context} tokens" if context else f"the limit of {longest}"
            raise InvalidRequestError(field, f"has {len(text)} characters, which is more than {limit}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(field, f"holds a lone surrogate, {text[error.start]!a}.") from None
        if isinstance(prompt, ChatText):  # Its template has written the special tokens already.
            return self._chat_tokenizer.encode(prompt, add_special_tokens is True)
        return self.tokenizer.encode(text, add_special_tokens is not False)


def field_of(prompt: Rendered) -> str:
    return "messages" if isinstance(prompt, ChatText) else "prompt"
