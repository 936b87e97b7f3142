"""The Python API: a model in this process, asked and answered in OpenAI's terms."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from tokenmill.errors import InvalidRequestError, NotReadyError
from tokenmill.exports.messages import Progress
from tokenmill.json_types import Json
from tokenmill.protocols.base import Body
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.protocols.parsing import validated
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.serving.service import Service
from tokenmill.serving.settings import Settings
from tokenmill.store.folders import Store
from tokenmill.store.options import ExportOptions, Precision
from tokenmill.store.pinning import ExportRequest

T = TypeVar("T")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_BODIES: dict[str, Callable[[Json], Body]] = {
    CHAT: partial(validated, ChatBody),
    COMPLETIONS: partial(validated, CompletionBody),
    "/v1/responses": partial(validated, ResponsesBody),
}


class LocalModel:
    """Calls from several threads, and submitted requests, are batched together."""

    def __init__(
        self,
        model: str | Path,
        *,
        precision: Precision | None = None,
        revision: str | None = None,
        draft_model: str | None = None,
        models_dir: str | Path | None = None,
        on_progress: Callable[[Progress], None] = lambda progress: None,
        **settings: Any,
    ) -> None:
        """`model` is as for `tokenmill serve`. `settings` are the fields of `Settings`."""
        # A caller in this process cannot come back later, so nothing is turned away.
        patient = Settings(**{"max_queue": 2**62, "queue_timeout": 2**62, **settings})
        request = ExportRequest(str(model), revision, ExportOptions(precision=precision))
        self._service = service = Service(patient)
        try:
            loaded = service.loader.find_and_load(
                request, Store.at(models_dir), on_progress, draft=draft_model
            )
        except BaseException:
            service.close()
            raise
        self.context, self.can_chat = loaded.context, loaded.spec.chat_template is not None
        self._closed, self._closing = False, threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="requests", daemon=True)
        self._thread.start()

    def chat(self, messages: list[Json], **options: Any) -> Json:
        return self.submit(CHAT, {"messages": messages, **options}).result()

    def complete(self, prompt: Any, **options: Any) -> Json:
        return self.submit(COMPLETIONS, {"prompt": prompt, **options}).result()

    def submit(self, url: str, body: Json) -> Future[Json]:
        """Starts a request, given as for the HTTP route, and returns at once."""
        return self._start(self._answer(url, body))

    def stream(self, prompt: str | list[Json], **options: Any) -> Iterator[str]:
        """The text of a completion, or of the reply to a list of messages, piece by piece."""
        url, field = (COMPLETIONS, "prompt") if isinstance(prompt, str) else (CHAT, "messages")
        if options.keys() & {"n", "echo", "logprobs", "tools"}:
            raise InvalidRequestError(None, "stream() gives plain text, so no n, echo, logprobs or tools.")
        body = _validated(url, {field: prompt, **options})
        pieces: SimpleQueue[str | None] = SimpleQueue()
        running = self._start(self._feed(body, pieces))
        running.add_done_callback(lambda _: pieces.put(None))
        try:
            yield from filter(None, iter(pieces.get, None))
            running.result()
        finally:
            running.cancel()

    def close(self) -> None:
        """Cancels what is unfinished, and frees the model."""
        with self._closing:
            if self._closed:
                return
            self._closed = True
        try:
            asyncio.run_coroutine_threadsafe(self._wind_up(), self._loop).result()
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._service.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _start(self, request: Coroutine[None, None, T]) -> Future[T]:
        with self._closing:  # A request that reached the loop after `_wind_up` would never end.
            if self._closed:
                request.close()
                raise NotReadyError("The model has been closed.")
            return asyncio.run_coroutine_threadsafe(request, self._loop)

    async def _answer(self, url: str, fields: Json) -> Json:
        body = _validated(url, fields)
        async with self._service.generate(body.request()) as stream:
            return dict(body.reply(stream).whole(await stream.whole()))

    async def _feed(self, body: Body, pieces: "SimpleQueue[str | None]") -> None:
        async with self._service.generate(body.request()) as stream:
            async for update in stream:
                pieces.put(update.text)

    async def _wind_up(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._service.loader.unload(self._service.model(None).name)


def _validated(url: str, fields: Json) -> Body:
    if url not in _BODIES:
        raise InvalidRequestError("url", f"is {url[:80]!a}, but must be one of {', '.join(_BODIES)}.")
    body = _BODIES[url](fields)
    if body.stream:
        raise InvalidRequestError("stream", "is only for HTTP.")
    return body
