"""Lowers each Linear placeholder to the Linear operator, at the precision that the plan gives its layers."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import groupby

import onnx_ir as ir
import torch
from torch import Tensor

from tokenmill.exporter.load.checkpoint import Projection
from tokenmill.exporter.passes.editor import Editor, dimensions, operand
from tokenmill.exporter.passes.embeddings import LookUp, slim_embeddings
from tokenmill.exporter.passes.kernels.norms import Norm, lower_norms, norm_of, with_residual
from tokenmill.exporter.passes.kernels.patterns import Product, product_of
from tokenmill.exporter.passes.kernels.weights import Weights
from tokenmill.exporter.passes.matrix import Matrix, constant_matrix, tensor_of
from tokenmill.kernels.formats import FLOAT_BITS
from tokenmill.kernels.operators import EMBEDDING, LAYER_NORM, LINEAR
from tokenmill.store.manifest import PrecisionPlan
from tokenmill.store.options import Precision

_BITS = {"int4": 4, "int8": 8, "fp32": FLOAT_BITS}


class KernelLinears:
    def __init__(
        self,
        model: ir.Model,
        projections: dict[str, Projection],
        precision: Precision,
        plan: PrecisionPlan,
        samples: Mapping[str, Tensor],
    ) -> None:
        """`samples` holds some inputs of the layers that get 4 bits."""
        self._editor, self._projections, self._samples = Editor(model), projections, samples
        self._usual_bits, self._plan = _BITS[precision], plan
        self._tables: dict[int, LookUp] = {}
        self._positions = cache(self._positions_along)

    def lower(self) -> None:
        editor = self._editor
        products = {node: product_of(node, self._bits_of) for node in editor.placeholders("Linear")}
        twins = {product.twin for product in products.values()}
        for node, product in products.items():
            if node not in twins:
                self._lower(node, product)
        for node in list(editor.graph):
            if matrix := constant_matrix(
                node
            ):  # Such as a router. The stock matmul's bits vary with its shape.
                editor.replace(node.outputs[0], self._linear(operand(node), Weights([matrix], FLOAT_BITS)))
        slim_embeddings(editor, self._tables)
        editor.finish()
        lower_norms(editor)
        editor.finish()

    def _bits_of(self, layers: list[str]) -> int:
        if not self._plan.in_float.isdisjoint(layers):
            return FLOAT_BITS
        return self._usual_bits if self._plan.in_int8.isdisjoint(layers) else 8

    def _lower(self, node: ir.Node, product: Product) -> None:
        editor, x = self._editor, operand(node)
        experts = operand(node, 1) if len(node.inputs) > 1 else None
        runs = [list(run) for _, run in groupby(product.layers, lambda name: self._bits_of([name]))]
        if node.outputs[0].is_graph_output():
            editor.replace(node.outputs[0], self._head(x, product.layers))
        elif len(runs) > 1 and experts is None:  # Queries, keys and values that differ in precision.
            parts = [self._linear(x, self._weights(Product(product.result, run))) for run in runs]
            editor.replace(product.result, editor.op("Concat", *parts, axis=-1))
        else:
            result, residual = with_residual(product.result)
            weights = self._weights(product, routed=experts is not None)
            editor.replace(
                result, self._linear(x, weights, product.activation, residual=residual, experts=experts)
            )

    def _weights(self, product: Product, routed: bool = False) -> Weights:
        parts = [self._projections[name] for name in product.layers]
        matrices = [Matrix.of([part]) for part in parts] if routed else [Matrix.of(parts)]
        return Weights(
            matrices, self._bits_of(product.layers), product.gated, self._samples.get(product.layers[0])
        )

    def _linear(
        self,
        x: ir.Value,
        weights: Weights,
        activation: int = 0,
        norm: Norm | None = None,
        **more: ir.Value | None,
    ) -> ir.Value:
        """By default, it takes in the norm that makes `x`."""
        inputs: dict[str, ir.Value | None] = {"x": x, **weights.store(self._editor), **more}
        attributes = {"bits": weights.bits, "output_size": weights.outputs, "gated": int(weights.gated)}
        normed = {}
        if norm := norm or norm_of(x):
            inputs |= {"x": norm.source, "gain": norm.gain, "shift": norm.shift}
            normed = {"norm": norm.kind, "epsilon": norm.epsilon}
        leading = dimensions(x)[:-1] if more.get("experts") is None else dimensions(x)[:1]
        if weights.bits != FLOAT_BITS and x.shape is not None and leading in ([-1], [1, -1]):
            inputs["positions"] = self._positions(x.shape[len(leading) - 1])
        return self._editor.kernel(LINEAR, inputs, activation=activation, **attributes, **normed)

    def _positions_along(self, axis: int | ir.SymbolicDim) -> ir.Value | None:
        """Those of all tokens, or of the tokens that need logits."""
        positions, wanted = self._editor.input("position_ids"), self._editor.input("logit_indices")
        every, picked = self._editor.input("input_ids").shape, wanted.shape
        if picked is not None and axis == picked[0]:
            return self._editor.op("Gather", positions, wanted, axis=1)
        return positions if every is not None and axis == every[1] else None

    def _head(self, x: ir.Value, layers: list[str]) -> ir.Value:
        stored, bits = self._projections[layers[0]].weight, self._bits_of(layers)
        head, norm = Matrix.of([self._projections[name] for name in layers]), norm_of(x)
        mean = None
        if bits != FLOAT_BITS:
            mean = stored.mean(dim=0, dtype=torch.float32)
            head, norm = _tamed(head, mean, norm)
        logits = self._linear(x, Weights([head], bits), norm=norm)
        # In int8, a tied embedding keeps the checkpoint's own table, whose rounding would cost accuracy.
        if self._usual_bits != 8 and (mean is None or norm == norm_of(x)):
            self._tables[stored.data_ptr()] = partial(self._look_up, logits, bits, head.inputs, mean)
        return logits

    def _look_up(
        self, logits: ir.Value, bits: int, width: int, mean: Tensor | None, ids: ir.Value
    ) -> ir.Value:
        editor, head = self._editor, logits.producer()
        assert head is not None
        inputs = {"ids": ids, **dict(zip(LINEAR.inputs, head.inputs, strict=False))}
        rows = editor.kernel(EMBEDDING, inputs, bits=bits, width=width)
        return rows if mean is None else editor.op("Add", rows, editor.constant(mean.numpy()))


def _tamed(head: Matrix, mean: Tensor, norm: Norm | None) -> tuple[Matrix, Norm | None]:
    """Takes large, useless parts out of the output head's operands. No probability changes."""

    def centred() -> Tensor:
        return head.weight().sub_(mean)

    gain, shift = (tensor_of(norm.gain), tensor_of(norm.shift)) if norm else (None, None)
    if norm is None or norm.kind != LAYER_NORM or gain is None or shift is None:
        return replace(head, weight=centred), norm
    bias = centred() @ shift.float() + (0 if head.bias is None else head.bias)
    return replace(head, weight=lambda: centred().mul_(gain), bias=bias), replace(norm, gain=None, shift=None)
