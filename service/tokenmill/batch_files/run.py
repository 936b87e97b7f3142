"""Answers the lines of a batch file that have no result yet. Each record is written as it comes."""

from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from pathlib import Path

from tokenmill.batch_files.lines import Line, read_lines, unanswered
from tokenmill.batch_files.results import ResultsFile, file_errors
from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.local import LocalModel
from tokenmill.protocols.problems import problem_of


class BatchRun:
    def __init__(self, requests: Path, output: Path, model: str) -> None:
        with file_errors(requests):
            self.lines = list(read_lines(requests.read_bytes(), model))
        self._results = ResultsFile(output, {line.id for line in self.lines})
        self.remaining = unanswered(self.lines, self._results.answered)

    def answer(self, model: LocalModel, at_once: int) -> Iterator[bool]:
        """Says for each line, as it is written, whether it succeeded."""
        self._results.keep_only_results()
        lines = iter(self.remaining)
        running: dict[Future[Json], Line] = {}
        while True:
            running |= {_start(model, line): line for line in islice(lines, at_once - len(running))}
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                self._results.append(_record(running.pop(future), future))
                yield future.exception() is None

    def finish(self) -> None:
        """For a run with nothing left to answer, whose file may hold errors of lines since removed."""
        self._results.keep_only_results()

    def close(self) -> None:
        self._results.close()


def _start(model: LocalModel, line: Line) -> Future[Json]:
    if line.body is not None:
        return model.submit(line.url, line.body)
    refused: Future[Json] = Future()
    refused.set_exception(InvalidRequestError(None, f"It {line.problem}"))
    return refused


def _record(line: Line, future: Future[Json]) -> Json:
    record = {"id": line.id, "custom_id": line.custom_id}
    try:
        response = {"status_code": 200, "request_id": line.id, "body": future.result()}
    except Exception as error:  # Even a fault of ours costs one line, not the run.
        code = "invalid_request" if isinstance(error, InvalidRequestError) else "server_error"
        message = f"Line {line.number}: {problem_of(error).text or type(error).__name__}"
        return {**record, "response": None, "error": {"code": code, "message": message, "line": line.number}}
    return {**record, "response": response, "error": None}
