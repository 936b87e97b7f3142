import json
import select
import socket
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice

import httpx
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from pydantic_core import to_json

from benchmarks.bodies import cases, in_chunks_of_one_byte
from tests.server import Server, eventually, patched
from tokenmill.errors import InvalidRequestError
from tokenmill.protocols.anthropic import MessagesBody
from tokenmill.protocols.chat import ChatBody
from tokenmill.protocols.parsing import parse
from tokenmill.protocols.responses import ResponsesBody
from tokenmill.protocols.serializing import drain_json
from tokenmill.protocols.shape import MOST_FLOATS, MOST_VALUES, count_values

HEAD = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"
PADDING = " " * 3_000_000
TEXT = st.text('"\\[]{},:1 é🦜')
JSON = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
)


@contextmanager
def sent(server, text):
    url = httpx.URL(server.url)
    with socket.create_connection((url.host, url.port), timeout=60) as connection:
        connection.sendall(text.encode())
        yield connection


def upload(server, content, missing=0, key=""):
    return sent(
        server, f"{HEAD}X-Api-Key: {key}\r\nContent-Length: {len(content) + missing}\r\n\r\n{content}"
    )


def values_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return 1 + sum(map(values_in, inner))


@given(JSON, st.sampled_from([None, 1]), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_values_are_counted_and_parsed_as_they_were_written(value, indent, escaped, encoding):
    text = json.dumps(value, indent=indent, ensure_ascii=escaped)
    assert count_values(text.encode(), "body") == values_in(value)
    assert parse(text.encode(encoding)).fields == value


@given(st.binary() | TEXT.map(str.encode))
def test_other_bytes_are_parsed_or_refused(content):
    with suppress(InvalidRequestError):
        assert parse(content).fields == json.loads(content)


@given(JSON, st.sampled_from([1, 128, 129]))
def test_pieces_join_to_the_whole(value, copies):
    reply = {"choices": [{"logprobs": {"content": [value] * copies}}, value]}
    whole = to_json(reply)
    reply = json.loads(whole)
    assert b"".join(drain_json(reply)) == whole
    assert reply == {"choices": []}


@pytest.mark.parametrize("number", ["0.5", "-1e-3", "1.25E+30"])
def test_floats_have_a_limit_of_their_own(number):
    def listed(count):
        return f"[{f'{number},true,' * count}10]".encode()

    assert len(parse(listed(MOST_FLOATS)).fields) == 2 * MOST_FLOATS + 1
    with pytest.raises(InvalidRequestError, match="20000 floating"):
        parse(listed(MOST_FLOATS + 1))


def test_token_ids_have_a_limit_of_their_own():
    for prompt in ([7] * 300_000, [[7] * 1000] * 300):
        assert parse(to_json({"prompt": prompt})).fields["prompt"] == prompt
    assert parse(to_json([7] * (MOST_VALUES - 1))).values == MOST_VALUES
    with pytest.raises(InvalidRequestError, match="100000 JSON values"):
        parse(to_json([7] * MOST_VALUES))


@pytest.mark.parametrize("kind", [ChatBody, MessagesBody, ResponsesBody])
def test_many_mistakes_make_few_errors(kind):
    wrong, unknown = [None] * 5000, {f"k{n}": "" for n in range(5000)}
    inner = [
        {"content": wrong, "tool_calls": wrong},
        {"type": "reasoning", "content": [dict.fromkeys(unknown)]},
    ]
    for value in (wrong, unknown, [unknown], {"choice": wrong}, *([item] for item in inner)):
        with pytest.raises(ValidationError) as caught:
            kind.model_validate(dict.fromkeys(kind.model_fields, value) | unknown)
        assert caught.value.error_count() < 100


def test_costly_bodies_get_their_answers(server):
    for name, case in cases().items():
        if not name.startswith(("33k", "1M characters")) or name == "33k replies":  # The others take seconds.
            reply = server.http.post(case.path, content=case.content)
            assert (name, reply.status_code, case.words in reply.text) == (name, case.status, True)
    assert in_chunks_of_one_byte(server.http.base_url) == 200


def test_a_large_reply_is_the_same_in_pieces_and_in_a_stream(server):
    options = {"prompt": [40] * 1500, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 2}
    events = server.post("/v1/completions", **options, stream=True).text.split("\n\n")[:2]
    streamed = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    whole = server.post("/v1/completions", **options)
    assert len(whole.content) > 2**20
    assert whole.json()["choices"] == sorted(streamed, key=lambda choice: choice["index"])


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with sent(server, f"{HEAD}Expect: 100-continue\r\nContent-Length: 5000000\r\n\r\n") as connection:
        assert connection.makefile().read().startswith("HTTP/1.1 413")


def test_no_body_outlives_its_request(exported, tmp_path):
    """With the collector off, so that a reference cycle shows. Large blocks go back to the system at once."""
    command = patched(
        "import gc, time; gc.disable()",
        "step = engine.worker.Worker.step",
        "engine.worker.Worker.step = lambda worker: time.sleep(0.01) or step(worker)",
    )
    flags, env = ("--max-batch", 1, "--max-queue", 1, "--api-key", "a,b"), {"MALLOC_MMAP_THRESHOLD_": "65536"}
    valid = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "user": PADDING}
    refused = [{"n": 0}, {"model": "absent"}, {"prompt": ""}, {"best_of": 3}]

    def abuse(server):
        with upload(server, PADDING, missing=1, key="a"):
            pass
        with upload(server, json.dumps(valid), key="a"):
            eventually(lambda: server.metric("num_requests_running"))
            bodies = [f"{PADDING}{{", f'{PADDING}"\udcff"', *(json.dumps(valid | wrong) for wrong in refused)]
            replies = [
                server.http.post("/v1/completions", content=b.encode(errors="surrogateescape"))
                for b in bodies
            ]
            assert [reply.status_code for reply in replies] == [400, 400, 400, 404, 400, 400]
            with upload(server, json.dumps(valid), key="a") as displaced:
                eventually(lambda: server.metric("num_requests_waiting"))
                with upload(server, json.dumps(valid), key="b"):
                    assert displaced.recv(12) == b"HTTP/1.1 429"
        server.wait_until_idle()
        server.complete(max_tokens=1, user=PADDING)
        return psutil.Process(server.process.pid).memory_info().rss

    with Server(tmp_path, exported(), *flags, command=command, env=env) as server:
        server.http.headers["x-api-key"] = "a"
        sizes = [abuse(server) for _ in range(7)]
    assert min(sizes[-2:]) - min(sizes[1:3]) < 2.5 * len(PADDING)  # One leak in each round would make it 4.


