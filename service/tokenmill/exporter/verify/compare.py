"""`tokenmill verify`: measures any ONNX decoder against a checkpoint, and says where they part."""

from collections.abc import Callable

import torch
from transformers import DynamicCache

from tokenmill.cache.driver import Driver
from tokenmill.errors import ExportError
from tokenmill.exporter.load.checkpoint import Checkpoint, open_checkpoint
from tokenmill.exporter.load.context import reach_of
from tokenmill.exporter.verify import reference
from tokenmill.exporter.verify.check import ROWS, enforce_gate, verify
from tokenmill.exports.messages import ChildJob, Progress
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import RunnerConfig, Span
from tokenmill.store.foreign import foreign_spec
from tokenmill.store.layouts import traits_of
from tokenmill.store.manifest import is_model_folder
from tokenmill.store.spec import own_spec

# The error, relative to its size, at which a layer's cache counts as wrong and not as rounded.
_DIVERGENCE = {"fp32": 1e-4, "fp16": 0.02, "int8": 0.15, "int4": 0.6}


def compare(job: ChildJob, report: Callable[[Progress], None]) -> None:
    spec = own_spec(job.folder) if is_model_folder(job.folder) else foreign_spec(job.folder, job.graph)
    report(Progress(stage="Reading the checkpoint", fraction=0.05))
    checkpoint = open_checkpoint(job.pinned)
    if (vocabulary := checkpoint.config.vocab_size) != spec.shape.vocabulary:
        raise ExportError(f"The checkpoint has {vocabulary} tokens, and the graph {spec.shape.vocabulary}.")
    reach = reach_of(checkpoint.config, spec.shape.context)
    runner = Driver(open_runner(spec.layout, RunnerConfig.of(spec, ROWS, reach.context)))

    report(Progress(stage="Checking against transformers", fraction=0.3))
    sample = reference.check_sample(checkpoint, reach)
    verification = verify(runner, sample, spec.precision, same_bits=not traits_of(spec.layout).portable)
    cache = _first_divergence(checkpoint, runner, sample[0].tokens[:48], _DIVERGENCE[spec.precision])
    report(Progress(stage="Done", fraction=1, report=f"{verification.table()}\n{cache}"))
    enforce_gate(verification, spec.precision)


@torch.no_grad()
def _first_divergence(checkpoint: Checkpoint, runner: Driver, tokens: list[int], limit: float) -> str:
    cache = DynamicCache()  # With no config, it keeps what has left a sliding window.
    checkpoint.model(torch.tensor([tokens]), cache=cache, use_cache=True, logits_to_keep=1)
    expected = [tensor[0] for keys, values, *_ in cache for tensor in (keys, values)]
    runner.run([Span(0, 0, tokens, 0)])
    found = runner.read(0, len(tokens))
    if [tensor.shape for tensor in expected] != [array.shape for array in found]:
        return "The caches differ in shape."
    for index, (tensor, array) in enumerate(zip(expected, found, strict=True)):
        if not (error := ((torch.tensor(array) - tensor).norm() / tensor.norm()).item()) <= limit:
            part = "values" if index % 2 else "keys"
            return f"The cache first diverges in layer {index // 2}: its {part} are off by {error:.2%}."
    return f"No layer's cache is off by more than {limit:.2%}."
