"""The store: a directory of model folders, each of which appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from tokenmill.errors import ModelFolderError, NotFoundError
from tokenmill.store.manifest import EXPORTER_VERSION, Identity, Manifest, Origin, is_model_folder
from tokenmill.store.options import ExportOptions

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
_ELSEWHERE = "Choose another store with --models-dir."


@dataclass(frozen=True)
class Store:
    root: Path

    @staticmethod
    def at(root: str | Path | None) -> "Store":
        """By default, in the user's cache folder."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill", "models")
        try:
            return Store(Path(root or usual).expanduser())
        except RuntimeError:
            raise ModelFolderError(f"There is no home folder for {root or usual}. {_ELSEWHERE}") from None

    def name_for(self, origin: Origin, identity: Identity) -> str:
        name = re.sub(r"[^\w.-]+", "--", origin.name, flags=re.ASCII).strip("._-")[:100] or "model"
        return f"{name}-{identity.options.precision}-{identity.digest}"

    def find(self, name: str) -> Path | None:
        with self._reading():
            found = re.fullmatch(NAME, name) and is_model_folder(self.root / name)
        return self.root / name if found else None

    def get(self, name: str) -> Path:
        if folder := self.find(name):
            return folder
        raise NotFoundError("model", f"{name[:200]!a} is not in the store.")

    def manifests(self) -> Iterator[tuple[Path, Manifest]]:
        """Of the folders whose manifests can be read, newest last. Their other files may be damaged."""
        found = []
        with self._reading():
            for folder in self.root.iterdir() if self.root.exists() else ():
                if not folder.name.startswith("."):
                    with suppress(ModelFolderError):
                        found.append((folder, Manifest.parse(folder)))
        return iter(sorted(found, key=lambda pair: (pair[1].created, pair[0])))

    def holding(self, identity: Identity) -> list[Path]:
        return [folder for folder, manifest in self.manifests() if manifest.identity == identity]

    def holding_earlier(self, identity: Identity) -> list[Path]:
        """Exports of the same files with the same options, by any version of the exporter. Best first."""
        return self._best_first(
            lambda found: found.identity.model_copy(update={"exporter": identity.exporter}) == identity
        )

    def exports_of(self, origin: Origin, options: ExportOptions, any_exporter: bool) -> list[Path]:
        """Exports of a hub model's revision, found without asking the hub. Best first."""
        return self._best_first(
            lambda found: (
                found.as_published
                and found.origin.name == origin.name
                and origin.revision in (found.origin.revision, found.identity.content)
                and found.identity.options == options
                and (any_exporter or found.identity.exporter == EXPORTER_VERSION)
            )
        )

    def delete(self, name: str) -> None:
        folder = self.get(name)
        with staging(folder) as doomed:
            # One rename hides the folder. If its removal is interrupted, `sweep` finishes it.
            folder.rename(doomed / name)

    def sweep(self) -> None:
        """Removes what killed processes left. A store that cannot be read or written is left as it is."""
        with suppress(OSError):
            for lock in self.root.glob(".*.lock"):
                with (
                    suppress(OSError),
                    staging(self.root / lock.name[1:].removesuffix(".lock"), lambda: False),
                ):
                    pass

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ModelFolderError(
                f"Cannot read the store {self.root}: {error.strerror}. {_ELSEWHERE}"
            ) from None

    def _best_first(self, wanted: Callable[[Manifest], bool]) -> list[Path]:
        """By this release's exporter before any other, and then newest first."""
        found = [(folder, manifest) for folder, manifest in self.manifests() if wanted(manifest)]
        found.sort(key=lambda pair: pair[1].identity.exporter == EXPORTER_VERSION)
        return [folder for folder, _ in reversed(found)]


@contextmanager
def staging(destination: Path, keep_waiting: Callable[[], bool] = lambda: True) -> Iterator[Path]:
    """An empty folder beside `destination`, which one process holds at a time. Gone on exit."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    folder = destination.with_name(f".{destination.name}.partial")
    lock = FileLock(destination.with_name(f".{destination.name}.lock"))
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.1)
        except Timeout:
            if not keep_waiting():
                raise
    try:
        shutil.rmtree(folder, ignore_errors=True)  # Left by a process that was killed.
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
