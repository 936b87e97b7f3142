"""Reads reasoning and tool calls out of a reply, by the marks that its model puts around them."""

import json
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from tokenmill.json_types import Json
from tokenmill.text.parts import Call, Kind, Part
from tokenmill.text.reply_formats import REASONING, TOOL_CALLS, ReplyFormat

if TYPE_CHECKING:
    from transformers.utils.chat_parsing import ResponseParser

# What parsing raises on a call that a model wrote badly, or on a tool's schema that a client did.
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, RecursionError)


class MarkedParser:
    """A call is given out whole, once it is known to be one. Anything else in a call's marks is text."""

    def __init__(self, format: ReplyFormat, tools: list[Json], most_calls: int) -> None:
        from transformers.utils.chat_parsing import ResponseParser  # Here, because it is slow to import.

        self._new_parser = partial(ResponseParser, format.template, prefix=format.prefix, tools=[*tools])
        self._parser: ResponseParser | None = self._new_parser()
        self._names = {tool["function"]["name"] for tool in tools}
        self._calls, self._most_calls = 0, most_calls
        self._pieces: list[str] = []
        self._raw_call = ""
        self._space = ""  # Held back, because whitespace beside a mark is dropped with the mark.
        self._after_mark = bool(self._parser.initial_events)

    def feed(self, text: str, last: bool) -> list[Part]:
        parts = list(self._parse(self._parser, text, last) if self._parser else self._text("text", text))
        return [*parts, Part("text", self._space)] if last and self._space else parts

    def _parse(self, parser: "ResponseParser", text: str, last: bool) -> Iterator[Part]:
        try:
            events = parser.feed(text) + (parser.finalize()[1] if last else [])
        except _MALFORMED:
            yield from self._give_up(text)
            return
        self._pieces.append(text)
        for event in events:
            yield from self._read(event)

    def _give_up(self, text: str) -> Iterator[Part]:
        """A call in this piece could not be parsed, so that call and the rest of the reply are plain text.

        The error also lost what came before the call, so a new parser reads the piece up to the fault.
        """
        self._parser, parser, earlier = None, self._new_parser(), "".join(self._pieces)
        parser.feed(earlier)
        reply, end = earlier + text, len(earlier)
        for character in text:
            try:
                events = parser.feed(character)
            except _MALFORMED:
                break
            end += 1
            for event in events:
                yield from self._read(event)
        yield from self._text("text", reply[reply.rfind(self._raw_call, 0, end) :])

    def _read(self, event: Json) -> Iterator[Part]:
        field, is_call = event["field"], event["field"] == TOOL_CALLS
        if event["type"] == "region_chunk":
            if is_call:
                self._raw_call += event["text"]
            else:
                yield from self._text("reasoning" if field in REASONING else "text", event["text"])
        elif is_call or field in REASONING:
            self._space, self._after_mark = "", True
            if is_call and event["type"] == "region_close":
                yield from self._close_call(event["value"])

    def _text(self, kind: Kind, text: str) -> Iterator[Part]:
        text = text.lstrip() if self._after_mark else self._space + text
        if body := text.rstrip():
            self._after_mark = False
            yield Part(kind, body)
        self._space = text[len(body) :]

    def _close_call(self, value: Any) -> Iterator[Part]:
        raw, self._raw_call = self._raw_call, ""
        try:
            calls = _named_arguments(value)
        except _MALFORMED:
            calls = []
        if not calls or any(name not in self._names for name, _ in calls):
            yield from self._text("text", raw)
            return
        for name, arguments in calls[: self._most_calls - self._calls]:
            yield Part("arguments", arguments, Call(self._calls, name))
            self._calls += 1


def _named_arguments(value: Any) -> list[tuple[str, str]]:
    """From one call or a list, as JSON text or already parsed, in any of the usual spellings."""
    if isinstance(value, str):
        value = json.loads(value)
    found = []
    for call in value if isinstance(value, list) else [value]:
        function = call.get("function", call)
        arguments = function.get("arguments", function.get("parameters")) or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps({**arguments}, ensure_ascii=False, allow_nan=False)
        text.encode()  # JSON can spell a lone surrogate, which no reply could carry.
        found.append((str(function["name"]), text))
    return found
