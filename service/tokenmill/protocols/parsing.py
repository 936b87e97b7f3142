"""From a body's bytes to its validated fields, or to the first mistake in them."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tokenmill.errors import InvalidRequestError
from tokenmill.protocols.problems import first_mistake
from tokenmill.protocols.shape import MOST_VALUES, check_values, count_values

M = TypeVar("M", bound=BaseModel)

MOST_IDS = 2**20  # More than a body can hold, once ids have three digits.
_ID_FIELDS = ("prompt", "tokens")

# Python runs for each integer, so that other threads get the GIL in between.
_YIELDING_DECODER = json.JSONDecoder(parse_int=lambda text: int(text))
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class Parsed:
    fields: Any
    values: int  # How many it holds, apart from token ids.


def parse(content: bytes) -> Parsed:
    try:
        text = content.decode(json.detect_encoding(content))
        values = count_values(text.encode(), "body")
        if values > MOST_IDS + MOST_VALUES:
            raise InvalidRequestError(
                "body", f"holds more than the limits of {MOST_IDS} token ids and {MOST_VALUES} JSON values."
            )
        fields = (_YIELDING_DECODER if values > MOST_VALUES else _DECODER).decode(text)
    except UnicodeDecodeError as error:
        raise InvalidRequestError(None, f"The body is not UTF-8 text, at byte {error.start}.") from None
    except json.JSONDecodeError as error:
        raise InvalidRequestError(
            None, f"The body is not JSON: {error.msg}, at character {error.pos}."
        ) from None
    values -= min(_ids_in(fields), MOST_IDS)
    check_values(values, "body")
    return Parsed(fields, values)


def validated(kind: type[M], fields: Any) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise first_mistake(error.errors(include_url=False)) from None


def _ids_in(fields: Any) -> int:
    """Token ids are flat and cheap, and a batch of prompts has many, so they have a limit of their own."""
    lists: list[Any] = [fields.get(name) for name in _ID_FIELDS] if isinstance(fields, dict) else []
    lists += [ids for batch in lists if _starts_with(batch, list) for ids in batch]
    return sum(len(ids) for ids in lists if _starts_with(ids, int))


def _starts_with(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)
