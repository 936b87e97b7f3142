"""Traces transformers' own forward pass, for any architecture, over packed tokens `[1, tokens]`.

Three things are recorded as placeholders, for the later passes to lower:

- `Attention(q, k, v)`, through transformers' attention interface. It will own the cache.
- `Linear(x)`, which names its layers. Their weights never enter the trace.
- Rotary angles, as lookups in tables. ONNX Runtime's Sin and Cos vary in the last bit with shape.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from tokenmill.errors import ExportError
from tokenmill.export.checkpoint import Checkpoint
from tokenmill.export.graph import OPSET, PLACEHOLDER

# Attention features that the fused operator would silently leave out.
_UNSUPPORTED = {"s_aux": "attention sinks", "alibi": "ALiBi", "position_bias": "a position bias"}


def trace(checkpoint: Checkpoint, context: int) -> ir.Model:
    tokens, wanted = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    example = (torch.zeros(1, 7, dtype=torch.int64), torch.arange(7)[None], torch.tensor([2, 5, 6]))
    with _placeholders(checkpoint, context):
        try:
            program = torch.onnx.export(
                _Step(checkpoint.model).eval(),
                example,
                dynamo=True,
                dynamic_shapes=({1: tokens}, {1: tokens}, {0: wanted}),
                input_names=["input_ids", "position_ids", "logit_indices"],
                output_names=["logits"],
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise ExportError(
                f"A {checkpoint.config.model_type!r} model cannot be traced: {cause}"
            ) from error
    assert program is not None
    return program.model


class _Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, position_ids: Tensor, logit_indices: Tensor) -> Tensor:
        output = self.model(
            input_ids, position_ids=position_ids, logits_to_keep=logit_indices, use_cache=False
        )
        logits: Tensor = output.logits
        return logits


@contextmanager
def _placeholders(checkpoint: Checkpoint, context: int) -> Iterator[None]:
    AttentionInterface.register(PLACEHOLDER, _attention)
    model = checkpoint.model
    with ExitStack() as stack:
        model.set_attn_implementation(PLACEHOLDER)
        stack.callback(model.set_attn_implementation, "eager")
        for name, projection in checkpoint.projections.items():
            forward = partial(_linear, name, len(projection.weight))
            stack.enter_context(patch.object(projection.module, "forward", forward))
        for module in model.modules():
            if type(module).__name__.endswith("RotaryEmbedding"):
                stack.enter_context(patch.object(module, "forward", _tabulate(module, context)))
        yield


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    for option, feature in _UNSUPPORTED.items():
        if options.get(option) is not None:
            raise ExportError(f"its attention uses {feature}")
    if mask is not None:
        raise ExportError("its attention uses a mask of its own")
    _, heads, tokens, head_size = query.shape
    if value.shape[-1] != head_size:
        raise ExportError("its keys and values differ in size")
    attributes = {
        "heads": heads,
        "kv_heads": key.shape[1],
        "head_size": head_size,
        "scale": float(head_size**-0.5 if scaling is None else scaling),
        "window": sliding_window or 0,
        "softcap": float(softcap or 0),
    }
    shape = (1, tokens, heads, head_size)
    return _placeholder("Attention", [query, key, value], attributes, shape), None


def _linear(name: str, outputs: int, x: Tensor) -> Tensor:
    return _placeholder("Linear", [x], {"layers": [name]}, (*x.shape[:-1], outputs))


def _placeholder(op: str, inputs: list[Tensor], attributes: dict[str, Any], shape: tuple[int, ...]) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{PLACEHOLDER}::{op}", inputs, attributes, dtype=torch.float32, shape=shape, version=1
    )


def _tabulate(rotary: Any, context: int) -> Callable[..., tuple[Tensor, ...]]:
    """Has the model's own rotary module compute every position once, per kind of layer."""
    kinds = list(rotary.rope_type) if isinstance(getattr(rotary, "rope_type", None), dict) else [None]
    everywhere = (torch.zeros(1), torch.arange(context)[None])
    tables = {kind: [table[0] for table in rotary(*everywhere, *([kind] if kind else []))] for kind in kinds}

    def look_up(x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> tuple[Tensor, ...]:
        return tuple(nn.functional.embedding(position_ids, table) for table in tables[layer_type])

    return look_up
