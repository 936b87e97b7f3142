"""Mixtures of experts. Each expert's matmuls see only the tokens that were routed to it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tokenmill.exporter.trace.placeholders import linear, placeholder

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
    """For stock operators. An expert is traced as if it took every token, between `Route` and `Merge`.

    Tracing real data-dependent shapes is slow. Lowering makes the selection real.
    """
    experts, inner, width = module.gate_up_proj.shape
    total = torch.zeros_like(x)
    for expert in range(experts):
        routed = placeholder("Route", [x, chosen], {"expert": expert}, x.shape)
        gated = module._apply_gate(linear(f"{name}.{expert}.gate_up_proj", inner, routed))
        y = linear(f"{name}.{expert}.down_proj", width, gated)
        total = placeholder("Merge", [total, y, routed, weights], {}, x.shape)
    return total


def grouped_experts(name: str, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """For the Linear operator, which groups the tokens by expert itself."""
    experts, inner, width = module.gate_up_proj.shape

    def multiply(matrix: str, outputs: int, rows: Tensor) -> Tensor:
        layers = [f"{name}.{expert}.{matrix}" for expert in range(experts)]
        return placeholder("Linear", [rows, chosen], {"layers": layers}, (*chosen.shape, outputs))

    y = multiply("down_proj", width, module._apply_gate(multiply("gate_up_proj", inner, x)))
    return placeholder("Mix", [y, weights], {}, x.shape)
