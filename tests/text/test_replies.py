import json
import os
from itertools import pairwise

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.tiny import CHATML
from tokenmill.text.forced_calls import ForcedCallParser
from tokenmill.text.marked_replies import MarkedParser
from tokenmill.text.parts import joined
from tokenmill.text.reply_formats import ReplyFormat, call_format, family_format
from tokenmill.text.template import Chat, ChatTemplate

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "", "parameters": PARAMETERS}}]
ARGUMENTS = '{"city": "Zürich", "days": 2}'
BODY = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
CALL = ("weather", ARGUMENTS)
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
CUTS = st.lists(st.integers(0, 200))


def parse(parser, text, cuts):
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
    parts = [part for piece in pieces for part in parser.feed(piece, last=False)] + parser.feed("", last=True)
    return [(part.call.name if part.call else part.kind, part.text) for part in joined(parts)]


def parser_for(marks, prompt="", most_calls=9, response_template=None):
    template = ChatTemplate("{{ tools | tojson }}" + marks, {}, response_template)
    return MarkedParser(template.reply_format(prompt, with_calls=True), TOOLS, most_calls)


@pytest.mark.parametrize(
    ("marks", "reply", "expected"),
    [
        (
            "<tool_call>",
            f"Let me see.\n<tool_call>\n{BODY}\n</tool_call>\n<tool_call>{BODY}</tool_call>",
            [("text", "Let me see."), CALL, CALL],
        ),
        ("<tool_call>", '<tool_call>{"name": "weather", "arguments": {}}</tool_call>', [("weather", "{}")]),
        ("<tool_call>", "<tool_call>{broken</tool_call>", [("text", "{broken")]),
        ("<tool_call>", '<tool_call>{"name": "other"}</tool_call>', [("text", '{"name": "other"}')]),
        ("<tool_call>", " a < b \n", [("text", " a < b \n")]),
        ("<tool_call><function=", XML, [CALL]),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{BODY}, {BODY}]", [CALL, CALL]),
        ("<|tool_call|>", f"<|tool_call|>[{BODY}]", [CALL]),
        ("<|python_tag|>", BODY.replace("arguments", "parameters"), [CALL]),
        ("<|python_tag|>", f"<|python_tag|>{BODY}", [CALL]),
        ("<|python_tag|>", '{"other": 1}', [("text", '{"other": 1}')]),
        ("</think>", "<think>\nHm, so.\n</think>\n\nYes.", [("reasoning", "Hm, so."), ("text", "Yes.")]),
    ],
)
@given(cuts=CUTS)
def test_each_family_is_read_wherever_the_pieces_fall(marks, reply, expected, cuts):
    assert parse(parser_for(marks), reply, cuts) == expected


def test_a_template_that_opens_the_reasoning_block():
    parser = parser_for("<think>", prompt="Why?<think>\n")
    assert parse(parser, "Hm.</think>Yes.", [2]) == [("reasoning", "Hm."), ("text", "Yes.")]


def test_parallel_calls_can_be_turned_off():
    assert parse(parser_for("[TOOL_CALLS]", most_calls=1), f"[TOOL_CALLS][{BODY}, {BODY}]", []) == [CALL]


def test_a_checkpoints_own_response_template_is_used():
    calls = {"open": "((", "close": "))", "content": "json", "repeats": True}
    own = {"start_anchor": "BOT:", "fields": {"tool_calls": calls, "content": {"content": "text"}}}
    assert parse(parser_for("", "BOT:", response_template=own), f"So (({BODY}))", [4]) == [
        ("text", "So"),
        CALL,
    ]


@given(
    st.lists(st.dictionaries(st.text('a}"\n'), st.text("}{\n") | st.just({})), min_size=1, max_size=3), CUTS
)
def test_forced_calls_stream_their_exact_arguments(calls, cuts):
    reply = "\n".join(json.dumps({"name": "f", "arguments": arguments}) for arguments in calls)
    assert parse(ForcedCallParser(), reply, cuts) == [("f", json.dumps(arguments)) for arguments in calls]


def test_tools_reach_a_model_whose_template_has_no_place_for_them():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Rain", "tool_call_id": "1"},
    ]
    prompt = ChatTemplate(CHATML, {}).render(Chat(messages, TOOLS))
    assert json.dumps(PARAMETERS) in prompt
    assert '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>' in prompt
    assert "user\n<tool_response>Rain</tool_response>" in prompt


OWN = {
    "start_anchor": "BOT:",
    "fields": {
        "tool_calls": {"open": "((", "close": "))", "content": "json", "repeats": True},
        "content": {"content": "text"},
    },
}
FRAGMENTS = st.sampled_from(
    [
        *(
            "<tool_call>",
            "</tool_call>",
            "<function=weather>",
            "</function>",
            "<parameter=days>",
            "</parameter>",
        ),
        *("[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>", "<think>", "</think>", "((", "))", "<", "<tool"),
        *(
            BODY,
            XML,
            '{"name": "weather", "arguments": ',
            '{"name"',
            '"\\ud800"',
            "NaN",
            "1e999",
            "null",
            "2",
        ),
        *("{", "}", "[", "]", '"', ",", " ", "\n", "é", "\0", "[" * 2000, "9" * 5000),
    ]
)
REPLIES = st.lists(FRAGMENTS, max_size=12).map("".join)
ODD_TYPES = st.sampled_from([{"type": "integer"}, {"type": "array"}, {"anyOf": 5}, {"type": [[]]}, None])
FAMILIES = ["<tool_call>", "<function=", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>", "own"]


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))
@given(reply=REPLIES, cuts=CUTS, days=ODD_TYPES)
@example(reply=XML, cuts=[], days={"anyOf": 5})
@example(reply=XML.replace("2", "[" * 2000), cuts=[], days={"type": "array"})
@example(reply="So (({broken)) and more", cuts=[7], days=None)
def test_any_reply_is_read_the_same_wherever_the_pieces_fall(family, reply, cuts, days):
    tools = [
        {"type": "function", "function": {"name": "weather", "parameters": {"properties": {"days": days}}}}
    ]
    format = (
        ReplyFormat(OWN, "BOT:") if family == "own" else family_format("<think>", "", call_format(family))
    )
    parts = parse(MarkedParser(format, tools, 9), reply, cuts)
    assert parts == parse(MarkedParser(format, tools, 9), reply, [])
    for kind, text in parts:
        text.encode()
        assert kind in ("text", "reasoning") or isinstance(json.loads(text), dict)


@given(CUTS)
def test_a_call_that_breaks_its_own_template_loses_no_text(cuts):
    parser = MarkedParser(ReplyFormat(OWN, "BOT:"), TOOLS, 9)
    assert parse(parser, f"(({BODY})) So (({{broken)) and more", cuts) == [
        CALL,
        ("text", "So{broken)) and more"),
    ]


@given(REPLIES, CUTS)
def test_any_text_is_read_as_the_same_forced_calls(reply, cuts):
    assert parse(ForcedCallParser(), reply, cuts) == parse(ForcedCallParser(), reply, [])
