"""What serving needs to know of a model folder, whether Tokenmill or another tool made it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenmill.errors import ModelFolderError
from tokenmill.store.manifest import (
    CHAT_TEMPLATE,
    GRAPH,
    GenerationDefaults,
    Manifest,
    Verification,
)
from tokenmill.store.options import Precision
from tokenmill.store.state import ModelShape


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    graph: Path
    layout: str  # One of `LAYOUTS`, or "foreign".
    precision: Precision
    shape: ModelShape
    generation: GenerationDefaults
    special_tokens: dict[str, str]
    chat_template: str | None
    response_template: dict[str, Any] | None
    size: int
    created: int
    commit: str | None = None
    verification: Verification | None = None


def own_spec(folder: Path) -> ModelSpec:
    manifest = Manifest.read(folder)
    manifest.check_hashes(folder)
    options = manifest.identity.options
    shape = manifest.geometry.shape if manifest.geometry else manifest.shape
    if not (options.layout and options.precision and shape):
        raise ModelFolderError(f"The manifest in {folder} names no layout, precision or shape.")
    template = (folder / CHAT_TEMPLATE).read_bytes().decode() if CHAT_TEMPLATE in manifest.files else None
    return ModelSpec(
        folder=folder,
        graph=folder / GRAPH,
        layout=options.layout,
        precision=options.precision,
        shape=shape,
        generation=manifest.generation,
        special_tokens=manifest.special_tokens,
        chat_template=template,
        response_template=manifest.response_template,
        size=manifest.size,
        created=manifest.created,
        commit=manifest.identity.content,
        verification=manifest.verification,
    )
