"""Lowers each Linear placeholder to a matmul at the precision that the plan gives its layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from tokenmill.exporter.load.checkpoint import Projection
from tokenmill.exporter.passes.editor import CONTRIB, Editor, array_of, made_by, operand
from tokenmill.exporter.passes.integer_matmuls import IntegerMatmuls
from tokenmill.exporter.passes.matrix import Matrix
from tokenmill.store.manifest import PrecisionPlan
from tokenmill.store.options import ExportOptions, Precision

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


class Linears:
    def __init__(
        self,
        model: ir.Model,
        projections: dict[str, Projection],
        options: ExportOptions,
        plan: PrecisionPlan,
        samples: Mapping[str, Tensor],
    ) -> None:
        """`samples` holds some inputs of the layers that get 4 bits."""
        self._editor, self._integers = (editor := Editor(model)), IntegerMatmuls(editor)
        self._projections, self._options, self._plan, self._samples = projections, options, plan, samples
        # How to look up rows in a matrix that is stored anyway, by the address of the checkpoint's tensor.
        self._tables: dict[int, Callable[[ir.Value], ir.Value]] = {}

    def lower(self) -> None:
        editor = self._editor
        for node in editor.placeholders("Linear"):
            runs = groupby(node.attributes["layers"].as_strings(), self._precision_of)
            parts = [self._multiply(node, list(names), precision) for precision, names in runs]
            editor.replace(
                node.outputs[0], parts[0] if len(parts) == 1 else editor.op("Concat", *parts, axis=-1)
            )
        self._integers.fuse_residuals()
        self._slim_embeddings()
        editor.finish()

    def _precision_of(self, name: str) -> Precision:
        usual = self._options.precision or "fp32"
        return "fp32" if name in self._plan.in_float else "int8" if name in self._plan.in_int8 else usual

    def _multiply(self, node: ir.Node, names: list[str], precision: Precision) -> ir.Value:
        editor, x = self._editor, operand(node)
        parts = [self._projections[name] for name in names]
        matrix, address = Matrix.of(parts), parts[0].weight.data_ptr()
        if precision == "int4":
            y = self._integers.in_4_bits(x, matrix, self._samples.get(names[0]))
        elif precision == "int8":
            if node.outputs[0].is_graph_output():
                stored = parts[0].weight
                x, matrix = _tame_head(editor, x, matrix)
                if self._options.precision == "int4" and x is operand(node):
                    mean = editor.constant(stored.mean(dim=0, dtype=torch.float32).numpy())
                    self._tables[address] = lambda ids: editor.op(
                        "Add", self._integers.rows_of(matrix, ids), mean
                    )
            y = self._integers.in_8_bits(x, matrix, not self._plan.precise_first_token.isdisjoint(names))
        else:
            y = self._in_float(x, matrix, _HALF if precision == "fp16" else _FLOAT, address)
        return y if matrix.bias is None else editor.op("Add", y, editor.constant(matrix.bias.numpy()))

    def _in_float(self, x: ir.Value, matrix: Matrix, dtype: ir.DataType, address: int) -> ir.Value:
        """In fp16, the norms and the residual stream stay in fp32, where they cannot overflow."""
        editor, kind = self._editor, torch.float16 if dtype == _HALF else torch.float32

        def cast(value: ir.Value, to: ir.DataType) -> ir.Value:
            return editor.op("Cast", value, to=to) if dtype == _HALF else value

        if self._options.layout != "packed":
            weight = editor.weight(lambda: matrix.weight().T.to(kind), dtype, matrix.inputs, matrix.outputs)
            return cast(editor.op("MatMul", cast(x, dtype), weight), _FLOAT)
        weight = editor.weight(lambda: matrix.weight().to(kind), dtype, matrix.outputs, matrix.inputs)
        self._tables[address] = lambda ids: cast(editor.op("Gather", weight, ids), _FLOAT)
        return cast(editor.op("FusedMatMul", cast(x, dtype), weight, domain=CONTRIB, transB=1), _FLOAT)

    def _slim_embeddings(self) -> None:
        """An embedding shares a tied head's matrix where it can. Otherwise it keeps the checkpoint's type."""
        editor = self._editor
        for gather in [node for node in editor.graph if node.op_type == "Gather"]:
            cast = made_by(operand(gather), "Cast")
            table, ids = operand(cast) if cast else operand(gather), operand(gather, 1)
            stored = getattr(table.const_value, "raw", None)
            if isinstance(stored, Tensor) and stored.data_ptr() in self._tables:
                editor.replace(gather.outputs[0], self._tables[stored.data_ptr()](ids))
            elif cast and table.is_initializer():
                rows = editor.op("Gather", table, ids, axis=gather.attributes.get_int("axis", 0))
                editor.replace(gather.outputs[0], editor.op("Cast", rows, to=_FLOAT))


def _tame_head(editor: Editor, x: ir.Value, head: Matrix) -> tuple[ir.Value, Matrix]:
    """Takes large, useless parts out of the output head's operands. No probability changes."""

    def centred() -> Tensor:
        weight = head.weight()
        return weight.sub_(weight.mean(dim=0))

    norm = made_by(x, "LayerNormalization")
    constants = [array_of(value) for value in norm.inputs[1:] if value is not None] if norm else []
    if norm is None or len(constants) != 2 or any(constant is None for constant in constants):
        return x, replace(head, weight=centred)
    gain, shift = (torch.tensor(constant) for constant in constants)
    bare = editor.op(
        "LayerNormalization",
        operand(norm),
        editor.constant(np.ones(head.inputs)),
        epsilon=norm.attributes.get_float("epsilon", 1e-5),
    )
    bare.type, bare.shape = x.type, x.shape
    bias = centred() @ shift + (0 if head.bias is None else head.bias)
    return bare, replace(head, weight=lambda: centred().mul_(gain), bias=bias)
