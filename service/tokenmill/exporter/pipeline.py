"""The export, from start to end: open, trace, lower, verify, describe."""

import time
from collections.abc import Callable, Iterable, Mapping
from pkgutil import resolve_name

import onnx
import onnx_ir as ir
from torch import Tensor

from tokenmill.cache.driver import Driver
from tokenmill.errors import ExportError
from tokenmill.exporter import assets
from tokenmill.exporter.load.checkpoint import Checkpoint, open_checkpoint
from tokenmill.exporter.load.context import reach_of
from tokenmill.exporter.passes.editor import Graphs
from tokenmill.exporter.passes.linear import Linears
from tokenmill.exporter.passes.old_opsets import TORCH_OPSET, downgrade
from tokenmill.exporter.quantize import sensitivity
from tokenmill.exporter.verify import reference
from tokenmill.exporter.verify.check import KL_GATES, ROWS, enforce_gate, measure, verify
from tokenmill.exports.messages import ChildJob, Progress
from tokenmill.memory_hints import forget_mapped_weights, return_free_memory
from tokenmill.runtime.layouts import open_runner
from tokenmill.runtime.runner import RunnerConfig
from tokenmill.store.layouts import LAYOUTS
from tokenmill.store.manifest import GRAPH, Manifest, PrecisionPlan, Signature, StoredFile

# Below the gate, so that a plan chosen on one text passes on another.
_TUNING_TARGET = 0.7 * KL_GATES["int8"]


def export(job: ChildJob, report: Callable[[Progress], None]) -> None:
    """Fills the job's folder. The manifest is written last, and only after the check has passed."""
    pinned, options = job.pinned, job.pinned.options
    precision, layout = options.precision, options.layout
    assert precision and layout
    report(Progress(stage="Reading the checkpoint", fraction=0.05))
    checkpoint = open_checkpoint(pinned)
    reach = reach_of(checkpoint.config, options.max_context)

    report(Progress(stage="Tracing the model", fraction=0.15))
    graphs: Graphs = resolve_name(LAYOUTS[layout].builder)(checkpoint, options, reach.context)

    report(Progress(stage="Running transformers for reference", fraction=0.45))
    with sensitivity.recording_inputs(checkpoint, wanted=precision == "int4") as inputs:
        tuning = reference.passages(checkpoint, "tune", reach.context) if "int" in precision else []
    plans: Iterable[PrecisionPlan] = [
        sensitivity.int4_plan(checkpoint, tuning, inputs) if inputs else PrecisionPlan()
    ]
    for plan in sensitivity.int8_plans(checkpoint, tuning) if precision == "int8" else plans:
        report(Progress(stage=f"Writing {precision} weights{_describe(plan)}", fraction=0.55))
        _write(job, checkpoint, graphs, plan, inputs)
        if precision != "int8" or measure(_open(job, graphs), tuning)["overall"].mean_kl < _TUNING_TARGET:
            break
        return_free_memory()
    else:
        raise ExportError("The export does not match transformers, even with every matmul in float.")
    del tuning, inputs
    return_free_memory()

    report(Progress(stage="Checking against transformers", fraction=0.7))
    sample = reference.check_sample(checkpoint, reach)
    verification = verify(_open(job, graphs), sample, precision, same_bits=not LAYOUTS[layout].portable)
    enforce_gate(verification, precision)
    assets.write_tokenizer(checkpoint, job.folder)
    Manifest(
        created=int(time.time()),
        identity=pinned.identity,
        origin=pinned.origin,
        as_published=pinned.as_published,
        architecture=checkpoint.config.model_type,
        geometry=graphs.geometry,
        generation=assets.generation_defaults(checkpoint),
        special_tokens=assets.special_tokens(checkpoint),
        response_template=getattr(checkpoint.tokenizer, "response_template", None),
        plan=plan,
        verification=verification,
        signatures={name: _signature(model) for name, model in graphs.files.items()},
        files={path.name: StoredFile.of(path) for path in sorted(job.folder.iterdir())},
    ).write(job.folder)


def _write(
    job: ChildJob, checkpoint: Checkpoint, graphs: Graphs, plan: PrecisionPlan, inputs: Mapping[str, Tensor]
) -> None:
    options = job.pinned.options
    forget_mapped_weights()
    for name, traced in graphs.files.items():
        model = traced.clone()
        Linears(model, checkpoint.projections, options, plan, inputs).lower()
        if options.opset and options.opset < TORCH_OPSET:
            downgrade(model, options.opset)
        # Aligned, so that ONNX Runtime can map the tensors that it does not repack.
        ir.save(
            model,
            job.folder / name,
            external_data=f"{name}.data",
            size_threshold_bytes=1024,
            alignment=4096,
            align_threshold=0,
        )
        if LAYOUTS[str(options.layout)].portable:
            onnx.checker.check_model(job.folder / name)
    return_free_memory()


def _open(job: ChildJob, graphs: Graphs) -> Driver:
    forget_mapped_weights()
    exact = job.pinned.options.precision == "fp32"
    config = RunnerConfig(
        job.folder / GRAPH, graphs.geometry.shape, ROWS, graphs.geometry.context, exact=exact
    )
    return Driver(open_runner(str(job.pinned.options.layout), config))


def _describe(plan: PrecisionPlan) -> str:
    if plan.in_float:
        return f", with {len(plan.in_float)} matmuls kept in float"
    if plan.in_int8:
        return f", with {len(plan.in_int8)} matmuls kept at 8 bits"
    if plan.precise_first_token:
        return f", with a more precise first token in {len(plan.precise_first_token)} matmuls"
    return ""


def _signature(model: ir.Model) -> Signature:
    def types(values: Iterable[ir.Value]) -> dict[str, str]:
        return {str(value.name): f"{value.dtype}{value.shape}".lower() for value in values}

    return Signature(inputs=types(model.graph.inputs), outputs=types(model.graph.outputs))
