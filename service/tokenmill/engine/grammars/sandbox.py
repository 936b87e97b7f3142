"""The processes in which grammars run, where a crash or a runaway costs one request."""

import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tokenmill.engine.grammars.messages import (
    MOST_CPU_SECONDS,
    MOST_MEMORY_MB,
    Advance,
    Answer,
    Channel,
    Check,
    Setup,
)
from tokenmill.errors import GenerationError

_MOST_IDLE = 16
_RETIRE_AFTER_SECONDS = 1.0  # Of work. By then a process may hold much memory, which only its end returns.
_CRASHED = Answer(
    problem="cannot be enforced: its rules or references are nested too deeply, or it needs more than "
    f"{MOST_CPU_SECONDS} s of CPU time for one token or {MOST_MEMORY_MB} MB of memory."
)


class SandboxProcess:
    """Serves one sequence at a time."""

    def __init__(self, connection: socket.socket) -> None:
        self._channel, self._poll = Channel(connection), select.poll()
        self._poll.register(connection, select.POLLIN)
        self._seconds, self._clean = 0.0, True
        self.close = weakref.finalize(self, self._channel.close)  # The process ends when it sees that.

    @property
    def reusable(self) -> bool:
        """An idle process has nothing to say, so a readable socket means that it has died."""
        return self._clean and self._seconds < _RETIRE_AFTER_SECONDS and not self.answered(0)

    def ask(self, question: Check | Advance) -> None:
        self._clean = False
        with suppress(OSError):  # It has died, and `answer` will say so.
            self._channel.send(question)

    def answered(self, wait_seconds: float) -> bool:
        return bool(self._poll.poll(max(0, wait_seconds) * 1000))

    def answer(self) -> Answer:
        answer: Answer = self._channel.receive() or _CRASHED
        self._seconds += answer.seconds
        self._clean = not (answer.problem or answer.fault)
        return answer


class Sandbox:
    """A pool of processes for one vocabulary. Nothing starts until the first is taken."""

    def __init__(self, setup: Callable[[], Setup]) -> None:
        self._setup = setup
        self._fork_server: _ForkServer | None = None
        self._starting = threading.Lock()
        self._idle: deque[SandboxProcess] = deque(maxlen=_MOST_IDLE)

    def take(self) -> SandboxProcess:
        with suppress(IndexError):
            while not (process := self._idle.pop()).reusable:
                process.close()
            return process
        try:
            with self._starting:
                if not (self._fork_server and self._fork_server.alive):
                    self._fork_server = _ForkServer(self._setup())
                return self._fork_server.fork()
        except OSError as error:
            raise start_failure(str(error)) from None

    def give_back(self, process: SandboxProcess) -> None:
        """Takes no lock, because the garbage collector may call it."""
        if process.reusable:
            self._idle.append(process)
        else:
            process.close()


def start_failure(cause: str) -> GenerationError:
    return GenerationError(f"No process could be started for the grammar: {cause}")


class _ForkServer:
    """The server has threads, so it cannot fork safely. This process has none."""

    def __init__(self, setup: Setup) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        with theirs, tempfile.TemporaryFile() as turn_lock:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tokenmill.engine.grammars.child", str(turn_lock.fileno())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                pass_fds=[turn_lock.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"},
                process_group=0,  # Ctrl-C is for the server, which lets its replies finish.
            )
        weakref.finalize(self, _stop, self._channel, self._process)
        self._channel.send(setup)
        if not self._channel.receive():
            raise start_failure("the sandbox ended as it started.")

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> SandboxProcess:
        ours, theirs = socket.socketpair()
        process = SandboxProcess(ours)
        with theirs:
            socket.send_fds(self._channel.socket, [b"\0"], [theirs.fileno()])
        return process


def _stop(channel: Channel, process: subprocess.Popen[bytes]) -> None:
    channel.close()
    process.kill()
    process.wait()
