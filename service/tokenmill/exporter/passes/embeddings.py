"""Keeps embedding tables small."""

from collections.abc import Callable, Mapping

import onnx_ir as ir
from torch import Tensor

from tokenmill.exporter.passes.editor import Editor, made_by, operand

LookUp = Callable[[ir.Value], ir.Value]  # From token ids to their rows.


def slim_embeddings(editor: Editor, stored_anyway: Mapping[int, LookUp]) -> None:
    """An embedding shares a tied head's matrix where it can. Otherwise it keeps the checkpoint's type.

    `stored_anyway` is keyed by the address of the checkpoint's tensor.
    """
    for gather in [node for node in editor.graph if node.op_type == "Gather"]:
        cast = made_by(operand(gather), "Cast")
        table, ids = operand(cast) if cast else operand(gather), operand(gather, 1)
        stored = getattr(table.const_value, "raw", None)
        if isinstance(stored, Tensor) and stored.data_ptr() in stored_anyway:
            editor.replace(gather.outputs[0], stored_anyway[stored.data_ptr()](ids))
        elif cast and table.is_initializer():
            rows = editor.op("Gather", table, ids, axis=gather.attributes.get_int("axis", 0))
            editor.replace(gather.outputs[0], editor.op("Cast", rows, to=ir.DataType.FLOAT))
