"""Files in OpenAI's batch format. Each result is written as it comes, so a run can be resumed."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tokenmill.errors import InvalidRequestError, TokenmillError
from tokenmill.json_types import Json
from tokenmill.local import LocalModel
from tokenmill.protocols.problems import problem_of


@dataclass(frozen=True)
class Line:
    number: int
    id: str  # From the model and the line's text, so that moving a line does not lose its result.
    custom_id: str | None = None
    url: str = ""
    body: Json | None = None
    problem: str | None = None


def read_lines(content: bytes, model: str) -> Iterator[Line]:
    text = content.decode(
        json.detect_encoding(content), errors="replace" if b"\0" in content[:4] else "surrogateescape"
    )
    copies: Counter[str] = Counter()
    first_use: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        copies[line] += 1
        id = "batch_req_" + hashlib.sha256(json.dumps([model, line, copies[line]]).encode()).hexdigest()[:24]
        try:
            fields = json.loads(line.encode())
        except UnicodeEncodeError:
            yield Line(number, id, problem="is not UTF-8 text.")
        except (ValueError, RecursionError) as error:
            yield Line(number, id, problem=f"is not JSON: {getattr(error, 'msg', 'it nests too deeply')}.")
        else:
            yield _line(number, id, fields, first_use)


def _line(number: int, id: str, fields: object, first_use: dict[str, int]) -> Line:
    match fields:
        case {"custom_id": str(custom_id), "url": str(url), "body": dict(body), **rest}:
            if rest.get("method", "POST") != "POST":
                return Line(number, id, custom_id, problem="has a method other than POST.")
            if (first := first_use.setdefault(custom_id, number)) != number:
                return Line(number, id, custom_id, problem=f"has the same custom_id as line {first}.")
            return Line(number, id, custom_id, url, {**body, "model": None})
    given = fields.get("custom_id") if isinstance(fields, dict) else None
    return Line(
        number,
        id,
        given if isinstance(given, str) else None,
        problem='needs "custom_id" and "url" as strings, and "body" as an object.',
    )


class BatchRun:
    def __init__(self, requests: Path, output: Path, model: str) -> None:
        self._output = output
        try:
            self.lines = list(read_lines(requests.read_bytes(), model))
            with output.open("a+b") as file:
                file.seek(0)
                *whole, cut = file.read().split(b"\n")
                done = self._done(whole, cut)
                file.truncate(file.tell() - len(cut))
        except OSError as error:
            raise TokenmillError(f"Cannot use {error.filename}: {error.strerror}.") from None
        self.remaining = [line for line in self.lines if line.id not in done]

    def answer(self, model: LocalModel, at_once: int) -> Iterator[bool]:
        """Says for each line, as it is written, whether it succeeded."""
        lines = iter(self.remaining)
        running: dict[Future[Json], Line] = {}
        with self._output.open("a", encoding="ascii") as file:
            while True:
                running |= {_start(model, line): line for line in islice(lines, at_once - len(running))}
                if not running:
                    return
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    print(json.dumps(_record(running.pop(future), future)), file=file, flush=True)
                    yield future.exception() is None

    def _done(self, whole: list[bytes], cut: bytes) -> set[str]:
        """Refuses a file that this run did not write, before anything in it is touched."""
        ids, start = {line.id for line in self.lines}, b'{"id": "batch_req_'
        try:
            records = [json.loads(line) for line in whole if line.strip()]
            if start.startswith(cut[: len(start)]) and all(r["id"] in ids or r["error"] for r in records):
                return {record["id"] for record in records}
        except (ValueError, KeyError, TypeError):
            pass
        raise TokenmillError(
            f"{self._output} holds other than results of this model for this file. Choose another."
        )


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
    except TokenmillError as error:
        problem = problem_of(error)
        code = "invalid_request" if problem.status < 500 else "server_error"
        failure = {"code": code, "message": f"Line {line.number}: {problem.text}", "line": line.number}
        return {**record, "response": None, "error": failure}
    return {**record, "response": response, "error": None}