def test_headers_and_bodies_have_a_deadline(exported, tmp_path):
    command = patched("api.connection.HEADER_SECONDS = api.uploads.BODY_SECONDS = 1")
    answered = "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with Server(tmp_path, exported(), command=command) as server:
        with (
            sent(server, "") as silent,
            upload(server, "{", missing=1) as stalled,
            sent(server, answered) as idle,
        ):
            assert silent.recv(1) == b""
            assert stalled.makefile().read().startswith("HTTP/1.1 408")
            idle.sendall(answered.encode())  # It has been idle for longer than the deadline.
            replies = idle.makefile()
            assert [line for line in islice(replies, 8) if "HTTP/1.1 200" in line][1:]
        for start in (f"{HEAD}X-Slow: ", f"{HEAD}Content-Length: 5000000\r\n\r\n"):
            with sent(server, start) as trickling, pytest.raises(ConnectionError):
                eventually(lambda: trickling.sendall(b"a"), seconds=20)


def test_stalled_uploads_give_way(exported, tmp_path):
    command = patched("api.uploads.ARRIVING_BYTES = 10_000_000")
    with Server(tmp_path, exported(), command=command) as server, ExitStack() as stack:
        stalled = [stack.enter_context(upload(server, PADDING, missing=1)) for _ in range(10)]
        eventually(lambda: len(select.select(stalled, [], [], 0)[0]) >= 7)
        assert all(one.recv(12) == b"HTTP/1.1 429" for one in select.select(stalled, [], [], 0)[0])
        assert server.complete()["choices"] and server.complete(user=PADDING)["choices"]


def test_one_key_cannot_take_the_memory_for_large_bodies(exported, tmp_path):
    command = patched("api.uploads.ACCEPTED_BYTES = 8_000_000")
    endless = json.dumps(
        {"prompt": "Once", "max_tokens": 2000, "n": 128, "ignore_eos": True, "user": PADDING}
    )
    with Server(tmp_path, exported(), "--api-key", "a,b", command=command) as server:

        def status(key, user):
            body = {"prompt": "Once", "max_tokens": 1, "user": user}
            return server.http.post("/v1/completions", json=body, headers={"x-api-key": key}).status_code

        with upload(server, endless, key="a"):
            eventually(lambda: server.metric("num_requests_running"))
            assert [status("a", PADDING), status("a", ""), status("b", PADDING)] == [429, 200, 200]
        server.wait_until_idle()
        assert status("a", PADDING) == 200


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


@given(JSON)
def test_nesting_is_measured_without_parsing(value):
    for _ in range(64 - depth(value)):
        value = [value]
    assert count_values(json.dumps(value).encode(), "body") == values_in(value)
    with pytest.raises(InvalidRequestError, match="64 levels"):
        count_values(json.dumps([value]).encode(), "body")
