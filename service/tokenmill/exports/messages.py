"""What passes between the exporter's child process and the process that started it."""

from pathlib import Path

from tokenmill.errors import TokenmillError
from tokenmill.failures import explain
from tokenmill.store.hub import without_token
from tokenmill.store.options import Record
from tokenmill.store.pinning import PinnedExport


class ChildJob(Record):
    """Sent to the child, as the first line of its input."""

    pinned: PinnedExport
    folder: Path  # An empty staging folder to fill or, with `check`, the model to check.
    threads: int
    background: bool = False
    check: bool = False
    graph: str | None = None  # Which of a foreign folder's graphs to check.


class Progress(Record):
    """One line of the child's output."""

    stage: str
    fraction: float
    error: str | None = None
    report: str | None = None


def failure_message(error: Exception) -> str:
    if isinstance(error, TokenmillError):
        return without_token(str(error))
    return without_token(explain(error) or f"{type(error).__name__}: {error}")
