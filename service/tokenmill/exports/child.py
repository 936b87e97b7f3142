"""Starts the exporter's child process, relays its progress, and stops it on request."""

import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

from tokenmill.errors import ExportError
from tokenmill.exports.messages import ChildJob, Progress
from tokenmill.failures import memory_advice
from tokenmill.machine import address_space_limit


class ChildRunner:
    def __init__(self) -> None:
        self.cancelled = False
        self._process: subprocess.Popen[str] | None = None

    def cancel(self) -> None:
        """From any thread. The job in progress, and any later one, raises an ExportError."""
        self.cancelled = True
        if self._process:
            self._process.kill()

    def stop_if_cancelled(self) -> None:
        if self.cancelled:
            raise ExportError("The export was cancelled.")

    def run(self, job: ChildJob, report: Callable[[Progress], None]) -> None:
        if not find_spec("torch"):
            raise ExportError("This installation only serves: it has no torch. Export with the full one.")
        # -P keeps the working folder, which may be a checkpoint's, off the import path. In a process
        # group of its own, the child leaves Ctrl-C to this process.
        command, pipe = [sys.executable, "-P", "-m", "tokenmill.exporter"], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8", process_group=0) as child:
            assert child.stdin and child.stdout
            self._process = child
            try:
                self.stop_if_cancelled()
                with suppress(BrokenPipeError):  # It has ended already, and its status says why.
                    print(job.model_dump_json(), file=child.stdin, flush=True)
                for line in child.stdout:
                    progress = Progress.model_validate_json(line)
                    if progress.error:
                        raise ExportError(progress.error)
                    report(progress)
                if status := child.wait():
                    raise ExportError(_ending(status))
            finally:
                child.kill()
                child.wait()
                with suppress(BrokenPipeError):
                    child.stdin.close()


def _ending(status: int) -> str:
    ending = f"The exporter ended with status {status}."
    if status == -signal.SIGKILL:
        return f"{ending} It was killed, most likely for lack of memory."
    # Native libraries end the process when an allocation fails.
    return f"{ending} {memory_advice()}" if address_space_limit() else ending
