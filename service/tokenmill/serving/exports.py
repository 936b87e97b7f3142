"""Finds a checkpoint's export, or has a child process make it."""

import logging
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import CheckpointError, ExportError
from tokenmill.store.folders import Store, publish, staging
from tokenmill.store.job import ExportJob, Progress
from tokenmill.store.manifest import Identity, Manifest, Origin, Precision, is_model_folder
from tokenmill.store.source import Source, hub_origin, hub_source, is_commit, local_source

log = logging.getLogger(__name__)

_HUB_PATIENCE = 1.5  # Seconds that a start with an export in the store waits for news from the hub.


@dataclass(frozen=True)
class ExportRequest:
    model: str  # A hub id, a checkpoint folder or, for serving, an exported folder.
    revision: str | None = None
    precision: Precision | None = None

    @property
    def folder(self) -> Path | None:
        path = Path(self.model).expanduser()
        if not (self.model and path.is_dir()):
            return None
        if self.revision:
            raise CheckpointError(f"--revision is for hub models, and {self.model} is a folder.")
        return path


@dataclass(frozen=True)
class Exporter:
    threads: int
    report: Callable[[Progress], None]

    def export(self, request: ExportRequest, destination: Path) -> None:
        folder = request.folder
        if folder and is_model_folder(folder):
            raise CheckpointError(f"{folder} is already an export. Give the checkpoint that it came from.")
        source = local_source(folder) if folder else hub_source(hub_origin(request.model, request.revision))
        self._make(source, request.precision or "int8", destination.resolve())

    def find_or_export(self, request: ExportRequest, store: Store) -> Path:
        folder, precision = request.folder, request.precision or "int8"
        if folder and is_model_folder(folder):
            stored = Manifest.read(folder).identity.precision
            if request.precision not in (None, stored):
                raise CheckpointError(
                    f"--precision is {request.precision}, but {folder} was exported in {stored}."
                )
            return folder
        if folder:
            source = local_source(folder)
        else:
            origin = hub_origin(request.model, request.revision)
            if known := store.newest(origin, precision):
                if is_commit(origin.revision) or (latest := _ask_briefly(origin)) is None:
                    return known
                source = latest
            else:
                source = hub_source(origin)
        destination = store.folder_for(source.origin, Identity(content=source.content, precision=precision))
        self._make(source, precision, destination)
        return destination

    def _make(self, source: Source, precision: Precision, destination: Path) -> None:
        identity = Identity(content=source.content, precision=precision)
        try:
            if _already_holds(destination, identity):
                return
            with staging(destination) as folder:
                if not _already_holds(destination, identity):  # Another process may have had the lock.
                    self._run_child(
                        ExportJob(source=source, identity=identity, folder=folder, threads=self.threads)
                    )
                    if (
                        source.origin.revision is None
                        and source.folder
                        and local_source(source.folder) != source
                    ):
                        raise ExportError(f"{source.folder} changed during the export. Run it again.")
                    publish(folder, destination)
        except OSError as error:
            raise ExportError(f"Cannot write {destination}: {error.strerror or error}.") from error

    def _run_child(self, job: ExportJob) -> None:
        # -P keeps the working folder, which may be a checkpoint's, off the import path. With a session
        # of its own, the child leaves Ctrl-C to this process.
        command, pipe = [sys.executable, "-P", "-m", "tokenmill.export"], subprocess.PIPE
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, encoding="utf-8", start_new_session=True
        ) as child:
            assert child.stdin and child.stdout
            try:
                print(job.model_dump_json(), file=child.stdin, flush=True)
                for line in child.stdout:
                    progress = Progress.model_validate_json(line)
                    if progress.error:
                        raise ExportError(progress.error)
                    self.report(progress)
                if status := child.wait():
                    hint = " It may have run out of memory." if status == -9 else ""
                    raise ExportError(f"The exporter ended with status {status}.{hint}")
            finally:
                child.kill()


def _already_holds(destination: Path, identity: Identity) -> bool:
    """False where there is room for the export. Nothing that is already there is ever replaced."""
    if is_model_folder(destination) and Manifest.read(destination).identity == identity:
        return True
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise ExportError(f"{destination} already holds something else. Remove it, or choose another folder.")
    return False


def _ask_briefly(origin: Origin) -> Source | None:
    """On a thread that can be left behind, because no timeout covers a name lookup that hangs."""
    answer: Future[Source] = Future()

    def ask() -> None:
        try:
            answer.set_result(hub_source(origin))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.result(_HUB_PATIENCE)
    except (CheckpointError, TimeoutError):
        log.info("Hugging Face did not answer about %s, so the stored export is served.", origin.name)
        return None
