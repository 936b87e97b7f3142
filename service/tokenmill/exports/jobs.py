"""Exports that run one at a time beside generation, and whose records outlive the process."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol, get_args

from filelock import BaseFileLock, FileLock

from tokenmill.errors import ConflictError, NotFoundError, OverloadedError
from tokenmill.exports.exporter import Exporter
from tokenmill.exports.messages import Progress, failure_message
from tokenmill.store.folders import Store
from tokenmill.store.manifest import Verification
from tokenmill.store.options import ExportOptions, Precision, Record
from tokenmill.store.pinning import ExportRequest

log = logging.getLogger(__name__)

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
STATUSES: tuple[Status, ...] = get_args(Status)
MOST_QUEUED = 32
_MOST_RECORDS = 200
_INTERRUPTED = "The server stopped during the export. Ask for it again."


class Job(Record):
    id: str
    created: float
    model: str
    revision: str | None
    options: ExportOptions
    load: bool
    name: str | None  # In the store. If none was asked for, it is known once the job has succeeded.
    status: Status = "queued"
    stage: str = "Queued"
    progress: float = 0
    verification: Verification | None = None
    error: str | None = None


@dataclass(frozen=True)
class _Active:
    asked: tuple[object, ...]  # An equal request joins this job.
    exporter: Exporter
    lock: BaseFileLock  # Held while the job is active, so that other servers do not mark it as interrupted.


class Host(Protocol):
    """The service that the jobs export for."""

    @property
    def usual_precision(self) -> Precision: ...

    def exporter(self, report: Callable[[Progress], None], background: bool) -> Exporter: ...

    def load_once(self, folder: Path) -> None: ...


class Jobs:
    def __init__(self, service: Host, store: Store) -> None:
        self._service, self.store, self._folder = service, store, store.root / ".jobs"
        self._runner = ThreadPoolExecutor(1, "export")
        self._guard = threading.RLock()
        self._active: dict[str, _Active] = {}
        self._records: dict[str, Job] = {}
        store.sweep()
        with suppress(OSError):  # A server that is given its folders needs no store.
            self._recover()

    def all(self) -> list[Job]:
        """Newest first."""
        with self._guard:
            return sorted(self._records.values(), key=lambda job: -job.created)

    def get(self, id: str) -> Job:
        if job := self._records.get(id):
            return job
        raise NotFoundError("export", f"there is no job {id[:80]!a}.")

    def submit(self, request: ExportRequest, name: str | None, load: bool) -> Job:
        options = request.options.resolved(self._service.usual_precision)
        asked = (request.model, request.revision, options, name, load)
        with self._guard:
            if twin := next((id for id, active in self._active.items() if active.asked == asked), None):
                return self._records[twin]
            if len(self._active) >= MOST_QUEUED:
                raise OverloadedError(f"{MOST_QUEUED} exports are already waiting.")
            id = f"export-{uuid.uuid4().hex[:16]}"
            job = Job(
                id=id,
                created=time.time(),
                model=request.model,
                revision=request.revision,
                options=options,
                load=load,
                name=name,
            )
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                (lock := self._lock_of(id)).acquire()
                self._save(job)
            except OSError as error:
                raise ConflictError(
                    f"The store cannot be written: {error.strerror}. See --models-dir."
                ) from None
            exporter = self._service.exporter(partial(self._report, id), background=True)
            self._active[id] = _Active(asked, exporter, lock)
            self._runner.submit(self._run, job, request, exporter)
            self._forget_oldest()
            return job

    def cancel(self, id: str) -> Job:
        with self._guard:
            if active := self._active.get(id):
                active.exporter.cancel()
                self._end(id, status="cancelled", stage="Cancelled")
            elif (job := self.get(id)).status != "cancelled":
                raise ConflictError(f"The job cannot be cancelled here: its status is {job.status}.")
            return self.get(id)

    def close(self) -> None:
        with self._guard:
            for id, active in list(self._active.items()):
                active.exporter.cancel()
                self._end(id, status="failed", error=_INTERRUPTED)
        self._runner.shutdown(cancel_futures=True)

    def _run(self, job: Job, request: ExportRequest, exporter: Exporter) -> None:
        try:
            if self._update(job.id, status="running", stage="Looking for the checkpoint"):
                spec = exporter.stored(request, self.store, job.name)
                made = self._update(job.id, name=spec.folder.name, verification=spec.verification)
                if made and job.load:
                    self._service.load_once(spec.folder)
                self._end(job.id, status="succeeded", stage="Done", progress=1.0)
        except Exception as error:
            self._end(job.id, status="failed", error=failure_message(error))

    def _report(self, id: str, progress: Progress) -> None:
        self._update(id, stage=progress.stage, progress=progress.fraction)

    def _update(self, id: str, **changes: Any) -> bool:
        """False for a job that has already ended."""
        with self._guard:
            if id in self._active:
                self._records[id] = job = self._records[id].model_copy(update=changes)
                with suppress(OSError):  # With the disk full, the record in memory still says what happened.
                    self._save(job)
            return id in self._active

    def _end(self, id: str, **changes: Any) -> None:
        with self._guard:
            if self._update(id, **changes):
                log.info("export", extra={"facts": {"id": id, "status": changes["status"]}})
                self._unlock(id, self._active.pop(id).lock)

    def _save(self, job: Job) -> None:
        unfinished = self._folder / f"{job.id}.partial"
        unfinished.write_text(job.model_dump_json(), encoding="utf-8")
        unfinished.replace(self._folder / f"{job.id}.json")
        self._records[job.id] = job

    def _recover(self) -> None:
        for path in self._folder.glob("*.json"):
            with suppress(OSError, ValueError):  # The lock's Timeout is an OSError too.
                job = self._records[path.stem] = Job.model_validate_json(path.read_bytes())
                if job.status in ("queued", "running"):
                    (lock := self._lock_of(job.id)).acquire(timeout=0)
                    self._save(job.model_copy(update={"status": "failed", "error": _INTERRUPTED}))
                    self._unlock(job.id, lock)

    def _forget_oldest(self) -> None:
        for job in self.all()[_MOST_RECORDS:]:
            if job.id not in self._active:
                del self._records[job.id]
                (self._folder / f"{job.id}.json").unlink(missing_ok=True)

    def _lock_of(self, id: str) -> BaseFileLock:
        return FileLock(self._folder / f"{id}.lock", thread_local=False)

    def _unlock(self, id: str, lock: BaseFileLock) -> None:
        (self._folder / f"{id}.lock").unlink(missing_ok=True)
        lock.release()
