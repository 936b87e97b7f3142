"""What a server spends outside the model, how long a long prefill stalls a stream, and what a start costs.

python -m benchmarks.overhead MODEL
"""

import asyncio
import random
import sys
import urllib.request
from statistics import median

from benchmarks.client import measure, send
from benchmarks.servers import metric_in, started
from benchmarks.workloads import SAMPLED, Workload, Workloads


def metric(url, name):
    with urllib.request.urlopen(f"{url}/metrics") as response:
        return metric_in(response.read().decode(), name)


def outside_the_model(url, workload):
    names = ("model_seconds_total", "model_steps_total")
    before = [metric(url, name) for name in names]
    timings = measure(url, workload)
    seconds, steps = (metric(url, name) - earlier for name, earlier in zip(names, before, strict=True))
    share = 1 - seconds / timings.seconds
    return f"{timings.throughput:.0f} tokens/s in {steps:.0f} steps, {share:.1%} outside the model"


async def stall(url, workloads):
    rng = random.Random(0)
    stream = Workload(1, [{"prompt": workloads.passage(rng, 40), "max_tokens": 500, **SAMPLED}])
    streaming = asyncio.create_task(send(url, stream))
    await asyncio.sleep(1)
    await send(url, Workload(1, [{"prompt": workloads.passage(rng, 4000), "max_tokens": 1, **SAMPLED}]))
    gaps = (await streaming).between_tokens
    usual = median(gaps[:50])
    return f"a step takes {1000 * usual:.1f} ms, and at most {max(gaps) / usual:.1f} times that"


def main():
    model = sys.argv[1]
    workloads = Workloads(model)
    with started("tokenmill", model):
        pass  # Exports, if need be.
    with started("tokenmill", model) as server:
        print(f"Ready in {server.seconds_to_ready:.1f} s, with {server.megabytes('VmRSS'):.0f} MB")
        for seed in range(3):
            print("chat:", outside_the_model(server.url, workloads.make("chat", seed)))
        print("single:", outside_the_model(server.url, workloads.make("single", 0)))
        print("stall:", asyncio.run(stall(server.url, workloads)))


if __name__ == "__main__":
    main()
