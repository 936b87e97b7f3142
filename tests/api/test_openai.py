import json
import math
import re

import jsonschema
import openai
import pytest

from tests import tiny
from tests.server import Server, events_of

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "size": {"enum": ["small", "large"]},
        "tags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
    },
    "required": ["size", "tags"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "wait"}},
]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(server, **options):
    response = server.post("/v1/chat/completions", **{"messages": HELLO, **options})
    assert response.status_code == 200, response.text
    return response.json()


def text_of(reply):
    return reply["choices"][0]["text"]


def test_models_are_listed(client):
    (model,) = client.models.list().data
    assert (model.id, model.repeatable, model.max_model_len) == ("tiny", True, 2048)
    assert client.models.retrieve("tiny").id == "tiny"
    with pytest.raises(openai.NotFoundError, match="These are: tiny"):
        client.chat.completions.create(model="other", messages=HELLO)


def test_a_streamed_chat_equals_the_whole_one(client):
    options = {
        "model": "tiny",
        "messages": HELLO,
        "max_completion_tokens": 40,
        "seed": 3,
        "n": 3,
        "logprobs": True,
    }
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [entry for piece in own for entry in piece.logprobs.content] == choice.logprobs.content
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


def test_prompts_come_as_text_ids_or_lists_of_either(server):
    texts = ["Once upon", "A time"]
    ids = [server.post("/tokenize", prompt=text).json()["tokens"] for text in texts]
    expected = [text_of(server.complete(text, temperature=0)) for text in texts]
    assert text_of(server.complete(ids[0], temperature=0)) == expected[0]
    for prompts in (texts, ids):
        reply = server.complete(prompts, temperature=0, n=2)
        assert [choice["text"] for choice in reply["choices"]] == [
            text for text in expected for _ in range(2)
        ]
        assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))
    assert server.post("/detokenize", tokens=ids[0]).json() == {"prompt": texts[0]}


def test_more_choices_than_rows_run_in_waves(server):
    many, few = (server.complete(n=n, seed=1, max_tokens=3)["choices"] for n in (100, 3))
    assert [choice["index"] for choice in many] == list(range(100))
    assert many[:3] == few


def test_echo_scores_the_prompt_as_transformers_does(exported, model, tmp_path):
    prompt = "The 🦜 sat on the window."
    ids = tiny.byte_level_tokenizer().encode(prompt)
    expected = [
        row[id] - math.log(sum(map(math.exp, row)))
        for row, id in zip(tiny.logits_of(model, ids), ids[1:], strict=False)
    ]
    with Server(tmp_path, exported(precision="fp32")) as server:
        for _ in ("cold", "cached"):
            (choice,) = server.complete(prompt, echo=True, logprobs=1, max_tokens=0)["choices"]
            first, *rest = choice["logprobs"]["token_logprobs"]
            assert (choice["text"], first) == (prompt, None)
            assert rest == pytest.approx(expected, abs=1e-3)
            assert prompt[choice["logprobs"]["text_offset"][-1] :] == choice["logprobs"]["tokens"][-1]


def test_logprobs_are_the_models_own_whatever_the_sampling(server):
    plain, sharp = (
        chat(server, max_tokens=1, logprobs=True, top_logprobs=20, **options)["choices"][0]["logprobs"][
            "content"
        ][0]
        for options in ({}, {"temperature": 0.01, "top_p": 0.3, "logit_bias": {"40": 100}})
    )
    assert plain["top_logprobs"] == sharp["top_logprobs"]
    assert len(plain["top_logprobs"]) == 20
    assert (
        sharp["bytes"]
        == list(sharp["token"].encode())
        == list(tiny.byte_level_tokenizer().decode([40]).encode())
    )


def test_a_stop_string_is_never_sent(server):
    options = {"seed": 1, "max_tokens": 60, "ignore_eos": True}
    whole = text_of(server.complete(**options))
    stop = re.search(r"(?<=.{12})[ -~]{5}", whole, re.DOTALL)[0]
    chunks = events_of(
        server.post("/v1/completions", prompt="Once upon a time", stop=stop, stream=True, **options)
    )
    assert "".join(map(text_of, chunks)) == whole.partition(stop)[0]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("options", "tokens", "reason"),
    [
        ({"logit_bias": {"2": 100}}, 1, "stop"),
        ({"logit_bias": {"2": 100}, "ignore_eos": True}, 16, "length"),
        ({"logit_bias": {"2": 100}, "min_tokens": 5}, 6, "stop"),
        ({"logit_bias": {"40": 100}, "stop_token_ids": [40]}, 1, "stop"),
    ],
)
def test_what_ends_a_reply(server, options, tokens, reason):
    reply = server.complete(**options)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (tokens, reason)


