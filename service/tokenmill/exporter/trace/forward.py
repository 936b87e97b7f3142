"""Traces transformers' own forward pass, for any architecture and any layout.

Three things are swapped while it runs:

- Attention, through transformers' attention interface, for the layout's own. It will own the cache.
- Linear layers, for placeholders, so that no weight is read.
- Rotary angles, for lookups in tables. ONNX Runtime's Sin and Cos vary in the last bit with shape.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tokenmill.errors import ExportError
from tokenmill.exporter.load.checkpoint import Checkpoint
from tokenmill.exporter.passes.editor import PLACEHOLDER
from tokenmill.exporter.passes.old_opsets import TORCH_OPSET
from tokenmill.exporter.trace.experts import is_experts, traced_experts
from tokenmill.exporter.trace.placeholders import linear
from tokenmill.exporter.trace.simplify import simplify

# Attention features that no layout has, and that would otherwise be silently left out.
_UNSUPPORTED = {"alibi": "ALiBi", "position_bias": "a position bias"}


@dataclass(frozen=True)
class Attending:
    """One layer's attention. The tensors are `[batch, heads, tokens, head_size]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: int  # 0 for none.
    softcap: float  # 0 for none.
    sinks: Tensor | None  # A score for each head.


class Step(nn.Module):
    """A layout's forward pass around the model."""

    takes_sinks = False
    experts = staticmethod(traced_experts)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def attend(self, layer: Attending) -> Tensor:
        """`[batch, tokens, heads, head_size]`."""
        raise NotImplementedError

    def attending(self, attend: Callable[[Attending], Tensor]) -> AbstractContextManager[object]:
        """For an attention that needs the forward pass's own inputs."""
        return patch.object(self, "attend", attend)


@dataclass(frozen=True)
class Signature:
    example: tuple[Any, ...]
    dynamic_shapes: Any
    inputs: Sequence[str]
    outputs: Sequence[str]


def trace(
    checkpoint: Checkpoint, step: Step, signature: Signature, context: int, opset: int | None
) -> ir.Model:
    export = partial(
        torch.onnx.export,
        step.eval(),
        signature.example,
        dynamo=True,
        dynamic_shapes=signature.dynamic_shapes,
        input_names=signature.inputs or None,
        output_names=signature.outputs or None,
        opset_version=max(opset or 0, TORCH_OPSET),
        optimize=False,
        verbose=False,
    )
    with swapped(checkpoint, step, context):
        try:
            program = export()
        except torch.onnx.OnnxExporterError as error:
            cause = error.__cause__ or error
            reason = str(cause).strip().partition("\n")[0][:200].rstrip(".")
            report = "" if isinstance(cause, ExportError) else f" torch's report is in {_report(export)}"
            raise ExportError(
                f"A {checkpoint.config.model_type!r} model cannot be traced: {reason}.{report}"
            ) from error
    assert program is not None
    simplify(program.model)
    return program.model


def _report(export: Callable[..., object]) -> str:
    """A second run, because asking for the report slows every trace."""
    folder = tempfile.mkdtemp(prefix="tokenmill-report-")
    with suppress(torch.onnx.OnnxExporterError):
        export(report=True, artifacts_dir=folder)
    return folder


@contextmanager
def swapped(checkpoint: Checkpoint, step: Step, context: int) -> Iterator[None]:
    model = checkpoint.model
    AttentionInterface.register(PLACEHOLDER, partial(_attention, step))
    with ExitStack() as stack:
        model.set_attn_implementation(PLACEHOLDER)
        stack.callback(model.set_attn_implementation, "eager")
        if checkpoint.config._attn_implementation != PLACEHOLDER:
            raise ExportError(
                "This architecture is not supported: it bypasses transformers' attention interface."
            )
        for name, module in model.named_modules():
            forward: Callable[..., Any]
            if name in checkpoint.projections:
                forward = partial(linear, name, len(checkpoint.projections[name].weight))
            elif is_experts(module):
                forward = partial(step.experts, name, module)
            elif type(module).__name__.endswith("RotaryEmbedding"):
                forward = _tabulate(module, context)
            else:
                continue
            stack.enter_context(patch.object(module, "forward", forward))
        yield


def _attention(
    step: Step,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option, feature in _UNSUPPORTED.items():
        if options.get(option) is not None:
            raise ExportError(f"its attention uses {feature}")
    if s_aux is not None and not step.takes_sinks:
        raise ExportError("its attention uses attention sinks")
    if attention_mask is not None:
        raise ExportError("its attention uses a mask of its own")
    if value.shape[-1] != query.shape[-1]:
        raise ExportError("its keys and values differ in size")
    scale = float(query.shape[-1] ** -0.5 if scaling is None else scaling)
    return step.attend(
        Attending(query, key, value, scale, sliding_window or 0, float(softcap or 0), s_aux)
    ), None


def _tabulate(rotary: Any, context: int) -> Callable[..., tuple[Tensor, ...]]:
    """Has the model's own rotary module compute every position once, per kind of layer."""
    kinds = list(rotary.rope_type) if isinstance(getattr(rotary, "rope_type", None), dict) else [None]
    everywhere = (torch.zeros(1), torch.arange(context)[None])
    tables = {kind: [table[0] for table in rotary(*everywhere, *([kind] if kind else []))] for kind in kinds}

    def look_up(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, ...]:
        return tuple(nn.functional.embedding(position_ids, table) for table in tables[layer_type])

    return look_up
