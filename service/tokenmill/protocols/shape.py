"""Limits on the shape of JSON, checked before it is parsed.

Parsing, validating, collecting and freeing are C calls that hold the GIL for a time that grows with the
number of values. No thread hides that from the event loop or the engine, so the number itself is limited.
"""

from collections.abc import Iterable

import numpy as np

from tokenmill.errors import InvalidRequestError

DEEPEST = 64
MOST_VALUES = 100_000  # One C call over so many takes up to 50 ms. As a prompt, they would fill any context.
MOST_FLOATS = 20_000  # Python writes one ten times as slowly as another value.
MOST_DIGITS = 100  # Reading or writing an integer takes time with the square of its digits.

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEP = np.zeros(256, np.int8)
_STEP[list(b"[{")], _STEP[list(b"]}")] = 1, -1


def count_values(json: bytes, field: str) -> int:
    """Of UTF-8 text, valid JSON or not. Too many strings, arrays or objects are refused here."""
    unescaped = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    check_values(unescaped.count(b'"') // 4, field)  # A value has at most a key and a string.
    outline = b'"'.join(unescaped.split(b'"')[::2]).translate(_DIGITS_TO_ZERO, b" \t\r\n")
    containers = outline.count(b"[") + outline.count(b"{")
    if containers > DEEPEST and _depth_of(outline) > DEEPEST:
        raise InvalidRequestError(field, f"nests deeper than the limit of {DEEPEST} levels.")
    check_values(containers, field)
    if b"0" * (MOST_DIGITS + 1) in outline:
        raise InvalidRequestError(field, f"holds a number longer than the limit of {MOST_DIGITS} digits.")
    values = 1 + outline.count(b",") + containers - outline.count(b"[]") - outline.count(b"{}")
    if values > MOST_FLOATS and _floats_in(outline) > MOST_FLOATS:
        raise InvalidRequestError(
            field, f"holds more than the limit of {MOST_FLOATS} floating-point numbers."
        )
    return values


def check_values(count: int, field: str) -> None:
    if count > MOST_VALUES:
        raise InvalidRequestError(field, f"holds more than the limit of {MOST_VALUES} JSON values.")


def check_embedded(texts: Iterable[object], field: str) -> None:
    """For JSON that comes inside strings, such as the arguments of past calls. They share one limit."""
    encoded = (text.encode(errors="replace") for text in texts if isinstance(text, str))
    check_values(sum(count_values(json, field) for json in encoded), field)


def _floats_in(outline: bytes) -> int:
    """Each becomes one dot, or two if it has both a fraction and an exponent."""
    dots = outline.lower().replace(b"0e", b".").translate(None, b"0+-")
    return dots.count(b".") - dots.count(b"..")


def _depth_of(outline: bytes) -> int:
    brackets = np.frombuffer(outline.translate(None, _NOT_BRACKETS), np.uint8)
    return int(_STEP[brackets].cumsum(dtype=np.int32).max())
