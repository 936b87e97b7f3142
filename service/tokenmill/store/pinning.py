"""From what a person asks for to the exact files that an export is made of."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from tokenmill.errors import CheckpointError
from tokenmill.machine import allowed_memory
from tokenmill.store.hub import hub_origin
from tokenmill.store.manifest import Identity, Origin, is_model_folder
from tokenmill.store.options import ExportOptions, Record
from tokenmill.store.source import (
    ADAPTER,
    CONFIG,
    TOKENIZER,
    WEIGHTS,
    Source,
    hub_source,
    local_source,
)

# Rough sizes of an export. The integer forms also hold scales, and some layers at a higher precision.
_BYTES_PER_PARAMETER = {"int4": 0.75, "int8": 1.2, "fp16": 2, "fp32": 4}
_MEMORY_PER_STORED_BYTE = 1.3  # A rough allowance for the libraries and activations beside the weights.


def any_folder(name: str) -> Path | None:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path.expanduser raises for an unknown user.
    try:
        return path if name and path.is_dir() else None
    except OSError as error:
        if path.is_absolute():
            raise CheckpointError(f"Cannot read {name[:200]}: {error.strerror}.") from None
        return None  # It may be a hub id, given in a working folder that this user cannot read.


def folder_under(root: Path | None, name: str) -> Path | None:
    path = root and (root / name).resolve()
    return path if root and path and path.is_relative_to(root.resolve()) and path.is_dir() else None


class PinnedExport(Record):
    checkpoint: Source
    adapter: Source | None
    tokenizer: Source | None  # None for random weights, which need none.
    chat_template: str | None
    options: ExportOptions

    @property
    def origin(self) -> Origin:
        return (self.adapter or self.checkpoint).origin

    @property
    def as_published(self) -> bool:
        return self.chat_template is None and self.tokenizer in (None, self.checkpoint, self.adapter)

    @property
    def identity(self) -> Identity:
        extras = [source.content for source in (self.adapter, self.tokenizer) if source]
        extras = [
            content
            for content in [*extras, self.chat_template]
            if content not in (None, self.checkpoint.content)
        ]
        digest = hashlib.sha256(json.dumps(extras).encode()).hexdigest() if extras else None
        return Identity(content=self.checkpoint.content, extras=digest, options=self.options)

    def check_room(self, store: Path) -> None:
        """Refuses an export that memory or disk cannot hold, before the slow download starts."""
        precision, name = self.options.precision, self.origin.name
        size = self.checkpoint.parameters * _BYTES_PER_PARAMETER[str(precision)]
        if (memory := _MEMORY_PER_STORED_BYTE * size) > allowed_memory():
            raise CheckpointError(
                f"{name} needs about {memory / 1e9:.1f} GB of memory in {precision}, "
                f"and only {allowed_memory() / 1e9:.1f} GB is allowed here."
            )
        needs = {store: size}
        if download := self.checkpoint.download_bytes:
            cache = Path(HF_HUB_CACHE).absolute()
            cache = next(path for path in (cache, *cache.parents) if os.path.exists(path))  # noqa: PTH110
            disk = store if cache.stat().st_dev == store.stat().st_dev else cache
            needs[disk] = needs.get(disk, 0) + download
        for folder, needed in needs.items():
            if needed > (free := shutil.disk_usage(folder).free):
                raise CheckpointError(
                    f"{name} needs about {needed / 1e9:.1f} GB of disk in {folder}, "
                    f"and {free / 1e9:.1f} GB is free."
                )


@dataclass(frozen=True)
class ExportRequest:
    model: str  # A hub id or a folder.
    revision: str | None = None
    options: ExportOptions = ExportOptions()  # noqa: RUF009 - It is frozen.
    tokenizer: str | None = None
    chat_template: str | None = None
    find_folder: Callable[[str], Path | None] = any_folder

    def pin(self, options: ExportOptions) -> PinnedExport:
        weights = () if options.random_weights else (*WEIGHTS, *ADAPTER)
        given = checkpoint = self._source(self.model, self.revision, (*CONFIG, *weights, *TOKENIZER))
        adapter = given if given.has(ADAPTER[0]) else None
        if adapter:
            checkpoint = self._base_of(adapter)
        _check(checkpoint, options.random_weights)
        tokenizers = (
            [self._source(self.tokenizer, None, (*CONFIG, *TOKENIZER))]
            if self.tokenizer
            else [given, checkpoint]
        )
        tokenizer = next(
            (source for source in tokenizers if source.has("tokenizer.*", "vocab.*", "*.model")), None
        )
        if tokenizer is None and (self.tokenizer or not options.random_weights):
            raise CheckpointError(
                f"{self.tokenizer or self.model} has no tokenizer. Name one with --tokenizer."
            )
        return PinnedExport(
            checkpoint=checkpoint,
            adapter=adapter,
            tokenizer=tokenizer,
            chat_template=self.chat_template,
            options=options,
        )

    def _source(self, name: str, revision: str | None, patterns: tuple[str, ...]) -> Source:
        if not (folder := self.find_folder(name)):
            return hub_source(hub_origin(name, revision), patterns)
        if revision:
            raise CheckpointError(f"A revision is for hub models, and {name} is a folder.")
        return local_source(folder, patterns)

    def _base_of(self, adapter: Source) -> Source:
        if not adapter.has(ADAPTER[1]):
            raise CheckpointError(f"{self.model} has no {ADAPTER[1]}. Pickled adapters are never opened.")
        try:
            config = json.loads((adapter.fetch(ADAPTER[0]) / ADAPTER[0]).read_bytes())
            base = str(config["base_model_name_or_path"])
        except (ValueError, KeyError, TypeError) as error:
            raise CheckpointError(f"{ADAPTER[0]} of {self.model} names no base model: {error}") from None
        return self._source(base, config.get("revision"), (*CONFIG, *WEIGHTS, *TOKENIZER))


def _check(checkpoint: Source, random_weights: bool) -> None:
    name = checkpoint.folder or checkpoint.origin.name
    if checkpoint.folder and is_model_folder(checkpoint.folder):
        raise CheckpointError(f"{name} is already an export. Give the checkpoint that it came from.")
    if checkpoint.has(CONFIG[0]) and (random_weights or checkpoint.has(WEIGHTS[0])):
        return
    if any(fnmatch(other, "*.gguf") for other in checkpoint.others):
        raise CheckpointError(f"{name} holds GGUF files. Give the checkpoint that they were made from.")
    if not checkpoint.has(CONFIG[0]):
        raise CheckpointError(f"{name} has no config.json, so it is not a transformers checkpoint.")
    pickled = any(fnmatch(other, "pytorch_model*.bin") for other in checkpoint.others)
    cause = "only pickled weights, which can run code when opened" if pickled else "no model.safetensors"
    raise CheckpointError(f"{name} has {cause}. Save it as safetensors, with save_pretrained().")
