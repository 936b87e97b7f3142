"""Finds a checkpoint's export, or has a child process make it."""

import logging
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from tokenmill.errors import CheckpointError, ExportError
from tokenmill.exports.messages import ChildJob, Progress
from tokenmill.store.folders import Store, publish, staging
from tokenmill.store.hub import hub_origin, is_commit
from tokenmill.store.manifest import Identity, Manifest, is_model_folder
from tokenmill.store.options import ExportOptions, Precision
from tokenmill.store.pinning import ExportRequest, PinnedExport

log = logging.getLogger(__name__)

_HUB_PATIENCE = 1.5  # Seconds that a start with an export in the store waits for news from the hub.


@dataclass
class Exporter:
    threads: int
    report: Callable[[Progress], None]
    usual_precision: Precision = "int8"
    background: bool = False  # Gives way to generation.
    _cancelled: bool = field(default=False, init=False)
    _child: subprocess.Popen[str] | None = field(default=None, init=False)

    def cancel(self) -> None:
        """From any thread. The export in progress raises an ExportError."""
        self._cancelled = True
        if self._child:
            self._child.kill()

    def export(self, request: ExportRequest, destination: Path) -> None:
        options = request.options.resolved(self.usual_precision)
        self._make(request, request.pin(options), destination.resolve(), None)

    def stored(self, request: ExportRequest, store: Store, name: str | None = None) -> Path:
        """The export in the store, made if it is not there."""
        options = request.options.resolved(self.usual_precision)
        known = None if name else _known(request, options, store)
        if known and is_commit(request.revision):
            return known
        pinned = _ask_briefly(request, options) if known else request.pin(options)
        if pinned is None:
            assert known
            return known
        if not name and (folder := store.holding(pinned.identity)):
            return folder
        destination = store.root / (name or store.name_for(pinned.origin, pinned.identity))
        self._make(request, pinned, destination, store)
        return destination

    def check(self, folder: Path, graph: str | None, against: ExportRequest) -> None:
        """Reports how a model's logits differ from its checkpoint's, and raises if that is too much."""
        pinned = against.pin(against.options.resolved())
        self._run_child(ChildJob(pinned=pinned, folder=folder, threads=self.threads, check=True, graph=graph))

    def _make(
        self, request: ExportRequest, pinned: PinnedExport, destination: Path, store: Store | None
    ) -> None:
        identity = pinned.identity
        # In a store, the lock is the identity's, so that one export under two names is still made once.
        lock = store.root / store.name_for(pinned.origin, identity) if store else destination
        with _writing(destination):
            if _already_holds(destination, identity):
                return
            with staging(lock, lambda: not self._cancelled) as folder:
                if _already_holds(destination, identity):  # Another process had the lock.
                    return
                if twin := store and store.holding(identity):
                    shutil.copytree(twin, folder, copy_function=os.link, dirs_exist_ok=True)
                else:
                    pinned.check_room(folder)
                    job = ChildJob(
                        pinned=pinned, folder=folder, threads=self.threads, background=self.background
                    )
                    self._run_child(job)
                    if pinned.origin.revision is None and request.pin(pinned.options).identity != identity:
                        raise ExportError(f"{request.model} changed during the export. Run it again.")
                self._stop_if_cancelled()
                publish(folder, destination)

    def _run_child(self, job: ChildJob) -> None:
        if not find_spec("torch"):
            raise ExportError("This installation only serves: it has no torch. Export with the full one.")
        # -P keeps the working folder, which may be a checkpoint's, off the import path. In a process
        # group of its own, the child leaves Ctrl-C to this process.
        command, pipe = [sys.executable, "-P", "-m", "tokenmill.exporter"], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8", process_group=0) as child:
            assert child.stdin and child.stdout
            self._child = child
            try:
                self._stop_if_cancelled()
                print(job.model_dump_json(), file=child.stdin, flush=True)
                for line in child.stdout:
                    progress = Progress.model_validate_json(line)
                    if progress.error:
                        raise ExportError(progress.error)
                    self.report(progress)
                if status := child.wait():
                    hint = " It was killed, most likely for lack of memory." if status == -9 else ""
                    raise ExportError(f"The exporter ended with status {status}.{hint}")
            finally:
                child.kill()
                child.wait()

    def _stop_if_cancelled(self) -> None:
        if self._cancelled:
            raise ExportError("The export was cancelled.")


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"Cannot write to {destination.parent}: {error.strerror or error}. Choose another folder."
        ) from error


def _already_holds(destination: Path, identity: Identity) -> bool:
    """False where there is room for the export. Nothing that is already there is ever replaced."""
    if is_model_folder(destination) and Manifest.read(destination).identity == identity:
        return True
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise ExportError(f"{destination} already holds something else. Remove it, or choose another name.")
    return False


def _known(request: ExportRequest, options: ExportOptions, store: Store) -> Path | None:
    """An export of this hub model that can stand in when the hub does not answer."""
    if request.find_folder(request.model) or request.tokenizer or request.chat_template:
        return None
    return store.newest(hub_origin(request.model, request.revision), options)


def _ask_briefly(request: ExportRequest, options: ExportOptions) -> PinnedExport | None:
    """On a thread that can be left behind, because no timeout covers a name lookup that hangs."""
    answer: Future[PinnedExport] = Future()

    def ask() -> None:
        try:
            answer.set_result(request.pin(options))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        pinned = answer.result(_HUB_PATIENCE)
        if pinned.checkpoint.folder is None:  # And not the local cache's copy, which may be older.
            return pinned
    except (CheckpointError, TimeoutError):
        pass
    log.info("Hugging Face did not answer about %s, so the stored export is used.", request.model)
    return None
