"""Finds the fastest weights and cache that keep a quantized export accurate, and leaves them written."""

from collections.abc import Callable, Mapping

from torch import Tensor

from tokenmill.errors import ExportError
from tokenmill.exporter.quantize import sensitivity
from tokenmill.exporter.verify.check import KL_GATES, measure
from tokenmill.exporter.verify.reference import Passage
from tokenmill.exporter.writer import Writer
from tokenmill.store.manifest import PrecisionPlan

_HEADROOM = 0.7  # Of the gate, so that a choice made on one text passes on another.
# An 8-bit cache may add this share to the KL of a 16-bit one, and this much more, which is mere noise.
_CACHE_SHARE, _CACHE_NOISE = 0.25, 5e-4


def write_weights(
    writer: Writer, texts: list[Passage], inputs: Mapping[str, Tensor], report: Callable[[str], None]
) -> PrecisionPlan:
    """`inputs` is what each linear layer was given on the texts. Only int4 needs it."""
    precision, checkpoint = writer.job.pinned.options.precision, writer.checkpoint
    only = sensitivity.int4_plan(checkpoint, texts, inputs) if precision == "int4" else PrecisionPlan()
    for plan in sensitivity.int8_plans(checkpoint, texts) if precision == "int8" else [only]:
        report(f"Writing {precision} weights{_describe(plan)}")
        writer.write(plan, inputs)
        if precision != "int8" or _mean_kl(writer, texts) < _HEADROOM * KL_GATES[precision]:
            return plan
    raise ExportError("The export does not match transformers, even with every matmul in float.")


def narrow_cache(writer: Writer, *samples: list[Passage]) -> None:
    """From 16 bits to 8, if that costs little on each of the samples."""
    gate = _HEADROOM * KL_GATES[str(writer.job.pinned.options.precision)]
    allowed = [
        (sample, _mean_kl(writer, sample) * (1 + _CACHE_SHARE) + _CACHE_NOISE) for sample in samples if sample
    ]
    writer.use_cache("int8")
    if not all(_mean_kl(writer, sample) < min(most, gate) for sample, most in allowed):
        writer.use_cache("int16")


def _mean_kl(writer: Writer, sample: list[Passage]) -> float:
    return measure(writer.open(), sample)["overall"].mean_kl


def _describe(plan: PrecisionPlan) -> str:
    if plan.in_float:
        return f", with {len(plan.in_float)} matmuls kept in float"
    return f", with {len(plan.in_int8)} matmuls kept at 8 bits" if plan.in_int8 else ""
