"""The sandbox's own side: a fork server that indexes the vocabulary once, and the processes that it forks."""

import fcntl
import os
import resource
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llguidance import LLTokenizer

from tokenmill.engine.grammars.constraint import Constraint
from tokenmill.engine.grammars.matcher import Matcher, Vocabulary
from tokenmill.engine.grammars.messages import (
    MOST_CPU_SECONDS,
    MOST_MEMORY_MB,
    Advance,
    Answer,
    Channel,
    Check,
)
from tokenmill.engine.grammars.rehearsal import rehearse
from tokenmill.errors import InvalidRequestError

_NICENESS = 10  # On a core that a model step also wants, a grammar gets about a tenth of the time.


def main() -> None:
    """Forks a process for each socket that the server sends, until the server closes this one."""
    server = Channel(socket.socket(fileno=sys.stdin.fileno()))
    if not (setup := server.receive()):
        return
    tokenizer = LLTokenizer(setup.tokenizer, setup.tokenizer_size, setup.end_tokens or None)
    vocabulary = Vocabulary(tokenizer, setup.model_size)
    del setup
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # So that no process lingers as a zombie.
    server.send(True)
    while descriptors := socket.recv_fds(server.socket, 1, 1)[1]:
        channel = Channel(socket.socket(fileno=descriptors[0]))
        try:
            if os.fork() == 0:
                try:
                    server.close()
                    _confine()
                    _serve(channel, vocabulary, turn_lock=int(sys.argv[1]))
                finally:
                    os._exit(0)
        except OSError as error:
            with suppress(OSError):
                channel.send(Answer(fault=str(error)))
        channel.close()


def _confine() -> None:
    os.nice(_NICENESS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # A crash here is the client's news.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # Which ends the process, even inside llguidance.
    if sys.platform == "linux":  # macOS does not enforce memory limits. There, the time limit bounds memory.
        data = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        with suppress(ValueError):  # The server already has a lower limit.
            resource.setrlimit(resource.RLIMIT_DATA, (data + (MOST_MEMORY_MB << 20),) * 2)
        with suppress(OSError):  # If the machine runs out of memory, the kernel ends these processes first.
            Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(channel: Channel, vocabulary: Vocabulary, turn_lock: int) -> None:
    follower = _Follower(vocabulary)
    while question := channel.receive():
        take_turns = isinstance(question, Advance) and question.take_turns
        if take_turns:
            fcntl.lockf(turn_lock, fcntl.LOCK_EX)
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
        answer = follower.answer(question)
        if take_turns:
            fcntl.lockf(turn_lock, fcntl.LOCK_UN)
        channel.send(answer)


class _Follower:
    _matcher: Matcher

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def answer(self, question: Check | Advance) -> Answer:
        try:
            return self._check(question) if isinstance(question, Check) else self._advance(question)
        except InvalidRequestError as error:
            return Answer(problem=error.problem)

    def _check(self, question: Check) -> Answer:
        start = time.thread_time()
        answer = self._start(question.constraint)
        rehearse(question.constraint, self._vocabulary)
        return replace(answer, seconds=time.thread_time() - start)

    def _advance(self, question: Advance) -> Answer:
        if question.first_of:
            self._start(question.first_of)
        start = time.thread_time()
        self._matcher.advance(question.token)
        return self._position(start)

    def _start(self, constraint: Constraint) -> Answer:
        self._matcher = Matcher(constraint, self._vocabulary)
        return self._position(time.thread_time())

    def _position(self, start: float) -> Answer:
        matcher = self._matcher
        allowed = b"" if matcher.complete else matcher.allowed()
        return Answer(allowed, tuple(matcher.forced()), matcher.complete, seconds=time.thread_time() - start)


if __name__ == "__main__":
    main()