def test_a_chat_with_no_limit_runs_to_the_end_of_the_context_and_never_leaves_the_vocabulary(server):
    reply = chat(server, ignore_eos=True, temperature=50, logprobs=True)
    assert reply["usage"]["total_tokens"] == 2048
    assert all(entry["bytes"] for entry in reply["choices"][0]["logprobs"]["content"])


def test_the_forms_that_real_clients_send(server):
    plain = chat(server, messages=[{"role": "system", "content": "Be brief"}, *HELLO], seed=1, max_tokens=9)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *HELLO]
    extras = {
        "stop": None,
        "user": "u",
        "n": 1,
        "tools": None,
        "response_format": {"type": "text"},
        "logit_bias": {},
    }
    assert (
        chat(server, messages=parts, seed=1, max_completion_tokens=9, **extras)["choices"] == plain["choices"]
    )
    body = json.dumps({"prompt": "é", "seed": 1}, ensure_ascii=False)
    replies = [
        server.http.post("/v1/completions", content=body.encode(code)).json()
        for code in ("utf-8", "utf-8-sig")
    ]
    assert replies[0]["choices"] == replies[1]["choices"]


def test_the_final_message_can_be_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "Well"}]
    tokens = server.post("/tokenize", messages=messages, continue_final_message=True).json()["tokens"]
    assert server.post("/detokenize", tokens=tokens).json()["prompt"].endswith("assistant\nWell")
    reply = chat(server, messages=messages, continue_final_message=True, max_tokens=16, temperature=0)
    assert reply["choices"][0]["message"]["content"] == text_of(server.complete(tokens, temperature=0))


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [5, 500]}, "prompt", "500"),
        ({"prompt": [5] * 3000}, "prompt", "3000 tokens.*2048"),
        ({"prompt": "x" * 3_000_000}, "prompt", "3000000 characters"),
        ({"prompt": "a\ud800"}, "prompt", "surrogate"),
        ({"max_tokens": 5000}, "max_tokens", "5000.*2048"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "-1"),
        ({"temperature": math.nan}, "temperature", "finite"),
        ({"n": 129}, "n", "128.*129"),
        ({"stop": ["a"] * 33}, "stop", "32"),
        ({"suffix": "x"}, "suffix", "supported"),
        ({"best_of": 3}, "best_of", "supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "cannot be enforced"),
        ({"structured_outputs": {"regex": "a" * 200_000}}, "structured_outputs.regex", "limit is 100000"),
        ({"structured_outputs": {"grammar": "start: x"}}, "structured_outputs.grammar", "cannot be enforced"),
        (
            {"structured_outputs": {"json": {"type": "array", "uniqueItems": True}}},
            "structured_outputs.json",
            "uniqueItems",
        ),
        ({"structured_outputs": {"choice": ["a"]}, "stop": "a"}, "stop", "grammar"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_field(server, body, field, words):
    response = server.post("/v1/completions", **{"prompt": "Hi", **body})
    assert (response.status_code, response.json()["error"]["param"]) == (400, field)
    assert re.search(words, response.json()["error"]["message"])


@pytest.mark.parametrize("seed", range(5))
def test_structured_replies_always_validate(server, seed):
    spaces = {str(id): 100 for id in tiny.byte_level_tokenizer().encode(" \n")}
    format = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
    (choice,) = chat(server, response_format=format, seed=seed, logit_bias=spaces)["choices"]
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    assert choice["finish_reason"] == "stop"
    for constraint in (
        {"regex": "(yes|nö)"},
        {"choice": ["yes", "nö"]},
        {"grammar": 'root ::= "yes" | "nö"'},
    ):
        assert text_of(server.complete(structured_outputs=constraint, seed=seed)) in ("yes", "nö")


def test_forced_tokens_are_fed_together(server):
    before = server.metric("model_steps_total")
    reply = server.complete(structured_outputs={"choice": ["0123456789" * 3]}, max_tokens=40)
    assert reply["usage"]["completion_tokens"] == 30
    assert server.metric("model_steps_total") - before <= 4


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "wait"}}])
@pytest.mark.parametrize("seed", range(3))
def test_required_calls_work_on_any_model_and_stream_the_same(client, choice, seed):
    options = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "tool_choice": choice, "seed": seed}
    (whole,) = client.chat.completions.create(**options).choices
    with client.chat.completions.stream(**options) as stream:
        (streamed,) = stream.get_final_completion().choices
    calls, streamed_calls = (
        [(c.function.name, c.function.arguments) for c in one.message.tool_calls] for one in (whole, streamed)
    )
    assert (whole.finish_reason, whole.message.content, calls) == ("tool_calls", None, streamed_calls)
    assert choice == "required" or calls == [("wait", "{}")]
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMA if name == "order" else {"const": {}})
