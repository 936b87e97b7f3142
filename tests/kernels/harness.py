"""Runs one operator as a graph of one node, in ONNX Runtime, for each instruction set that this CPU has."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from tokenmill.kernels.operators import DOMAIN, FLOAT
from tokenmill.kernels.targets import supported_targets
from tokenmill.runtime.native.session import NativeSession, Tensor
from tokenmill.runtime.session import Threads

# Sixteen threads make the operators cut their work as they would on a large machine.
MACHINES = [(target, 1) for target in supported_targets()] + [(None, 3), (None, 16)]


class Node:
    def __init__(self, operator, given, machine=(None, 1), **attributes):
        names = [name if name in given else "" for name in operator.inputs]
        inputs = [helper.make_tensor_value_info(name, operator.inputs[name], None) for name in given]
        node = helper.make_node(operator.name, names, ["y"], domain=DOMAIN, **attributes)
        graph = helper.make_graph([node], "one", inputs, [helper.make_tensor_value_info("y", FLOAT, None)])
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(DOMAIN, 1)]
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), f"{folder}/one.onnx")
            self._session = NativeSession(
                Path(folder, "one.onnx"), Threads(machine[1], spin=False), machine[0]
            )

    def run(self, shape, **inputs):
        y = np.full(shape, np.nan, np.float32)
        tensors = {name: Tensor(np.ascontiguousarray(value)) for name, value in inputs.items()}
        self._session.run(tensors, {"y": Tensor(y)})
        return y


def same_everywhere(compute):
    """The result of `compute(machine)`, which must be the same bits on each."""
    first, *others = map(compute, MACHINES)
    for machine, other in zip(MACHINES[1:], others, strict=True):
        assert first.tobytes() == other.tobytes(), machine
    return first


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def relative_error(found, expected):
    """Of the worst row."""
    size = np.linalg.norm(expected, axis=-1)
    return (np.linalg.norm(found - expected, axis=-1) / np.maximum(size, size.mean() + 1e-12)).max()


def normed(x, kind, epsilon, gain=None, shift=None):
    x = x.astype(np.float64)
    if kind:
        x = x - x.mean(axis=-1, keepdims=True) * (kind == 2)
        x = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
        x = x * (1 if gain is None else gain) + (0 if shift is None else shift)
    return x
