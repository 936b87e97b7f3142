import pytest

from tests.engine.harness import tokenizer
from tests.tiny import CHATML
from tokenmill.errors import InvalidRequestError
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.completions import CompletionBody
from tokenmill.serving.planning import Planner
from tokenmill.serving.prompts import PromptEncoder
from tokenmill.store.manifest import GenerationDefaults
from tokenmill.text.template import ChatTemplate

CONTEXT = 131_072
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ALL_LOGPROBS = {"logprobs": True, "top_logprobs": 20}


def plan(**body):
    encoder = PromptEncoder(tokenizer(), ChatTemplate(CHATML, {}), CONTEXT, tokenizer().size)
    request = (ChatBody if "messages" in body else CompletionBody)(**body).request()
    return Planner(encoder, GenerationDefaults.of({}, [2])).plan(request)


@pytest.mark.parametrize(
    ("field", "body"),
    [
        ("max_tokens", {**HELLO, "n": 128, "max_tokens": 100_000}),
        ("max_completion_tokens", {**HELLO, **ALL_LOGPROBS, "n": 128, "max_completion_tokens": 1000}),
        ("max_tokens", {**HELLO, **ALL_LOGPROBS, "n": 128, "min_tokens": 1000}),
        ("max_tokens", {"prompt": ["a"] * 2048, "max_tokens": 1000}),
        ("prompt", {"prompt": [40] * 2000, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}),
        ("prompt", {"prompt": [[40] * 100_000] * 16, "n": 128, "echo": True, "max_tokens": 0}),
    ],
)
def test_a_reply_that_could_outgrow_the_limit_is_refused(field, body):
    with pytest.raises(InvalidRequestError, match=f"^{field}: .* limit of 1024 MiB"):
        plan(**body)


def test_the_refusal_comes_before_later_prompts_are_read():
    with pytest.raises(InvalidRequestError, match="1024 MiB"):
        plan(prompt=["a", ""], n=128, max_tokens=100_000)


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [[40] * 8192] * 64, "echo": True, "logprobs": 1, "max_tokens": 1},  # As lm-eval scores.
        {"prompt": [[40] * 2048] * 32, "echo": True, "logprobs": 10, "max_tokens": 0},
        {**HELLO, **ALL_LOGPROBS, "max_tokens": 32_768},
        {**HELLO, "n": 16, "max_tokens": 32_768},
    ],
)
def test_large_ordinary_requests_pass_unchanged(body):
    assert {task.stopping.max_tokens for task in plan(**body).tasks} == {body["max_tokens"]}


def test_a_reply_without_max_tokens_ends_at_the_context_or_the_limit():
    [task] = plan(**HELLO, logprobs=True, top_logprobs=5).tasks
    assert task.stopping.max_tokens == CONTEXT - len(task.prompt)
    most = plan(**HELLO, **ALL_LOGPROBS, n=2).tasks[1].stopping.max_tokens
    assert 30_000 < most < CONTEXT // 2
    plan(**HELLO, **ALL_LOGPROBS, n=2, max_tokens=most)
    with pytest.raises(InvalidRequestError, match="1024 MiB"):
        plan(**HELLO, **ALL_LOGPROBS, n=2, max_tokens=most + 1)
