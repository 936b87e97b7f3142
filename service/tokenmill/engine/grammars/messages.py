"""What the server and a sandbox process say to each other. Each question gets one answer."""

import pickle
import socket
from dataclasses import dataclass
from typing import Any

from tokenmill.engine.grammars.constraint import Constraint

# Backstops, for what llguidance's own limits miss. The time is a process's own, so load barely moves it.
MOST_CPU_SECONDS = 5  # For one answer.
MOST_MEMORY_MB = 512  # For one sequence.


@dataclass(frozen=True)
class Setup:
    tokenizer: str  # As JSON.
    tokenizer_size: int
    end_tokens: list[int]
    model_size: int


@dataclass(frozen=True)
class Check:
    """Compile and rehearse a constraint, and answer for the start of a reply."""

    constraint: Constraint


@dataclass(frozen=True)
class Advance:
    token: int
    first_of: Constraint | None  # Set if the token starts a new reply.
    take_turns: bool


@dataclass(frozen=True)
class Answer:
    allowed: bytes = b""
    forced: tuple[int, ...] = ()
    complete: bool = False
    problem: str | None = None  # Why the grammar cannot go on.
    fault: str | None = None  # Why the sandbox cannot, through no fault of the grammar.
    seconds: float = 0  # Of CPU time.


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket, self._reader = connection, connection.makefile("rb")

    def send(self, message: object) -> None:
        self.socket.sendall(pickle.dumps(message))

    def receive(self) -> Any:
        """None once the other side has gone."""
        try:
            return pickle.load(self._reader)
        except (EOFError, OSError, pickle.UnpicklingError):
            return None

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
