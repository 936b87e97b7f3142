"""Rewrites a graph for an opset before 18, the oldest that torch writes. ONNX's converter cannot."""

import numpy as np
import onnx_ir as ir

from tokenmill.exporter.passes.editor import Editor, array_of, dimensions, operand

TORCH_OPSET = 18
_IR_VERSION = 8  # What runtimes of that age read.


def downgrade(model: ir.Model, opset: int) -> None:
    """Anything else that the opset lacks is left for the checker to name."""
    editor = Editor(model)
    for node in list(model.graph):
        if node.op_type == "LayerNormalization" and opset < 17:
            editor.replace(node.outputs[0], _layer_norm(editor, node))
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            axes, keep = (
                np.asarray(array_of(operand(node, 1))).tolist(),
                node.attributes.get_int("keepdims", 1),
            )
            editor.replace(node.outputs[0], editor.op(node.op_type, operand(node), axes=axes, keepdims=keep))
        elif node.op_type == "Split" and "num_outputs" in node.attributes:
            del node.attributes["num_outputs"]
            sizes = [dimensions(part)[node.attributes.get_int("axis", 0)] for part in node.outputs]
            node.resize_inputs(2)
            node.replace_input_with(1, editor.constant(sizes, np.int64))
        elif node.op_type == "ScatterElements" and node.attributes.get_string("reduction") == "none":
            del node.attributes["reduction"]
    editor.finish()
    model.opset_imports[""], model.ir_version = opset, _IR_VERSION
    for node in model.graph:
        node.version = None


def _layer_norm(editor: Editor, node: ir.Node) -> ir.Value:
    x, gain, *shift = node.inputs
    axes = list(range(node.attributes.get_int("axis", -1), 0))
    centred = editor.op("Sub", x, editor.op("ReduceMean", x, axes=axes))
    variance = editor.op("ReduceMean", editor.op("Mul", centred, centred), axes=axes)
    spread = editor.op(
        "Sqrt", editor.op("Add", variance, editor.constant(node.attributes.get_float("epsilon", 1e-5)))
    )
    scaled = editor.op("Mul", editor.op("Div", centred, spread), gain)
    return editor.op("Add", scaled, *shift) if any(value is not None for value in shift) else scaled
