"""Lowers each Linear placeholder to a float or rotated int8 matmul, with weights that are read lazily."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from tokenmill.export.checkpoint import Projection
from tokenmill.export.graph import CONTRIB, Editor, array_of, dimensions, made_by, operand
from tokenmill.export.quantize import LARGEST, Quantized, hadamard, quantize, rotate
from tokenmill.store.manifest import Precision, PrecisionPlan

_FLOAT = ir.DataType.FLOAT
_ZERO_POINT = 128


def lower_linears(
    model: ir.Model, projections: dict[str, Projection], precision: Precision, plan: PrecisionPlan
) -> None:
    editor = Editor(model)
    int8 = _Int8(editor)
    float_weights: dict[int, ir.Value] = {}  # By the address of the checkpoint's tensor.
    for node in editor.placeholders("Linear"):
        names = node.attributes["layers"].as_strings()
        x, matrix = operand(node), _Matrix.of([projections[name] for name in names])
        if precision == "fp32" or plan.in_float.intersection(names):
            weight = editor.weight(matrix.weight, _FLOAT, matrix.outputs, matrix.inputs)
            if len(names) == 1:
                float_weights[projections[names[0]].weight.data_ptr()] = weight
            y = editor.op("FusedMatMul", x, weight, domain=CONTRIB, transB=1)
        else:
            if node.outputs[0].is_graph_output():
                x, matrix = _tame_head(editor, x, matrix)
            y = int8.multiply(x, matrix, precise_first_token=not plan.precise_first_token.isdisjoint(names))
        if matrix.bias is not None:
            y = editor.op("Add", y, editor.constant(matrix.bias))
        editor.replace(node.outputs[0], y)
    _slim_embeddings(editor, float_weights)
    editor.finish()


@dataclass(frozen=True, eq=False)
class _Matrix:
    outputs: int
    inputs: int
    weight: Callable[[], Tensor]  # `[outputs, inputs]`, in fp32.
    bias: Tensor | None

    @staticmethod
    def of(parts: list[Projection]) -> "_Matrix":
        biases = [torch.zeros(len(part.weight)) if part.bias is None else part.bias.float() for part in parts]
        return _Matrix(
            outputs=sum(len(part.weight) for part in parts),
            inputs=parts[0].weight.shape[1],
            weight=lambda: torch.cat([part.weight for part in parts]).float(),
            bias=torch.cat(biases) if any(part.bias is not None for part in parts) else None,
        )


def _tame_head(editor: Editor, x: ir.Value, head: _Matrix) -> tuple[ir.Value, _Matrix]:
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
        "LayerNormalization", operand(norm), editor.constant(np.ones(head.inputs)), **norm.attributes
    )
    bare.type, bare.shape = x.type, x.shape
    bias = centred() @ shift + (0 if head.bias is None else head.bias)
    return bare, replace(head, weight=lambda: centred().mul_(gain), bias=bias)


@dataclass(frozen=True)
class _Activation:
    rotated: ir.Value
    integers: ir.Value
    scales: ir.Value


class _Int8:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._activation = cache(self._rotate_and_quantize)  # Matmuls that share an input share this work.
        self._with_errors = cache(self._append_first_token_errors)
        self._first_tokens = cache(self._find_first_tokens)
        self._zero_points: dict[str, ir.Value] = {}
        # A matrix's integers and scales are written one after the other, so one entry is enough.
        self._quantized: Callable[[_Matrix], Quantized] = lru_cache(1)(lambda m: quantize(rotate(m.weight())))

    def multiply(self, x: ir.Value, matrix: _Matrix, precise_first_token: bool) -> ir.Value:
        editor = self._editor
        if not precise_first_token or dimensions(x)[:-1] != [1, -1]:
            return self._matmul(self._activation(x), matrix)
        assert x.shape is not None
        first = self._first_tokens(x.shape[1])
        counts = [editor.op("Shape", x, start=1, end=2), editor.op("Shape", first, end=1)]
        both = self._matmul(self._with_errors(x, first), matrix)
        y, corrections = editor.node(
            "Split", both, editor.op("Concat", *counts, axis=0), outputs=2, axis=1
        ).outputs
        return editor.op(
            "ScatterND", y, first, editor.reshape(corrections, -1, matrix.outputs), reduction="add"
        )

    def _matmul(self, x: _Activation, matrix: _Matrix) -> ir.Value:
        editor = self._editor
        integers = editor.weight(
            lambda: self._quantized(matrix).integers.T, ir.DataType.INT8, matrix.inputs, matrix.outputs
        )
        scales = editor.weight(lambda: self._quantized(matrix).scales[:, 0], _FLOAT, matrix.outputs)
        zero_point = editor.constant(_ZERO_POINT, np.uint8)
        y = editor.op(
            "MatMulIntegerToFloat",
            x.integers,
            integers,
            editor.constant(1.0),
            scales,
            zero_point,
            domain=CONTRIB,
        )
        return editor.op("Mul", y, x.scales)

    def _rotate_and_quantize(self, x: ir.Value) -> _Activation:
        editor, shape = self._editor, dimensions(x)
        block = hadamard(shape[-1])
        blocks = editor.op("MatMul", editor.reshape(x, -1, len(block)), editor.constant(block))
        assert x.shape is not None
        return self._quantize(editor.reshape(blocks, *shape), shape[-1], tokens=str(x.shape[:-1]))

    def _quantize(self, rotated: ir.Value, width: int, tokens: str) -> _Activation:
        """Each token by its own scale. A scale for the batch would let one request change another."""
        editor = self._editor
        largest = editor.op("ReduceMax", editor.op("Abs", rotated), editor.constant([-1], np.int64))
        scales = editor.op("Mul", largest, editor.constant(1 / LARGEST))
        if tokens not in self._zero_points:
            fill = ir.tensor(np.array([_ZERO_POINT], np.uint8))
            self._zero_points[tokens] = editor.op("ConstantOfShape", editor.op("Shape", scales), value=fill)
        integers = editor.op(
            "QuantizeLinear", rotated, scales, self._zero_points[tokens], axis=-1, block_size=width
        )
        return _Activation(rotated, integers, scales)

    def _append_first_token_errors(self, x: ir.Value, first: ir.Value) -> _Activation:
        """Position 0 has huge activations. It gets a second row that carries its rounding error."""
        editor, plain, width = self._editor, self._activation(x), dimensions(x)[-1]
        exact, integers, scales = (
            editor.op("GatherND", v, first) for v in (plain.rotated, plain.integers, plain.scales)
        )
        steps = editor.op("Sub", editor.op("Cast", integers, to=_FLOAT), editor.constant(_ZERO_POINT))
        error = editor.op("Sub", exact, editor.op("Mul", steps, scales))
        extra = self._quantize(editor.reshape(error, 1, -1, width), width, tokens=str(first.name))
        return _Activation(
            plain.rotated,
            editor.op("Concat", plain.integers, extra.integers, axis=1),
            editor.op("Concat", plain.scales, extra.scales, axis=1),
        )

    def _find_first_tokens(self, axis: int | ir.SymbolicDim) -> ir.Value:
        """Indices of the tokens at position 0, among all tokens or among those that need logits."""
        editor = self._editor
        positions, wanted = editor.input("position_ids"), editor.input("logit_indices")
        if wanted.shape is not None and axis == wanted.shape[0]:
            positions = editor.op("Gather", positions, wanted, axis=1)
        at_zero = editor.op("Equal", positions, editor.constant(0, np.int64))
        return editor.op("Transpose", editor.op("NonZero", at_zero))


def _slim_embeddings(editor: Editor, float_weights: dict[int, ir.Value]) -> None:
    """An embedding shares a tied float head's matrix. Otherwise it stays in the checkpoint's own type."""
    for gather in [node for node in editor.graph if node.op_type == "Gather"]:
        cast = made_by(operand(gather), "Cast")
        table = operand(cast) if cast else operand(gather)
        stored = getattr(table.const_value, "raw", None)
        if isinstance(stored, Tensor) and stored.data_ptr() in float_weights:
            gather.replace_input_with(0, float_weights[stored.data_ptr()])
        elif cast and table.is_initializer():
            rows = editor.op("Gather", table, operand(gather, 1), **gather.attributes)
            editor.replace(gather.outputs[0], editor.op("Cast", rows, **cast.attributes))
