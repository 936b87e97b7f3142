import json

import anthropic
import jsonschema
import openai
import pytest
import schemathesis
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.api.test_openai import HELLO, SCHEMA, chat, text_of
from tests.server import Server


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client.messages


@pytest.fixture
def responses(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.responses


def greedy(server, messages, tokens):
    return chat(server, messages=messages, temperature=0, max_tokens=tokens)["choices"][0]["message"][
        "content"
    ]


def test_anthropic_text(server, claude):
    options = {"model": "tiny", "system": "Be brief", "messages": HELLO}
    limited = {**options, "max_tokens": 20, "extra_body": {"temperature": 0}}
    whole = claude.create(**limited)
    with claude.stream(**limited) as stream:
        streamed = stream.get_final_message()
    expected = greedy(server, [{"role": "system", "content": "Be brief"}, *HELLO], 20)
    for message in (whole, streamed):
        assert (message.content[0].text, message.stop_reason, message.usage.output_tokens) == (
            expected,
            "max_tokens",
            20,
        )
        assert (
            message.usage.input_tokens + message.usage.cache_read_input_tokens
            == claude.count_tokens(**options).input_tokens
        )
    stopped = claude.create(**limited, stop_sequences=[expected[5:9]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", expected[5:9])
    with pytest.raises(anthropic.BadRequestError, match="max_tokens"):
        claude.create(**options, max_tokens=5000)


def test_anthropic_tool_loop(claude):
    options = {"model": "tiny", "max_tokens": 99, "tools": [{"name": "order", "input_schema": SCHEMA}]}
    with claude.stream(**options, messages=HELLO, tool_choice={"type": "tool", "name": "order"}) as stream:
        message = stream.get_final_message()
    (call,) = message.content
    jsonschema.validate(call.input, SCHEMA)
    assert message.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Ordered"}
    history = [
        *HELLO,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    usage = claude.create(**options, messages=history).usage
    assert usage.cache_read_input_tokens > 50


def test_responses_text(server, responses):
    options = {"model": "tiny", "input": "Hello", "temperature": 0, "max_output_tokens": 20}
    whole, events = responses.create(**options), list(responses.create(**options, stream=True))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert (
        whole.output_text == "".join(deltas) == events[-1].response.output_text == greedy(server, HELLO, 20)
    )
    assert (whole.status, events[-1].type) == ("incomplete", "response.incomplete")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        responses.create(**options, previous_response_id=whole.id)


def test_responses_tool_loop_and_schema(responses):
    tools = [{"type": "function", "name": "order", "parameters": SCHEMA}]
    with responses.stream(
        model="tiny", input=HELLO, tools=tools, tool_choice={"type": "function", "name": "order"}
    ) as stream:
        (call,) = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    history = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Ordered"}]
    format = {"type": "json_schema", "name": "x", "schema": SCHEMA}
    jsonschema.validate(
        json.loads(responses.create(model="tiny", input=history, text={"format": format}).output_text), SCHEMA
    )


def test_inference_client(server):
    client, prompt = InferenceClient(server.url), "Once upon a time"
    expected = text_of(server.complete(prompt, temperature=0))
    assert client.text_generation(prompt, max_new_tokens=16) == expected
    assert "".join(client.text_generation(prompt, max_new_tokens=16, stream=True)) == expected
    whole = client.text_generation(
        prompt,
        max_new_tokens=16,
        details=True,
        decoder_input_details=True,
        return_full_text=True,
        top_n_tokens=2,
    )
    assert whole.generated_text == prompt + expected
    assert "".join(token.text for token in whole.details.prefill) == prompt
    assert (whole.details.finish_reason, len(whole.details.tokens), len(whole.details.top_tokens[0])) == (
        "length",
        16,
        2,
    )
    assert client.text_generation(prompt, grammar={"type": "regex", "value": "[0-9]{3}"}).isdigit()
    with pytest.raises(ValidationError, match="typical_p"):
        client.text_generation(prompt, typical_p=0.5)
    assert server.post("/generate", inputs=prompt, parameters={"max_new_tokens": 16}).json() == {
        "generated_text": expected
    }
    assert server.http.get("/info").json()["max_total_tokens"] == 2048


def public_operations(server):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json").exclude(tag="Exports and the store")
    return [result.ok() for result in schema.get_all_operations()]


def test_every_example_in_the_docs_runs(server):
    schema = server.http.get("/openapi.json").json()
    posts = [operation.path for operation in public_operations(server) if operation.method == "post"]
    assert len(posts) == 10
    for path in posts:
        name = schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]["$ref"]
        (example,) = schema["components"]["schemas"][name.rpartition("/")[2]]["examples"]
        assert server.post(path, **example).status_code == 200, path


def test_no_generated_request_is_a_server_error(exported, tmp_path):
    with Server(tmp_path, exported(), "--max-context", 96) as server:
        modes = list(schemathesis.GenerationMode)
        for operation in public_operations(server):

            @settings(max_examples=25, phases=[Phase.generate])
            @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes))
            def check(case):
                case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])

            check()
        assert "traceback" not in server.log
