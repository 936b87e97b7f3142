"""Fuses common patterns of the traced graph. One that does not match stays slower, and still correct."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern

from tokenmill.exporter.passes.editor import (
    CONTRIB,
    PLACEHOLDER,
    Editor,
    array_of,
    dimensions,
    made_by,
    operand,
    operands,
)


def clean_up(model: ir.Model, partial_rotary: bool) -> None:
    rules = [
        pattern.RewriteRule(_rms_norm, _fused_rms_norm, _is_plain_rms_norm),
        pattern.RewriteRule(_silu, _fused_silu),
        pattern.RewriteRule(_tanh_gelu, _fused_tanh_gelu),
        pattern.RewriteRule(_rotary, _fused_rotary, _is_plain_rotary, remove_nodes=False),
        pattern.RewriteRule(_pick_tokens, _fused_pick_tokens),
    ]
    if partial_rotary:
        rules.append(
            pattern.RewriteRule(_partial_rotary, _fused_rotary, _is_partial_rotary, remove_nodes=False)
        )
    pattern.RewriteRuleSet(rules, commute=True).apply_to_model(model)
    editor = Editor(model)
    editor.finish()
    fix_shapes(model)
    _pick_tokens_early(editor)
    editor.finish()


def _rms_norm(op: Any, x: Any, axes: Any, epsilon: Any, gain: Any) -> Any:
    variance = op.ReduceMean(op.Pow(x, 2.0), axes, keepdims=1)
    return op.Mul(gain, op.Mul(x, op.Reciprocal(op.Sqrt(op.Add(variance, epsilon)))))


def _is_plain_rms_norm(_: Any, x: ir.Value, axes: ir.Value, epsilon: ir.Value, gain: ir.Value) -> bool:
    return _is(axes, [-1]) and array_of(epsilon) is not None and dimensions(gain) == dimensions(x)[-1:]


def _fused_rms_norm(op: Any, x: ir.Value, axes: ir.Value, epsilon: ir.Value, gain: ir.Value) -> Any:
    return op.SimplifiedLayerNormalization(x, gain, axis=-1, epsilon=np.asarray(array_of(epsilon)).item())


def _silu(op: Any, x: Any) -> Any:
    return op.Mul(x, op.Sigmoid(x))


def _fused_silu(op: Any, x: ir.Value) -> Any:
    return op.QuickGelu(x, alpha=1.0, _domain=CONTRIB)


def _tanh_gelu(op: Any, x: Any) -> Any:
    inner = op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
    return op.Mul(op.Mul(x, 0.5), op.Add(op.Tanh(inner), 1.0))


def _fused_tanh_gelu(op: Any, x: ir.Value) -> Any:
    return op.Gelu(x, approximate="tanh")


def _rotary(op: Any, x: Any, positions: Any, cos: Any, sin: Any, half: Any, end: Any) -> Any:
    front, back = op.Slice(x, [0], half, [3], [1]), op.Slice(x, half, end, [3], [1])
    cosines, sines = (op.Unsqueeze(op.Gather(table, positions, axis=0), [1]) for table in (cos, sin))
    return op.Add(op.Mul(x, cosines), op.Mul(op.Concat(op.Neg(back), front, axis=-1), sines))


def _is_plain_rotary(
    match: Any, x: ir.Value, positions: ir.Value, cos: ir.Value, sin: ir.Value, half: ir.Value, end: ir.Value
) -> bool:
    """Whether whole heads turn, by the step's own positions, on their way straight into attention."""
    return _turns(match, dimensions(x)[-1], positions, cos, sin, half, end)


def _partial_rotary(
    op: Any, x: Any, positions: Any, cos: Any, sin: Any, half: Any, end: Any, size: Any, last: Any
) -> Any:
    turned = _rotary(op, op.Slice(x, [0], size, [3], [1]), positions, cos, sin, half, end)
    return op.Concat(turned, op.Slice(x, size, last, [3], [1]), axis=-1)


