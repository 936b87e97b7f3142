"""Where a checkpoint's files are, what they hold at this moment, and how to get them."""

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]
from safetensors import SafetensorError, safe_open

from tokenmill.errors import CheckpointError
from tokenmill.store.manifest import Origin, StoredFile
from tokenmill.store.options import Record

# All that an export reads. Code, pickles and a trainer's state are never downloaded, hashed or opened.
CONFIG = ("config.json", "generation_config.json")
WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")
ADAPTER = ("adapter_config.json", "adapter_model.safetensors")
TOKENIZER = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
)


class Source(Record):
    """Some of the files of a folder or a hub repository, pinned to their content."""

    origin: Origin
    content: str
    folder: Path | None  # None on the hub.
    files: list[str]
    others: list[str]  # The files that are left alone.
    download_bytes: int = 0
    parameters: int = 0

    def has(self, *patterns: str) -> bool:
        return any(fnmatch(name, pattern) for name in self.files for pattern in patterns)

    def fetch(self, *only: str) -> Path:
        if self.folder:
            return self.folder
        with _hub_errors(self.origin):
            files = list(only) or self.files
            return Path(hub.snapshot_download(self.origin.name, revision=self.content, allow_patterns=files))


class HubUnreachableError(CheckpointError):
    """The hub gave no answer about the checkpoint, good or bad."""


def local_source(folder: Path, patterns: tuple[str, ...]) -> Source:
    folder = folder.resolve()
    try:
        files, others = _sort([path.name for path in folder.iterdir() if path.is_file()], patterns)
        listing = "".join(f"{name} {StoredFile.of(folder / name).sha256}\n" for name in files)
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return Source(
        origin=Origin(name=folder.name, revision=None),
        content=hashlib.sha256(listing.encode()).hexdigest(),
        folder=folder,
        files=files,
        others=others,
        parameters=sum(_parameters(folder / name) for name in files if name.endswith(".safetensors")),
    )


def hub_origin(model: str, revision: str | None) -> Origin:
    if model.lower().endswith(".gguf"):
        raise CheckpointError(
            f"{model} is a GGUF file. Give the Hugging Face checkpoint that it was made from."
        )
    name = model.strip().removeprefix("https://huggingface.co/").removesuffix("/")  # As it is pasted.
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        raise CheckpointError(f"{model[:200]!r} is neither a folder nor a Hugging Face model id.") from None
    return Origin(name=name, revision=revision or "main")


def hub_source(origin: Origin, patterns: tuple[str, ...]) -> Source:
    """Asks the hub. Without a network, takes the copy in the local Hugging Face cache."""
    try:
        with _hub_errors(origin):
            info = hub.model_info(origin.name, revision=origin.revision, files_metadata=True, timeout=30)
    except HubUnreachableError:
        config = hub.try_to_load_from_cache(origin.name, "config.json", revision=origin.revision)
        if not isinstance(config, str):
            raise
        snapshot = Path(config).parent
        files, others = _sort([path.name for path in snapshot.iterdir()], patterns)
        return Source(origin=origin, content=snapshot.name, folder=snapshot, files=files, others=others)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    files, others = _sort(list(sizes), patterns)
    missing = [name for name in files if not hub.try_to_load_from_cache(origin.name, name, revision=info.sha)]
    weight_bytes = sum(sizes[name] for name in files if name.endswith(".safetensors"))
    return Source(
        origin=origin,
        content=str(info.sha),
        folder=None,
        files=files,
        others=others,
        download_bytes=sum(sizes[name] for name in missing),
        parameters=info.safetensors.total if weight_bytes and info.safetensors else weight_bytes // 2,
    )


def is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def without_token(message: str) -> str:
    """HTTP libraries quote a header that they dislike."""
    for piece in (hub.get_token() or "").split():
        message = message.replace(piece, "[token]")
    return message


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
            f"There is no folder or Hugging Face model {origin.name!r}. "
            "Check the spelling or, if it is private, set HF_TOKEN."
        ) from None
    except (httpx2.HTTPError, hub_errors.OfflineModeIsEnabled, hub_errors.LocalEntryNotFoundError) as error:
        cause = without_token(str(error)).partition("\n")[0].rstrip(".")
        raise HubUnreachableError(
            f"Cannot get {origin.name} from Hugging Face: {cause}. "
            "Check the network and the spelling, or give a local folder."
        ) from None


def _sort(names: list[str], patterns: tuple[str, ...]) -> tuple[list[str], list[str]]:
    wanted = {name for name in names if "/" not in name and any(fnmatch(name, p) for p in patterns)}
    return sorted(wanted), sorted(set(names) - wanted)


def _parameters(path: Path) -> int:
    try:
        with safe_open(path, "numpy") as file:
            return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged, or was not downloaded whole: {error}") from None
