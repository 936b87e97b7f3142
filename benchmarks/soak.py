"""Mixed traffic at ten times a server's capacity, on loopback, with an export and a reload in the middle.

MODEL is served. CHECKPOINT, a small local folder, is exported, loaded, unloaded and loaded again.
A machine's speed drifts, so the overload comes in stretches, and the peak is measured between them.
"""

import argparse
import asyncio
import json
import os
import random
import secrets
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np
import uvloop

from benchmarks.servers import metric_in, started

BATCH, QUEUE = 16, 16
ADMIN_KEY = secrets.token_hex()
POLITE_CLIENTS = BATCH + QUEUE // 2  # No row is ever idle, and nobody is refused.
RUDE_CLIENTS = 10 * BATCH
MANNERS = {"plain": 12, "stream": 12, "hang-up": 3, "slow": 3, "malformed": 3, "probe": 1}
PROBE = {"prompt": "The probe says", "seed": 7, "temperature": 1, "max_tokens": 12, "logprobs": 0}
MALFORMED = [
    b"{",
    b"[]",
    b'{"prompt": 5}',
    b'{"prompt": "a", "top_p": NaN}',
    b"[" * 999,
    b'{"prompt": "\\ud800"}',
]
WORDS = "a mill turns slowly while the river runs past seven old houses and one new bridge".split()  # noqa: SIM905


@dataclass
class Rates:
    """A second, over one stretch."""

    tokens: float
    requests: float  # That the clients sent.


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    probe_answers: Counter = field(default_factory=Counter)
    health_seconds: list = field(default_factory=list)
    megabytes: list = field(default_factory=list)
    peaks: list = field(default_factory=list)
    overloads: list = field(default_factory=list)
    export: str = ""
    left_running: float = 0

    def __str__(self):
        peak, load = mean_of(self.peaks), mean_of(self.overloads)
        return f"""\
Offered      {load.requests:.0f} requests/s, {load.requests / peak.requests:.1f} times capacity
Outcomes     {dict(self.outcomes)}
Throughput   {load.tokens:.0f} tokens/s, {load.tokens / peak.tokens:.1%} of the peak of {peak.tokens:.0f}
  stretches  {[round(rates.tokens) for rates in self.overloads]}
  peaks      {[round(rates.tokens) for rates in self.peaks]}
/health      {1000 * np.percentile(self.health_seconds, 99):.0f} ms at the 99th percentile
Memory       {[round(part.mean()) for part in np.array_split(self.megabytes, 5)]} MB, by fifths
Probe        {len(self.probe_answers)} distinct of {self.probe_answers.total()} answers
Export       {self.export}
Left behind  {self.left_running:g} in rows, queue and cache"""


def mean_of(stretches):
    return Rates(*np.mean([(rates.tokens, rates.requests) for rates in stretches], axis=0))


