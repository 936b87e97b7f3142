"""Times bare model steps and splits them by operator, beside what the machine can do.

python -m benchmarks.steps FOLDER
"""

import gc
import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from tokenmill.cache.driver import Driver
from tokenmill.runtime.backends.paged import KernelRunner
from tokenmill.runtime.runner import RunnerConfig, Span
from tokenmill.runtime.session import use_threads
from tokenmill.store.spec import own_spec

CHUNK = list(range(256))
STEPS = {
    "One row, at 200 tokens": [Span(0, 200, [5], 1)],
    "The same with 7 draft tokens": [Span(0, 200, [5] * 8, 8)],
    "16 rows, at 300": [Span(row, 300, [5], 1) for row in range(16)],
    "Prefill of 256, at 0": [Span(0, 0, CHUNK, 1)],
    "Prefill of 256, at 1,280": [Span(0, 1280, CHUNK, 1)],
    "Prefill of 256, at 5,888": [Span(0, 5888, CHUNK, 1)],
    "One row, at 6,000": [Span(0, 6000, [5], 1)],
}
REPEATS = 15


def seconds(work, repeats=REPEATS):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return median(once() for _ in range(repeats))


def bandwidth(threads):
    arrays = [np.ones(2**26, np.int64) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return sum(array.nbytes for array in arrays) / seconds(lambda: list(pool.map(np.max, arrays)), 5)


def step_times(spec, profile=None):
    """The seconds of each step, and the number of the run that it ended with."""
    driver = Driver(KernelRunner(RunnerConfig.of(spec, 16, 8192), profile))
    filled, runs, found = Counter(), 0, {}
    for name, spans in STEPS.items():
        for span in spans:  # Untouched memory would all be the one page of zeros.
            first = filled[span.row] if filled[span.row] <= span.start else 0
            for start in range(first, span.start, len(CHUNK)):
                driver.run([Span(span.row, start, CHUNK[: span.start - start], 0)])
                runs += 1
            filled[span.row] = span.start
        runs += REPEATS
        found[name] = seconds(partial(driver.run, spans)), runs
    return found


def by_operator(spec):
    with tempfile.TemporaryDirectory() as folder:
        steps = step_times(spec, Path(folder, "profile"))
        gc.collect()  # The session writes its profile when it closes.
        events = json.loads(next(Path(folder).iterdir()).read_text())
    runs = [event for event in events if event["name"] == "model_run"]
    totals = {name: Counter() for name in steps}
    for name, (_, end) in steps.items():
        began, ended = runs[end - REPEATS]["ts"], runs[end - 1]["ts"] + runs[end - 1]["dur"]
        for event in (event for event in events if event["cat"] == "Node" and began <= event["ts"] <= ended):
            totals[name][event["args"]["op_name"]] += event["dur"] / 1000 / REPEATS
    return totals


def main():
    spec, threads = own_spec(Path(sys.argv[1])), use_threads(None)
    print(f"Memory reads at {bandwidth(threads) / 1e9:.0f} GB/s on {threads} threads.")
    times, totals = step_times(spec), by_operator(spec)
    for name, (step, _) in times.items():
        parts = ", ".join(f"{operator} {ms:.1f}" for operator, ms in totals[name].most_common(3))
        print(f"{name}: {1000 * step:.2f} ms. While profiled: {parts}")


if __name__ == "__main__":
    main()
