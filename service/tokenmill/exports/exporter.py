"""Finds a checkpoint's export, or has a child process make or repair it."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.errors import CheckpointError, ExportError
from tokenmill.exports.child import ChildRunner
from tokenmill.exports.messages import ChildJob, Progress
from tokenmill.store.destination import Destination, first_sound, link_export
from tokenmill.store.folders import Store, staging
from tokenmill.store.hub import hub_origin, is_commit
from tokenmill.store.options import ExportOptions, Precision
from tokenmill.store.pinning import ExportRequest, PinnedExport
from tokenmill.store.spec import ModelSpec, own_spec

log = logging.getLogger(__name__)

_HUB_WAIT_SECONDS = 1.5  # How long a start waits for the hub, when the store already has an export.


@dataclass
class Exporter:
    """Each ModelSpec that it returns is of a folder whose hashes it has just checked."""

    threads: int
    report: Callable[[Progress], None]
    usual_precision: Precision = "int8"
    background: bool = False  # Runs at a low priority, beside generation.
    _child: ChildRunner = field(default_factory=ChildRunner, init=False)

    def cancel(self) -> None:
        """From any thread. The export in progress raises an ExportError."""
        self._child.cancel()

    def export(self, request: ExportRequest, folder: Path) -> ModelSpec:
        pinned = request.pin(request.options.resolved(self.usual_precision))
        return self._ensure(request, pinned, folder.resolve(), None)

    def stored(self, request: ExportRequest, store: Store, name: str | None = None) -> ModelSpec:
        """The export in the store, which is made if it is missing and repaired if it is damaged."""
        options = request.options.resolved(self.usual_precision)
        known = [] if name else _hub_exports(request, options, store, any_exporter=False)
        found = _pin_or_reuse(request, options, known, current=known)
        return found if isinstance(found, ModelSpec) else self._ensure_stored(request, found, store, name)

    def servable(self, request: ExportRequest, store: Store) -> ModelSpec:
        """As `stored`, but settles for an earlier export of the model if the current one cannot be made."""
        options = request.options.resolved(self.usual_precision)
        known = _hub_exports(request, options, store, any_exporter=True)
        current = _hub_exports(request, options, store, any_exporter=False)
        found = _pin_or_reuse(request, options, known, current)
        if isinstance(found, ModelSpec):
            return found
        try:
            return self._ensure_stored(request, found, store, None)
        except (ExportError, CheckpointError) as error:
            if not (earlier := first_sound(store.holding_earlier(found.identity) + known)):
                raise
            log.warning("The earlier export %s is served. A new one failed: %s", earlier.folder.name, error)
            return earlier

    def check(self, folder: Path, graph: str | None, against: ExportRequest) -> None:
        """Reports how a model's logits differ from its checkpoint's, and raises if that is too much."""
        pinned = against.pin(against.options.resolved())
        job = ChildJob(pinned=pinned, folder=folder, threads=self.threads, check=True, graph=graph)
        self._child.run(job, self.report)

    def _ensure_stored(
        self, request: ExportRequest, pinned: PinnedExport, store: Store, name: str | None
    ) -> ModelSpec:
        folder = store.root / (name or store.name_for(pinned.origin, pinned.identity))
        holders = store.holding(pinned.identity)
        if not name and holders and not folder.exists():
            folder = holders[0]
        return self._ensure(request, pinned, folder, store)

    def _ensure(
        self, request: ExportRequest, pinned: PinnedExport, folder: Path, store: Store | None
    ) -> ModelSpec:
        destination = Destination(folder, pinned.origin, pinned.identity)
        # In a store, the lock is the identity's, so that one export under two names is still made once.
        lock = store.root / store.name_for(pinned.origin, pinned.identity) if store else folder
        with _writing(folder, "--models-dir" if store else "--output"):
            if spec := destination.sound_export():
                return spec
            with staging(lock, lambda: not self._child.cancelled) as staged:
                if spec := destination.sound_export():  # Another process had the lock.
                    return spec
                if folder.exists() and any(folder.iterdir()):
                    self.report(Progress(stage=f"Repairing {folder.name}, which is damaged", fraction=0.0))
                twins = [twin for twin in store.holding(pinned.identity) if twin != folder] if store else []
                if twin := first_sound(twins):
                    link_export(twin.folder, staged)
                else:
                    self._make(request, pinned, staged)
                self._child.stop_if_cancelled()
                # An export takes minutes, in which something else may have been put in the folder.
                if spec := destination.sound_export():
                    return spec
                destination.publish(staged)
        return own_spec(folder)

    def _make(self, request: ExportRequest, pinned: PinnedExport, staged: Path) -> None:
        pinned.check_room(staged)
        job = ChildJob(pinned=pinned, folder=staged, threads=self.threads, background=self.background)
        self._child.run(job, self.report)
        if pinned.origin.revision is None and request.pin(pinned.options).identity != pinned.identity:
            raise ExportError(f"{request.model} changed during the export. Run it again.")


@contextmanager
def _writing(folder: Path, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ExportError(
            f"Cannot write to {folder.parent}: {error.strerror or error}. Choose another with {flag}."
        ) from error


def _hub_exports(
    request: ExportRequest, options: ExportOptions, store: Store, any_exporter: bool
) -> list[Path]:
    """The stored exports of this hub model, which can be used when the hub does not answer."""
    if request.find_folder(request.model) or request.tokenizer or request.chat_template:
        return []
    return store.exports_of(hub_origin(request.model, request.revision), options, any_exporter)


def _pin_or_reuse(
    request: ExportRequest, options: ExportOptions, known: list[Path], current: list[Path]
) -> PinnedExport | ModelSpec:
    """The files to export or, when the hub does not answer, one of the `known` exports.

    `current` is the part of `known` that this release's exporter made.
    """
    if is_commit(request.revision) and (spec := first_sound(current)):  # A commit's files never change.
        return spec
    if known and (pinned := _ask_briefly(request, options)):
        return pinned
    if spec := first_sound(known):
        log.info("Hugging Face did not answer about %s, so the stored export is used.", request.model)
        return spec
    try:
        return request.pin(options)
    except CheckpointError as error:
        if not known:
            raise
        raise CheckpointError(
            f"{known[0]} is damaged, and its repair needs the checkpoint. {error}"
        ) from None


def _ask_briefly(request: ExportRequest, options: ExportOptions) -> PinnedExport | None:
    """Asks on a thread that can be abandoned, because no timeout covers a DNS lookup that hangs."""
    answer: Future[PinnedExport] = Future()

    def ask() -> None:
        try:
            answer.set_result(request.pin(options))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        pinned = answer.result(_HUB_WAIT_SECONDS)
    except (CheckpointError, OSError):  # TimeoutError is an OSError.
        return None
    # A folder here is the local Hugging Face cache's copy, which may be older than the stored export.
    return None if pinned.checkpoint.folder else pinned
