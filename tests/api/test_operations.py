import json
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from tests.server import COMMAND, Server, events_of, eventually

# Steps wait for a file to go, or fail while another is there, so that tests need no luck with timing.
CONTROLLED = """
import os, sys, time
from tokenmill.cli import main
from tokenmill.engine import engine, scheduler
from tokenmill.runtime.backends.paged import KernelRunner
folder, run, schedule = sys.argv.pop(1), KernelRunner.run, scheduler.Scheduler.schedule
engine.HUNG_AFTER = 2
def controlled(self, spans):
    time.sleep(0.01)
    while os.path.exists(folder + "/hang"):
        time.sleep(0.01)
    return run(self, spans) * (float("nan") if os.path.exists(folder + "/nan") else 1)
KernelRunner.run = controlled
scheduler.Scheduler.schedule = lambda *given: 1 / 0 if os.path.exists(folder + "/bug") else schedule(*given)
main()
"""
LONG = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True}


@pytest.fixture
def controlled(exported, tmp_path):
    return lambda *flags: Server(
        tmp_path, exported(), *flags, command=[sys.executable, "-c", CONTROLLED, str(tmp_path)]
    )


@contextmanager
def raw_request(server, body, headers=""):
    url, content = httpx.URL(server.url), json.dumps(body)
    with socket.create_connection((url.host, url.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(content)}"
        connection.sendall(f"{head}\r\n\r\n{content}".encode())
        yield connection


def running(server, count):
    eventually(lambda: server.metric("num_requests_running") == count)


def test_the_server_never_imports_torch(server):
    server.complete(structured_outputs={"regex": "a"}, logprobs=1)
    libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "onnxruntime" in libraries
    assert "libtorch" not in libraries


def test_a_hang_up_frees_the_row_or_the_place_in_the_queue(controlled):
    with controlled("--max-batch", 1, "--max-queue", 1) as server:
        for stream in (False, True):
            with raw_request(server, {**LONG, "stream": stream}):
                running(server, 1)
                with raw_request(server, LONG):
                    eventually(lambda: server.metric("num_requests_waiting") == 1)
                    refused = server.post("/v1/completions", **LONG)
                    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
                    assert server.http.post("/v1/completions", content=b"unread").status_code == 429
                    assert server.post("/v1/models/absent/load").status_code == 404
                eventually(lambda: server.metric("num_requests_waiting") == 0)
            running(server, 0)
        assert server.metric("request_success_total", finished_reason="abort") == 4
        assert server.metric("kv_cache_usage_perc") == 0


def test_a_full_model_turns_away_only_its_own_requests(controlled, exported, tmp_path):
    shutil.copytree(exported(), tmp_path / "other")
    with controlled("other", "--max-batch", 1, "--max-queue", 0) as server, raw_request(server, LONG):
        running(server, 1)
        for model, status in {None: 429, str(exported()): 429, "other": 200, "absent": 404, 5: 400}.items():
            body = json.dumps({"prompt": "Once", "max_tokens": 1, "model": model})
            for content in (body, " " * 1_000_000 + body):  # In one piece, and in many.
                assert server.http.post("/v1/completions", content=content).status_code == status
        assert server.post("/v1/completions", prompt=5).status_code == 429  # It was never validated.


def test_a_key_that_fills_the_queue_gives_way_to_another(controlled):
    with controlled("--max-batch", 1, "--max-queue", 3, "--api-key", "a,b") as server, ExitStack() as stack:

        def join(key):
            before = server.metric("num_requests_running") + server.metric("num_requests_waiting")
            connection = stack.enter_context(raw_request(server, LONG, f"X-Api-Key: {key}\r\n"))
            eventually(lambda: server.metric("num_requests_waiting") >= min(before, 3))
            running(server, 1)
            return connection

        first = [join("a") for _ in range(4)]
        for displaced in (first[3], first[2]):
            join("b")
            assert displaced.recv(12) == b"HTTP/1.1 429"

        def refusal(path, key):
            return server.http.post(path, json={}, headers={"x-api-key": key}).json()

        assert refusal("/v1/completions", "a")["error"]["type"] == "rate_limit_error"
        assert refusal("/v1/messages", "b")["error"]["type"] == "rate_limit_error"
        assert refusal("/generate", "b")["error_type"] == "overloaded"


def test_a_client_that_retries_at_once_is_paced_and_counted(controlled):
    with controlled("--max-batch", 1, "--max-queue", 0) as server, raw_request(server, LONG):
        running(server, 1)
        began = time.monotonic()
        assert {server.post("/v1/completions", **LONG).status_code for _ in range(5)} == {429}
        assert time.monotonic() - began > 0.9
        assert server.metric("http_requests_total", status="429") == 5


def test_probes_answer_past_the_usual_limit_on_open_files(exported, tmp_path):
    command = ["sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh", *COMMAND]
    with Server(tmp_path, exported(), command=command) as server, ExitStack() as connections:
        for _ in range(100):
            connections.enter_context(raw_request(server, {}))
        assert server.http.get("/health").status_code == 200


def test_a_request_leaves_the_queue_after_its_time(controlled):
    with controlled("--max-batch", 1, "--queue-timeout", 0.2) as server, raw_request(server, LONG):
        running(server, 1)
        response = server.post("/v1/completions", **LONG, stream=True)
        assert (response.status_code, "too long" in response.text) == (429, True)


def test_a_large_unread_batch_leaves_room_for_others(controlled):
    with controlled("--max-batch", 4) as server, raw_request(server, {**LONG, "n": 100, "stream": True}):
        running(server, 3)
        assert server.complete(max_tokens=2, ignore_eos=True)["usage"]["completion_tokens"] == 2
        assert server.metric("request_success_total", finished_reason="length") == 1


def test_a_client_that_stops_reading_loses_its_place(exported, tmp_path):
    impatient = "from tokenmill import cli; import tokenmill.api.server as s; s.LONGEST_STALL = 1; cli.main()"
    flags, command = ["--max-batch", 1, "--max-queue", 0], [sys.executable, "-c", impatient]
    huge = {**LONG, "n": 32, "logprobs": 20, "stream": True}
    with Server(tmp_path, exported(), *flags, command=command) as server, raw_request(server, huge):
        eventually(lambda: server.metric("generation_tokens_total"))
        eventually(lambda: server.post("/v1/completions", prompt="Mine", max_tokens=1).is_success)
        assert server.metric("request_success_total", finished_reason="length") < 32


def test_faults(controlled, exported, tmp_path):
    with controlled() as server, ThreadPoolExecutor() as pool:
        stream = pool.submit(server.post, "/v1/completions", **LONG, stream=True)
        eventually(lambda: server.metric("generation_tokens_total") > 3)
        (tmp_path / "nan").touch()
        assert "not finite" in events_of(stream.result())[-1]["error"]["message"]
        assert server.post("/v1/completions", **LONG).status_code == 500
        (tmp_path / "nan").rename(tmp_path / "hang")

        stuck = pool.submit(server.complete)
        eventually(lambda: server.http.get("/health").status_code == 503)
        (tmp_path / "hang").unlink()
        assert stuck.result()["choices"]
        assert server.http.get("/health").status_code == 200

        doomed = pool.submit(server.post, "/v1/completions", **LONG)
        running(server, 1)
        (tmp_path / "bug").touch()
        assert "engine has stopped" in doomed.result().text
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.post(f"/v1/models/{exported()}/unload").status_code == 200


def test_sigterm_lets_requests_finish_within_the_grace_period(controlled):
    with controlled("--grace-period", 5, "--no-speculation") as server, ThreadPoolExecutor() as pool:
        short = pool.submit(server.complete, max_tokens=100, ignore_eos=True)
        long = pool.submit(server.post, "/v1/completions", **LONG, stream=True)
        running(server, 2)
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.http.get("/ready").status_code == 503)
        assert server.post("/v1/completions", prompt="New").status_code == 503
        assert short.result()["usage"]["completion_tokens"] == 100
        assert "shutting down" in events_of(long.result())[-1]["error"]["message"]
        assert server.process.wait() == 0


