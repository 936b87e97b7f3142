"""Looks for cliffs: 1 to 64 clients, and prompts of 16 to 7,000 tokens, on text that no tuning has seen.

python -m benchmarks.sweep MODEL
"""

import inspect
import logging.handlers
import pydoc
import random
import sys
import zipfile

from benchmarks.client import measure
from benchmarks.servers import started
from benchmarks.workloads import GREEDY, SAMPLED, Workload, Workloads

MODES = {
    "greedy": GREEDY,
    "seeded": {**SAMPLED, "seed": 1},
    "unseeded": SAMPLED,
    "no top-k": {"temperature": 1},
}


def main():
    workloads, rng = Workloads(sys.argv[1]), random.Random(0)
    workloads.texts = [
        workloads.encode("\n".join(map(inspect.getsource, (logging, logging.handlers, pydoc, zipfile))))
    ]

    def bodies(count, prompt, options):
        return [
            {"prompt": workloads.passage(rng, prompt), "max_tokens": 32, "ignore_eos": True, **options}
            for _ in range(count)
        ]

    with started("tokenmill", sys.argv[1]) as server:
        print("| clients |", " | ".join(MODES), "|")
        for clients in (1, 2, 4, 8, 16, 32, 64):
            runs = [
                measure(server.url, Workload(clients, bodies(max(clients, 4), 32, mode)))
                for mode in MODES.values()
            ]
            print(f"| {clients} |", " | ".join(f"{run.throughput:.0f}" for run in runs), "|", flush=True)
        print("| prompt tokens | prefill, tokens/s | decode, tokens/s |")
        for prompt in (16, 64, 256, 1000, 3000, 7000):
            run = measure(server.url, Workload(1, bodies(1, prompt, MODES["no top-k"])))
            first = run.first_token[0]
            print(f"| {prompt} | {prompt / first:.0f} | {31 / (run.seconds - first):.0f} |", flush=True)


if __name__ == "__main__":
    main()
