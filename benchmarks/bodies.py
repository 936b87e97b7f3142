"""How long /health takes beside the costliest bodies and replies that a client can ask for.

It prints the slowest probe, and the most CPU time that the server used during one. On a busy machine, only
the second means much.

python -m benchmarks.bodies MODEL
"""

import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import httpx
import psutil

from benchmarks.servers import started

CHAT, COMPLETIONS, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
HELLO = {"role": "user", "content": "a"}


@dataclass(frozen=True)
class Case:
    path: str
    body: dict
    status: int
    words: str = ""  # Of the error.

    @property
    def content(self):
        return json.dumps(self.body, separators=(",", ":")).encode()


def chat(status, words="", **fields):
    return Case(CHAT, {"messages": [HELLO], "max_tokens": 1, **fields}, status, words)


def tool(parameters):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def calls(arguments, count):
    return [
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}] * count}
    ]


def cases():
    """Those past a limit on shape, and those just under it."""
    keys, deep = {f"k{n}": 0 for n in range(99_000)}, {"type": "string"}
    for _ in range(25):
        deep = {"properties": {"a": deep}}
    wrong, values = [0] * 99_000, "100000 JSON values"
    return {
        "2M wrong items": chat(400, values, tools=[0] * 2_000_000),
        "1M wrong items": chat(400, values, stop=[0] * 1_000_000),
        "1.3M arrays": chat(400, values, metadata=[[]] * 1_300_000),
        "1.3M strings": chat(400, values, stop=[""] * 1_300_000),
        "135k messages": chat(400, values, messages=[HELLO] * 135_000),
        "33k messages": chat(400, "context", messages=[HELLO] * 33_000),
        "33k turns": Case(MESSAGES, {"messages": [HELLO] * 33_000, "max_tokens": 1}, 400, "context"),
        "33k replies": Case(
            "/v1/responses", {"input": [{"role": "assistant", "content": "a" * 90}] * 33_000}, 400, "context"
        ),
        "33k messages to count": Case(f"{MESSAGES}/count_tokens", {"messages": [HELLO] * 33_000}, 200),
        "99k unknown keys": chat(400, "k0: is not supported", **keys),
        "99k unknown export keys": Case("/v1/exports", {"model": "a/b", **keys}, 400, "k0: is not"),
        "99k wrong parts": chat(400, "content.0", messages=[{"role": "user", "content": wrong}]),
        "99k wrong items": Case("/v1/responses", {"input": wrong}, 400, "input.0"),
        "99k wrong biases": chat(400, "logit_bias.k0", logit_bias=keys),
        "99k choices": chat(400, "limit", structured_outputs={"choice": ["a" * 30] * 99_000}),
        "long numbers": chat(400, "100 digits", metadata=[10**4000] * 1000),
        "40k large numbers": chat(400, "context", tools=tool({"enum": [10**99] * 40_000})),
        "99k floats": chat(400, "20000 floating", tools=tool({"enum": [1e-300] * 99_000})),
        "20k floats": chat(400, "context", tools=tool({"enum": [1.2345678901234567e-300] * 20_000})),
        "wide schema": chat(400, "context", tools=tool({"properties": {key: {} for key in keys}})),
        "deep schemas": chat(400, "context", tools=tool({"anyOf": [deep] * 1800})),
        "JSON in arguments": chat(400, values, messages=calls(json.dumps([[]] * 9000), 100)),
        "JSON in a grammar": Case(
            "/generate",
            {"inputs": "a", "parameters": {"grammar": {"type": "json", "value": f"[{'[],' * 10**6}0]"}}},
            400,
            values,
        ),
        "escapes": Case(COMPLETIONS, {"prompt": '\\"' * 1_000_000}, 400, "context"),
        "1M ids": Case(COMPLETIONS, {"prompt": [300] * 1_000_000}, 400, "context"),
        "1M ids, one wrong": Case(COMPLETIONS, {"prompt": [*[300] * 1_000_000, None]}, 400, "prompt.1000000"),
        "1M ids to decode": Case("/detokenize", {"tokens": [40] * 1_000_000}, 200),
        "1M characters": Case("/tokenize", {"prompt": "a1" * 500_000, "return_token_strs": True}, 200),
    }


def in_chunks_of_one_byte(url):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
    body = b" " * 100_000 + b'{"prompt": "a", "max_tokens": 1}'
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(head + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
        return int(connection.recv(100).split()[1])


def main():
    scored = {"prompt": [[40 + n] * 1500 for n in range(8)], "echo": True, "logprobs": 20, "max_tokens": 0}
    many = {"n": 32, "max_tokens": 250, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    replies = {
        "scored prompts": Case(COMPLETIONS, scored, 200),
        "scored prompts, streamed": Case(COMPLETIONS, {**scored, "stream": True}, 200),
        "8,000 tokens with alternatives": chat(200, **many),
    }
    with started("tokenmill", sys.argv[1], "--admin-key", "key") as server, ThreadPoolExecutor(1) as pool:
        client = httpx.Client(base_url=server.url, timeout=600, headers={"x-api-key": "key"})
        process = psutil.Process(server.process.pid)
        probe = httpx.Client(base_url=server.url, timeout=600)

        def report(name, status):
            began, slowest, busiest = time.monotonic(), 0, 0
            while not status.done():
                before = sum(process.cpu_times()[:2])
                slowest = max(slowest, probe.get("/health").elapsed.total_seconds())
                busiest = max(busiest, sum(process.cpu_times()[:2]) - before)
                time.sleep(0.01)
            outcome = f"{name:32} {status.result()} in {time.monotonic() - began:5.2f} s"
            print(f"{outcome}, /health {1000 * slowest:4.0f} ms ({1000 * busiest:3.0f} ms of CPU)")

        for name, case in (cases() | replies).items():
            report(
                name, pool.submit(lambda p, c: client.post(p, content=c).status_code, case.path, case.content)
            )
        report("chunks of one byte", pool.submit(in_chunks_of_one_byte, client.base_url))
        print(f"Memory: {server.megabytes('VmRSS'):.0f} MB, and {server.megabytes('VmHWM'):.0f} at most")


if __name__ == "__main__":
    main()