def test_oversized_requests_are_refused(server):
    assert server.http.post("/v1/completions", content=b" " * 5_000_000).status_code == 413
    assert server.http.post("/v1/completions", content=iter([b" " * 100_000] * 50)).status_code == 413
    assert "64 levels" in server.http.post("/v1/completions", content=b"[" * 100_000).text
    assert "not JSON" in server.http.post("/v1/completions", content=b"{'prompt': 1}").text
    assert server.http.post("/v1/completions", content=b'{"prompt": "\xff"}').status_code == 400
    with pytest.raises(OSError), raw_request(server, {}, f"X-Huge: {'a' * 50_000_000}\r\n"):
        pass


def test_keys_guard_every_route_and_separate_the_cache(exported, tmp_path):
    with Server(
        tmp_path, exported(), "--cors-origin", "https://app.example", env={"TOKENMILL_API_KEY": "one,two\n"}
    ) as server:
        paths = server.http.get("/openapi.json").json()["paths"]
        statuses = {
            (method, path): server.http.request(method, path).status_code
            for path in paths
            for method in paths[path]
        }
        assert {path for (_, path), status in statuses.items() if status != 401} == {
            "/health",
            "/ready",
            "/metrics",
        }
        assert server.http.get("/unknown", headers={"x-api-key": "on"}).status_code == 401

        def cached(headers):
            reply = server.http.post("/v1/completions", json={"prompt": [5] * 40}, headers=headers).json()
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        assert [
            cached(key)
            for key in ({"x-api-key": "one"}, {"x-api-key": "two"}, {"authorization": "Bearer one"})
        ] == [0, 0, 39]
        preflight = {"origin": "https://app.example", "access-control-request-method": "POST"}
        assert (
            server.http.options("/v1/completions", headers=preflight).headers["access-control-allow-origin"]
            == "https://app.example"
        )


