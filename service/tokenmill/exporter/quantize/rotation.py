"""The arithmetic of rotated int8.

An integer matmul wants one scale for each token, and outliers would ruin it. So both sides are first
multiplied, block by block, by an orthonormal Hadamard matrix. That leaves the product unchanged and
spreads each outlier over its block.
"""

import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from tokenmill.kernels.formats import INT8_RANGE, LANES


@dataclass(frozen=True)
class Quantized:
    integers: Tensor
    scales: Tensor  # One per row.

    def restored(self) -> Tensor:
        return self.integers * self.scales


def padded(x: Tensor) -> Tensor:
    """With zeros, to whole blocks along the last axis."""
    return nn.functional.pad(x, (0, missing)) if (missing := -x.shape[-1] % LANES) else x


def rotate(x: Tensor) -> Tensor:
    blocks = padded(x)
    return (blocks.reshape(-1, LANES) @ _hadamard()).reshape(blocks.shape)


def quantize(x: Tensor, largest: int = INT8_RANGE) -> Quantized:
    scales = x.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / largest
    return Quantized((x / scales).round_().to(torch.int8), scales)


@cache
def _hadamard() -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < LANES:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(LANES)
