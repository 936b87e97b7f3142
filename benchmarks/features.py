"""Times each feature through HTTP, Python and the command line, on a small and a large input.

python -m benchmarks.features MODEL [FEATURE]...
"""

import asyncio
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks import servers
from benchmarks.steps import seconds
from benchmarks.workloads import Workloads
from tokenmill.local import CHAT, COMPLETIONS, LocalModel

SIZES = {"small": (1, 24), "large": (16, 500)}  # Requests at once, and the tokens in each prompt.
REPLY = 32
SCHEMA = {
    "type": "object",
    "properties": {"points": {"type": "array", "items": {"type": "string"}, "minItems": 60}},
    "required": ["points"],
}
TOOLS = [{"type": "function", "function": {"name": "note", "parameters": SCHEMA}}]
SAMPLED = {"max_tokens": REPLY, "temperature": 1, "seed": 1, "ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "top_p": 0.9, "stop": ["§§", "¶¶"]}


def _completion(**options):
    return COMPLETIONS, lambda text: {"prompt": text, **SAMPLED, **options}


def _chat(**options):
    return CHAT, lambda text: {"messages": [{"role": "user", "content": text}], **SAMPLED, **options}


FEATURES = {
    "completion": _completion(),
    "chat": _chat(),
    "penalties": _chat(**PENALTIES),
    "logprobs": _chat(logprobs=True, top_logprobs=20),
    "scoring": _completion(echo=True, logprobs=5, max_tokens=0),
    "schema": _chat(structured_outputs={"json": SCHEMA}),
    "tools": _chat(tools=TOOLS, tool_choice="required"),
    "n=4": _chat(n=4),
}


def over_http(server, path, bodies, stream=False):
    async def post(session, body):
        async with session.post(path, json={**body, "stream": stream}, raise_for_status=True) as response:
            await response.read()

    async def post_all():
        async with aiohttp.ClientSession(server.url) as session:
            await asyncio.gather(*(post(session, body) for body in bodies))

    asyncio.run(post_all())


def in_python(local, path, bodies):
    for future in [local.submit(path, body) for body in bodies]:
        future.result()


def by_command(model, path, bodies):
    with tempfile.TemporaryDirectory() as folder:
        lines = (
            json.dumps({"custom_id": str(n), "url": path, "body": body}) for n, body in enumerate(bodies)
        )
        (requests := Path(folder, "in")).write_text("\n".join(lines))
        command = [sys.executable, "-m", "tokenmill", "batch", model, requests, "-o", Path(folder, "out")]
        assert ", 0 failed" in servers.run(*command, capture_output=True, text=True).stderr


def main():
    model, *names = sys.argv[1:]
    workloads, rng = Workloads(model), random.Random(0)
    print("| Feature | Input | HTTP | Streamed | Python | Command, with its start |")
    with (
        servers.started("tokenmill --no-prefix-cache", model) as server,
        LocalModel(model, prefix_cache=False) as local,
    ):
        for name in names or FEATURES:
            path, body_of = FEATURES[name]
            over_http(server, path, [body_of("Warm up.")])
            in_python(local, path, [body_of("Warm up.")])
            for size, (requests, tokens) in SIZES.items():
                bodies = [body_of(workloads.passage(rng, tokens)) for _ in range(requests)]
                ways = [
                    partial(over_http, server, path, bodies),
                    partial(over_http, server, path, bodies, stream=True),
                    partial(in_python, local, path, bodies),
                    partial(by_command, model, path, bodies),
                ]
                times = [seconds(way, repeats=1) for way in ways]
                print(f"| {name} | {size} | {' | '.join(f'{taken:.2f}' for taken in times)} |", flush=True)


if __name__ == "__main__":
    main()
