"""Mixtures of experts. Each expert's matmuls see only the tokens that were routed to it.

The trace treats an expert as if it took every token, between a `Route` and a `Merge` placeholder,
because tracing real data-dependent shapes is slow. Lowering makes the selection real.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from tokenmill.export.graph import Editor, dimensions, operands
from tokenmill.export.placeholders import linear, placeholder

_MATRICES = ("gate_up_proj", "down_proj")


def is_experts(module: Any) -> bool:
    """Whether this is transformers' usual stack of gated experts."""
    stacked = all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in _MATRICES)
    unusual = getattr(module, "is_transposed", False) or getattr(module, "has_bias", False)
    return stacked and hasattr(module, "_apply_gate") and not unusual


def expert_weights(name: str, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for matrix in _MATRICES if is_experts(module) else ():
        for expert, weight in enumerate(getattr(module, matrix)):
            yield f"{name}.{expert}.{matrix}", weight


def traced_experts(name: str, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    experts, inner, width = module.gate_up_proj.shape
    total = torch.zeros_like(x)
    for expert in range(experts):
        routed = placeholder("Route", [x, chosen], {"expert": expert}, x.shape)
        gated = module._apply_gate(linear(f"{name}.{expert}.gate_up_proj", inner, routed))
        y = linear(f"{name}.{expert}.down_proj", width, gated)
        total = placeholder("Merge", [total, y, routed, weights], {}, x.shape)
    return total


def lower_experts(model: ir.Model) -> None:
    editor = Editor(model)
    for merge in editor.placeholders("Merge"):
        total, y, routed, weights = operands(merge)
        route = routed.producer()
        assert route is not None
        x, chosen = operands(route)
        hits = editor.op("Equal", chosen, editor.constant(route.attributes["expert"].as_int(), np.int64))
        places = editor.op("Transpose", editor.op("NonZero", hits))  # Each hit's token and slot.
        tokens = editor.op("Gather", places, editor.constant([0], np.int64), axis=1)
        _rename_tokens(y, routed, str(tokens.name))
        editor.replace(routed, editor.op("GatherND", x, tokens))
        weighted = editor.op("Mul", y, editor.reshape(editor.op("GatherND", weights, places), -1, 1))
        editor.replace(merge.outputs[0], editor.op("ScatterND", total, tokens, weighted, reduction="add"))
    editor.finish()


def _rename_tokens(value: ir.Value, first: ir.Value, name: str) -> None:
    """Gives the values from `first` to this one a token axis of their own."""
    if len(dimensions(value)) == 2 and (node := value.producer()) and dimensions(value)[0] == -1:
        value.shape = ir.Shape([name, dimensions(value)[1]])
        for source in operands(node) if value is not first else ():
            _rename_tokens(source, first, name)
