"""Finds what a Linear operator can take in after its matmul: an activation, or an activation and a gate."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from tokenmill.exporter.passes.editor import dimensions, made_by, operands, sole_consumer
from tokenmill.kernels.operators import NO_ACTIVATION, SILU, TANH_GELU


@dataclass(frozen=True)
class Product:
    """A Linear placeholder, and the nodes after it that become part of it."""

    result: ir.Value
    layers: list[str]  # If gated, the first half of their outputs is the gate.
    activation: int = NO_ACTIVATION
    gated: bool = False
    twin: ir.Node | None = None  # The placeholder that the gate multiplies, if that is another.


def layers_of(linear: ir.Node) -> list[str]:
    return list(linear.attributes["layers"].as_strings())


def product_of(linear: ir.Node, bits_of: Callable[[list[str]], int]) -> Product:
    plain, layers = linear.outputs[0], layers_of(linear)
    split = sole_consumer(plain, "Split")
    halves = (
        split.outputs
        if split and [2 * dimensions(v)[-1] for v in split.outputs] == dimensions(plain)[-1:] * 2
        else ()
    )
    activated, activation = _activated(halves[0] if halves else plain)
    gate = sole_consumer(activated, "Mul") if activation else None
    factor = (
        next((v for v in operands(gate) if v is not activated and len(v.uses()) == 1), None) if gate else None
    )
    if gate and halves and factor is halves[1]:
        return Product(gate.outputs[0], layers, activation, gated=True)
    if halves:
        return Product(plain, layers)
    twin = made_by(factor, "Linear") if factor else None
    alike = twin and tuple(twin.inputs) == tuple(linear.inputs) and twin.outputs[0].shape == plain.shape
    if gate and twin and alike and bits_of(layers) == bits_of(layers_of(twin)):
        return Product(gate.outputs[0], layers + layers_of(twin), activation, gated=True, twin=twin)
    return Product(activated, layers, activation)


def _activated(value: ir.Value) -> tuple[ir.Value, int]:
    if (silu := sole_consumer(value, "QuickGelu")) and silu.attributes.get_float("alpha") == 1:
        return silu.outputs[0], SILU
    if (gelu := sole_consumer(value, "Gelu")) and gelu.attributes.get_string("approximate") == "tanh":
        return gelu.outputs[0], TANH_GELU
    return value, NO_ACTIVATION
