"""Operators that stand in a trace until a later pass lowers them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tokenmill.exporter.passes.editor import PLACEHOLDER


def placeholder(op: str, inputs: list[Tensor], attributes: dict[str, Any], shape: Sequence[int]) -> Tensor:
    return torch.onnx.ops.symbolic(
        f"{PLACEHOLDER}::{op}", inputs, attributes, dtype=torch.float32, shape=tuple(shape), version=1
    )


def linear(name: str, outputs: int, x: Tensor) -> Tensor:
    """Names its layer, whose weights never enter the trace."""
    return placeholder("Linear", [x], {"layers": [name]}, (*x.shape[:-1], outputs))
