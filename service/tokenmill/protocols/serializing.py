"""Writes and frees a large reply in pieces, because doing either in one go holds the GIL throughout."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

_SLICE = 128  # Items of a list. So many tokens with 20 alternatives each take about a millisecond.


def json_pieces(value: Any) -> Iterator[bytes]:
    """Joined, they are `to_json(value)`."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + to_json(key) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), _SLICE):
            yield b"," if start else b"["
            yield from _items(value[start : start + _SLICE])
        yield b"]"
    else:
        yield to_json(value)


def drain_json(value: Any) -> Iterator[bytes]:
    """As `json_pieces`, for a value that is of no further use."""
    yield from json_pieces(value)
    dismantle(value)


def dismantle(value: Any) -> None:
    """Empties a value's lists, a slice at a time."""
    if isinstance(value, dict):
        for item in value.values():
            dismantle(item)
    while isinstance(value, list) and value:
        for item in filter(_holds_tokens, value[-_SLICE:]):
            dismantle(item)
        del value[-_SLICE:]


def _items(items: list[Any]) -> Iterator[bytes]:
    if not any(map(_holds_tokens, items)):
        yield to_json(items)[1:-1]
        return
    for index, item in enumerate(items):
        yield b"," if index else b""
        yield from json_pieces(item)


def _holds_tokens(item: Any) -> bool:
    """Whether an item has an object in it, as a choice has its logprobs. One token's entry has none."""
    return isinstance(item, dict) and any(isinstance(field, dict) for field in item.values())
