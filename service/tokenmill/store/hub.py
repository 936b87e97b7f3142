"""Lists a Hugging Face repository once, and downloads files of that listing."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenmill.errors import CheckpointError
from tokenmill.store.manifest import Origin
from tokenmill.store.options import Record

_PARALLEL_DOWNLOADS = 8  # As in huggingface_hub's own snapshot_download.
# The hub library reports a failed transfer as any of these, depending on the step and the protocol.
_TRANSFER_ERRORS = (httpx2.HTTPError, hub_errors.XetDownloadError, OSError, RuntimeError, ValueError)


class Listing(Record):
    """Every file of a repository at one commit."""

    commit: str
    sizes: dict[str, int | None]  # In bytes, by file name. Some mirrors give no sizes.
    parameters: int | None = None

    def matches(self, path: Path) -> bool:
        return path.is_file() and self.sizes[path.name] in (None, path.stat().st_size)


class HubUnreachableError(CheckpointError):
    """The hub gave no answer about the checkpoint, good or bad."""


def hub_origin(model: str, revision: str | None) -> Origin:
    if model.lower().endswith(".gguf"):
        raise CheckpointError(
            f"{model} is a GGUF file. Give the Hugging Face checkpoint that it was made from."
        )
    name = model.strip().removeprefix("https://huggingface.co/").removesuffix("/")  # A pasted URL.
    try:
        validate_repo_id(name)
    except hub_errors.HFValidationError:
        raise CheckpointError(f"{model[:200]!r} is neither a folder nor a Hugging Face model id.") from None
    return Origin(name=name, revision=revision or "main")


def is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def list_files(origin: Origin) -> Listing:
    try:
        info = hub.model_info(origin.name, revision=origin.revision, files_metadata=True, timeout=30)
        if not is_commit(info.sha):
            raise ValueError("the answer names no commit")
    except (*_TRANSFER_ERRORS, KeyError, TypeError) as error:  # The last two: JSON that is not a listing.
        raise _refusal(origin, error) or HubUnreachableError(
            f"Cannot get {origin.name} from Hugging Face: {_cause(error)}. "
            "Check the network and the spelling, or give a local folder."
        ) from None
    return Listing(
        commit=str(info.sha),
        sizes={file.rfilename: file.size for file in info.siblings or []},
        parameters=info.safetensors.total if info.safetensors else None,
    )


def download(origin: Origin, listing: Listing, names: list[str]) -> Path:
    """The cache's folder for the listed commit, once each of these files is in it at its listed size."""
    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
        paths = list(pool.map(partial(_download_file, origin, listing), names))
    return paths[0].parent


def without_token(message: str) -> str:
    """HTTP libraries quote an invalid header in their errors, and that header may hold the token."""
    with suppress(OSError):  # A token file that cannot be read was never sent.
        for piece in (hub.get_token() or "").split():
            message = message.replace(piece, "[token]")
    return message


def _download_file(origin: Origin, listing: Listing, name: str) -> Path:
    get = partial(hub.hf_hub_download, origin.name, name, revision=listing.commit)
    try:
        path = Path(get())
        if not listing.matches(path):  # The library trusts whatever is already in its cache.
            path = Path(get(force_download=True))
    except _TRANSFER_ERRORS as error:
        raise _refusal(origin, error) or _download_failure(origin, name, error) from None
    if path.parent.name != listing.commit or not listing.matches(path):
        raise CheckpointError(
            f"The hub sent another {name} than the one it listed for {origin.name}. "
            "If HF_ENDPOINT names a mirror, check the mirror."
        )
    return path


def _refusal(origin: Origin, error: Exception) -> CheckpointError | None:
    """For the failures that trying again cannot mend."""
    match error:
        case hub_errors.GatedRepoError():
            return CheckpointError(
                f"{origin.name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN."
            )
        case hub_errors.RevisionNotFoundError():
            return CheckpointError(f"{origin.name} has no revision {origin.revision!r}.")
        case hub_errors.RepositoryNotFoundError():
            return CheckpointError(
                f"There is no folder or Hugging Face model {origin.name!r}. "
                "Check the spelling or, if it is private, set HF_TOKEN."
            )
        case OSError(errno=int(), strerror=reason):  # Only the file system's errors have a number.
            return CheckpointError(
                f"Cannot use {error.filename or constants.HF_HUB_CACHE}: {reason}. "
                "Set HF_HOME to a folder that you can write to, with room for the download."
            )
    return None


def _download_failure(origin: Origin, name: str, error: Exception) -> CheckpointError:
    if isinstance(error, hub_errors.RemoteEntryNotFoundError):
        return CheckpointError(f"The hub lists {name} in {origin.name}, but does not serve it.")
    # The library wraps a failed first request in advice of its own, which hides the cause.
    cause = _cause(error.__cause__ or error)
    return CheckpointError(
        f"The download of {name} from {origin.name} was interrupted: {cause}. "
        "Try again. Files that arrived whole are kept."
    )


def _cause(error: BaseException) -> str:
    return without_token(str(error)).strip().partition("\n")[0].rstrip(".") or type(error).__name__
