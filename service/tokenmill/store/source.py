"""Where a checkpoint is, what it holds at this moment, and how to get its files."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenmill.errors import CheckpointError
from tokenmill.store.manifest import Origin, Record, StoredFile

# All that an export reads. Code, pickles and a trainer's state are never downloaded, hashed or opened.
_WEIGHTS = "model*.safetensors"
_NEEDED = (
    _WEIGHTS,
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
)


class Source(Record):
    """A checkpoint, pinned to its content."""

    origin: Origin
    content: str
    folder: Path | None  # None for a checkpoint on the hub.
    files: list[str]

    def fetch(self) -> Path:
        if self.folder:
            return self.folder
        with _hub_errors(self.origin):
            return Path(
                hub.snapshot_download(self.origin.name, revision=self.content, allow_patterns=self.files)
            )


def local_source(folder: Path) -> Source:
    folder = folder.resolve()
    files = _needed(str(folder), [path.name for path in folder.iterdir() if path.is_file()])
    listing = "".join(f"{name} {StoredFile.of(folder / name).sha256}\n" for name in files)
    content = hashlib.sha256(listing.encode()).hexdigest()
    return Source(origin=Origin(name=folder.name, revision=None), content=content, folder=folder, files=files)


def hub_origin(model: str, revision: str | None) -> Origin:
    try:
        validate_repo_id(model)
    except hub_errors.HFValidationError:
        raise CheckpointError(f"{model!r} is neither a folder nor a Hugging Face model id.") from None
    return Origin(name=model, revision=revision or "main")


def hub_source(origin: Origin) -> Source:
    """Asks the hub. Without a network, takes the copy in the local Hugging Face cache."""
    try:
        with _hub_errors(origin):
            info = hub.model_info(origin.name, revision=origin.revision, timeout=30)
        commit, names = str(info.sha), [file.rfilename for file in info.siblings or []]
        return Source(origin=origin, content=commit, folder=None, files=_needed(origin.name, names))
    except HubUnreachableError:
        config = hub.try_to_load_from_cache(origin.name, "config.json", revision=origin.revision)
        if not isinstance(config, str):
            raise
        snapshot = Path(config).parent
        files = _needed(origin.name, [path.name for path in snapshot.iterdir()])
        return Source(origin=origin, content=snapshot.name, folder=snapshot, files=files)


def is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


class HubUnreachableError(CheckpointError):
    """The hub gave no answer about the checkpoint, good or bad."""


@contextmanager
def _hub_errors(origin: Origin) -> Iterator[None]:
    try:
        yield
    except hub_errors.GatedRepoError:
        raise CheckpointError(
            f"{origin.name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise CheckpointError(f"{origin.name} has no revision {origin.revision!r}.") from None
    except hub_errors.RepositoryNotFoundError:
        raise CheckpointError(
            f"There is no folder or Hugging Face model {origin.name!r}. If it is private, set HF_TOKEN."
        ) from None
    except (httpx2.HTTPError, hub_errors.OfflineModeIsEnabled, hub_errors.LocalEntryNotFoundError) as error:
        cause = str(error).partition("\n")[0]
        raise HubUnreachableError(f"Cannot get {origin.name} from Hugging Face: {cause}") from None


def _needed(checkpoint: str, names: list[str]) -> list[str]:
    files = sorted(name for name in names if "/" not in name and any(fnmatch(name, p) for p in _NEEDED))
    if "config.json" not in files:
        raise CheckpointError(f"{checkpoint} has no config.json, so it is not a transformers checkpoint.")
    if not any(fnmatch(name, _WEIGHTS) for name in files):
        pickled = any(fnmatch(name, "pytorch_model*.bin") for name in names)
        cause = "only pickled weights, which can run code when opened" if pickled else "no model.safetensors"
        raise CheckpointError(f"{checkpoint} has {cause}. Save it as safetensors, with save_pretrained().")
    return files
