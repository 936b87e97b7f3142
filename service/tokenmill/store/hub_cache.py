"""What the local Hugging Face cache holds of a repository, for exports without a network.

The cache fills file by file, so a folder in it is whole only if something says what belongs there.
"""

import json
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from tokenmill.store.hub import Listing
from tokenmill.store.manifest import Origin

_INDEX, _TOKENIZER_CONFIG = "model.safetensors.index.json", "tokenizer_config.json"


def cached_file(origin: Origin, name: str, revision: str | None) -> Path | None:
    found = hub.try_to_load_from_cache(origin.name, name, revision=revision)
    return Path(found) if isinstance(found, str) else None


def remember(origin: Origin, listing: Listing) -> None:
    """Keeps a listing for `cached_listing`. A download by commit leaves no record of its branch."""
    with suppress(OSError):  # A read-only cache is still good for an export.
        for revision in (origin.revision, listing.commit):
            path = _remembered(origin, revision)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(listing.model_dump_json(), encoding="utf-8")


def cached_listing(origin: Origin) -> Listing | None:
    """The files that the cache's copy should have: by our record, by the hub library's, or by inference."""
    with suppress(OSError, ValueError):
        listing = Listing.model_validate_json(_remembered(origin, origin.revision).read_bytes())
        if cached_file(origin, "config.json", listing.commit):
            return listing
    if not (config := cached_file(origin, "config.json", origin.revision)):
        return None
    snapshot = config.parent
    try:
        tree = hub.get_cached_repo_tree(origin.name, revision=snapshot.name)
    except CachedRepoTreeNotFoundError:
        return Listing(commit=snapshot.name, sizes=dict.fromkeys(_inferred_files(origin, snapshot)))
    return Listing(commit=snapshot.name, sizes={file.path: file.size for file in tree})


def _inferred_files(origin: Origin, snapshot: Path) -> set[str]:
    """For a copy that transformers made, which records no listing, only the files that it found absent."""
    expected = {"generation_config.json", _TOKENIZER_CONFIG}
    if not _field(snapshot / _TOKENIZER_CONFIG, "chat_template"):
        expected.add("chat_template.jinja")
    if not any(snapshot.glob("vocab.*")) and not any(snapshot.glob("*.model")):
        expected.add("tokenizer.json")
    if isinstance(shards := _field(snapshot / _INDEX, "weight_map"), dict):
        expected |= set(map(str, shards.values()))
    else:
        expected.add(_INDEX if any(snapshot.glob("model-*.safetensors")) else "model.safetensors")
    # The library answers None for a file that it never asked about, and a marker for one that is absent.
    unknown = {
        name
        for name in expected
        if hub.try_to_load_from_cache(origin.name, name, revision=snapshot.name) is None
    }
    return unknown | {path.name for path in snapshot.iterdir()}


def _field(path: Path, name: str) -> object:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())[name]
    return None


def _remembered(origin: Origin, revision: str | None) -> Path:
    name = quote(f"{origin.name}@{revision}", safe="@")
    return Path(constants.HF_ASSETS_CACHE, "tokenmill", "listings", f"{name}.json")
