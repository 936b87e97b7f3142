"""Finds norms and residual sums for operators to take in, and lowers the norms that are left."""

from dataclasses import dataclass

import onnx_ir as ir

from tokenmill.exporter.passes.editor import Editor, dimensions, operand, operands, sole_consumer
from tokenmill.kernels.operators import LAYER_NORM, NORM, RMS_NORM

_KINDS = {"SimplifiedLayerNormalization": RMS_NORM, "LayerNormalization": LAYER_NORM}


@dataclass(frozen=True)
class Norm:
    source: ir.Value
    kind: int
    epsilon: float
    gain: ir.Value | None
    shift: ir.Value | None


def norm_of(value: ir.Value) -> Norm | None:
    """The norm over the last axis that makes this value."""
    node, shape = value.producer(), dimensions(value)
    if (
        not node
        or node.op_type not in _KINDS
        or node.attributes.get_int("axis", -1) not in (-1, len(shape) - 1)
    ):
        return None
    gain, shift = (*node.inputs, None)[1:3]
    if any(part is not None and dimensions(part) != shape[-1:] for part in (gain, shift)):
        return None
    return Norm(operand(node), _KINDS[node.op_type], node.attributes.get_float("epsilon", 1e-5), gain, shift)


def with_residual(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """The sum that this value only serves, and its other term. Or the value itself, and None."""
    if (add := sole_consumer(value, "Add")) and value.shape is not None:
        for other in operands(add):
            if other is not value and other.shape == value.shape:
                return add.outputs[0], other
    return value, None


def lower_norms(editor: Editor) -> None:
    for node in list(editor.graph):
        if norm := norm_of(node.outputs[0]):
            result, residual = with_residual(node.outputs[0])
            inputs = {"x": norm.source, "gain": norm.gain, "shift": norm.shift, "residual": residual}
            editor.replace(result, editor.kernel(NORM, inputs, norm=norm.kind, epsilon=norm.epsilon))
