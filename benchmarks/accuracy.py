"""Late KL from fp32 for every server's weights, on the same windows: positions 256 to 510 of 512.

python -m benchmarks.accuracy MODEL [llama-q8_0 | llama-q4_0 | openvino | an exported folder]...
"""

import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, TokenizersBackend

from benchmarks import servers
from benchmarks.workloads import Workloads
from tokenmill.cache.driver import Driver
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import RunnerConfig, Span
from tokenmill.store.spec import own_spec

WINDOWS, LATE = 6, slice(256, 511)
OPENVINO_LOGITS = """
import sys, numpy, torch
from optimum.intel import OVModelForCausalLM
model = OVModelForCausalLM.from_pretrained(sys.argv[1])
ids = torch.tensor(numpy.load(sys.argv[2]))[:, None]
logits = [model(input_ids=row, attention_mask=torch.ones_like(row)).logits[0].numpy() for row in ids]
numpy.save(sys.argv[2], logits)
"""


def llama_kl(model, kind, text, folder):
    """By llama.cpp's own tool, against its own fp32 run."""
    (folder / "text").write_text(text, encoding="utf-8")
    tool = [
        servers.llama_program("llama-perplexity"),
        "-f",
        folder / "text",
        "-c",
        512,
        "--chunks",
        WINDOWS,
        "--no-escape",
    ]
    tool += ["-t", servers.THREADS, "--kl-divergence-base", folder / "base"]
    if not (folder / "base").exists():
        servers.run(*tool, "-m", servers.gguf(model, "f32"), capture_output=True)
    result = servers.run(
        *tool, "-m", servers.gguf(model, kind), "--kl-divergence", capture_output=True, text=True
    )
    return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", result.stdout + result.stderr)[1]), servers.gguf(
        model, kind
    ).stat().st_size


def logits_of(model, subject, windows, folder):
    if subject == "openvino":
        np.save(folder / "ids.npy", windows)
        converted = servers.openvino_model(model)
        servers.run(
            servers.openvino_program("python"),
            "-c",
            OPENVINO_LOGITS,
            converted,
            folder / "ids.npy",
            capture_output=True,
        )
        return np.load(folder / "ids.npy")[:, LATE], (converted / "openvino_model.bin").stat().st_size
    spec = own_spec(Path(subject))
    runner = Driver(open_runner(spec.layout, RunnerConfig.of(spec, 1, 512)))
    return np.array(
        [runner.run([Span(0, 0, window, 256)])[:255].copy() for window in windows.tolist()]
    ), spec.size


def main():
    model, *subjects = sys.argv[1:]
    tokenizer = TokenizersBackend.from_pretrained(model)
    text = "\n".join(
        tokenizer.decode(tokens[5000 : 5000 + 256 * WINDOWS + 20]) for tokens in Workloads(model).texts
    )
    windows = np.array(tokenizer.encode(text)[: 512 * WINDOWS]).reshape(WINDOWS, 512)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        expected = torch.cat(
            [exact(torch.tensor(row[None])).logits[:, LATE].log_softmax(-1) for row in windows]
        )
        del exact
        for subject in subjects:
            if subject.startswith("llama-"):
                kl, size = llama_kl(model, subject.removeprefix("llama-"), text, Path(folder))
            else:
                logits, size = logits_of(model, subject, windows, Path(folder))
                kl = (expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))).sum(-1).mean()
            print(f"| {subject} | {kl:.4f} | {size / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