def _is_partial_rotary(match: Any, x: ir.Value, size: ir.Value, last: ir.Value, **rest: ir.Value) -> bool:
    turned, stop = array_of(size), array_of(last)
    whole = stop is not None and stop.item() >= dimensions(x)[-1]
    return whole and turned is not None and _turns(match, turned.item(), **rest)


def _turns(
    match: Any, size: int, positions: ir.Value, cos: ir.Value, sin: ir.Value, half: ir.Value, end: ir.Value
) -> bool:
    stop = array_of(end)
    tables = [array_of(cos), array_of(sin)]
    return (
        positions.is_graph_input()
        and all(node.op_type == "Attention" for node in match.root.outputs[0].consumers())
        and _is(half, [size // 2])
        and (stop is not None and stop.item() >= size)
        and all(t is not None and np.array_equal(t[:, : size // 2], t[:, size // 2 :]) for t in tables)
    )


def _fused_rotary(op: Any, x: ir.Value, positions: ir.Value, cos: ir.Value, sin: ir.Value, **_: Any) -> Any:
    return op.Rotary(x, cos, sin, _domain=PLACEHOLDER)


def _pick_tokens(op: Any, x: Any, indices: Any) -> Any:
    picked = op.GatherND(op.Transpose(x, perm=[1, 0, 2]), op.Unsqueeze(indices, [-1]), batch_dims=0)
    return op.Transpose(picked, perm=[1, 0, 2])


def _fused_pick_tokens(op: Any, x: ir.Value, indices: ir.Value) -> Any:
    return op.Gather(x, indices, axis=1)


def fix_shapes(model: ir.Model) -> None:
    editor = Editor(model)
    for node in list(model.graph):
        if node.op_type == "Reshape":
            _fix_shape(editor, node)
    editor.finish()


def _fix_shape(editor: Editor, reshape: ir.Node) -> None:
    """Makes a reshape's target a constant, or drops a reshape that changes nothing."""
    source, result = operand(reshape), reshape.outputs[0]
    if dimensions(result).count(-1) == 1 and not result.is_graph_output():
        editor.replace(result, editor.reshape(source, *dimensions(result)))


def _pick_tokens_early(editor: Editor) -> None:
    """Past the last attention, no token affects another, so only those that need logits go on."""
    indices = editor.input("logit_indices")
    picks, attentions = indices.consumers(), editor.placeholders("Attention")
    if [node.op_type for node in picks] != ["Gather"] or not attentions:
        return
    pick, last = picks[0], attentions[-1]
    tail: dict[ir.Node, None] = {}
    for node in editor.graph:
        if node is pick:
            break
        if any(value.producer() is last or value.producer() in tail for value in operands(node)):
            tail[node] = None
    entering = {value: None for node in tail for value in operands(node) if value.producer() not in tail}
    per_token = [value for value in entering if not _is_constant(value)]
    results = [value for node in tail for value in node.outputs]
    if operand(pick).producer() not in tail or any(dimensions(v)[:2] != [1, -1] for v in per_token + results):
        return

    for value in per_token:
        picked = editor.op("Gather", value, indices, axis=1)
        picked.type, picked.shape = value.type, value.shape
        results.append(picked)
        for node, position in list(value.uses()):
            if node in tail:
                node.replace_input_with(position, picked)
    assert indices.shape is not None
    for value in results:
        value.shape = ir.Shape([1, indices.shape[0], *dimensions(value)[2:]])
    pick.outputs[0].replace_all_uses_with(operand(pick))


def _is_constant(value: ir.Value) -> bool:
    cast = made_by(value, "Cast")
    return ir.convenience.get_const_tensor(operand(cast) if cast else value) is not None


def _is(value: ir.Value, expected: list[int]) -> bool:
    array = array_of(value)
    return array is not None and array.tolist() == expected
