"""A loaded model, and the checks that a request passes on its way into the engine."""

import logging
import secrets
from dataclasses import dataclass, fields
from pathlib import Path

from tokenmill.engine.rows import CacheBudget, Rows
from tokenmill.engine.sampling import Sampling
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.sequence import Generation, Stopping
from tokenmill.engine.worker import Worker
from tokenmill.errors import InvalidRequestError, ModelFolderError
from tokenmill.runtime.packed import PackedDecoder, packed_limits
from tokenmill.serving.request import Options, Request
from tokenmill.store.manifest import CHAT_TEMPLATE, GRAPH, TOKENIZER, Geometry, Manifest
from tokenmill.text.template import Chat, ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSettings:
    names: tuple[str, ...]
    max_batch: int
    max_context: int | None = None


class Model:
    def __init__(self, folder: Path, settings: ModelSettings, budget: CacheBudget) -> None:
        self.names = settings.names
        self.manifest = manifest = Manifest.read(folder)
        self.context = _fit_context(manifest.geometry, settings.max_context, budget)
        self._tokenizer = Tokenizer(folder / TOKENIZER)
        self._template = None
        if CHAT_TEMPLATE in manifest.files:
            self._template = ChatTemplate(
                (folder / CHAT_TEMPLATE).read_bytes().decode(), manifest.special_tokens
            )

        geometry = manifest.geometry.model_copy(update={"context": self.context})
        self.limits = packed_limits(geometry, settings.max_batch, manifest.verification.repeatable)
        decoder = PackedDecoder(folder / GRAPH, geometry, self.limits)
        self.worker = Worker(decoder, Scheduler(self.limits, Rows(decoder, budget)))

    def prepare(self, request: Request) -> Generation:
        """Tokenizes, so it belongs off the event loop."""
        options = request.options
        prompt = self._encode(request.prompt)
        stopping = Stopping(
            max_tokens=self._max_tokens(request, len(prompt)),
            tokens=frozenset(() if options.ignore_eos else self.manifest.generation.stop_token_ids),
            strings=tuple(options.stop or ()),
        )
        return Generation(prompt, self._sampling(options), stopping, self._tokenizer)

    def _encode(self, prompt: str | Chat) -> list[int]:
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        text = self._render(prompt) if isinstance(prompt, Chat) else prompt
        limit = f"the model's context of {self.context} tokens has room for at most {self.context - 1}"
        if not text:
            raise InvalidRequestError(field, "is empty.")
        if len(text) > self.context * self._tokenizer.longest_token:
            raise InvalidRequestError(field, f"has {len(text)} characters, but {limit} tokens.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(field, f"holds a lone surrogate, {text[error.start]!a}.") from None
        tokens = self._tokenizer.encode(text, add_special_tokens=not isinstance(prompt, Chat))
        if not 0 < len(tokens) < self.context:
            raise InvalidRequestError(field, f"has {len(tokens)} tokens, but {limit}, and needs at least 1.")
        if (largest := max(tokens)) >= (vocabulary := self.manifest.geometry.vocabulary):
            raise InvalidRequestError(
                field, f"holds token {largest}, but the model has only {vocabulary} tokens."
            )
        return tokens

    def _render(self, chat: Chat) -> str:
        if self._template is None:
            raise InvalidRequestError(
                "messages",
                "this model has no chat template. Use /v1/completions, or serve an instruction model.",
            )
        return self._template.render(chat)

    def _max_tokens(self, request: Request, prompt_tokens: int) -> int:
        room, asked = self.context - prompt_tokens, request.options.max_tokens
        if asked is None:
            return min(room, request.default_max_tokens or room)
        if asked > room:
            raise InvalidRequestError(
                request.max_tokens_field,
                f"is {asked}, but after the prompt's {prompt_tokens} tokens, "
                f"the model's context of {self.context} has room for {room}.",
            )
        return asked

    def _sampling(self, options: Options) -> Sampling:
        names = {field.name for field in fields(Sampling)}
        defaults = {"seed": secrets.randbits(64), **self.manifest.generation.model_dump(include=names)}
        return Sampling(**defaults | options.model_dump(include=names, exclude_none=True))


def _fit_context(geometry: Geometry, asked: int | None, budget: CacheBudget) -> int:
    """One request at full length must fit the budget, or it could be paused for ever."""
    limits = packed_limits(geometry, rows=1, repeatable=False)
    if asked and asked > geometry.context:
        raise ModelFolderError(
            f"--max-context is {asked}, but the model's context is {geometry.context} tokens."
        )
    wanted = asked or geometry.context
    fits = budget.capacity // limits.token_bytes - limits.row_slack
    if fits < (asked or 2):
        needed = -(-limits.row_bytes(wanted) // 2**20)
        raise ModelFolderError(
            f"A context of {wanted} tokens needs {needed} MB of cache, but --kv-cache-mb is {budget.capacity >> 20}."
        )
    if fits < wanted:
        log.warning(
            "The context is cut from %d to %d tokens to fit the cache. See --kv-cache-mb.", wanted, fits
        )
    return min(wanted, fits)
