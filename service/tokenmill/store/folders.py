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
from tokenmill.store.manifest import EXPORTER_VERSION, MANIFEST, Identity, Manifest, Origin, is_model_folder
from tokenmill.store.options import ExportOptions

NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"


@dataclass(frozen=True)
class Store:
    root: Path

    @staticmethod
    def at(root: str | Path | None) -> "Store":
        """By default, in the user's cache folder."""
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenmill", "models")
        return Store(Path(root or usual).expanduser())

    def name_for(self, origin: Origin, identity: Identity) -> str:
        name = re.sub(r"[^\w.-]+", "--", origin.name, flags=re.ASCII).strip("._-")[:100] or "model"
        return f"{name}-{identity.options.precision}-{identity.digest}"

    def find(self, name: str) -> Path | None:
        return self.root / name if re.fullmatch(NAME, name) and is_model_folder(self.root / name) else None

    def get(self, name: str) -> Path:
        if folder := self.find(name):
            return folder
        raise NotFoundError("model", f"{name[:200]!a} is not in the store.")

    def manifests(self) -> Iterator[tuple[Path, Manifest]]:
        """Of the folders that can be opened, newest last."""
        found = []
        for path in self.root.glob(f"[!.]*/{MANIFEST}"):
            with suppress(ModelFolderError):
                found.append((path.parent, Manifest.read(path.parent)))
        return iter(sorted(found, key=lambda pair: (pair[1].created, pair[0])))

    def holding(self, identity: Identity) -> Path | None:
        return next((folder for folder, manifest in self.manifests() if manifest.identity == identity), None)

    def newest(self, origin: Origin, options: ExportOptions) -> Path | None:
        """The latest export of a hub model's revision, found without asking the hub."""
        newest = None
        for folder, manifest in self.manifests():
            identity = manifest.identity
            same_model = manifest.origin.name == origin.name and manifest.as_published
            same_revision = origin.revision in (manifest.origin.revision, identity.content)
            if (
                same_model
                and same_revision
                and (identity.options, identity.exporter) == (options, EXPORTER_VERSION)
            ):
                newest = folder
        return newest

    def delete(self, name: str) -> None:
        folder = self.get(name)
        with staging(folder) as doomed:  # Out of sight in one step, and swept up later if this is cut short.
            folder.rename(doomed / name)

    def sweep(self) -> None:
        """Removes what killed processes left. A read-only store is left as it is."""
        for lock in self.root.glob(".*.lock"):
            with suppress(OSError), staging(self.root / lock.name[1:].removesuffix(".lock"), lambda: False):
                pass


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


def publish(staged: Path, destination: Path) -> None:
    """One rename, after the files are on the disk, so that not even a power cut leaves half a model."""
    for path in [*staged.iterdir(), staged]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    staged.rename(destination)
