"""A batch's output file, which one run holds at a time."""

import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from tokenmill.batch_files.lines import ID_PREFIX
from tokenmill.errors import TokenmillError
from tokenmill.json_types import Json

_RECORD_START = f'{{"id": "{ID_PREFIX}'.encode()


class ResultsFile:
    def __init__(self, path: Path, ids: Collection[str]) -> None:
        """Refuses, untouched, a file that is in use or that holds other results than those of `ids`."""
        self._path, self._ids = path, ids
        self.answered: set[str] = set()
        self._kept: set[int] = set()  # The numbers of the lines that hold those results.
        self._whole_bytes = 0
        self._has_stale_records = False
        with file_errors(path), ExitStack() as on_failure:
            self._file = on_failure.enter_context(path.open("a+b"))
            self._lock(self._file, path)
            self._scan()
            on_failure.pop_all()

    def keep_only_results(self) -> None:
        """Removes error records, whose lines are tried again, and a record that a crash cut short."""
        with file_errors(self._path):
            if self._has_stale_records:
                self._rewrite()
            else:
                self._file.truncate(self._whole_bytes)

    def append(self, record: Json) -> None:
        with file_errors(self._path):
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()

    def close(self) -> None:
        with file_errors(self._path):
            self._file.close()

    def _lock(self, file: BinaryIO, path: Path) -> None:
        """On the file itself, so that every path to it meets the lock, and a killed run leaves none."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The lock may be free because another run has just replaced the file that was opened.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return
        except BlockingIOError:
            pass
        raise TokenmillError(f"Another run is writing to {self._path}. Wait for it, or choose another file.")

    def _scan(self) -> None:
        self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and _RECORD_START.startswith(text[: len(_RECORD_START)]):
                break
            self._whole_bytes += len(text)
            id = self._result_id(number, text) if text.strip() else None
            if id is None or id in self.answered or not text.endswith(b"\n"):
                self._has_stale_records = True
            else:
                self.answered.add(id)
                self._kept.add(number)

    def _result_id(self, number: int, text: bytes) -> str | None:
        """None for an error record. Its request may since have been corrected, so any id will do."""
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            record = None
        match record:
            case {"id": str(id), "error": {"line": int()}} if id.startswith(ID_PREFIX):
                return None
            case {"id": str(id), "error": None} if id in self._ids:
                return id
        raise TokenmillError(
            f"Line {number} of {self._path} is not a result of this model for one of these requests. "
            "Choose another output file."
        )

    def _rewrite(self) -> None:
        """Into a new file that then replaces the old one, so that a crash loses no result."""
        path = self._path.resolve()
        partial = path.with_name(f".{path.name}.partial")
        with ExitStack() as on_failure:
            file = on_failure.enter_context(partial.open("w+b"))
            on_failure.callback(partial.unlink, missing_ok=True)
            shutil.copymode(path, partial)
            self._lock(file, partial)
            self._file.seek(0)
            file.writelines(text for number, text in enumerate(self._file, 1) if number in self._kept)
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
            on_failure.pop_all()
        self._file.close()
        self._file = file


@contextmanager
def file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TokenmillError(f"Cannot use {error.filename or path}: {error.strerror or error}.") from None
