"""Lowers each Linear placeholder to a stock matmul in floats, for CUDA and for other runtimes."""

import onnx_ir as ir
import torch

from tokenmill.exporter.load.checkpoint import Projection
from tokenmill.exporter.passes.editor import CONTRIB, Editor, operand
from tokenmill.exporter.passes.embeddings import LookUp, slim_embeddings
from tokenmill.exporter.passes.matrix import Matrix

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def lower_linears(model: ir.Model, projections: dict[str, Projection], half: bool, portable: bool) -> None:
    """In fp16, the norms and the residual stream stay in fp32, where they cannot overflow."""
    editor, tables = Editor(model), dict[int, LookUp]()
    dtype, kind = (_HALF, torch.float16) if half else (_FLOAT, torch.float32)

    def cast(value: ir.Value, to: ir.DataType) -> ir.Value:
        return editor.op("Cast", value, to=to) if half else value

    def multiply(x: ir.Value, matrix: Matrix, address: int) -> ir.Value:
        if portable:
            weight = editor.weight(lambda: matrix.weight().T.to(kind), dtype, matrix.inputs, matrix.outputs)
            return editor.op("MatMul", x, weight)
        weight = editor.weight(lambda: matrix.weight().to(kind), dtype, matrix.outputs, matrix.inputs)
        tables[address] = lambda ids: cast(editor.op("Gather", weight, ids), _FLOAT)
        return editor.op("FusedMatMul", x, weight, domain=CONTRIB, transB=1)

    for node in editor.placeholders("Linear"):
        parts = [projections[name] for name in node.attributes["layers"].as_strings()]
        matrix = Matrix.of(parts)
        y = cast(multiply(cast(operand(node), dtype), matrix, parts[0].weight.data_ptr()), _FLOAT)
        y = y if matrix.bias is None else editor.op("Add", y, editor.constant(matrix.bias.numpy()))
        editor.replace(node.outputs[0], y)
    slim_embeddings(editor, tables)
    editor.finish()
