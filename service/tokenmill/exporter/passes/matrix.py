"""The weights behind a Linear placeholder, read only when they are written."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.exporter.load.checkpoint import Projection


@dataclass(frozen=True, eq=False)
class Matrix:
    outputs: int
    inputs: int
    weight: Callable[[], Tensor]  # A new `[outputs, inputs]` tensor, in fp32.
    bias: Tensor | None

    @staticmethod
    def of(parts: list[Projection]) -> "Matrix":
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias.float() for part in parts]
        return Matrix(
            outputs=sum(len(part.weight) for part in parts),
            inputs=parts[0].weight.shape[1],
            weight=lambda: torch.cat([part.weight for part in parts]).float(),
            bias=torch.cat(biases) if any(part.bias is not None for part in parts) else None,
        )
