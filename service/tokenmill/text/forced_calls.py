"""The format in which a grammar makes any model call tools: one JSON object a line."""

import json
import re

from tokenmill.text.parts import Call, Part

_HEAD = re.compile(r'\{"name": "([^"]+)", "arguments": ')


def call_grammar(argument_rules: dict[str, str], most_calls: int) -> str:
    """A Lark grammar, from each tool's name and the rule for its arguments."""
    heads = (json.dumps(f'{{"name": "{name}", "arguments": ') for name in argument_rules)
    calls = " | ".join(f'{head} arguments{index} "}}"' for index, head in enumerate(heads))
    rules = [f"arguments{index}: {rule}" for index, rule in enumerate(argument_rules.values())]
    more = f' ("\\n" call){{0,{most_calls - 1}}}' if most_calls > 1 else ""
    return "\n".join([f"start: call{more}", f"call: {calls}", *rules])


class ForcedCallParser:
    def __init__(self) -> None:
        self._unread = ""
        self._call: Call | None = None
        self._calls = 0

    def feed(self, text: str, last: bool) -> list[Part]:
        *ended, current = text.split("\n")
        parts = []
        for rest in ended:
            parts += self._read(rest)
            self._call, self._unread = None, ""
        return parts + self._read(current)

    def _read(self, text: str) -> list[Part]:
        self._unread += text
        opened = self._call is None
        if opened:
            if not (head := _HEAD.match(self._unread)):
                return []
            self._call, self._unread = Call(self._calls, head[1]), self._unread[head.end() :]
            self._calls += 1
        # A last brace is held back, because it may close the call and not the arguments.
        arguments = self._unread.removesuffix("}")
        self._unread = self._unread[len(arguments) :]
        return [Part("arguments", arguments, self._call)] if arguments or opened else []
