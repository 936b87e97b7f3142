"""Lowers each Attention placeholder to PagedAttention, with the norms and rotary turns that lead up to it."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx_ir as ir

from tokenmill.errors import ExportError
from tokenmill.exporter.passes.editor import (
    PLACEHOLDER,
    SWAP_HEADS_AND_TOKENS,
    Editor,
    array_of,
    dimensions,
    made_by,
    operand,
)
from tokenmill.exporter.passes.kernels.norms import norm_of
from tokenmill.kernels.operators import PAGED_ATTENTION, RMS_NORM
from tokenmill.runtime.page_layout import PageLayout, cache_input, table_input
from tokenmill.store.state import CacheType, LayerState, ModelShape

_INT32 = ir.DataType.INT32


@dataclass(frozen=True)
class _Heads:
    """The queries, keys or values: some columns of `[1, tokens, width]`, and what is still to be done."""

    source: ir.Value
    column: int = 0
    gain: ir.Value | None = None
    epsilon: float | None = None
    tables: tuple[ir.Value, ir.Value] | None = None


def lower_paged_attention(model: ir.Model, context: int) -> None:
    """`choose_cache` must follow."""
    editor = Editor(model)
    if not (nodes := editor.placeholders("Attention")):
        raise ExportError(
            "This architecture is not supported: its attention bypasses transformers' attention interface."
        )
    spans = editor.add_input("spans", _INT32, ["spans", 3])
    page_input = cache(lambda name: editor.add_input(name, _INT32, [f"{name}.rows", f"{name}.columns"]))
    half_table = cache(lambda table: editor.constant(np.split(np.asarray(array_of(table)), 2, axis=1)[0]))
    for node in nodes:
        query = _trace_back(editor, operand(node, 0))
        key = _trace_back(editor, operand(node, 1), query.epsilon)
        value = _trace_back(editor, operand(node, 2), plain=True)
        query, key, value = _from_one_matmul(editor, [query, key, value])
        if query.tables and key.tables and query.tables != key.tables:
            raise ExportError(
                "This architecture is not supported: its queries and keys turn by different angles."
            )
        cosines, sines = map(half_table, tables) if (tables := query.tables or key.tables) else (None, None)
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        window = attributes["window"] if attributes["window"] < context else 0
        inputs = {
            "queries": query.source,
            "keys": key.source,
            "values": value.source,
            "spans": spans,
            "table": page_input(table_input(window)),
            "cache": page_input(cache_input(window)),
            "cosines": cosines,
            "sines": sines,
            "query_gain": query.gain,
            "key_gain": key.gain,
            "sinks": node.inputs[3] if len(node.inputs) > 3 else None,
        }
        attributes |= {
            "window": window,
            "epsilon": query.epsilon or key.epsilon or 0.0,
            "query_column": query.column,
            "key_column": key.column,
            "value_column": value.column,
            "turn_queries": int(bool(query.tables)),
            "turn_keys": int(bool(key.tables)),
        }
        mixed, by_head = editor.kernel(PAGED_ATTENTION, inputs, **attributes), node.outputs[0]
        assert by_head.shape is not None
        mixed.type = by_head.type
        mixed.shape = ir.Shape([1, by_head.shape[1], attributes["heads"] * attributes["head_size"]])
        editor.replace(by_head, editor.reshape(mixed, *dimensions(by_head)))
    editor.finish()


def choose_cache(model: ir.Model, cache_type: CacheType, context: int) -> ModelShape:
    """It changes only attributes, so it works on a graph whose weights are already stored."""
    nodes = [node for node in model.graph if node.op_type == PAGED_ATTENTION.name]
    layers = tuple(
        LayerState(
            heads=node.attributes["heads"].as_int(),
            kv_heads=node.attributes["kv_heads"].as_int(),
            key_size=node.attributes["head_size"].as_int(),
            value_size=node.attributes["head_size"].as_int(),
            cache_type=cache_type,
            window=node.attributes["window"].as_int(),
        )
        for node in nodes
    )
    vocabulary = dimensions(model.graph.outputs[0])[-1]
    shape = ModelShape(layers=layers, vocabulary=vocabulary, context=context, paged=True)
    for node, layer, first_word in zip(nodes, layers, PageLayout(shape).first_words, strict=True):
        node.attributes.add(ir.AttrInt64("bits", layer.bits))
        node.attributes.add(ir.AttrInt64("first_word", first_word))
    return shape


def _trace_back(editor: Editor, value: ir.Value, epsilon: float | None = None, plain: bool = False) -> _Heads:
    """From `[1, heads, tokens, size]`. A norm is taken in only if it has this epsilon, where one is given."""
    _, heads, _, size = dimensions(value)
    found, by_head = _Heads(value), True
    if turn := made_by(value, "Rotary"):
        found, value = replace(found, tables=(operand(turn, 1), operand(turn, 2))), operand(turn)
    while node := value.producer():
        norm = None if plain or found.gain else norm_of(value)
        if norm and norm.kind == RMS_NORM and epsilon in (None, norm.epsilon):
            found, value = replace(found, gain=norm.gain, epsilon=norm.epsilon), norm.source
        elif (
            node.op_type == "Transpose" and tuple(node.attributes["perm"].as_ints()) == SWAP_HEADS_AND_TOKENS
        ):
            value, by_head = operand(node), not by_head
        else:
            break
    value = editor.op("Transpose", value, perm=SWAP_HEADS_AND_TOKENS) if by_head else value
    reshape = made_by(value, "Reshape")
    if not (reshape and dimensions(operand(reshape)) == [1, -1, heads * size]):
        return replace(found, source=editor.reshape(value, 1, -1, heads * size))
    source, column = _whole_of(operand(reshape))
    return replace(found, source=source, column=column)


def _whole_of(columns: ir.Value) -> tuple[ir.Value, int]:
    """The tensor that these are some columns of, and where they start."""
    if (split := made_by(columns, "Split")) and split.attributes.get_int("axis") in (2, -1):
        return operand(split), sum(dimensions(part)[-1] for part in split.outputs[: columns.index()])
    if (cut := made_by(columns, "Slice")) and len(cut.inputs) == 5:
        start, axis, step = (np.ravel(np.asarray(array_of(operand(cut, i)))).tolist() for i in (1, 3, 4))
        if axis in ([2], [-1]) and step == [1] and isinstance(start[0], int) and start[0] >= 0:
            return operand(cut), start[0]
    return columns, 0


def _from_one_matmul(editor: Editor, parts: list[_Heads]) -> list[_Heads]:
    linears = [node for part in parts if (node := made_by(part.source, "Linear"))]
    if len(set(linears)) != len(parts) or len({operand(node) for node in linears}) != 1:
        return parts
    layers = [name for node in linears for name in node.attributes["layers"].as_strings()]
    joined = editor.op("Linear", operand(linears[0]), domain=PLACEHOLDER, layers=layers)
    starts = np.cumsum([0, *(dimensions(part.source)[-1] for part in parts)]).tolist()
    return [
        replace(p, source=joined, column=p.column + start) for p, start in zip(parts, starts, strict=False)
    ]
