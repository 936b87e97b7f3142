"""Runs chat templates in child processes, under limits on their time, memory and output.

Jinja's sandbox keeps a template away from files, but not from `9 ** 9 ** 9`, which holds the GIL inside one
C call. Only a process can be stopped there, and only a process has a memory limit of its own.
"""

import atexit
import os
import pickle
import resource
import signal
import subprocess
import sys
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from tokenmill.errors import GenerationError, InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.text.marks import Marks

# Seconds of CPU time, so that a busy machine refuses no more than an idle one. Most templates render 2,000
# messages in a tenth of a second, but Gemma 4's is quadratic, and takes 3 s for 1,000.
LEAST_SECONDS, MOST_SECONDS, MESSAGES_PER_SECOND = 2, 10, 100
RENDER_BYTES = 512 << 20
LONGEST_RENDERING = 8 << 20  # Characters: twice the largest body, for what a template adds to it.


class TemplateLimitError(InvalidRequestError):
    """A chat template passed a limit on its time, memory or output."""

    def __init__(self, limit: str) -> None:
        super().__init__("messages", f"the model's chat template passed its limit of {limit}.")
        self.limit = limit


@dataclass(frozen=True)
class RenderJob:
    source: str
    marks: Marks
    variables: Json

    @property
    def seconds(self) -> int:
        return min(LEAST_SECONDS + len(self.variables["messages"]) // MESSAGES_PER_SECOND, MOST_SECONDS)


@dataclass(frozen=True)
class _Outcome:
    text: str = ""
    refusal: str | None = None
    passed_limit: str | None = None


class _Child:
    def __init__(self) -> None:
        # -P keeps the working folder, which may be a checkpoint's, off the import path. In a process group
        # of its own, the child leaves Ctrl-C to this process, and ends when its input closes.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as child; child.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            process_group=0,
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: RenderJob) -> _Outcome:
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps(job))
            process.stdin.flush()
            outcome: _Outcome = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            if (status := process.wait()) == -signal.SIGPROF:
                raise TemplateLimitError(f"{job.seconds} seconds") from None
            raise GenerationError(f"The chat template's process ended with status {status}.") from None
        return outcome

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


# Shared by all models. There are as many children as there have been threads rendering at one time.
_idle: deque[_Child] = deque()


def start_early() -> None:
    """So that the first chat need not wait for a child to start."""
    if not _idle:
        _idle.append(_Child())


def render(job: RenderJob) -> str:
    child = _take()
    try:
        outcome = child.run(job)
    except BaseException:  # After an interrupt too, or the next job would read this one's answer.
        child.close()
        raise
    _idle.append(child)
    if outcome.passed_limit:
        raise TemplateLimitError(outcome.passed_limit)
    if outcome.refusal is not None:
        raise InvalidRequestError("messages", f"the model's chat template refused them: {outcome.refusal}")
    return outcome.text


def _take() -> _Child:
    with suppress(IndexError):
        while not (child := _idle.pop()).alive:
            child.close()
        return child
    return _Child()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def serve() -> None:
    """The child's main loop."""
    from tokenmill.text.dialect import compile_template  # Only children pay for importing Jinja.

    def outcome_of(job: RenderJob) -> _Outcome:
        try:
            text = compile_template(job.source, job.marks).render(job.variables)
        except MemoryError:
            return _Outcome(passed_limit=f"{RENDER_BYTES >> 20} MiB of memory")
        except Exception as error:  # A template is a program, and may fail in any way on a chat it dislikes.
            return _Outcome(refusal=job.marks.read(str(error)[:300]).text)
        if len(text) > LONGEST_RENDERING:
            return _Outcome(passed_limit=f"{LONGEST_RENDERING:,} characters")
        return _Outcome(text)

    if sys.platform == "linux":  # macOS does not enforce it. There, the time limit stops the growth.
        with suppress(ValueError):  # A lower limit was inherited.
            resource.setrlimit(resource.RLIMIT_DATA, (RENDER_BYTES, RENDER_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The timer's signal then ends the process.
    with suppress(EOFError, BrokenPipeError):
        while True:
            job = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, job.seconds)
            outcome = outcome_of(job)
            signal.setitimer(signal.ITIMER_PROF, 0)
            sys.stdout.buffer.write(pickle.dumps(outcome))
            sys.stdout.buffer.flush()
