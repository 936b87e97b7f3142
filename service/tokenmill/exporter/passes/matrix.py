"""The weights behind a Linear placeholder, read only when they are written."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import Tensor

from tokenmill.exporter.load.checkpoint import Projection
from tokenmill.exporter.passes.editor import dimensions, operand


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


def tensor_of(value: ir.Value | None) -> Tensor | None:
    """A constant, also through the casts and transposes that a trace leaves on large ones."""
    if value is None:
        return None
    if (constant := ir.convenience.get_const_tensor(value)) is not None:
        raw = getattr(constant, "raw", None)
        return raw.detach() if isinstance(raw, Tensor) else torch.tensor(constant.numpy().astype("float32"))
    node = value.producer()
    if (
        node is None
        or node.op_type not in ("Cast", "Transpose")
        or (source := tensor_of(operand(node))) is None
    ):
        return None
    return source if node.op_type == "Cast" else source.permute(*node.attributes["perm"].as_ints())


def constant_matrix(node: ir.Node) -> Matrix | None:
    """For a stock node that only multiplies each token by a matrix, and may add a bias."""
    if node.op_type not in ("MatMul", "Gemm") or len(dimensions(operand(node, 1))) != 2:
        return None
    weight, bias = (tensor_of(value) for value in (*node.inputs, None)[1:3])
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    if weight is None or given.get("transA") or (given.get("alpha", 1), given.get("beta", 1)) != (1, 1):
        return None
    weight = weight if given.get("transB") else weight.T
    if len(node.inputs) > 2 and (bias is None or bias.shape != weight.shape[:1]):
        return None
    return Matrix.of([Projection(None, weight, bias)])
