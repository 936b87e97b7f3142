"""OpenAI's /v1/completions."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field, StrictInt

from tokenmill.engine.events import Token
from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.protocols.fields import Items, example, only
from tokenmill.protocols.openai import OpenAIBody, OpenAIReply
from tokenmill.serving.request import Alternatives, Prompt, Request
from tokenmill.serving.stream import Stream, Update

Ids = Items[StrictInt]


class CompletionBody(OpenAIBody):
    model_config = example(prompt="Once upon a time", max_tokens=32)

    prompt: str | Ids | Items[str] | Items[Ids]
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: int | None = Field(None, description="Only the value of `n` is supported.")
    suffix: Annotated[Any, only("")] = None

    @property
    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if several else [prompt]

    def request(self) -> Request:
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequestError("best_of", f"is {self.best_of}, but only the value of n is supported.")
        return Request(
            self.model,
            self.prompts,
            self,
            default_max_tokens=16,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            score_prompt=self.echo and self.logprobs is not None,
            constraint=self.constraint(),
        )

    def reply(self, stream: Stream) -> "CompletionReply":
        return CompletionReply(self, stream)


class CompletionReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, stream: Stream) -> None:
        super().__init__(body, stream)
        self._tokenizer, self._with_logprobs = stream.model.tokenizer, body.logprobs is not None
        self._prompts = body.prompts if body.echo else []
        self._echoed: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def content(self, update: Update, streamed: bool) -> Json | None:
        text = self._echo(update.choice) + update.text
        if not (text or update.finish or self._with_logprobs):
            return None
        return {"text": text, "logprobs": self._logprobs(update) if self._with_logprobs else None}

    def _echo(self, choice: int) -> str:
        if not self._prompts or choice in self._echoed:
            return ""
        self._echoed.add(choice)
        prompt = self._prompts[choice // self._stream.plan.n]
        return (
            prompt
            if isinstance(prompt, str)
            else self._tokenizer.decode(self._stream.plan.tasks[choice].prompt)
        )

    def _logprobs(self, update: Update) -> Json:
        tokens, offsets = update.prompt + update.tokens, []
        for token in tokens:
            offsets.append(self._offsets[update.choice])
            self._offsets[update.choice] += self._tokenizer.characters_in(token.id)
        return {
            "tokens": [self._tokenizer.label_of(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> Json | None:
        if token.logprob is None:
            return None
        return {
            self._tokenizer.label_of(id): logprob for id, logprob in [*token.top, (token.id, token.logprob)]
        }
