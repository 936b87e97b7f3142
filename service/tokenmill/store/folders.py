"""The store: a directory of model folders, each of which appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tokenmill.errors import ModelFolderError
from tokenmill.store.manifest import EXPORTER_VERSION, MANIFEST, Identity, Manifest, Origin, Precision


@dataclass(frozen=True)
class Store:
    root: Path

    def folder_for(self, origin: Origin, identity: Identity) -> Path:
        name = re.sub(r"[^\w.-]+", "--", origin.name, flags=re.ASCII).strip(".-")[:100] or "model"
        return self.root / f"{name}-{identity.precision}-{identity.digest}"

    def newest(self, origin: Origin, precision: Precision) -> Path | None:
        """The latest export of a hub model's revision, found without asking the hub."""
        found = []
        for path in self.root.glob(f"[!.]*/{MANIFEST}"):
            with suppress(ModelFolderError):
                manifest = Manifest.read(path.parent)
                identity = manifest.identity
                same_revision = origin.revision in (manifest.origin.revision, identity.content)
                same_export = (identity.precision, identity.exporter) == (precision, EXPORTER_VERSION)
                if manifest.origin.name == origin.name and same_revision and same_export:
                    found.append((manifest.created, path.parent))
        return max(found)[1] if found else None


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """An empty folder beside `destination`, which one process holds at a time. Gone on exit."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    folder = destination.with_name(f".{destination.name}.partial")
    lock = destination.with_name(f".{destination.name}.lock")
    with FileLock(lock):
        try:
            shutil.rmtree(folder, ignore_errors=True)  # Left by a process that was killed.
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            lock.unlink(missing_ok=True)


def publish(staged: Path, destination: Path) -> None:
    """One rename, after the files are on the disk, so that not even a power cut leaves half a model."""
    for path in [*staged.iterdir(), staged]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    staged.rename(destination)
