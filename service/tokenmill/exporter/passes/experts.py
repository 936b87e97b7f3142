"""Lowers the Route and Merge placeholders, so that each expert sees only the tokens routed to it."""

import numpy as np
import onnx_ir as ir

from tokenmill.exporter.passes.editor import Editor, dimensions, operands


def lower_experts(model: ir.Model) -> None:
    editor = Editor(model)
    for merge in editor.placeholders("Merge"):
        total, y, routed, weights = operands(merge)
        route = routed.producer()
        assert route is not None
        x, chosen = operands(route)
        hits = editor.op("Equal", chosen, editor.constant(route.attributes["expert"].as_int(), np.int64))
        places = editor.op("Transpose", editor.op("NonZero", hits))  # Each hit's token and slot.
        tokens = editor.op("Gather", places, editor.constant([0], np.int64), axis=1)
        _rename_tokens(y, routed, str(tokens.name))
        editor.replace(routed, editor.op("GatherND", x, tokens))
        weighted = editor.op("Mul", y, editor.reshape(editor.op("GatherND", weights, places), -1, 1))
        editor.replace(merge.outputs[0], editor.op("ScatterND", total, tokens, weighted, reduction="add"))
    editor.finish()


def _rename_tokens(value: ir.Value, first: ir.Value, name: str) -> None:
    """Gives the values from `first` to this one a token axis of their own."""
    if len(dimensions(value)) == 2 and (node := value.producer()) and dimensions(value)[0] == -1:
        value.shape = ir.Shape([name, dimensions(value)[1]])
        for source in operands(node) if value is not first else ():
            _rename_tokens(source, first, name)
