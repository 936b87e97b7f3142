"""The arithmetic of rotated int8.

One scale per token is what the fast int8 kernel wants, and outliers would ruin it. So both sides of a
matmul are first multiplied, block by block, by an orthonormal Hadamard matrix. That leaves the product
unchanged and spreads each outlier over its block.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

LARGEST = 127


@dataclass(frozen=True)
class Quantized:
    integers: Tensor
    scales: Tensor  # One per row.

    def restored(self) -> Tensor:
        return self.integers * self.scales


def hadamard(width: int) -> Tensor:
    """The rotation for one block of an axis of this width."""
    matrix = torch.ones(1, 1)
    while len(matrix) < math.gcd(width, 64):
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / math.sqrt(len(matrix))


def rotate(x: Tensor) -> Tensor:
    block = hadamard(x.shape[-1])
    return (x.reshape(-1, len(block)) @ block).reshape(x.shape)


def quantize(x: Tensor, largest: int = LARGEST) -> Quantized:
    scales = x.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / largest
    return Quantized((x / scales).round_().to(torch.int8), scales)
