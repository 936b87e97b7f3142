"""Lowers Attention placeholders to fp16 stock nodes, in the lanes of `runtime/backends/lanes.py`."""

from functools import cache

import numpy as np
import onnx_ir as ir

from tokenmill.errors import ExportError
from tokenmill.exporter.passes.editor import (
    CONTRIB,
    PLACEHOLDER,
    SWAP_HEADS_AND_TOKENS,
    Editor,
    array_of,
    dimensions,
    made_by,
    operand,
    operands,
)
from tokenmill.runtime.backends.lanes import Lane, lanes_for
from tokenmill.store.manifest import Geometry

_INT32, _INT64, _FLOAT, _HALF = ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.FLOAT16


def lower_to_lanes(model: ir.Model, context: int) -> Geometry:
    editor = Editor(model)
    nodes = editor.placeholders("Attention")
    sizes = {
        tuple(node.attributes[name].as_int() for name in ("heads", "kv_heads", "head_size")) for node in nodes
    }
    if len(sizes) != 1:
        cause = (
            "differs in size from layer to layer" if sizes else "bypasses transformers' attention interface"
        )
        raise ExportError(f"This architecture is not supported: its attention {cause}.")
    heads, kv_heads, head_size = sizes.pop()
    if head_size % 8:
        raise ExportError(f"The head size is {head_size}, which 8 does not divide. Try --layout static.")
    geometry = Geometry(
        layers=len(nodes),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=dimensions(model.graph.outputs[0])[-1],
        context=context,
        cache_type="float16",
    )

    vectors = _Vectors(editor, geometry)
    lanes = [_LaneGraph(editor, geometry, lane) for lane in lanes_for(geometry.shape)]
    returns = editor.add_input("attention_returns", _INT64, ["tokens", heads])
    for layer, node in enumerate(nodes):
        packed = editor.op("Cast", vectors.of(node), to=_HALF)
        joined = editor.op("Concat", *(lane.attend(packed, layer, node) for lane in lanes), axis=0)
        per_token = editor.op("Gather", joined, returns, axis=0)
        per_token = editor.op("Cast", per_token, to=_FLOAT)
        editor.replace(node.outputs[0], editor.reshape(per_token, 1, -1, heads, head_size))
    editor.finish()
    return geometry


