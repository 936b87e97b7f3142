"""Sends a workload to a server, and times what comes back."""

import asyncio
import json
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

import aiohttp


@dataclass
class Timings:
    seconds: float = 0
    tokens: int = 0
    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)  # From chunk to chunk.

    @property
    def throughput(self):
        return self.tokens / self.seconds


def measure(url, workload):
    return asyncio.run(send(url, workload))


async def send(url, workload):
    """Conversations take turns, so each has to stay cached while all the others speak."""
    timings, waiting = Timings(), deque(workload.bodies)

    async def client(session):
        while waiting:
            body = dict(waiting.popleft())
            turns = body.pop("turns", [])
            reply = await _request(session, url, body, timings)
            if turns:
                waiting.append({**body, "prompt": f"{body['prompt']}{reply}\n{turns[0]}", "turns": turns[1:]})

    async with aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(force_close=True)
    ) as session:
        began = time.perf_counter()
        await asyncio.gather(*(client(session) for _ in range(workload.clients)))
        timings.seconds = time.perf_counter() - began
    return timings


async def _request(session, url, body, timings):
    began, arrivals, usage, reply = time.perf_counter(), [], None, ""
    body = {"stream": True, "stream_options": {"include_usage": True}, **body}
    async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
        async for line in response.content:
            if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                chunk = json.loads(data)
                usage = chunk.get("usage") or usage
                if chunk["choices"]:
                    arrivals.append(time.perf_counter())
                    reply += chunk["choices"][0]["text"]
    timings.tokens += usage["completion_tokens"]
    timings.first_token.append(arrivals[0] - began)
    timings.between_tokens += [later - earlier for earlier, later in pairwise(arrivals)]
    return reply
