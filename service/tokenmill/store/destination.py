"""The folder that an export is to end up in: what may be written there, and how."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import DamagedFolderError, ExportError, ModelFolderError
from tokenmill.store.manifest import MANIFEST, Identity, LaterFormatError, Manifest, Origin, is_model_folder
from tokenmill.store.spec import ModelSpec, own_spec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Destination:
    folder: Path
    origin: Origin
    identity: Identity

    def sound_export(self) -> ModelSpec | None:
        """The export, if it is here and its hashes match. None if the folder is free, or ours to repair.

        Raises for anything else, which is never replaced.
        """
        if not self.folder.exists() or (self.folder.is_dir() and not any(self.folder.iterdir())):
            return None
        # The store puts the identity's digest in a folder's name, which marks it even without a manifest.
        marked = self.folder.is_dir() and self.folder.name.endswith(f"-{self.identity.digest}")
        if not is_model_folder(self.folder):
            if not marked:
                raise self._occupied()
            return None
        try:
            manifest = Manifest.parse(self.folder)
        except DamagedFolderError:
            return None
        except ModelFolderError as error:
            if isinstance(error, LaterFormatError) or not marked:
                raise
            return None
        if not self._is_same_model(manifest):
            raise self._occupied()
        try:
            spec = own_spec(self.folder)
        except DamagedFolderError:
            return None
        if manifest.identity.content != self.identity.content:
            raise self._occupied()
        if manifest.identity.exporter < self.identity.exporter:  # A script that ran before must still pass.
            log.warning("%s is an earlier release's export. Remove it to get a faster one.", self.folder)
        return spec

    def publish(self, staged: Path) -> None:
        """Moves the files in after they are on the disk, so that a power cut leaves no half of a model."""
        for path in [*staged.iterdir(), staged]:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        if not self.folder.exists() or not any(self.folder.iterdir()):
            staged.rename(self.folder)
            return
        # A repair goes file by file. That keeps the user's own files, and a server that has the old
        # weights mapped keeps them. The manifest goes last, so an interrupted repair still shows as damage.
        for path in sorted(staged.iterdir(), key=lambda path: path.name == MANIFEST):
            path.replace(self.folder / path.name)

    def _is_same_model(self, found: Manifest) -> bool:
        """An earlier exporter or commit counts, because its exact export can no longer be made."""
        same_checkpoint = found.identity.content == self.identity.content
        return (
            (same_checkpoint or found.origin.name == self.origin.name)
            and found.identity.extras == self.identity.extras
            and found.identity.options == self.identity.options
        )

    def _occupied(self) -> ExportError:
        return ExportError(f"{self.folder} already holds something else. Remove it, or choose another name.")


def first_sound(folders: list[Path]) -> ModelSpec | None:
    """The first of these exports whose hashes match."""
    for folder in folders:
        with suppress(ModelFolderError):
            return own_spec(folder)
    return None


def link_export(source: Path, staged: Path) -> None:
    """Copies an export by hard links, without any other files that its folder holds."""
    listed = {MANIFEST, *Manifest.parse(source).files}
    for path in source.iterdir():
        if path.name in listed:
            (staged / path.name).hardlink_to(path.resolve())
