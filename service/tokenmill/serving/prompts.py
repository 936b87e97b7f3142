"""Turns a prompt of any kind into tokens that the model has, and that fit its context."""

from dataclasses import dataclass

from tokenmill.errors import InvalidRequestError
from tokenmill.serving.request import Prompt
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

LONGEST_UNBOUNDED_TEXT = 2**20  # Characters, where the context does not bound a text.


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

    def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None) -> list[int]:
        """Of any length. A chat's template has written its special tokens already."""
        if isinstance(prompt, Chat):
            return self._encode("messages", self.template.render(prompt), add_special_tokens is True, None)
        if isinstance(prompt, str):
            return self._encode("prompt", prompt, add_special_tokens is not False, None)
        return self.known("prompt", prompt)

    def fit(self, field: str, prompt: str | list[int], special: bool, keep_last: int | None) -> list[int]:
        if not prompt:
            raise InvalidRequestError(field, "is empty.")
        if isinstance(prompt, str):
            prompt = self._encode(field, prompt, special, None if keep_last else self.context)
        tokens = prompt[-keep_last:] if keep_last else prompt
        if not 0 < len(tokens) <= self.context:
            raise InvalidRequestError(
                field, f"has {len(tokens)} tokens, but the model's context holds from 1 to {self.context}."
            )
        return self.known(field, tokens)

    def known(self, field: str, tokens: list[int]) -> list[int]:
        size = min(self.vocabulary, self.tokenizer.size)
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < size:
                raise InvalidRequestError(field, f"holds token {token}, but ids run from 0 to {size - 1}.")
        return tokens

    def _encode(self, field: str, text: str, special: bool, context: int | None) -> list[int]:
        longest = context * self.tokenizer.longest_token if context else LONGEST_UNBOUNDED_TEXT
        if len(text) > longest:
            limit = f"the model's context of {context} tokens" if context else f"the limit of {longest}"
            raise InvalidRequestError(field, f"has {len(text)} characters, which is more than {limit}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(field, f"holds a lone surrogate, {text[error.start]!a}.") from None
        return self.tokenizer.encode(text, special)
