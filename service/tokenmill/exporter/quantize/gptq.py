"""Four-bit rounding that makes up for each column's error in the columns still to come (GPTQ)."""

from dataclasses import dataclass

import torch
from torch import Tensor

_ZERO = 8
_DAMPING = 0.1  # High, because the sample has fewer tokens than a wide matrix has inputs.
_LOUDEST_TOKEN = 4  # Times the median. Position 0 would otherwise drown out the rest.


@dataclass(frozen=True)
class Nibbles:
    packed: Tensor  # `[outputs, blocks, block / 2]`, the first of each pair in the low bits.
    scales: Tensor  # `[outputs, blocks]`, in fp16.


def round_to_4_bits(weight: Tensor, inputs: Tensor | None, block: int) -> Nibbles:
    """`inputs` is a sample of what the `[outputs, inputs]` matrix is multiplied with."""
    columns = weight.T.contiguous()
    spread = torch.eye(len(columns)) if inputs is None else _error_spread(inputs)
    integers, scales = torch.empty(columns.shape, dtype=torch.uint8), []
    for start in range(0, len(columns), block):
        end = start + block
        scale = _best_scale(columns[start:end])
        errors = torch.empty_like(columns[start:end])
        for index in range(start, end):
            steps = _steps(columns[index], scale)
            integers[index] = steps + _ZERO
            error = errors[index - start] = (columns[index] - steps * scale) / spread[index, index]
            columns[index + 1 : end].addr_(spread[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
        scales.append(scale)
    packed = (integers[0::2] | integers[1::2] << 4).T.reshape(len(weight), len(scales), block // 2)
    return Nibbles(packed, torch.stack(scales, dim=1).half())


def _error_spread(inputs: Tensor) -> Tensor:
    """The upper Cholesky factor of the inverse of the inputs' second moments."""
    norms = inputs.norm(dim=1, keepdim=True).clamp_min(1e-20)
    inputs = inputs * (_LOUDEST_TOKEN * norms.median() / norms).clamp_max(1)
    moments = inputs.T @ inputs
    moments.diagonal().add_(_DAMPING * moments.diagonal().mean() + 1e-12)
    # Factoring in reverse order gives that factor with one inversion of a triangle.
    upper = torch.linalg.cholesky(moments.flip(0, 1)).flip(0, 1)
    spread: Tensor = torch.linalg.solve_triangular(upper, torch.eye(len(upper)), upper=True)
    return spread


def _best_scale(block: Tensor) -> Tensor:
    """For each output. Its sign puts the largest weight on the side that has the extra step."""
    extreme = block.gather(0, block.abs().argmax(dim=0, keepdim=True))
    scales = (extreme / -torch.tensor([7.5, 8, 8.5, 9, 9.5, 10])[:, None]).half().float()
    scales[scales == 0] = 2**-24
    errors = torch.stack([(block - _steps(block, scale) * scale).square_().sum(dim=0) for scale in scales])
    return scales.gather(0, errors.argmin(dim=0, keepdim=True))[0]


def _steps(values: Tensor, scale: Tensor) -> Tensor:
    return (values / scale).round_().clamp_(-_ZERO, _ZERO - 1)