class _Vectors:
    """Lists every token's query, key and value heads, turned by its position: `[vectors, 1, head_size]`."""

    def __init__(self, editor: Editor, geometry: Geometry) -> None:
        self._editor, self._geometry = editor, geometry
        self._table = cache(self._half_table)
        self._table_rows = cache(self._find_table_rows)

    def of(self, attention: ir.Node) -> ir.Value:
        parts = list(operands(attention))
        turns = [made_by(part, "Rotary") for part in parts]
        packed = self._pack(
            *(operand(turn) if turn else part for part, turn in zip(parts, turns, strict=True))
        )
        tables = {(operand(turn, 1), operand(turn, 2)) for turn in turns if turn}
        if not tables:
            return packed
        if len(tables) > 1:
            raise ExportError(
                "This architecture is not supported: its queries and keys turn by different angles."
            )
        (cos, sin), rows = tables.pop(), self._table_rows(*(turn is not None for turn in turns))
        inputs = (packed, rows, self._table(cos, 1.0), self._table(sin, 0.0))
        return self._editor.op("RotaryEmbedding", *inputs, domain=CONTRIB)

    def _find_table_rows(self, *turning: bool) -> ir.Value:
        """Parts that do not turn, such as values, look up one more row of the tables, for the angle 0."""
        editor, geometry = self._editor, self._geometry
        turns = np.repeat(turning, [geometry.heads, geometry.kv_heads, geometry.kv_heads])
        positions = editor.reshape(editor.input("position_ids"), -1, 1)
        still = editor.constant(geometry.context, np.int64)
        return editor.reshape(editor.op("Where", editor.constant(turns, bool), positions, still), -1, 1)

    def _half_table(self, table: ir.Value, at_angle_zero: float) -> ir.Value:
        half = np.asarray(array_of(table))[:, : self._geometry.head_size // 2]
        return self._editor.constant(np.pad(half, ((0, 1), (0, 0)), constant_values=at_angle_zero))

    def _pack(self, *parts: ir.Value) -> ir.Value:
        by_token = [self._by_token(part) for part in parts]
        packed = self._one_projection(by_token) or self._editor.op("Concat", *by_token, axis=2)
        return self._editor.reshape(packed, -1, 1, self._geometry.head_size)

    def _by_token(self, by_head: ir.Value) -> ir.Value:
        swap = made_by(by_head, "Transpose")
        if swap and tuple(swap.attributes["perm"].as_ints()) == SWAP_HEADS_AND_TOKENS:
            return operand(swap)
        return self._editor.op("Transpose", by_head, perm=SWAP_HEADS_AND_TOKENS)

    def _one_projection(self, parts: list[ir.Value]) -> ir.Value | None:
        """Query, key and value from a single matmul, where the model only reshapes them on the way."""
        flat = [operand(reshape) for part in parts if (reshape := made_by(part, "Reshape"))]
        if len(flat) != len(parts):
            return None
        split = made_by(flat[0], "Split")
        if split and list(split.outputs) == flat and split.attributes.get_int("axis") in (2, -1):
            return operand(split) if len(dimensions(operand(split))) == 3 else None
        linears = [node for value in flat if (node := made_by(value, "Linear"))]
        if len(linears) != len(parts) or len({operand(node) for node in linears}) != 1:
            return None
        layers = [name for node in linears for name in node.attributes["layers"].as_strings()]
        return self._editor.op("Linear", operand(linears[0]), domain=PLACEHOLDER, layers=layers)


class _LaneGraph:
    def __init__(self, editor: Editor, geometry: Geometry, lane: Lane) -> None:
        self._editor, self._geometry, self._lane = editor, geometry, lane
        self._rows, slots = f"{lane.name}_rows", f"{lane.name}_slots"
        self._slot_vectors = lane.heads + 2 * geometry.kv_heads
        self._vectors = self._input("vectors", _INT64, self._rows, slots, self._slot_vectors)
        self._query_lengths = self._input("query_lengths", _INT32, self._rows)
        self._last_index = self._input("last_index", _INT32, self._rows)
        self._longest = self._input("longest", _INT32)

    def attend(self, vectors: ir.Value, layer: int, placeholder: ir.Node) -> ir.Value:
        """The lane's output vectors, `[vectors, head_size]`."""
        editor, geometry, lane = self._editor, self._geometry, self._lane
        window = placeholder.attributes["window"].as_int()
        cache_shape: list[int | str] = [self._rows, geometry.kv_heads, "capacity", geometry.head_size]
        this_layer = slice(2 * layer, 2 * layer + 2)
        gathered = editor.op("Gather", vectors, self._vectors, axis=0)
        attention = editor.node(
            "GroupQueryAttention",
            editor.reshape(gathered, 0, 0, self._slot_vectors * geometry.head_size),
            *[None] * 2,
            *(editor.add_input(name, _HALF, cache_shape) for name in lane.cache_inputs[this_layer]),
            self._last_index,
            self._longest,
            *[None] * 9,
            self._query_lengths,
            outputs=3,
            domain=CONTRIB,
            num_heads=lane.heads,
            kv_num_heads=geometry.kv_heads,
            scale=placeholder.attributes["scale"].as_float(),
            softcap=placeholder.attributes["softcap"].as_float(),
            local_window_size=window or -1,
        )
        for present, name in zip(attention.outputs[1:], lane.cache_outputs[this_layer], strict=True):
            present.name, present.dtype, present.shape = name, _HALF, ir.Shape(cache_shape)
            editor.graph.outputs.append(present)
        return editor.reshape(attention.outputs[0], -1, geometry.head_size)

    def _input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        return self._editor.add_input(f"{self._lane.name}.{name}", dtype, shape)
