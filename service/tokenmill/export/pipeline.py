"""The export, from start to end: open, trace, clean up, lower, verify, describe."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path

import onnx_ir as ir

from tokenmill.export import assets, reference, sensitivity
from tokenmill.export.attention import lower_attention
from tokenmill.export.checkpoint import Checkpoint, open_checkpoint
from tokenmill.export.cleanup import clean_up
from tokenmill.export.context import reach_of
from tokenmill.export.linear import lower_linears
from tokenmill.export.trace import trace
from tokenmill.export.verify import INT8_KL_GATE, ROWS, measure, verify
from tokenmill.runtime.decoder import Decoder
from tokenmill.runtime.packed import PackedDecoder, packed_limits
from tokenmill.store.job import ExportJob, Progress
from tokenmill.store.manifest import GRAPH, WEIGHTS, Geometry, Manifest, PrecisionPlan, Signature, StoredFile

# Below the gate, so that a plan chosen on one text passes on another.
_TUNING_TARGET = 0.7 * INT8_KL_GATE


def export(job: ExportJob, report: Callable[[Progress], None]) -> None:
    """Fills the job's folder. The manifest is written last, and only after the check has passed."""
    precision = job.identity.precision
    report(Progress(stage="Reading the checkpoint", fraction=0.0))
    checkpoint = open_checkpoint(job.source.fetch())
    reach = reach_of(checkpoint.config)

    report(Progress(stage="Tracing the model", fraction=0.1))
    traced = trace(checkpoint, reach.context)
    report(Progress(stage="Cleaning up the graph", fraction=0.35))
    clean_up(traced)
    geometry = lower_attention(traced, reach.context)

    report(Progress(stage="Running transformers for reference", fraction=0.45))
    sample = reference.passages(checkpoint, "check", reach.context)
    if reach.window:
        sample.append(reference.past_window(checkpoint, sample, reach.window, reach.context))
    tuning = reference.passages(checkpoint, "tune", reach.context) if precision == "int8" else []

    for plan in sensitivity.plans(checkpoint, tuning):
        report(Progress(stage=f"Writing {precision} weights{_describe(plan)}", fraction=0.65))
        decoder = None  # Lets go of the last attempt's weights.
        decoder = _build(job, checkpoint, traced, geometry, plan)
        if not tuning or measure(decoder, tuning)["overall"].mean_kl < _TUNING_TARGET:
            break
    assert decoder is not None

    report(Progress(stage="Checking against transformers", fraction=0.85))
    verification = verify(decoder, sample, precision)
    assets.write_tokenizer(checkpoint, job.folder)
    Manifest(
        created=int(time.time()),
        identity=job.identity,
        origin=job.source.origin,
        architecture=checkpoint.config.model_type,
        geometry=geometry,
        generation=assets.generation_defaults(checkpoint),
        special_tokens=assets.special_tokens(checkpoint),
        response_template=getattr(checkpoint.tokenizer, "response_template", None),
        plan=plan,
        verification=verification,
        signature=Signature(inputs=_types(traced.graph.inputs), outputs=_types(traced.graph.outputs)),
        files={path.name: StoredFile.of(path) for path in sorted(job.folder.iterdir())},
    ).write(job.folder)


def _build(
    job: ExportJob, checkpoint: Checkpoint, traced: ir.Model, geometry: Geometry, plan: PrecisionPlan
) -> Decoder:
    model = traced.clone()
    lower_linears(model, checkpoint.projections, job.identity.precision, plan)
    graph: Path = job.folder / GRAPH
    # Aligned, so that ONNX Runtime can map the tensors that it does not repack.
    ir.save(model, graph, external_data=WEIGHTS, size_threshold_bytes=1024, alignment=4096, align_threshold=0)
    return PackedDecoder(graph, geometry, packed_limits(geometry, ROWS, repeatable=False))


def _describe(plan: PrecisionPlan) -> str:
    if plan.in_float:
        return f", with {len(plan.in_float)} matmuls kept in float"
    if plan.precise_first_token:
        return f", with a more precise first token in {len(plan.precise_first_token)} matmuls"
    return ""


def _types(values: Iterable[ir.Value]) -> dict[str, str]:
    return {str(value.name): f"{value.dtype}{value.shape}".lower() for value in values}
