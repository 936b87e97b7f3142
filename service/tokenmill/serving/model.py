"""A loaded model: its decoder, its share of the engine, and the text around it."""

import logging
from concurrent.futures import ThreadPoolExecutor

from tokenmill.cache.budget import CacheBudget
from tokenmill.engine.rows import Rows
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation.draft_model import DraftModel
from tokenmill.engine.speculation.speculator import Speculator
from tokenmill.engine.worker import Worker
from tokenmill.errors import ModelFolderError
from tokenmill.memory_hints import return_free_memory
from tokenmill.runtime.decoder import Decoder, Limits, RunnerConfig
from tokenmill.runtime.layouts import DECODERS
from tokenmill.runtime.session import Provider
from tokenmill.serving.planning import Planner
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.serving.settings import Settings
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
        self.settings, self._provider = settings, provider
        self.requests = 0  # In flight. Counted on the event loop.
        if (asked := settings.max_context or 0) > spec.geometry.context:
            raise ModelFolderError(
                f"--max-context is {asked}, but the model's is {spec.geometry.context} tokens."
            )

        with ThreadPoolExecutor(1) as beside:  # ONNX Runtime loads without the GIL.
            tokenizer, template = beside.submit(_tokenizer_of, spec), beside.submit(_template_of, spec)
            decoder = self._open(spec, asked or spec.geometry.context, settings.max_batch)
        self.tokenizer = tokenizer.result()
        drafter = self._drafter(decoder, draft) if draft else None
        decoder = drafter or decoder
        self.limits = decoder.limits
        self.most_requests = self.limits.rows + settings.max_queue
        self.context = _fit_context(self.limits, budget, insist=bool(asked))
        scheduler = Scheduler(self.limits, Rows(decoder, budget, keep=settings.prefix_cache))
        self.worker = Worker(decoder, scheduler, Speculator(self.limits, settings.speculation, drafter))

        self.encoder = PromptEncoder(
            self.tokenizer, template.result(), self.context, spec.geometry.vocabulary
        )
        self.planner = Planner(self.encoder, spec.generation)

    @property
    def full(self) -> bool:
        return self.requests >= self.most_requests

    def close(self) -> None:
        """Gives the weights' memory back, whoever may still refer to the model."""
        del self.worker
        return_free_memory()

    def _open(self, spec: ModelSpec, context: int, rows: int) -> Decoder:
        device_bytes = self.settings.kv_cache_mb and self.settings.kv_cache_mb << 20
        return DECODERS[spec.layout](RunnerConfig.of(spec, rows, context, self._provider, device_bytes))

    def _drafter(self, target: Decoder, spec: ModelSpec) -> DraftModel:
        if not self.tokenizer.same_vocabulary(_tokenizer_of(spec)):
            raise ModelFolderError(
                f"{spec.folder.name} cannot draft for {self.name}: their tokenizers differ."
            )
        if spec.layout != "packed" or not self.settings.speculation:
            raise ModelFolderError("A draft model needs the default layout, and speculation to be on.")
        draft = self._open(spec, target.limits.context, target.limits.rows)
        if draft.limits.rows < target.limits.rows:
            raise ModelFolderError("The draft model's cache does not fit the device. Lower --max-batch.")
        vocabulary = min(self.tokenizer.size, self.spec.geometry.vocabulary)
        return DraftModel(target, draft, spec.size / self.spec.size, vocabulary)


def _tokenizer_of(spec: ModelSpec) -> Tokenizer:
    if not (spec.folder / TOKENIZER).is_file():
        raise ModelFolderError(f"{spec.folder} has no tokenizer. To serve it, export it with --tokenizer.")
    return Tokenizer(spec.folder / TOKENIZER, spec.generation.stop_token_ids)


def _template_of(spec: ModelSpec) -> ChatTemplate | None:
    source = spec.chat_template
    return ChatTemplate(source, spec.special_tokens, spec.response_template) if source else None


def _fit_context(limits: Limits, budget: CacheBudget, insist: bool) -> int:
    """One request at full length must fit the budget, or it could be paused for ever."""
    fits = budget.capacity // limits.token_bytes - limits.row_slack
    if fits < (limits.context if insist else 2):
        needed = -(-limits.row_bytes(limits.context) // 2**20)
        raise ModelFolderError(
            f"A context of {limits.context} tokens needs {needed} MB of cache, "
            f"but --kv-cache-mb is {budget.capacity >> 20}."
        )
    if fits < limits.context:
        log.warning("The context is cut from %d to %d tokens to fit --kv-cache-mb.", limits.context, fits)
    return min(limits.context, fits)
