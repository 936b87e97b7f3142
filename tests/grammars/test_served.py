from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.grammars.test_limits import LABELS, RULE_CHAIN, chain

HELLO = [{"role": "user", "content": "Hello"}]


def test_a_grammar_that_overflows_the_stack_gets_a_400(server):
    response = server.post("/v1/completions", prompt="Hi", structured_outputs={"grammar": RULE_CHAIN})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "structured_outputs.grammar")
    assert "nested too deeply" in response.json()["error"]["message"]
    assert server.complete(structured_outputs={"choice": LABELS})["choices"][0]["text"] in LABELS


def test_a_chain_of_definitions_in_a_tool_leaves_the_server_up(server):
    parameters = chain(1000, lambda inner: {"type": "array", "items": inner})
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    response = server.post("/v1/chat/completions", messages=HELLO, tools=tools, tool_choice="required")
    assert response.status_code == 400  # The tool is too long for the context, if it compiles.
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize(("max_tokens", "reason"), [(4, "length"), (5, "stop"), (9, "stop")])
def test_replies_are_the_same_beside_an_ambiguous_grammar(server, max_tokens, reason):
    def digits():
        body = server.complete(structured_outputs={"regex": "[0-9]{5}"}, seed=1, n=3, max_tokens=max_tokens)
        return body["choices"], body["usage"]["completion_tokens"]

    choices, tokens = alone = digits()
    assert ({choice["finish_reason"] for choice in choices}, tokens) == ({reason}, 3 * min(5, max_tokens))
    with ThreadPoolExecutor(1) as pool:
        ambiguous = {"grammar": 'start: e "!"\ne: e e | "a"'}
        slow = pool.submit(server.complete, structured_outputs=ambiguous, max_tokens=150, n=2, temperature=0)
        assert [digits() for _ in range(3)] == [alone] * 3
    assert slow.result()["choices"][0]["text"].startswith("a")