class Soak:
    def __init__(self, session, server, checkpoint, times):
        self.session, self.server, self.checkpoint, self.times = session, server, checkpoint, times
        self.report, self.rng = Report(), random.Random(0)
        self.sent, self.next_arrival, self.overloaded = 0, 0, False

    async def run(self, seconds, stretches):
        report, length = self.report, seconds / stretches
        async with asyncio.TaskGroup() as self.tasks:
            report.peaks.append(await self.peak(length / 2))
            administering = self.tasks.create_task(self.administer())
            for _ in range(stretches):
                report.overloads.append(await self.overload(length))
                if administering.done():  # An export would lower the peak.
                    report.peaks.append(await self.peak(length / 2))
        await asyncio.sleep(1)
        report.left_running = await self.metric(
            "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        )
        return report

    async def peak(self, seconds):
        return await self.stretch(seconds, [self.polite_client] * POLITE_CLIENTS)

    async def overload(self, seconds):
        self.next_arrival, self.overloaded = time.monotonic(), True
        rates = await self.stretch(seconds, [self.watch, *[self.rude_client] * RUDE_CLIENTS])
        self.overloaded = False
        return rates

    async def stretch(self, seconds, clients):
        """Counts once the requests of the stretch before have left."""
        settling = min(3, seconds / 2)
        end = time.monotonic() + settling + seconds
        for client in clients:
            self.tasks.create_task(client(end))
        await asyncio.sleep(settling)
        tokens, sent, began = await self.metric("generation_tokens_total"), self.sent, time.monotonic()
        await asyncio.sleep(end - began)
        tokens, sent = await self.metric("generation_tokens_total") - tokens, self.sent - sent
        elapsed = time.monotonic() - began
        return Rates(tokens / elapsed, sent / elapsed)

    async def polite_client(self, end):
        while time.monotonic() < end:
            if await self.request(self.rng.choice(["plain", "stream"])) != "answered":
                await asyncio.sleep(0.2)

    async def rude_client(self, end):
        """Takes the next of the random arrivals, which no refusal slows."""
        rate = self.times * mean_of(self.report.peaks).requests
        while time.monotonic() < end and self.next_arrival < end:
            self.next_arrival += self.rng.expovariate(rate)
            await asyncio.sleep(self.next_arrival - time.monotonic())
            await self.request(*self.rng.choices(list(MANNERS), list(MANNERS.values())))

    async def request(self, manner):
        self.sent += 1
        outcome = await self.outcome_of(manner)
        self.report.outcomes[outcome] += 1
        return outcome

    async def outcome_of(self, manner):
        async with self.session.post("/v1/completions", data=self.body(manner)) as response:
            if not response.ok:
                return f"{response.status} {(await response.json())['error']['type']}"
            if manner == "hang-up":
                response.close()
                return "hung up"
            await asyncio.sleep(2 if manner == "slow" else 0)
            content = await response.read()
        if manner == "probe":
            self.report.probe_answers[json.dumps(json.loads(content)["choices"])] += 1
        elif b'"finish_reason":"length"' not in content or b'{"error":' in content:
            return "broken"
        return "answered"

    def body(self, manner):
        if manner == "malformed":
            return self.rng.choice(MALFORMED)
        prompt = " ".join(self.rng.choices(WORDS, k=self.rng.randint(10, 100)))
        options = {"max_tokens": self.rng.randint(16, 64), "ignore_eos": True, "stream": manner != "plain"}
        return json.dumps(PROBE if manner == "probe" else {"prompt": prompt, **options}).encode()

    async def watch(self, end):
        while (began := time.monotonic()) < end:
            await self.call("GET", "/health")
            self.report.health_seconds.append(time.monotonic() - began)
            self.report.megabytes.append(self.server.megabytes("VmRSS"))
            await asyncio.sleep(0.25)

    async def administer(self):
        job = await self.call(
            "POST", "/v1/exports", json={"model": self.checkpoint.name, "name": "side", "load": True}
        )
        while job["status"] in ("queued", "running"):
            await asyncio.sleep(0.5)
            job = await self.call("GET", f"/v1/exports/{job['id']}")
        for action in ("unload", "load"):
            await self.call("POST", f"/v1/models/side/{action}")
        self.report.export = (
            f"{job['status']} and reloaded, {'during' if self.overloaded else 'after'} the load"
        )

    async def call(self, method, path, **options):
        options["headers"] = {"x-api-key": ADMIN_KEY}
        async with self.session.request(method, path, raise_for_status=True, **options) as response:
            return await response.json()

    async def metric(self, *names):
        async with self.session.get("/metrics") as response:
            return metric_in(await response.text(), *names)


def soak(model, checkpoint, seconds, stretches, times=10, apart=False):
    async def run(server):
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session:
            return await Soak(session, server, checkpoint, times).run(seconds, stretches)

    *others, last = sorted(os.sched_getaffinity(0))
    if apart:
        os.sched_setaffinity(0, others)  # The server inherits it.
    with tempfile.TemporaryDirectory() as store:
        limits = ["--max-batch", BATCH, "--max-queue", QUEUE]
        folders = ["--models-dir", store, "--checkpoint-root", checkpoint.parent]
        with started("tokenmill", model, *limits, *folders, "--admin-key", ADMIN_KEY) as server:
            if apart:
                os.sched_setaffinity(0, [last])
            return uvloop.run(run(server))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", type=lambda path: Path(path).resolve())
    parser.add_argument("--seconds", type=float, default=600, help="of overload, in all")
    parser.add_argument("--stretches", type=int, default=20)
    parser.add_argument("--times", type=float, default=10, help="capacity. With inf, no client ever pauses.")
    parser.add_argument("--apart", action="store_true", help="keep the clients off the server's CPUs")
    print(soak(**vars(parser.parse_args())))
