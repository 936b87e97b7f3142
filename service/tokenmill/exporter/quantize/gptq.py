"""Four-bit rounding that makes up for each column's error in the columns still to come (GPTQ)."""

import torch
from torch import Tensor

from tokenmill.exporter.quantize.rotation import Quantized
from tokenmill.kernels.formats import INT4_LEVELS

_LEVELS = torch.tensor(INT4_LEVELS, dtype=torch.float32)
_BORDERS = (_LEVELS[1:] + _LEVELS[:-1]) / 2
_SIGMA = 46.4  # The standard deviation of the normal distribution that the levels fit.
_BLOCK = 64  # Columns whose errors are passed on together.
_DAMPING = 0.1  # High, because the sample has fewer tokens than a wide matrix has inputs.
_LOUDEST_TOKEN = 4  # Times the median. Position 0 would otherwise drown out the rest.


def round_to_4_bits(weight: Tensor, inputs: Tensor | None) -> Quantized:
    """Gives indices into INT4_LEVELS. `inputs` is a sample of what the matrix is multiplied with."""
    scales = _best_scales(weight)
    columns = (weight / scales).T.contiguous()
    if inputs is None:
        return Quantized(_codes(columns).T.to(torch.uint8), scales)
    spread, codes = _error_spread(inputs), torch.empty(columns.shape, dtype=torch.uint8)
    for start in range(0, len(columns), _BLOCK):
        end = start + _BLOCK
        errors = torch.empty_like(columns[start:end])
        for index in range(start, end):
            codes[index] = nearest = _codes(columns[index])
            error = errors[index - start] = (columns[index] - _LEVELS[nearest]) / spread[index, index]
            columns[index + 1 : end].addr_(spread[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return Quantized(codes.T, scales)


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


def _best_scales(weight: Tensor) -> Tensor:
    """For each output. A row with heavier tails than a normal distribution's wants a larger one."""
    usual = weight.square().mean(dim=1, keepdim=True).sqrt().clamp_min(1e-20) / _SIGMA
    scales = usual * torch.tensor([1.0, 1.1, 1.2, 1.35, 1.6, 2.0, 3.0])
    errors = [(weight - _LEVELS[_codes(weight / s)] * s).square_().sum(dim=1) for s in scales.split(1, dim=1)]
    return scales.gather(1, torch.stack(errors, dim=1).argmin(dim=1, keepdim=True))


def _codes(values: Tensor) -> Tensor:
    return torch.bucketize(values, _BORDERS, out_int32=True)
