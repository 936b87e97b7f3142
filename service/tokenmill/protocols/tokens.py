"""vLLM's /tokenize and /detokenize."""

from pydantic import Field

from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.protocols.chat import Conversation, Message
from tokenmill.protocols.completions import Ids
from tokenmill.protocols.fields import Items, Strict, example
from tokenmill.serving.prompts import PromptEncoder


class TokenizeBody(Conversation):
    model_config = example(prompt="Once upon a time")

    model: str | None = None
    prompt: str | None = None
    messages: Items[Message] = Field(default=[])
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def answer(self, encoder: PromptEncoder) -> Json:
        if (self.prompt is None) != bool(self.messages):
            raise InvalidRequestError("prompt", "give either this or messages.")
        tokens = encoder.tokenize(
            self.chat() if self.prompt is None else self.prompt, self.add_special_tokens
        )
        names = [encoder.tokenizer.name_of(token) for token in tokens] if self.return_token_strs else None
        return {"count": len(tokens), "max_model_len": encoder.context, "tokens": tokens, "token_strs": names}


class DetokenizeBody(Strict):
    model_config = example(tokens=[40, 41, 42])

    model: str | None = None
    tokens: Ids

    def answer(self, encoder: PromptEncoder) -> Json:
        return {"prompt": encoder.tokenizer.decode(encoder.known("tokens", self.tokens))}
