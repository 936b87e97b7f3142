"""The export, from start to end: open, trace, lower, verify, describe."""

import time
from collections.abc import Callable
from pkgutil import resolve_name

from tokenmill.exporter import assets, tuning
from tokenmill.exporter.load.checkpoint import open_checkpoint
from tokenmill.exporter.load.context import reach_of
from tokenmill.exporter.quantize import sensitivity
from tokenmill.exporter.verify import reference
from tokenmill.exporter.verify.any_cpu import is_same_on_any_cpu
from tokenmill.exporter.verify.check import enforce_gate, verify
from tokenmill.exporter.verify.long_context import long_passage
from tokenmill.exporter.writer import Writer
from tokenmill.exports.messages import ChildJob, Progress
from tokenmill.memory_hints import return_free_memory
from tokenmill.store.layouts import LAYOUTS
from tokenmill.store.manifest import Manifest, StoredFile


def export(job: ChildJob, report: Callable[[Progress], None]) -> None:
    """Fills the job's folder. The manifest is written last, and only after the check has passed."""
    pinned, options = job.pinned, job.pinned.options
    precision, layout = options.precision, LAYOUTS[str(options.layout)]
    assert precision
    report(Progress(stage="Reading the checkpoint", fraction=0.05))
    checkpoint = open_checkpoint(pinned)
    reach = reach_of(checkpoint.config, options.max_context)

    report(Progress(stage="Tracing the model", fraction=0.15))
    graphs = resolve_name(layout.builder)(checkpoint, options, reach.context)
    writer = Writer(job, checkpoint, graphs, reach.context)

    report(Progress(stage="Running transformers for reference", fraction=0.4))
    quantized = precision in ("int8", "int4")
    with sensitivity.recording_inputs(checkpoint, wanted=precision == "int4") as inputs:
        texts = reference.passages(checkpoint, "tune", reach.context) if quantized else []
    plan = tuning.write_weights(
        writer, texts, inputs, lambda stage: report(Progress(stage=stage, fraction=0.5))
    )
    del inputs
    return_free_memory()

    report(Progress(stage="Checking against transformers", fraction=0.6))
    sample = reference.check_sample(checkpoint, reach)
    if quantized:
        long = long_passage(checkpoint, texts + sample, reach.context)
        report(Progress(stage="Choosing the precision of the cache", fraction=0.8))
        tuning.narrow_cache(writer, texts, long)
        sample += long
    del texts
    verification = verify(writer.open(), sample, precision, same_bits=not layout.portable)
    enforce_gate(verification, precision)
    any_cpu = verification.repeatable and is_same_on_any_cpu(writer.stored_graph())
    assets.write_tokenizer(checkpoint, job.folder)
    Manifest(
        created=int(time.time()),
        identity=pinned.identity,
        origin=pinned.origin,
        as_published=pinned.as_published,
        architecture=checkpoint.config.model_type,
        geometry=graphs.geometry,
        shape=None if graphs.geometry else writer.shape,
        generation=assets.generation_defaults(checkpoint),
        special_tokens=assets.special_tokens(checkpoint),
        response_template=getattr(checkpoint.tokenizer, "response_template", None),
        plan=plan,
        verification=verification.model_copy(update={"same_on_any_cpu": any_cpu}),
        signatures=writer.signatures(),
        files={path.name: StoredFile.of(path) for path in sorted(job.folder.iterdir())},
    ).write(job.folder)
