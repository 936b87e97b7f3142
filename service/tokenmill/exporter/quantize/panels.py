"""Lays a matrix out as the Linear operator reads it. `kernels/formats.py` describes the result."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenmill.exporter.quantize.gptq import round_to_4_bits
from tokenmill.exporter.quantize.rotation import padded, quantize, rotate
from tokenmill.kernels.formats import FLOAT_BITS, INT4_LEVELS, LANES, UNSIGNED_ZERO


@dataclass(frozen=True)
class Panels:
    words: Tensor  # `[panels, lines, 64]`
    scales: Tensor
    offsets: Tensor


def in_panel_order(outputs: Tensor, gated: bool) -> Tensor:
    """Pads the first axis to whole panels. If gated, its two halves take turns, a panel at a time."""
    halves = [padded(half.movedim(0, -1)).movedim(-1, 0) for half in outputs.chunk(1 + gated)]
    return (
        torch.stack([half.unflatten(0, (-1, LANES)) for half in halves], dim=1).flatten(0, 2)
        if gated
        else halves[0]
    )


def to_panels(weight: Tensor, bits: int, sample: Tensor | None = None) -> Panels:
    """`weight` is `[outputs, inputs]`, in panel order. `sample` is some of what it is multiplied with."""
    if bits == FLOAT_BITS:
        return Panels(
            _lines(padded(weight)), torch.ones(len(weight)), torch.zeros(len(weight), dtype=torch.int32)
        )
    if bits == 8:
        rounded = quantize(rotate(weight))
        cells = integers = rounded.integers
    else:
        rounded = round_to_4_bits(rotate(weight), None if sample is None else rotate(sample.float()))
        integers = torch.tensor(INT4_LEVELS, dtype=torch.int8)[rounded.integers.int()]
        low, high = rounded.integers.unflatten(1, (-1, 2, 4)).unbind(2)
        cells = (low | high << 4).flatten(1)
    return Panels(
        _lines(cells), rounded.scales[:, 0], integers.sum(dim=1, dtype=torch.int32) * -UNSIGNED_ZERO
    )


def _lines(cells: Tensor) -> Tensor:
    return (
        cells.contiguous()
        .view(torch.int32)
        .reshape(len(cells) // LANES, LANES, -1)
        .transpose(1, 2)
        .contiguous()
    )
