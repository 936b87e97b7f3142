"""Shows tools, past calls and their results as plain messages, to a model whose template cannot."""

import json
from itertools import groupby

from tokenmill.json_types import Json
from tokenmill.text.marks import Marks

CALL_TAGS = ("<tool_call>", "</tool_call>")
RESULT_TAGS = ("<tool_response>", "</tool_response>")

_INSTRUCTIONS = """\
You can use these tools:
{tools}

To use one, reply with its name and arguments in this form:
<tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>
Its result will come back between <tool_response> tags."""


def teach_tools(messages: list[Json], tools: list[Json], marks: Marks) -> list[Json]:
    plain = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (_between(RESULT_TAGS, message["content"], marks) for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += (_with_calls_as_text(message, marks) for message in run)
    if tools:
        lesson = marks.own(_INSTRUCTIONS).format(tools="\n".join(_line(tool["function"]) for tool in tools))
        # Into the first message, whatever its role, because some templates allow no system message.
        plain[0] = {**plain[0], "content": f"{lesson}\n\n{plain[0]['content']}"}
    return plain


def _with_calls_as_text(message: Json, marks: Marks) -> Json:
    calls = [_between(CALL_TAGS, _line(call["function"]), marks) for call in message.get("tool_calls", ())]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _between(tags: tuple[str, str], text: str, marks: Marks) -> str:
    return marks.own(tags[0]) + text + marks.own(tags[1])


def _line(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
