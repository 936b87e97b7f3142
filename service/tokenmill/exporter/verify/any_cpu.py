"""Whether a graph gives the same bits on every CPU, which follows from its operators."""

import onnx_ir as ir

from tokenmill.kernels.operators import DOMAIN

# Stock operators that only move values, or whose one rounding IEEE 754 fixes.
_EXACT = {
    *(
        "Cast",
        "Concat",
        "Expand",
        "Gather",
        "Identity",
        "Reshape",
        "Shape",
        "Slice",
        "Split",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    ),
    *("Add", "Div", "Mul", "Neg", "Relu", "Sub"),
}


def is_same_on_any_cpu(model: ir.Model) -> bool:
    return all(node.domain == DOMAIN or node.op_type in _EXACT for node in model.graph)
