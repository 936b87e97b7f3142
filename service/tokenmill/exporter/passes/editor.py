"""The few graph edits that every pass needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass
from torch import Tensor

from tokenmill.kernels.operators import DOMAIN, Operator
from tokenmill.store.manifest import Geometry

OPSET = 21
PLACEHOLDER = "tokenmill"  # The domain of operators that exist only until they are lowered.
CONTRIB = "com.microsoft"
SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)

_serial = count()


@dataclass(frozen=True)
class Graphs:
    """A layout's traced graphs, by file name. Their linear layers are still placeholders."""

    files: dict[str, ir.Model]
    geometry: Geometry | None  # None for a paged graph, whose cache is described once its type is chosen.


class Editor:
    """Adds nodes in any order. `finish` sorts them and drops what is no longer used."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.graph.opset_imports[CONTRIB] = 1
        self._constants: dict[tuple[Any, ...], ir.Value] = {}

    def placeholders(self, op_type: str) -> list[ir.Node]:
        return [node for node in self.graph if (node.domain, node.op_type) == (PLACEHOLDER, op_type)]

    def input(self, name: str) -> ir.Value:
        return next(value for value in self.graph.inputs if value.name == name)

    def add_input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> ir.Value:
        self.graph.inputs.append(ir.val(name, dtype, shape))
        return self.graph.inputs[-1]

    def node(
        self, op_type: str, *inputs: ir.Value | None, outputs: int = 1, domain: str = "", **attributes: Any
    ) -> ir.Node:
        results = [ir.Value(name=_name(op_type)) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=_name(op_type))
        self.graph.append(node)
        return node

    def op(self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, domain=domain, **attributes).outputs[0]

    def kernel(
        self, operator: Operator, inputs: Mapping[str, ir.Value | None], **attributes: Any
    ) -> ir.Value:
        """One of our own operators."""
        self.graph.opset_imports[DOMAIN] = 1
        return self.op(operator.name, *map(inputs.get, operator.inputs), domain=DOMAIN, **attributes)

    def reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        while (source := made_by(value, "Reshape")) is not None:
            value = operand(source)
        if dimensions(value) == list(shape):
            return value
        return self.op("Reshape", value, self.constant(shape, np.int64))

    def constant(self, values: ArrayLike, dtype: DTypeLike = np.float32) -> ir.Value:
        array = np.array(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.initializer(ir.tensor(array))
        return self._constants[key]

    def weight(self, compute: Callable[[], Tensor], dtype: ir.DataType, *shape: int) -> ir.Value:
        """A constant that is computed when the graph is saved, and forgotten once it is written."""
        return self.initializer(
            ir.LazyTensor(lambda: ir.tensor(compute().contiguous()), dtype, ir.Shape(shape))
        )

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.val(_name("constant"), tensor.dtype, ir.Shape(tensor.shape.numpy()), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        new.type, new.shape = old.type, old.shape
        if old.is_graph_output():
            old.name, new.name = _name("replaced"), old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def finish(self) -> None:
        self.graph.sort()
        RemoveUnusedNodesPass()(self.model)
        RemoveUnusedOpsetsPass()(self.model)


def made_by(value: ir.Value, op_type: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type == op_type else None


def sole_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    users = [usage.node for usage in value.uses()]
    return users[0] if [node.op_type for node in users] == [op_type] and not value.is_graph_output() else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def operands(node: ir.Node) -> Iterator[ir.Value]:
    return (value for value in node.inputs if value is not None)


def array_of(value: ir.Value) -> np.ndarray | None:
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def dimensions(value: ir.Value) -> list[int]:
    """The value's shape, with -1 for each size that changes from step to step."""
    return [size if isinstance(size, int) else -1 for size in value.shape or ()]


def _name(kind: str) -> str:
    return f"{kind}.{next(_serial)}"
