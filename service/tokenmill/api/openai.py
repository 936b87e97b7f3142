"""OpenAI's routes, and its replies built from the one event stream."""

import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Response

from tokenmill.api.openai_schemas import Body, ChatBody, CompletionBody
from tokenmill.api.responses import EventResponse, WholeResponse, data_event
from tokenmill.engine.events import Delta, Usage
from tokenmill.serving.service import Service
from tokenmill.serving.stream import Stream

Json = dict[str, Any]


@dataclass(frozen=True)
class _Dialect:
    """How completions and chat differ."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[str], Json]
    chunk: Callable[[str, bool], Json]  # From the text, and whether it is the first.


_COMPLETION = _Dialect(
    "cmpl",
    "text_completion",
    "text_completion",
    whole=lambda text: {"text": text},
    chunk=lambda text, first: {"text": text},
)
_CHAT = _Dialect(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    whole=lambda text: {"message": {"role": "assistant", "content": text}},
    chunk=lambda text, first: {
        "delta": {"role": "assistant", "content": text} if first else {"content": text}
    },
)


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])

    @router.post("/completions")
    async def complete(body: CompletionBody) -> Response:
        return _Reply(_COMPLETION, body, await service.start(body.request())).response()

    @router.post("/chat/completions")
    async def chat(body: ChatBody) -> Response:
        return _Reply(_CHAT, body, await service.start(body.request())).response()

    @router.get("/models")
    async def models() -> Json:
        cards = [
            {
                "id": name,
                "object": "model",
                "created": model.manifest.created,
                "owned_by": "tokenmill",
                "max_model_len": model.context,
                "precision": model.manifest.identity.precision,
                "repeatable": model.limits.repeatable,
            }
            for model in service.models
            for name in model.names
        ]
        return {"object": "list", "data": cards}

    return router


class _Reply:
    def __init__(self, dialect: _Dialect, body: Body, stream: Stream) -> None:
        self._dialect, self._body, self._stream = dialect, body, stream
        self._envelope = {
            "id": f"{dialect.id_prefix}-{uuid.uuid4().hex}",
            "object": dialect.chunk_object if body.stream else dialect.whole_object,
            "created": int(time.time()),
            "model": stream.model,
        }

    def response(self) -> Response:
        stream = self._stream
        return (
            EventResponse(stream, self._chunks()) if self._body.stream else WholeResponse(stream, self._whole)
        )

    async def _whole(self) -> Json:
        reply = await self._stream.whole()
        assert reply.finish
        choice = _choice(self._dialect.whole(reply.text), reply)
        return {**self._envelope, "choices": [choice], "usage": _usage(reply.finish.usage)}

    async def _chunks(self) -> AsyncIterator[bytes]:
        with_usage = self._body.stream_options and self._body.stream_options.include_usage
        envelope = {**self._envelope, "usage": None} if with_usage else self._envelope
        first = True
        async for delta in self._stream:
            if delta.text or delta.finish:
                yield data_event(
                    {**envelope, "choices": [_choice(self._dialect.chunk(delta.text, first), delta)]}
                )
                first = False
            if delta.finish and with_usage:
                yield data_event({**envelope, "choices": [], "usage": _usage(delta.finish.usage)})
        yield b"data: [DONE]\n\n"


def _choice(content: Json, delta: Delta) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": delta.finish and delta.finish.reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
