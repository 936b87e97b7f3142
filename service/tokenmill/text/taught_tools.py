"""Shows tools, past calls and their results as plain messages, to a model whose template cannot."""

import json
from itertools import groupby

from tokenmill.json_types import Json

_INSTRUCTIONS = """\
You can use these tools:
{tools}

To use one, reply with its name and arguments in this form:
<tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>
Its result will come back between <tool_response> tags."""


def teach_tools(messages: list[Json], tools: list[Json]) -> list[Json]:
    plain = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, run)
    if tools:
        lesson = _INSTRUCTIONS.format(tools="\n".join(_line(tool["function"]) for tool in tools))
        # Into the first message, whatever its role, because some templates allow no system message.
        plain[0] = {**plain[0], "content": f"{lesson}\n\n{plain[0]['content']}"}
    return plain


def _with_calls_as_text(message: Json) -> Json:
    calls = [f"<tool_call>{_line(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return {**rest, "content": "\n".join(filter(None, [message["content"], *calls]))}


def _line(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
