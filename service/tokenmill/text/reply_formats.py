"""How each family of models marks reasoning and tool calls, as transformers' response templates."""

import json
from dataclasses import dataclass

from tokenmill.json_types import Json

TOOL_CALLS = "tool_calls"
REASONING = ("thinking", "reasoning_content")
THINK, END_THINK = "<think>", "</think>"

# A body that should be JSON is read as text, so that one that is not can stay in the reply.
_TAGGED: Json = {"open": "<tool_call>", "close": "</tool_call>", "content": "text"}
# Repeats in an opening pattern are bounded, because text that may yet match is scanned again at each token.
_XML: Json = {
    "open_pattern": r"<tool_call>\s{0,64}<function=(?P<name>[\w.:-]{1,128})>",
    "close": "</tool_call>",
    "content": "xml-inline",
    # (*SKIP) ends the search at the first tag that never closes. Trying each later one takes quadratic time.
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)(?:\n?</parameter>|\Z(*SKIP)(*FAIL))"
    },
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
# A family is recognized by a mark in its chat template. The first match wins.
_CALL_FORMATS: list[tuple[str, Json]] = [
    ("<function=", _XML),  # Qwen3-Coder
    ("<tool_call>", _TAGGED),  # Hermes, Qwen, SmolLM3, Granite 4
    ("[TOOL_CALLS]", {"open": "[TOOL_CALLS]", "content": "text"}),  # Mistral
    ("<|tool_call|>", {"open": "<|tool_call|>", "content": "text"}),  # Granite 3, Phi-4-mini
    # Llama 3
    (
        "<|python_tag|>",
        {"open_pattern": r'<\|python_tag\|>|\A\s{0,64}(?=\{\s{0,64}"name")', "content": "text"},
    ),
]


@dataclass(frozen=True)
class ReplyFormat:
    template: Json
    prefix: str  # What the prompt has already written of the reply.

    def mentions(self, mark: str) -> bool:
        return mark in json.dumps(self.template, ensure_ascii=False).replace("\\\\", "")


def call_format(chat_template: str) -> Json | None:
    return next((field for mark, field in _CALL_FORMATS if mark in chat_template), None)


def family_format(chat_template: str, prompt: str, calls: Json | None) -> ReplyFormat | None:
    """For a checkpoint with no response template. None if its replies mark neither calls nor reasoning."""
    fields: Json = {TOOL_CALLS: {**calls, "repeats": True}} if calls else {}
    if END_THINK in chat_template or THINK in chat_template:
        fields[REASONING[0]] = {"open": THINK, "close": END_THINK, "content": "text"}
    if not fields:
        return None
    template = {"start_anchor_pattern": r"\A", "fields": {**fields, "content": {"content": "text"}}}
    return ReplyFormat(template, THINK if opens_reasoning(prompt) else "")


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


# For models that know no format, and are told about tools in a system message.
TAUGHT_CALLS = _TAGGED
