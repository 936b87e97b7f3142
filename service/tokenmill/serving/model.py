"""A loaded model: its decoder, its share of the engine, and the text around it."""

import logging
from pathlib import Path

from tokenmill.engine.draft_model import DraftModel
from tokenmill.engine.rows import CacheBudget, Rows
from tokenmill.engine.scheduler import Scheduler
from tokenmill.engine.speculation import Speculator
from tokenmill.engine.worker import Worker
from tokenmill.errors import ModelFolderError
from tokenmill.machine import return_free_memory
from tokenmill.runtime.decoder import Decoder, Limits
from tokenmill.runtime.packed import PackedDecoder, packed_limits
from tokenmill.serving.planning import Planner
from tokenmill.serving.prompts import PromptReader
from tokenmill.serving.settings import Settings
from tokenmill.store.manifest import CHAT_TEMPLATE, GRAPH, TOKENIZER, Manifest
from tokenmill.text.template import ChatTemplate
from tokenmill.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class Model:
    def __init__(
        self, folder: Path, names: tuple[str, ...], settings: Settings, budget: CacheBudget, draft: Path | None
    ) -> None:
        self.folder, self.names, self.name, self.settings = folder, names, names[0], settings
        self.requests = 0  # In flight. Counted on the event loop.
        self.manifest = manifest = Manifest.read(folder)
        self.tokenizer = Tokenizer(folder / TOKENIZER, manifest.generation.stop_token_ids)

        decoder = _open(folder, manifest, settings)
        drafter = self._drafter(decoder, draft) if draft else None
        decoder = drafter or decoder
        self.limits = decoder.limits
        self.context = _fit_context(self.limits, budget, insist=bool(settings.max_context))
        scheduler = Scheduler(self.limits, Rows(decoder, budget, keep=settings.prefix_cache))
        self.worker = Worker(decoder, scheduler, Speculator(self.limits, settings.speculation, drafter))

        template = None
        if (folder / CHAT_TEMPLATE).is_file():
            source = (folder / CHAT_TEMPLATE).read_bytes().decode()
            template = ChatTemplate(source, manifest.special_tokens, manifest.response_template)
        self.reader = PromptReader(self.tokenizer, template, self.context, manifest.geometry.vocabulary)
        self.planner = Planner(self.reader, manifest.generation)

    def close(self) -> None:
        """Gives the weights' memory back, whoever may still refer to the model."""
        del self.worker
        return_free_memory()

    def _drafter(self, target: Decoder, folder: Path) -> DraftModel:
        manifest = Manifest.read(folder)
        if not self.tokenizer.same_vocabulary(Tokenizer(folder / TOKENIZER)):
            raise ModelFolderError(
                f"{manifest.origin.name} cannot be the draft for {self.name}: their tokenizers differ."
            )
        vocabulary = min(self.tokenizer.size, self.manifest.geometry.vocabulary)
        draft = _open(folder, manifest, Settings(max_batch=target.limits.rows))
        return DraftModel(target, draft, manifest.size / self.manifest.size, vocabulary)


def _open(folder: Path, manifest: Manifest, settings: Settings) -> Decoder:
    manifest.check_hashes(folder)
    geometry = manifest.geometry
    if settings.max_context:
        if settings.max_context > geometry.context:
            raise ModelFolderError(
                f"--max-context is {settings.max_context}, but the model's is {geometry.context} tokens."
            )
        geometry = geometry.model_copy(update={"context": settings.max_context})
    limits = packed_limits(geometry, settings.max_batch, manifest.verification.repeatable)
    return PackedDecoder(folder / GRAPH, geometry, limits)


def _fit_context(limits: Limits, budget: CacheBudget, insist: bool) -> int:
    """One request at full length must fit the budget, or it could be paused for ever."""
    fits = budget.capacity // max(limits.token_bytes, 1) - limits.row_slack
    if fits < (limits.context if insist else 2):
        needed = -(-limits.row_bytes(limits.context) // 2**20)
        raise ModelFolderError(
            f"A context of {limits.context} tokens needs {needed} MB of cache, "
            f"but --kv-cache-mb is {budget.capacity >> 20}."
        )
    if fits < limits.context:
        log.warning("The context is cut from %d to %d tokens to fit --kv-cache-mb.", limits.context, fits)
    return min(limits.context, fits)