def test_a_base_url_without_v1_is_told_so(server):
    response = server.post("/chat/completions", messages=[])
    assert (response.status_code, "start with /v1" in response.json()["error"]["message"]) == (404, True)


def test_logs_carry_the_request_id_and_no_prompt(server):
    response = server.http.post(
        "/v1/completions", json={"prompt": "A secret"}, headers={"x-request-id": "abc-1"}
    )
    assert response.headers["x-request-id"] == "abc-1"
    line = eventually(lambda: [line for line in server.log.splitlines() if "abc-1" in line])[0]
    assert (
        json.loads(line).items() >= {"request_id": "abc-1", "path": "/v1/completions", "status": 200}.items()
    )
    assert "A secret" not in server.log
    assert len(server.http.get("/ready", headers={"x-request-id": 'a" b'}).headers["x-request-id"]) == 32


def test_metrics_count_what_was_done(server):
    names = [
        "prompt_tokens_total",
        "generation_tokens_total",
        "prefix_cache_hits_total",
        "time_to_first_token_seconds_count",
    ]
    server.wait_until_idle()
    before = [server.metric(name) for name in names]
    for _ in range(2):
        server.complete([77] * 30, max_tokens=5, ignore_eos=True)
    assert [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)] == [
        60,
        10,
        29,
        2,
    ]
    assert server.metric("model_info", model_name="tiny", precision="int8", provider="cpu") == 1


def test_both_shortcuts_can_be_turned_off_and_change_no_answer(server, exported, tmp_path):
    options = {
        "prompt": [40, 41, 42] * 20,
        "max_tokens": 60,
        "temperature": 0,
        "logit_bias": {"40": 9, "41": 9},
        "logprobs": 0,
    }
    with Server(tmp_path, exported(), "--no-speculation", "--no-prefix-cache") as plain:
        assert [plain.complete(**options)["choices"] for _ in range(2)] == [
            server.complete(**options)["choices"] for _ in range(2)
        ]
        assert (
            plain.metric("prefix_cache_hits_total") == plain.metric("spec_decode_num_draft_tokens_total") == 0
        )
        assert server.metric("spec_decode_num_accepted_tokens_total") > 0
