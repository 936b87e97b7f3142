"""A loaded model: its runner, its share of the engine, and the text around it."""

import logging
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from tokenmill.cache.budget import CacheBudget
from tokenmill.cache.interface import Cache
from tokenmill.cache.kinds import open_cache
from tokenmill.engine.speculation.draft_model import DraftModel
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.worker import Worker
from tokenmill.errors import ModelFolderError
from tokenmill.kernels.library import library
from tokenmill.memory_hints import return_free_memory
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import Runner, RunnerConfig
from tokenmill.runtime.session import Provider
from tokenmill.serving.planning import Planner
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.serving.settings import Settings
from tokenmill.store.layouts import traits_of
from tokenmill.store.manifest import TOKENIZER
from tokenmill.store.spec import ModelSpec
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Model:
    def __init__(
        self,
        spec: ModelSpec,
        names: tuple[str, ...],
        settings: Settings,
        provider: Provider,
        budget: CacheBudget,
        draft: ModelSpec | None,
    ) -> None:
        self.spec, self.names, self.name = spec, names, names[0]
        self.settings, self._provider, self._budget = settings, provider, budget
        if (asked := settings.max_context or 0) > spec.shape.context:
            raise ModelFolderError(
                f"--max-context is {asked}, but the model's is {spec.shape.context} tokens."
            )

        with ThreadPoolExecutor(1) as beside:  # ONNX Runtime loads without the GIL.
            tokenizer, template = beside.submit(_indexed_tokenizer, spec), beside.submit(_template_of, spec)
            runner = self._open(spec, asked or spec.shape.context, settings.max_batch)
        library()  # The sampler's, whatever the layout. No request should wait for it to compile.
        self.tokenizer = tokenizer.result()
        self.limits = limits = runner.limits
        cache = open_cache(runner, budget, keep=settings.prefix_cache)
        drafter = self._draft_model(draft) if draft else None
        caches = [cache, drafter.cache] if drafter else [cache]
        self.context = _fit_context(limits.context, caches, budget, insist=bool(asked))
        speculator = Speculator(
            limits, cache.max_rewind, spec.shape.vocabulary, settings.speculation, drafter
        )
        self.worker = Worker(runner, cache, budget, speculator)

        self.encoder = PromptEncoder(self.tokenizer, template.result(), self.context, spec.shape.vocabulary)
        self.planner = Planner(self.encoder, spec.generation)

    def close(self) -> None:
        """Gives the weights' memory back, whoever may still refer to the model."""
        del self.worker
        return_free_memory()

    def _open(self, spec: ModelSpec, context: int, rows: int) -> Runner:
        device_bytes = self.settings.kv_cache_mb and self.settings.kv_cache_mb << 20
        config = RunnerConfig.of(spec, rows, context, self._provider)
        return open_runner(
            spec.layout, replace(config, device_bytes=device_bytes, budget_bytes=self._budget.capacity)
        )

    def _draft_model(self, spec: ModelSpec) -> DraftModel:
        if not self.tokenizer.same_vocabulary(_tokenizer_of(spec)):
            raise ModelFolderError(
                f"{spec.folder.name} cannot draft for {self.name}: their tokenizers differ."
            )
        if traits_of(spec.layout).portable or not self.settings.speculation:
            raise ModelFolderError("A draft model needs the default layout, and speculation to be on.")
        runner = self._open(spec, self.limits.context, self.limits.rows)
        if runner.limits.rows < self.limits.rows:
            raise ModelFolderError("The draft model's cache does not fit the device. Lower --max-batch.")
        cache = open_cache(runner, self._budget, keep=self.settings.prefix_cache)
        vocabulary = min(self.tokenizer.size, self.spec.shape.vocabulary, spec.shape.vocabulary)
        return DraftModel(runner, cache, self._budget, spec.size / self.spec.size, vocabulary)


def _tokenizer_of(spec: ModelSpec) -> Tokenizer:
    if not (spec.folder / TOKENIZER).is_file():
        raise ModelFolderError(f"{spec.folder} has no tokenizer. To serve it, export it with --tokenizer.")
    return Tokenizer(spec.folder / TOKENIZER, spec.generation.stop_token_ids)


def _indexed_tokenizer(spec: ModelSpec) -> Tokenizer:
    """Indexing holds the GIL for tenths of a second, which would stall a server that is already ready."""
    tokenizer = _tokenizer_of(spec)
    with suppress(
        ValueError
    ):  # A tokenizer that llguidance cannot read fails only the requests that need it.
        tokenizer.byte_level  # noqa: B018
    return tokenizer


def _template_of(spec: ModelSpec) -> ChatTemplate | None:
    source = spec.chat_template
    return ChatTemplate(source, spec.special_tokens, spec.response_template) if source else None


def _fit_context(context: int, caches: list[Cache], budget: CacheBudget, insist: bool) -> int:
    """One request at full length must fit the budget, or it could be preempted for ever."""

    def bytes_for(length: int) -> int:
        return sum(cache.bytes_for(length) for cache in caches)

    fits = bisect_right(range(1, context + 1), budget.capacity, key=bytes_for)
    if fits < (context if insist else 2):
        raise ModelFolderError(
            f"A context of {context} tokens needs {-(-bytes_for(context) // 2**20)} MB of cache, "
            f"but --kv-cache-mb is {budget.capacity >> 20}."
        )
    if fits < context:
        log.warning("The context is cut from %d to %d tokens to fit --kv-cache-mb.", context, fits)
    return fits
