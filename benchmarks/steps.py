"""Times bare model steps and splits them by operator, beside the machine's memory bandwidth.

python -m benchmarks.steps FOLDER
"""

import json
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

from tokenmill.cache.driver import Driver
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import RunnerConfig, Span
from tokenmill.runtime.session import ort, share_one_pool
from tokenmill.store.spec import own_spec

STEPS = {
    "decode 1 row at 200": [Span(0, 200, [5], 1)],
    "verify 8 tokens at 200": [Span(0, 200, [5] * 8, 8)],
    "decode 16 rows at 300": [Span(row, 300, [5], 1) for row in range(16)],
    "prefill 256 at 0": [Span(0, 0, list(range(256)), 1)],
    "prefill 256 at 1280": [Span(0, 1280, list(range(256)), 1)],
}


def seconds(work, repeats=15):
    def once():
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return median(once() for _ in range(repeats))


def bandwidth(threads):
    arrays = [np.ones(2**26, np.int64) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        return sum(array.nbytes for array in arrays) / seconds(lambda: list(pool.map(np.max, arrays)), 5)


def opened(spec):
    return Driver(open_runner(spec.layout, RunnerConfig.of(spec, 16, 2048)))


def fill(driver, spans):
    """Computes what comes before the spans. Untouched memory would all be the one page of zeros."""
    for span in spans:
        for start in range(0, span.start, 256):
            driver.run([Span(span.row, start, list(range(min(256, span.start - start))), 0)])


def step_times(driver):
    times = {}
    for name, spans in STEPS.items():
        fill(driver, spans)
        times[name] = seconds(partial(driver.run, spans))
    return times


def by_operator(spec, spans):
    options = ort.SessionOptions()
    with tempfile.TemporaryDirectory() as folder, patch.object(ort, "SessionOptions", lambda: options):
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        driver = opened(spec)
        fill(driver, spans)
        for _ in range(6):
            driver.run(spans)
        events = json.loads(Path(driver.runner._session.end_profiling()).read_text())
    began = [event["ts"] for event in events if event["name"] == "model_run"][-5]
    totals = Counter()
    for event in (event for event in events if event["cat"] == "Node" and event["ts"] >= began):
        totals[event["args"]["op_name"]] += event["dur"] / 5000
    return ", ".join(f"{name} {ms:.1f}" for name, ms in totals.most_common(10))


def main():
    spec, threads = own_spec(Path(sys.argv[1])), share_one_pool(None)
    print(f"Memory reads at {bandwidth(threads) / 1e9:.0f} GB/s on {threads} threads.")
    times = step_times(opened(spec))
    for name, spans in STEPS.items():
        print(f"{name}: {1000 * times[name]:.1f} ms. While profiled, in ms: {by_operator(spec, spans)}")


if __name__ == "__main__":
    main()
