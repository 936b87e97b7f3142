"""One greedy stream on onnxruntime-genai's own export: its generation loop, then Tokenmill's, in turn.

python -m benchmarks.genai MODEL
"""

import random
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import servers
from benchmarks.workloads import Workloads
from tokenmill.local import LocalModel

TOKENS = 128


def main():
    import onnxruntime_genai as genai  # After Tokenmill, which turns ONNX Runtime's telemetry off.

    model, workloads = sys.argv[1], Workloads(sys.argv[1])
    folder = servers.WORK / f"{Path(model).name}-genai"
    if not (folder / "genai_config.json").exists():
        options = [
            "-p",
            "int4",
            "-e",
            "cpu",
            "-c",
            servers.WORK / "genai-cache",
            "--extra_options",
            "hf_token=false",
        ]
        servers.run(
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-i",
            servers.checkpoint(model),
            "-o",
            folder,
            *options,
            capture_output=True,
        )
    theirs = genai.Model(str(folder))

    def run_theirs(prompt):
        options = genai.GeneratorParams(theirs)
        options.set_search_options(
            do_sample=False, min_length=len(prompt) + TOKENS, max_length=len(prompt) + TOKENS
        )
        generator = genai.Generator(theirs, options)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()

    with LocalModel(folder) as ours, LocalModel(folder, speculation=False) as plain:
        options = {"temperature": 0, "max_tokens": TOKENS, "ignore_eos": True}
        runs = {
            "onnxruntime-genai": run_theirs,
            "tokenmill": lambda prompt: ours.complete(prompt, **options),
            "tokenmill --no-speculation": lambda prompt: plain.complete(prompt, **options),
        }
        rates = {name: [] for name in runs}
        for seed in range(5):
            prompt = workloads.encode(workloads.passage(random.Random(seed), 140))
            for name, run in runs.items():
                began = time.perf_counter()
                run(prompt)
                rates[name].append(TOKENS / (time.perf_counter() - began))
    print({name: round(median(found)) for name, found in rates.items()})


if __name__ == "__main__":
    main()
