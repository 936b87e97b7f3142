"""Reads a batch file's lines into requests, or into the reasons why they are not."""

import hashlib
import io
import json
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace

from tokenmill.json_types import Json

ID_PREFIX = "batch_req_"


@dataclass(frozen=True)
class Line:
    number: int
    id: str  # A hash of the model and the line's text, so that moving a line does not lose its result.
    custom_id: str | None = None
    url: str = ""
    body: Json | None = None
    problem: str | None = None


def read_lines(content: bytes, model: str) -> Iterator[Line]:
    # Bytes that are not UTF-8 become lone surrogates, which fail only their own line.
    text = content.decode(
        json.detect_encoding(content), errors="replace" if b"\0" in content[:4] else "surrogateescape"
    )
    copies: Counter[str] = Counter()
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not (line := line.strip().removeprefix("\ufeff")):
            continue
        copies[line] += 1
        id = ID_PREFIX + hashlib.sha256(json.dumps([model, line, copies[line]]).encode()).hexdigest()[:24]
        try:
            fields = json.loads(line.encode())
        except UnicodeError:
            yield Line(number, id, problem="is not UTF-8 text.")
        except json.JSONDecodeError as error:
            mistake = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            yield Line(number, id, problem=f"is not JSON: {mistake}. Write one whole request on each line.")
        except (ValueError, RecursionError):
            yield Line(number, id, problem="nests too deeply, or has a number with thousands of digits.")
        else:
            yield _line(number, id, fields)


def unanswered(lines: list[Line], answered: Container[str]) -> list[Line]:
    """The lines whose ids are not in `answered`, with repeats of a custom_id turned into problems.

    A custom_id belongs to the line that has a result, or else to the first. A repeat's record has no
    custom_id, so that it cannot hide that result from a reader who looks results up by custom_id.
    """
    owners = {line.custom_id: line.number for line in lines if line.id in answered}
    remaining = []
    for line in lines:
        if line.id in answered:
            continue
        owner = owners.setdefault(line.custom_id, line.number)
        if line.custom_id is not None and owner != line.number:
            problem = f"has the same custom_id as line {owner}: {line.custom_id[:80]!r}."
            line = replace(line, custom_id=None, body=None, problem=problem)
        remaining.append(line)
    return remaining


def _line(number: int, id: str, fields: object) -> Line:
    match fields:
        case {"custom_id": str(custom_id), "url": str(url), "body": dict(body), **rest}:
            if (method := rest.get("method", "POST")) != "POST":
                return Line(
                    number, id, custom_id, problem=f"has the method {method!a:.80}, but must be 'POST'."
                )
            return Line(number, id, custom_id, url, {**body, "model": None})
    given = fields.get("custom_id") if isinstance(fields, dict) else None
    return Line(
        number,
        id,
        given if isinstance(given, str) else None,
        problem='needs "custom_id" and "url" as strings, and "body" as an object.',
    )
