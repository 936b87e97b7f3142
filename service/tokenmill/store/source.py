"""Where a checkpoint's files are, what they hold at this moment, and how to get them."""

import hashlib
import math
from fnmatch import fnmatch
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tokenmill.errors import CheckpointError
from tokenmill.store.hub import HubUnreachableError, Listing, download, list_files
from tokenmill.store.hub_cache import cached_file, cached_listing, remember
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
    listing: Listing | None = None  # Set when the files are to come from the hub.
    download_bytes: int = 0
    parameters: int = 0

    def has(self, *patterns: str) -> bool:
        return any(fnmatch(name, pattern) for name in self.files for pattern in patterns)

    def fetch(self, *only: str) -> Path:
        """A folder that holds the named files or, with none named, all of `files`."""
        if self.folder:
            return self.folder
        assert self.listing
        folder = download(self.origin, self.listing, list(only) or self.files)
        if not only:
            remember(self.origin, self.listing)
        return folder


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
        parameters=_parameters(folder, files),
    )


def hub_source(origin: Origin, patterns: tuple[str, ...]) -> Source:
    """Asks the hub. Without a network, takes the local Hugging Face cache's copy, if that is whole."""
    try:
        listing = list_files(origin)
    except HubUnreachableError as unreachable:
        return _cached_source(origin, patterns, unreachable)
    files, others = _sort(list(listing.sizes), patterns)
    weight_bytes = sum(listing.sizes[name] or 0 for name in files if name.endswith(".safetensors"))
    return Source(
        origin=origin,
        content=listing.commit,
        folder=None,
        files=files,
        others=others,
        listing=listing,
        download_bytes=sum(listing.sizes[name] or 0 for name in _not_cached(origin, listing, files)),
        parameters=listing.parameters if weight_bytes and listing.parameters else weight_bytes // 2,
    )


def _cached_source(origin: Origin, patterns: tuple[str, ...], unreachable: HubUnreachableError) -> Source:
    listing = cached_listing(origin)
    if not (listing and (config := cached_file(origin, CONFIG[0], listing.commit))):
        raise unreachable
    files, others = _sort(list(listing.sizes), patterns)
    snapshot = config.parent
    if missing := _not_cached(origin, listing, files):
        raise HubUnreachableError(f"{unreachable} The cached copy, {snapshot}, lacks {missing[0]}.")
    return Source(
        origin=origin,
        content=listing.commit,
        folder=snapshot,
        files=files,
        others=others,
        parameters=_parameters(snapshot, files),
    )


def _not_cached(origin: Origin, listing: Listing, files: list[str]) -> list[str]:
    paths = {name: cached_file(origin, name, listing.commit) for name in files}
    return [name for name, path in paths.items() if not (path and listing.matches(path))]


def _sort(names: list[str], patterns: tuple[str, ...]) -> tuple[list[str], list[str]]:
    wanted = {name for name in names if "/" not in name and any(fnmatch(name, p) for p in patterns)}
    return sorted(wanted), sorted(set(names) - wanted)


def _parameters(folder: Path, files: list[str]) -> int:
    return sum(_parameters_in(folder / name) for name in files if name.endswith(".safetensors"))


def _parameters_in(path: Path) -> int:
    try:
        with safe_open(path, "numpy") as file:
            return sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    except SafetensorError as error:
        raise CheckpointError(f"{path} is damaged, or was not downloaded whole: {error}") from None
