"""The nodes of a rotated matmul on 8-bit or 4-bit weights. `quantize/rotation.py` says why it rotates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import permutations

import numpy as np
import onnx_ir as ir
from torch import Tensor

from tokenmill.exporter.passes.editor import CONTRIB, Editor, dimensions, made_by, operand, operands
from tokenmill.exporter.passes.matrix import Matrix
from tokenmill.exporter.quantize.gptq import Nibbles, round_to_4_bits
from tokenmill.exporter.quantize.rotation import LARGEST, Quantized, hadamard, quantize, rotate

_FLOAT = ir.DataType.FLOAT
_ZERO_POINT = 128


@dataclass(frozen=True)
class _Activation:
    rotated: ir.Value
    integers: ir.Value
    scales: ir.Value


class IntegerMatmuls:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._rotated = cache(self._rotate)  # Matmuls that share an input share this work.
        self._activation = cache(self._rotate_and_quantize)
        self._weights = cache(self._store_weights)
        self._with_errors = cache(self._append_first_token_errors)
        self._first_tokens = cache(self._find_first_tokens)
        self._zero_points: dict[str, ir.Value] = {}
        # A matrix's integers and scales are written one after the other, so one entry is enough.
        self._quantized: Callable[[Matrix], Quantized] = lru_cache(1)(lambda m: quantize(rotate(m.weight())))
        self._nibbles: Callable[[Matrix, Tensor | None, int], Nibbles] = lru_cache(1)(
            lambda m, sample, block: round_to_4_bits(
                rotate(m.weight()), None if sample is None else rotate(sample.float()), block
            )
        )

    def in_4_bits(self, x: ir.Value, matrix: Matrix, sample: Tensor | None) -> ir.Value:
        """The kernel rounds each block of the activation to 8 bits by itself."""
        editor, block = self._editor, len(hadamard(matrix.inputs))
        shape = (matrix.outputs, matrix.inputs // block)
        packed = editor.weight(
            lambda: self._nibbles(matrix, sample, block).packed, ir.DataType.UINT8, *shape, block // 2
        )
        scales = editor.weight(
            lambda: self._nibbles(matrix, sample, block).scales, ir.DataType.FLOAT16, *shape
        )
        sizes = {"K": matrix.inputs, "N": matrix.outputs, "bits": 4, "block_size": block}
        inputs = (self._rotated(x), packed, editor.op("Cast", scales, to=_FLOAT))
        return editor.op("MatMulNBits", *inputs, domain=CONTRIB, accuracy_level=4, **sizes)

    def rows_of(self, matrix: Matrix, ids: ir.Value) -> ir.Value:
        """Some rows of an 8-bit matrix, turned back: an embedding that costs no second copy."""
        editor, block = self._editor, hadamard(matrix.inputs)
        integers, scales = self._weights(matrix)
        columns = editor.op("Cast", editor.op("Gather", integers, ids, axis=1), to=_FLOAT)
        rows = editor.op(
            "Transpose", editor.op("Mul", columns, editor.op("Gather", scales, ids)), perm=[1, 2, 0]
        )
        blocks = editor.op("MatMul", editor.reshape(rows, -1, len(block)), editor.constant(block))
        return editor.reshape(blocks, 1, -1, matrix.inputs)

    def in_8_bits(self, x: ir.Value, matrix: Matrix, precise_first_token: bool) -> ir.Value:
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

    def fuse_residuals(self) -> None:
        """Scales a product and adds it to the residual stream in one pass."""
        for add in [node for node in self._editor.graph if node.op_type == "Add"]:
            for branch, stream in permutations(operands(add)):
                scaling = made_by(branch, "Mul")
                if not (scaling and made_by(operand(scaling), "MatMulIntegerToFloat")):
                    continue
                if branch.shape is not None and branch.shape == stream.shape:
                    fused = self._editor.op("GatedAdd", stream, *scaling.inputs, domain=CONTRIB)
                    self._editor.replace(add.outputs[0], fused)
                    break

    def _store_weights(self, matrix: Matrix) -> tuple[ir.Value, ir.Value]:
        editor = self._editor
        integers = editor.weight(
            lambda: self._quantized(matrix).integers.T, ir.DataType.INT8, matrix.inputs, matrix.outputs
        )
        scales = editor.weight(lambda: self._quantized(matrix).scales[:, 0], _FLOAT, matrix.outputs)
        return integers, scales

    def _matmul(self, x: _Activation, matrix: Matrix) -> ir.Value:
        editor, (integers, scales) = self._editor, self._weights(matrix)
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

    def _rotate(self, x: ir.Value) -> ir.Value:
        editor, shape = self._editor, dimensions(x)
        block = hadamard(shape[-1])
        blocks = editor.op("MatMul", editor.reshape(x, -1, len(block)), editor.constant(block))
        return editor.reshape(blocks, *shape)

    def _rotate_and_quantize(self, x: ir.Value) -> _Activation:
        assert x.shape is not None
        return self._quantize(self._rotated(x), dimensions(x)[-1], tokens=str(x.shape[:-1]))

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
