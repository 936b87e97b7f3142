"""Runs workloads against several servers in turn, round after round, and prints a table of medians.

python -m benchmarks.compare MODEL [--server "tokenmill --no-speculation" ...] [--workload chat ...]
"""

import argparse
import json
import re
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.client import measure
from benchmarks.servers import command_for, started
from benchmarks.workloads import SAMPLED, Workload, Workloads

SERVERS = ["tokenmill", "llama-q8_0", "openvino"]
WORKLOADS = ["chat", "single", "fresh", "long", "shared", "edit", "deep", "turns"]
_WARM_UP = Workload(2, [{"prompt": f"{n} is a number. " * 10, "max_tokens": 8, **SAMPLED} for n in range(2)])


def compare(model, servers, names, rounds):
    workloads, rows = Workloads(model), []
    for server in servers:
        command_for(server, model)  # Builds and converts, before anything is timed.
    for name in names:
        runs, clients = defaultdict(list), workloads.make(name, 0).clients
        with ExitStack() as stack:  # Fresh servers for each workload, so that peak memory is its own.
            running = {
                s: stack.enter_context(started(s, model, *_best_flags(s, name, clients))) for s in servers
            }
            for server in running.values():
                measure(server.url, _WARM_UP)
            for seed in range(rounds):
                for server in servers:
                    runs[server].append(measure(running[server].url, workloads.make(name, seed)))
            for server in servers:
                rows.append(
                    {"model": model, "workload": name, "server": _label(server), **_summary(runs[server])}
                )
                rows[-1]["peak_mb"] = round(running[server].megabytes("VmHWM"))
                print("| " + " | ".join(str(value) for value in rows[-1].values()) + " |", flush=True)
    return rows


def _label(server):
    return re.sub(r"=\S+", "", server, count=1)


def _best_flags(server, workload, clients):
    if server.startswith(("tokenmill", "openvino")):
        return []
    slots = ["-np", "1", "-c", "8192"] if clients == 1 else ["-np", "16", "-c", "32768"]
    if server.startswith("ik-"):
        return [*slots, "-rtr"]
    return [*slots, "--spec-default"] if workload == "edit" else slots


def _summary(runs):
    gaps = [gap for run in runs for gap in run.between_tokens] or [0]
    return {
        "tokens_per_second": float(f"{median(run.throughput for run in runs):.3g}"),
        "rounds": [float(f"{run.throughput:.3g}") for run in runs],
        "first_token_ms": round(1000 * median(wait for run in runs for wait in run.first_token)),
        "gap_median_ms": round(1000 * float(np.median(gaps)), 1),
        "gap_p99_ms": round(1000 * float(np.percentile(gaps, 99))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--server", action="append")
    parser.add_argument("--workload", action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--save", type=Path, help="A JSON file of results, whose matching rows are replaced.")
    given = parser.parse_args()
    rows = compare(given.model, given.server or SERVERS, given.workload or WORKLOADS, given.rounds)
    if given.save:
        earlier = json.loads(given.save.read_text()) if given.save.exists() else []
        latest = {(row["model"], row["workload"], row["server"]): row for row in earlier + rows}
        given.save.write_text("[\n" + ",\n".join(map(json.dumps, latest.values())) + "\n]\n")


if __name__ == "__main__":
    main()
