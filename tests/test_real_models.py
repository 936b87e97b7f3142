"""Checkpoints from the hub, against transformers and real clients."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import psutil
import pydantic
import pytest
import torch
import transformers

from tests.server import Server
from tokenmill.local import LocalModel

PROMPTS = ["The capital of France is", "def fibonacci(n):\n    ", "Parrots 🦜 and 日本語: 🦜 日本語 🦜 日本"]


@pytest.fixture
def client(real_server):
    with openai.OpenAI(base_url=f"{real_server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("name", [Server.REAL_MODEL, "openai-community/gpt2"])
def test_greedy_fp32_text_equals_transformers(name, tmp_path):
    tokenizer = transformers.TokenizersBackend.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with LocalModel(name, precision="fp32", models_dir=tmp_path) as local:
        choices = local.complete(PROMPTS, temperature=0, max_tokens=32)["choices"]
    for prompt, choice in zip(PROMPTS, choices, strict=True):
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=32, do_sample=False)
        assert prompt + choice["text"] == tokenizer.decode(tokens[0], skip_special_tokens=True).rstrip(
            "\ufffd"
        )


def test_a_second_start_needs_no_network_and_an_unload_gives_the_memory_back(real_server, real_store):
    manifest = json.loads(next(real_store.glob("[!.]*/tokenmill.json")).read_text())
    assert manifest["verification"]["parts"]["late positions"]["mean_kl"] < 0.005
    with Server(
        real_store, Server.REAL_MODEL, env={"HF_HUB_OFFLINE": "1", "HF_HOME": str(real_store / ".none")}
    ) as server:
        assert "Paris" in server.complete(PROMPTS[0], temperature=0)["choices"][0]["text"]
        process = psutil.Process(server.process.pid)
        before = process.memory_info().rss
        assert server.post(f"/v1/models/{Server.REAL_MODEL}/unload").status_code == 200
        assert before - process.memory_info().rss > 130e6


def test_a_seeded_request_is_the_same_under_load(real_server):
    options = {"seed": 5, "temperature": 0.9, "max_tokens": 40, "logprobs": 2}
    alone = [real_server.complete(prompt * 9, **options)["choices"] for prompt in PROMPTS]
    with ThreadPoolExecutor(12) as pool:
        noise = [
            pool.submit(real_server.complete, prompt * count, max_tokens=30)
            for prompt in PROMPTS
            for count in (3, 12, 20)
        ]
        assert (
            list(pool.map(lambda prompt: real_server.complete(prompt * 9, **options)["choices"], PROMPTS))
            == alone
        )
    assert all(future.result() for future in noise)


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    rain: bool


def test_parse_and_a_whole_tool_loop(client):
    options = {"model": Server.REAL_MODEL, "temperature": 0, "max_tokens": 60}
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    parsed = client.chat.completions.parse(**options, messages=messages, response_format=Weather)
    assert parsed.choices[0].message.parsed.city == "Paris"

    options["tools"] = [openai.pydantic_function_tool(Weather)]
    asked = client.chat.completions.parse(
        **options, messages=messages, tool_choice="required", parallel_tool_calls=False
    )
    (call,) = asked.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Weather)
    messages += [
        asked.choices[0].message,
        {"role": "tool", "tool_call_id": call.id, "content": "Sunny, 21 degrees"},
    ]
    answer = client.chat.completions.create(**options, messages=messages)
    assert answer.usage.prompt_tokens > asked.usage.total_tokens
    assert answer.choices[0].message.content or answer.choices[0].message.tool_calls
