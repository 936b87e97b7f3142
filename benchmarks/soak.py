"""Mixed traffic far past a server's capacity, on loopback, with an export and a reload in the middle.

python -m benchmarks.soak MODEL CHECKPOINT [SECONDS]

MODEL is served. CHECKPOINT, a small local folder, is exported, loaded, unloaded and loaded again.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np
import uvloop

from benchmarks.servers import started

BATCH, QUEUE = 16, 16
CLIENTS = 10 * BATCH
PROBE = {"prompt": "The probe says", "seed": 7, "temperature": 1, "max_tokens": 12, "logprobs": 0}
MALFORMED = [
    b"{",
    b"[]",
    b'{"prompt": 5}',
    b'{"prompt": "a", "top_p": NaN}',
    b"[" * 999,
    b'{"prompt": "\\ud800"}',
]
TEXT = "a mill turns slowly while the river runs past seven old houses and one new bridge"


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    health_p99_ms: float = 0
    probe_answers: Counter = field(default_factory=Counter)
    megabytes: list = field(default_factory=list)
    peaks: list = field(default_factory=list)  # Throughput before and after, since machines drift.
    throughput: float = 0
    export: str = ""
    left_running: float = 0


class Soak:
    def __init__(self, session, server, checkpoint):
        self.session, self.server, self.checkpoint = session, server, checkpoint
        self.report, self.end = Report(), 0

    @property
    def going(self):
        return time.monotonic() < self.end

    async def run(self, seconds):
        report = self.report
        report.peaks.append(await self.peak(seconds / 10))
        clients = [self.client(BATCH + n, rude=True) for n in range(CLIENTS)]
        report.throughput = await self.throughput(
            seconds, [*clients, self.probe(), self.watch(seconds), self.administer()]
        )
        await asyncio.sleep(1)
        report.left_running = await self.metric(
            "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        )
        report.peaks.append(await self.peak(seconds / 10))
        return report

    async def peak(self, seconds):
        """With as many polite clients as rows."""
        return await self.throughput(seconds, [self.client(n, rude=False) for n in range(BATCH)])

    async def throughput(self, seconds, tasks):
        """Output tokens a second, counted at the deadline."""
        self.end, before = time.monotonic() + seconds, await self.metric("generation_tokens_total")
        running = asyncio.gather(*tasks)
        await asyncio.sleep(seconds)
        after = await self.metric("generation_tokens_total")
        await running
        return (after - before) / seconds

    async def client(self, seed, rude):
        rng = random.Random(seed)
        while self.going:
            manner = rng.choices(
                ["plain", "stream", "hang-up", "slow", "malformed"], [4, 4, rude, rude, rude]
            )[0]
            prompt = " ".join(rng.choices(TEXT.split(), k=rng.randint(10, 100)))
            body = {
                "prompt": prompt,
                "max_tokens": rng.randint(16, 64),
                "ignore_eos": True,
                "stream": manner != "plain",
            }
            data = rng.choice(MALFORMED) if manner == "malformed" else json.dumps(body)
            async with self.session.post("/v1/completions", data=data) as response:
                self.report.outcomes[outcome := await _outcome(response, manner)] += 1
            if outcome != "answered":
                await asyncio.sleep(float(response.headers.get("retry-after", 0.2)) * rng.uniform(1, 2))

    async def probe(self):
        while self.going:
            async with self.session.post("/v1/completions", json=PROBE) as response:
                if response.ok:
                    self.report.probe_answers[json.dumps((await response.json())["choices"])] += 1
            await asyncio.sleep(0.05)

    async def watch(self, seconds):
        waits, memory = [], []
        while self.going:
            began = time.monotonic()
            async with self.session.get("/health", raise_for_status=True):
                waits.append(time.monotonic() - began)
            memory.append(self.server.megabytes("VmRSS"))
            await asyncio.sleep(0.1)
        self.report.health_p99_ms = 1000 * np.percentile(waits, 99)
        self.report.megabytes = [round(part.mean()) for part in np.array_split(memory, 5)]

    async def administer(self):
        job = await self.call(
            "POST", "/v1/exports", json={"model": self.checkpoint.name, "name": "side", "load": True}
        )
        while job["status"] in ("queued", "running"):
            await asyncio.sleep(0.5)
            job = await self.call("GET", f"/v1/exports/{job['id']}")
        for action in ("unload", "load"):
            await self.call("POST", f"/v1/models/side/{action}")
        self.report.export = f"{job['status']}, {'during' if self.going else 'after'} the load"

    async def call(self, method, path, **options):
        async with self.session.request(method, path, raise_for_status=True, **options) as response:
            return await response.json()

    async def metric(self, *names):
        async with self.session.get("/metrics") as response:
            lines = (await response.text()).splitlines()
        return sum(
            float(line.split()[-1])
            for line in lines
            if line.startswith(tuple(f"tokenmill:{n}" for n in names))
        )


async def _outcome(response, manner):
    if not response.ok:
        return f"{response.status} {(await response.json())['error']['type']}"
    if manner == "hang-up":
        response.close()
        return "hung up"
    await asyncio.sleep(2 if manner == "slow" else 0)
    content = await response.read()
    return "answered" if b'"finish_reason":"length"' in content and b'{"error":' not in content else "broken"


def soak(model, checkpoint, seconds):
    async def run(server):
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            return await Soak(session, server, checkpoint).run(seconds)

    with tempfile.TemporaryDirectory() as store:
        flags = [
            "--max-batch",
            BATCH,
            "--max-queue",
            QUEUE,
            "--models-dir",
            store,
            "--checkpoint-root",
            checkpoint.parent,
        ]
        with started("tokenmill", model, *flags) as server:
            return uvloop.run(run(server))


if __name__ == "__main__":
    found = soak(sys.argv[1], Path(sys.argv[2]).resolve(), float(sys.argv[3]) if sys.argv[3:] else 600)
    found.probe_answers = list(found.probe_answers.values())  # One number means one answer.
    print(found)
