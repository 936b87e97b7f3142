"""What passes between an export's child process and the process that started it."""

from pathlib import Path

from tokenmill.store.manifest import Identity, Record
from tokenmill.store.source import Source


class ExportJob(Record):
    """Sent to the child, as the first line of its input."""

    source: Source
    identity: Identity
    folder: Path  # An empty staging folder to fill.
    threads: int


class Progress(Record):
    """One line of the child's output."""

    stage: str
    fraction: float
    error: str | None = None
