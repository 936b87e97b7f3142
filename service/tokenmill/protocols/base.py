"""What every protocol provides, and the two forms of server-sent event."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from pydantic_core import to_json

from tokenmill.protocols.problems import Problem
from tokenmill.protocols.serializing import drain_json
from tokenmill.serving.request import Request
from tokenmill.serving.stream import Stream, Update


class Reply(Protocol):
    """One protocol's way to say what a stream says."""

    def whole(self, choices: list[Update]) -> Any: ...

    def events(self, update: Update) -> Iterator[bytes]: ...

    def last_events(self, problem: Problem | None) -> Iterable[bytes]: ...


class Body(Protocol):
    """One protocol's request."""

    @property
    def stream(self) -> bool | None: ...

    def request(self) -> Request: ...

    def reply(self, stream: Stream) -> Reply: ...


def data_event(payload: Any) -> bytes:
    return b"data: " + to_json(payload) + b"\n\n"


def large_data_event(payload: Any) -> Iterator[bytes]:
    """The same in pieces. It uses the payload up."""
    yield b"data: "
    yield from drain_json(payload)
    yield b"\n\n"


def named_event(kind: str, **payload: Any) -> bytes:
    return f"event: {kind}\n".encode() + data_event({"type": kind, **payload})
