"""Which added tokens give a chat its structure, and which of those a template writes."""

import re
from collections.abc import Iterable
from dataclasses import replace

from tokenizers import AddedToken

from tokenmill.errors import InvalidRequestError
from tokenmill.json_types import Json
from tokenmill.text.marks import MOST_MARKS, Marks
from tokenmill.text.render_process import TemplateLimitError
from tokenmill.text.taught_tools import CALL_TAGS, RESULT_TAGS
from tokenmill.text.template import PROBE_TOOL, Chat, ChatTemplate

_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")  # `<tool_call>` and `[INST]`, but no word or run of spaces.
_BARRED_TAG = re.compile("<[|\N{FULLWIDTH VERTICAL LINE}].*>")  # No prose or code is spelt like `<|end|>`.
_REASONING_TAG = re.compile(r"\W+(\w+:)?think\W+", re.IGNORECASE)  # `</think>`, `[THINK]`, `<seed:think>`

_USER: Json = {"role": "user", "content": "Hello"}
_REPLY: Json = {"role": "assistant", "content": "Hello", "reasoning_content": "Hello"}
_CALL: Json = {
    "id": "probe1234",
    "type": "function",
    "function": {"name": "probe_tool", "arguments": {"a": 1}},
}
_RESULT: Json = {"role": "tool", "content": "Hello", "tool_call_id": "probe1234"}
# Separate chats, because many templates refuse a system message or tools.
_PROBES = [
    Chat([_USER, _REPLY, _USER]),
    Chat([{"role": "system", "content": "Hello"}, _USER, _REPLY], add_generation_prompt=False),
    Chat([_USER, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT], [PROBE_TOOL]),
]


def is_control(token: AddedToken, source: str) -> bool:
    """Every special token is, and many that were left unflagged so that decoding shows them.

    Qwen's `</tool_response>` is one, and DeepSeek's token that starts a user's turn. Other added tokens are
    vocabulary, such as Gemma's `<table>` or a run of spaces: the model has only ever seen them whole.
    """
    content = token.content
    in_prompts = content in source or content in CALL_TAGS + RESULT_TAGS
    tagged = _BARRED_TAG.fullmatch(content) or _REASONING_TAG.fullmatch(content)
    return bool(token.special or tagged or (in_prompts and _TAG.fullmatch(content)))


def marks_for(template: ChatTemplate, control: Iterable[AddedToken]) -> Marks:
    special = {token.content: token.special for token in control}
    # A model writes these in its replies, clients send them back or start a reply with them, and templates
    # look for them there. None of them can end the assistant's turn.
    in_replies = [t for t in special if _REASONING_TAG.fullmatch(t) or (t in CALL_TAGS and not special[t])]
    literals = "\0".join(
        [template.source, *template.special_tokens.values(), *CALL_TAGS, *RESULT_TAGS, *in_replies]
    )
    marks = _counted(Marks(tuple(token for token in special if token in literals), tuple(in_replies)))

    probed = _probe(template, marks)
    built = sorted((token for token in special if token in probed), key=len, reverse=True)
    stems = {stem for token in built if (stem := _stem(token, template.source))}
    tokens = tuple(dict.fromkeys([*marks.tokens, *built]))  # A literal may also spell one with escapes.
    return _counted(replace(marks, tokens=tokens, built=tuple(built), stems=tuple(sorted(stems))))


def _probe(template: ChatTemplate, marks: Marks) -> str:
    """Renders harmless chats. A control token that comes out unmarked is one that the template built."""
    rendered = ""
    for chat in _PROBES:
        try:
            rendered += template.render(chat, marks)
        except TemplateLimitError:
            break  # Each further probe could use up the limit again.
        except InvalidRequestError:
            continue
    return rendered


def _stem(token: str, source: str) -> str | None:
    """The longest start of a token that ends a literal, or that a placeholder follows."""
    starts = (token[:length] for length in range(len(token) - 1, 0, -1))
    return next((start for start in starts if re.search(re.escape(start) + r"""\s*['"{%]""", source)), None)


def _counted(marks: Marks) -> Marks:
    if len(marks.tokens) + len(marks.stems) > MOST_MARKS:
        raise InvalidRequestError(
            "messages", f"the model's chat template writes more than {MOST_MARKS} different control tokens."
        )
    return marks
