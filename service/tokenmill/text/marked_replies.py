"""Reads reasoning and tool calls out of a reply, by the marks that its model puts around them."""

import json
from collections.abc import Iterator
from typing import Any

from tokenmill.json_types import Json
from tokenmill.text.parts import Call, Kind, Part
from tokenmill.text.reply_formats import REASONING, TOOL_CALLS, ReplyFormat


class MarkedParser:
    """A call is given out whole, once it is known to be one. Anything else in a call's marks is text."""

    def __init__(self, format: ReplyFormat, tools: list[Json], most_calls: int) -> None:
        from transformers.utils.chat_parsing import ResponseParser  # So that a start need not wait for it.

        self._parser: ResponseParser | None = ResponseParser(
            format.template, prefix=format.prefix, tools=[*tools]
        )
        self._names = {tool["function"]["name"] for tool in tools}
        self._calls, self._most_calls = 0, most_calls
        self._raw_call = ""
        self._space = ""  # Held back, because whitespace beside a mark belongs to the mark.
        self._after_mark = bool(self._parser.initial_events)

    def feed(self, text: str, last: bool) -> list[Part]:
        if self._parser is None:
            return list(self._text("text", text))
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if last else [])
        except ValueError:  # The model broke its own template's rules, so the rest is plain text.
            self._parser = None
            return list(self._text("text", self._raw_call + text))
        parts = [part for event in events for part in self._read(event)]
        return [*parts, Part("text", self._space)] if last and self._space else parts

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
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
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
